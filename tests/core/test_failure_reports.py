"""What a failure leaves in the log and in the dead letter."""

import logging

import pytest

import mqkit

ONCE = mqkit.Retry(attempts=1)


@pytest.fixture
def dead_letter_error(wait_until, caplog):
    """Raise an exception from a handler. Returns the dead letter and its log record."""

    def run_handler(error):
        def raise_error(message):
            raise error

        with mqkit.connect("memory://user:Zq7example@reports") as broker:
            broker.producer("q").send(1)
            broker.consumer("q", retry=ONCE).start(raise_error)
            (entry,) = wait_until(broker.dead_letters("q").list)
            wait_until(lambda: caplog.records)
            broker.dead_letters("q").purge(all=True)
        (record,) = caplog.records
        return entry, record

    return run_handler


def test_an_exception_that_causes_a_dead_letter_is_logged_with_its_traceback(dead_letter_error):
    error = KeyError("to")
    _, record = dead_letter_error(error)
    assert (record.levelno, record.exc_info[1]) == (logging.ERROR, error)
    assert "in raise_error" in logging.Formatter().format(record)


def test_a_rejection_is_only_a_warning(dead_letter_error):
    _, record = dead_letter_error(mqkit.Reject("no"))
    assert (record.levelno, record.exc_info) == (logging.WARNING, None)


def test_the_logged_exception_and_its_chain_hold_no_secret(dead_letter_error):
    secret = "Zq7" + "example"
    error = OSError(f"login with {secret} failed")
    error.__cause__ = ValueError(secret)
    _, record = dead_letter_error(error)
    formatter = logging.Formatter()
    text = formatter.format(record) + formatter.formatException(record.exc_info)
    assert secret not in text
    assert (record.exc_info[0].__name__, str(record.exc_info[1])) == (
        "OSError",
        "login with *** failed",
    )


def test_a_huge_exception_text_is_bounded(dead_letter_error):
    entry, record = dead_letter_error(OSError("x" * 3_000_000))
    assert len(logging.Formatter().format(record)) < 32_000
    assert len(str(record.exc_info[1])) < 5000
    assert entry.error.startswith("OSError: xxx")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_message_that_expires_between_retries_keeps_its_last_error(mqkit_broker, in_place):
    app = mqkit.App()

    @app.handler("q", retry=mqkit.Retry(delay=100, in_place=in_place))
    def raise_error(message):
        raise KeyError("the real cause")

    mqkit_broker.producer("q").send(1, ttl=50)
    mqkit_broker.drain(app, allow_dead=True)
    (entry,) = mqkit_broker.dead("q")
    assert (entry.reason, entry.attempts) == ("expired", 1)
    assert entry.error == "ttl expired; last error: KeyError: 'the real cause'"
    assert "in raise_error" in entry.traceback
