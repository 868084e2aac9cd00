"""An outage of a service that the handler calls: default retries, `Defer` and the breaker."""

import logging
from datetime import timedelta

import pytest

import mqkit
from mqkit import CircuitBreaker, ConfigError, Retry

NO_RETRY = Retry(attempts=1)


class Service:
    """Fails for `duration` seconds of the broker's clock, and always for the payload "bad"."""

    def __init__(self, broker, duration):
        self._clock = broker.clock
        self._recovery_time = broker.clock.time() + duration
        self.failure_count, self.handled = 0, []

    def handle_message(self, message):
        if self._clock.time() < self._recovery_time or message.payload == "bad":
            self.failure_count += 1
            raise ConnectionError(f"refused {message.id}")
        self.handled.append(message.payload)


def drain_queue(broker, handler, payloads, queue="q", **options):
    app = mqkit.App()
    app.handler(queue, **options)(handler)
    broker.producer(queue).send_batch(
        mqkit.Outgoing(payload, key=f"k{index % 50}") for index, payload in enumerate(payloads)
    )
    broker.drain(app, allow_dead=True, timeout=90)


def list_dead_payloads(broker, queue="q"):
    return [entry.message.payload for entry in broker.dead(queue)]


@pytest.mark.parametrize("ordered", [False, True])
def test_by_default_an_outage_of_a_minute_dead_letters_only_the_bad_message(mqkit_broker, ordered):
    queue, service = mqkit.Queue("q", ordered=ordered), Service(mqkit_broker, 60)
    drain_queue(mqkit_broker, service.handle_message, [*range(100), "bad"], queue)
    assert sorted(service.handled) == list(range(100))
    assert list_dead_payloads(mqkit_broker, queue) == ["bad"]


def test_repeated_failures_are_logged_in_summary(mqkit_broker, caplog):
    def raise_by_parity(message):
        if message.payload % 2:
            raise KeyError(message.payload)
        raise ConnectionError(message.payload)

    drain_queue(mqkit_broker, raise_by_parity, range(100), retry=NO_RETRY)

    texts = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert len(texts) == 22
    for name in ("KeyError", "ConnectionError"):
        summary = f"40 more messages from queue \"q\" were dead-lettered as 'failed' after {name}"
        assert sum(summary in text for text in texts) == 1


@pytest.mark.parametrize("ordered", [False, True])
def test_an_open_breaker_only_probes_and_spends_no_attempts(mqkit_broker, ordered, caplog):
    queue, service = mqkit.Queue("q", ordered=ordered), Service(mqkit_broker, 600)
    options = {"circuit_breaker": CircuitBreaker(), "retry": Retry(attempts=2)}

    drain_queue(mqkit_broker, service.handle_message, range(200), queue, **options)

    assert sorted(service.handled) == list(range(200))
    assert list_dead_payloads(mqkit_broker, queue) == []
    assert service.failure_count <= 20 + 600 / 10
    assert caplog.text.count("has opened, because 20 of the last 20 messages failed") == 1
    if ordered:
        assert [number for number in service.handled if number % 50 == 0] == [0, 50, 100, 150]


def test_one_bad_message_does_not_open_the_breaker(mqkit_broker):
    service = Service(mqkit_broker, 0)
    breaker = CircuitBreaker(min_calls=1, failure_ratio=0.1)
    drain_queue(mqkit_broker, service.handle_message, ["bad", 1], circuit_breaker=breaker)
    assert (service.failure_count, list_dead_payloads(mqkit_broker)) == (5, ["bad"])


def test_attempts_are_finite_if_every_probe_fails(mqkit_broker):
    service, started_at = Service(mqkit_broker, 0), mqkit_broker.clock.time()
    breaker = CircuitBreaker(min_calls=2, reset_timeout=timedelta(minutes=10))
    drain_queue(mqkit_broker, service.handle_message, ["bad"] * 3, circuit_breaker=breaker)
    assert list_dead_payloads(mqkit_broker) == ["bad"] * 3
    assert mqkit_broker.clock.time() - started_at > 3600


def test_rejected_messages_do_not_open_the_breaker(mqkit_broker, caplog):
    def reject_message(message):
        raise mqkit.Reject

    drain_queue(mqkit_broker, reject_message, range(50), circuit_breaker=CircuitBreaker())
    assert len(mqkit_broker.dead("q")) == 50 and "circuit" not in caplog.text


def test_a_breaker_stops_a_failing_batch_handler_and_releases_its_prefetch(
    broker, wait_until, wait_until_empty
):
    calls, is_down = [], True

    async def insert_rows(messages):
        calls.append(len(messages))
        if is_down:
            raise ConnectionError

    broker.producer("q").send_batch(range(300))
    breaker = CircuitBreaker(min_calls=4, reset_timeout=0.5)
    consumer = broker.consumer("q", circuit_breaker=breaker, retry=Retry(2, delay=0.2))
    consumer.start_batches(insert_rows, size=100, wait=0.2)
    wait_until(lambda: calls.count(1) > 4 and broker.stats("q").in_flight <= 2)
    is_down = False
    wait_until_empty(broker, "q")


