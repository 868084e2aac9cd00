"""Listing, redriving and purging dead letters, and message expiry."""

import time
from datetime import UTC, datetime, timedelta

import pytest

import mqkit

from .broker_harness import NO_RETRY, make_fast_retry
from .recorder import raise_error
from .waiting import stays_true, wait_until

pytestmark = pytest.mark.proves("dead letters")


def dead_letter_messages(harness, destination, count, group=None):
    """Fail the next `count` messages, stop the consumer, and return the group's `DeadLetters`."""
    failing = harness.start_consumer(destination, raise_error, group=group, retry=NO_RETRY)
    failing.wait_for_runs(count)
    harness.stop_consumers(failing)
    return harness.broker.dead_letters(destination, group=group)


@pytest.mark.proves(2)
def test_a_dead_letter_records_the_failure_and_listing_does_not_remove_it(harness):
    queue = harness.create_queue()
    before = datetime.now(UTC) - timedelta(seconds=1)
    [receipt] = harness.send_batch(
        queue, [mqkit.Outgoing({"n": 1}, key="k", headers={"tenant": "acme"})]
    )
    failing = harness.start_consumer(queue, raise_error, retry=make_fast_retry(2))
    failing.wait_for_runs(2)
    harness.stop_consumers(failing)

    [dead_letter] = harness.wait_for_dead_letters(queue, 1)

    assert (dead_letter.id, dead_letter.body) == (receipt.id, failing.runs[0].message.body)
    assert (dead_letter.reason, dead_letter.error, dead_letter.attempts) == (
        "failed",
        "ValueError: boom",
        2,
    )
    assert "in raise_error" in dead_letter.traceback
    assert before <= dead_letter.failed_at <= datetime.now(UTC)
    message = dead_letter.message
    assert (message.payload, message.key, message.headers) == ({"n": 1}, "k", {"tenant": "acme"})
    listed_again = harness.connect_broker().dead_letters(queue).list(limit=5)
    assert [entry.id for entry in listed_again] == [receipt.id]
    harness.assert_drained(queue)


def test_redrive_and_purge_affect_only_the_given_ids(harness):
    queue = harness.create_queue()
    ids = [receipt.id for receipt in harness.send_batch(queue, range(25))]
    dead_letters = dead_letter_messages(harness, queue, 25)
    assert len(harness.wait_for_dead_letters(queue, 25)) == 25
    assert len(dead_letters.list(limit=3)) == 3
    for operation in (dead_letters.redrive, dead_letters.purge):
        with pytest.raises(mqkit.ConfigError):
            operation()

    assert dead_letters.purge(ids=[*ids[10:15], "no-such-id"]) == 5
    assert dead_letters.redrive(ids=ids[20:]) == 5

    assert sorted(entry.id for entry in dead_letters.list(limit=100)) == sorted(
        ids[:10] + ids[15:20]
    )
    assert dead_letters.purge(all=True) == 15
    assert dead_letters.list(limit=100) == []
    assert sorted(harness.start_consumer(queue).wait_for_successes(5)) == [20, 21, 22, 23, 24]
    harness.wait_for_stats(queue, dead=0)


@pytest.mark.proves("topics")
def test_a_redrive_reaches_only_its_group_and_resets_attempts(harness):
    topic = harness.create_topic(groups=["healthy", "flaky"])
    healthy = harness.start_consumer(topic, group="healthy")
    [receipt] = harness.send_batch(topic, ["event"])

    for _ in range(2):
        dead_letters = dead_letter_messages(harness, topic, 1, "flaky")
        entries = harness.wait_for_dead_letters(topic, 1, "flaky")
        assert [entry.attempts for entry in entries] == [1]
        assert dead_letters.redrive(all=True) == 1

    recovered = harness.start_consumer(topic, group="flaky")
    recovered.wait_for_successes()
    assert [(message.id, message.attempt) for message in recovered.succeeded_messages] == [
        (receipt.id, 1)
    ]
    harness.send_batch(topic, ["later"])
    assert sorted(healthy.wait_for_successes(2)) == ["event", "later"]
    assert harness.wait_for_dead_letters(topic, group="healthy") == []


@pytest.mark.proves(6, 7)
def test_a_redriven_message_runs_despite_order_and_dedupe(harness):
    queue = harness.create_queue(ordered=True, dedupe=True)
    harness.send_batch(queue, [mqkit.Outgoing("job", key="k", idempotency_key="once")])
    dead_letters = dead_letter_messages(harness, queue, 1)
    harness.wait_for_dead_letters(queue, 1)

    assert dead_letters.redrive(all=True) == 1

    assert harness.start_consumer(queue).wait_for_successes() == ["job"]


@pytest.mark.proves("expiry")
def test_an_expired_message_is_dead_lettered_unhandled_and_a_redrive_resets_its_ttl(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, [mqkit.Outgoing("stale", ttl=3), mqkit.Outgoing("fresh", ttl=3600)])
    time.sleep(3.1)

    recorder = harness.start_consumer(queue)

    [dead_letter] = harness.wait_for_dead_letters(queue, 1)
    assert (dead_letter.reason, dead_letter.message.payload) == ("expired", "stale")
    assert recorder.wait_for_successes() == ["fresh"]

    def redrive_and_check_handled():
        harness.broker.dead_letters(queue).redrive(ids=[dead_letter.id])
        return not stays_true(lambda: recorder.succeeded_payloads == ["fresh"])

    # Under load, the redriven message may expire again before its handler starts.
    wait_until(redrive_and_check_handled, "the redrive did not reset the TTL")
    assert recorder.succeeded_payloads == ["fresh", "stale"]
