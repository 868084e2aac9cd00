"""Retry schedules, attempt counts and delayed sends."""

import time
from datetime import UTC, datetime, timedelta
from importlib.metadata import entry_points
from itertools import pairwise

import pytest

import mqkit
from mqkit.adapter import URL, Place

from .broker_harness import NO_RETRY, make_fast_retry
from .recorder import raise_error, raise_on_first_attempt
from .waiting import stays_true, wait_until

pytestmark = pytest.mark.proves(3)


def compute_intervals(runs):
    return [later.timestamp - earlier.timestamp for earlier, later in pairwise(runs)]


@pytest.mark.proves(2, 4)
def test_retries_follow_the_schedule_and_end_without_blocking_other_messages(harness):
    queue = harness.create_queue()
    delays = [0.2, 1.3, 2.5]

    def handle_message(message):
        if message.payload == "bad":
            raise_error(message)

    recorder = harness.start_consumer(
        queue, handle_message, retry=mqkit.Retry(delays=delays), concurrency=1
    )
    harness.send_batch(queue, ["bad"])
    recorder.wait_for_runs(2)
    harness.send_batch(queue, ["good"])
    recorder.wait_for_runs(5)

    [dead_letter] = harness.wait_for_dead_letters(queue, 1)
    assert (dead_letter.reason, dead_letter.attempts) == ("failed", 4)
    assert recorder.get_attempts("bad") == [1, 2, 3, 4]
    for interval, delay in zip(compute_intervals(recorder.get_runs("bad")), delays, strict=True):
        assert interval >= delay
    assert recorder.wait_for_successes() == ["good"]


@pytest.mark.proves(2)
def test_by_default_a_failure_is_retried_after_a_delay(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, ["job"])

    recorder = harness.start_consumer(queue, raise_on_first_attempt)

    assert recorder.wait_for_successes() == ["job"]
    assert recorder.get_attempts("job") == [1, 2]
    assert compute_intervals(recorder.runs)[0] > 0.1


@pytest.mark.proves(2, "dead letters")
def test_a_message_is_kept_until_its_retry_and_dead_letter_copies_are_confirmed(
    harness, monkeypatch
):
    adapter = entry_points(group="mqkit.adapters")[URL.parse(harness.url).scheme].load()
    original_put = adapter.put
    pending_failures = [Place.RETRY, Place.DEAD] * 2

    def put_or_fail(self, inlet, place, records):
        if place in pending_failures:
            pending_failures.remove(place)
            raise mqkit.Unavailable("injected failure")
        return original_put(self, inlet, place, records)

    monkeypatch.setattr(adapter, "put", put_or_fail)
    queue = harness.create_queue()
    [receipt] = harness.send_batch(queue, ["job"])

    failing = harness.start_consumer(queue, raise_error, retry=make_fast_retry(2))

    assert [dead_letter.id for dead_letter in harness.wait_for_dead_letters(queue, 1)] == [
        receipt.id
    ]
    assert failing.get_attempts("job") == [1, 2]
    assert pending_failures == []


@pytest.mark.proves("topics")
def test_a_retry_reaches_only_the_group_that_failed(harness):
    topic = harness.create_topic(groups=["healthy", "flaky"])
    healthy = harness.start_consumer(topic, group="healthy")
    flaky = harness.start_consumer(
        topic, raise_on_first_attempt, group="flaky", retry=mqkit.Retry(delays=[1])
    )

    harness.send_batch(topic, ["event"])
    flaky.wait_for_successes()
    harness.send_batch(topic, ["later"])

    assert sorted(healthy.wait_for_successes(2)) == ["event", "later"]
    assert flaky.wait_for_successes(2) == ["event", "later"]
    assert healthy.get_attempts("event") == [1]
    assert flaky.get_attempts("event") == [1, 2]


@pytest.mark.proves(4, "graceful stop")
def test_attempts_are_counted_across_consumer_restarts(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, ["job"])
    retry = mqkit.Retry(delays=[1.5, 1.5])
    runs = []

    while len(runs) < 3:
        recorder = harness.start_consumer(
            queue, raise_error, retry=retry, broker=harness.connect_broker()
        )
        recorder.wait_for_runs()
        harness.stop_consumers(recorder)
        runs += recorder.runs

    assert [run.attempt for run in runs] == [1, 2, 3]
    assert min(compute_intervals(runs)) >= 1.5
    assert [dead_letter.attempts for dead_letter in harness.wait_for_dead_letters(queue, 1)] == [3]