@pytest.mark.parametrize(
    "options", [{"failure_ratio": 0}, {"failure_ratio": 2}, {"min_calls": 0}, {"reset_timeout": 0}]
)
def test_an_invalid_breaker_option_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        CircuitBreaker(**options)


@pytest.mark.parametrize(
    "options",
    [{"circuit_breaker": True}, {"circuit_breaker": CircuitBreaker(), "delivery": "at_most_once"}],
)
def test_an_unusable_breaker_is_refused(broker, options):
    with pytest.raises(ConfigError, match="circuit_breaker"):
        broker.consumer("q", **options)


def raise_defer(message):
    raise mqkit.Defer(timedelta(minutes=1))


def raise_defer_in_group(message):
    raise ExceptionGroup("", [mqkit.Defer(1), mqkit.Defer(60)])


@pytest.mark.parametrize("defer", [raise_defer, raise_defer_in_group, lambda m: m.defer(60)])
@pytest.mark.parametrize(("on_expired", "reasons"), [("dead_letter", ["expired"]), ("discard", [])])
def test_a_deferred_message_spends_no_attempts_and_still_expires(
    mqkit_broker, defer, on_expired, reasons
):
    app, attempts, queue = mqkit.App(), [], mqkit.Queue("q", dedupe=True, results=True)

    @app.handler(queue, retry=NO_RETRY, on_expired=on_expired)
    def handle_message(message):
        attempts.append(message.attempt)
        defer(message)

    receipt = mqkit_broker.producer(queue).send(1, ttl=590)
    mqkit_broker.drain(app)

    assert attempts == [1] * 10
    assert [entry.reason for entry in mqkit_broker.dead(queue)] == reasons
    assert mqkit_broker.stats(queue) == mqkit.Stats(0, 0, 0, len(reasons))
    with pytest.raises(mqkit.TaskFailed, match="expired"):
        receipt.result(0)


@pytest.mark.parametrize(
    "error", [mqkit.Defer(None), ExceptionGroup("", [mqkit.Defer(1), OSError()])]
)
def test_an_invalid_defer_or_one_beside_an_error_is_a_failure(mqkit_broker, error):
    def raise_error(message):
        raise error

    drain_queue(mqkit_broker, raise_error, [1], retry=Retry(attempts=2))
    assert [(entry.reason, entry.attempts) for entry in mqkit_broker.dead("q")] == [("failed", 2)]


@pytest.mark.parametrize("base", [mqkit.Defer, mqkit.RetryLater, mqkit.Reject])
def test_a_subclass_that_skips_the_constructor_affects_only_its_message(mqkit_broker, base):
    class Throttled(base):
        def __init__(self):
            pass

    def raise_error(message):
        raise Throttled

    drain_queue(mqkit_broker, raise_error, [1])
    assert list_dead_payloads(mqkit_broker) == [1]


@pytest.mark.parametrize("error_type", [mqkit.Defer, mqkit.RetryLater])
def test_a_delay_past_the_ttl_blocks_the_key_only_until_the_ttl_ends(mqkit_broker, error_type):
    app, handled, queue = mqkit.App(), [], mqkit.Queue("q", ordered=True)

    @app.handler(queue)
    def handle_message(message):
        handled.append(message.payload)
        if message.payload == "first":
            raise error_type(3600)

    mqkit_broker.producer(queue).send("first", key="k", ttl=600)
    mqkit_broker.producer(queue).send("second", key="k")
    mqkit_broker.drain(app, advance=601)
    assert handled == ["first", "second"]
    assert [entry.reason for entry in mqkit_broker.dead(queue)] == ["expired"]


@pytest.mark.parametrize("prefetch", [None, 100])
def test_a_new_key_closes_a_breaker_that_bad_ordered_messages_have_opened(
    broker, wait_until, caplog, prefetch
):
    queue, handled = mqkit.Queue("q", ordered=True), []
    producer, breaker = broker.producer(queue), CircuitBreaker(min_calls=4, reset_timeout=0.01)
    producer.send_batch(mqkit.Outgoing(0, key=f"bad{number}") for number in range(40))
    retry = Retry(1000, delays=[0.01])
    consumer = broker.consumer(queue, circuit_breaker=breaker, retry=retry, prefetch=prefetch)
    consumer.start(lambda message: handled.append(1 / message.payload))
    wait_until(lambda: "has opened" in caplog.text and not broker.stats(queue).ready)

    producer.send_batch(mqkit.Outgoing(1, key=f"good{number}") for number in range(50))
    wait_until(lambda: len(handled) == 50)