def test_the_exception_type_and_the_retry_policy_decide_the_outcome(harness):
    queue = harness.create_queue()
    errors = {
        "later": mqkit.RetryLater(timedelta(seconds=1.2)),
        "reject": mqkit.Reject("no such account"),
        "not retryable": KeyError("sku"),
        "much later": mqkit.RetryLater(20 * 60),
    }

    def handle_message(message):
        if message.attempt == 1:
            raise errors[message.payload]

    harness.send_batch(queue, list(errors))
    recorder = harness.start_consumer(
        queue, handle_message, retry=mqkit.Retry(delay=0.1, not_on=(KeyError,))
    )

    assert recorder.wait_for_successes() == ["later"]
    assert compute_intervals(recorder.get_runs("later"))[0] >= 1.2
    dead_letters = harness.wait_for_dead_letters(queue, 2)
    assert {entry.message.payload: (entry.reason, entry.attempts) for entry in dead_letters} == {
        "reject": ("no such account", 1),
        "not retryable": ("failed", 1),
    }
    recorder.wait_for_runs(5)
    assert stays_true(lambda: len(recorder.runs) == 5)


@pytest.mark.proves(2, 5)
def test_an_in_place_retry_keeps_its_lease_while_it_waits(harness):
    queue = harness.create_queue()
    retry = mqkit.Retry(delays=[harness.lease + 1], in_place=True)
    harness.send_batch(queue, ["job"])

    recorder = harness.start_consumer(
        queue, raise_on_first_attempt, retry=retry, lease=harness.lease
    )

    recorder.wait_for_successes()
    assert recorder.get_attempts("job") == [1, 2]
    assert compute_intervals(recorder.runs)[0] >= harness.lease + 1


def test_a_delay_is_never_early_and_a_long_delay_does_not_block_a_short_one(harness):
    queue = harness.create_queue()
    recorder = harness.start_consumer(queue, retry=make_fast_retry(1))
    producer = harness.create_producer(queue)

    start_time = time.time()
    producer.send("next month", key="k", delay=timedelta(days=30))
    producer.send("in ten minutes", key="k", delay=600)
    producer.send("at", key="k", at=datetime.fromtimestamp(start_time + 4.5, UTC))
    producer.send("soon", key="k", delay=1)
    producer.send("overdue", key="k", at=datetime(2020, 1, 1, tzinfo=UTC))

    assert sorted(recorder.wait_for_successes(3)) == ["at", "overdue", "soon"]
    assert recorder.get_runs("soon")[0].timestamp >= start_time + 1
    assert recorder.get_runs("at")[0].timestamp >= start_time + 4.5
    assert [run.attempt for run in recorder.runs] == [1, 1, 1]


@pytest.mark.proves(9)
def test_many_delayed_messages_stay_in_the_broker_and_do_not_block_others(harness):
    queue = harness.create_queue()
    count = harness.scale_count(2000) // 2
    harness.send_batch(
        queue, [mqkit.Outgoing(number, key="k", delay=3600) for number in range(count)]
    )
    harness.send_batch(queue, [mqkit.Outgoing("now", key="k")])

    recorder = harness.start_consumer(queue, prefetch=50)

    wait_until(
        lambda: recorder.succeeded_messages, "the delayed messages blocked a message that was due"
    )
    harness.wait_for_stats(queue, ready=0, in_flight=0, delayed=count)
    assert recorder.started_payloads == ["now"]


@pytest.mark.parametrize("ordered", [False, True])
def test_a_deferred_message_waits_and_spends_no_attempt(harness, ordered):
    queue = harness.create_queue(ordered=ordered)
    harness.send_batch(queue, [mqkit.Outgoing("job", key="k")])
    delays = [1.2, 0.1]

    def defer_twice(message):
        if delays:
            raise mqkit.Defer(delays.pop())

    recorder = harness.start_consumer(queue, defer_twice, retry=NO_RETRY)

    assert recorder.wait_for_successes() == ["job"]
    assert recorder.get_attempts("job") == [1, 1, 1]
    first_interval, second_interval = compute_intervals(recorder.runs)
    assert first_interval >= 0.1 and second_interval >= 1.2


@pytest.mark.proves("expiry")
def test_an_expired_message_can_be_discarded(harness):
    queue = harness.create_queue(ordered=True)
    expiring = mqkit.Outgoing("expired", key="k", ttl=0.001)
    harness.send_batch(queue, [expiring, mqkit.Outgoing("next", key="k")])
    time.sleep(0.01)

    recorder = harness.start_consumer(queue, on_expired="discard")

    assert recorder.wait_for_successes() == ["next"]
    harness.stop_consumers(recorder)
    assert harness.wait_for_dead_letters(queue) == []
    harness.wait_for_stats(queue, ready=0, in_flight=0, delayed=0)
