"""Prefetch limits, `max_depth`, rate limits, pausing and priorities."""

import time

import pytest

import mqkit

from .broker_harness import make_fast_retry
from .recorder import Recorder, raise_error
from .waiting import stays_true, wait_until


def assert_in_flight_at_most(harness, queue, total_count, limit):
    """Assert that a blocked consumer holds at most `limit` of the `total_count` messages."""
    if harness.limits.counts_ready:

        def count_in_flight():
            stats = harness.broker.stats(queue)
            return total_count - stats.ready if stats.in_flight is None else stats.in_flight

        assert stays_true(lambda: count_in_flight() <= limit), (
            f"the consumer holds {count_in_flight()} messages"
        )
    else:
        harness.start_consumer(queue).wait_for_successes(total_count - limit)


@pytest.mark.proves(9, "backpressure")
def test_by_default_a_blocked_consumer_prefetches_a_small_part_of_a_backlog(harness):
    queue = harness.create_queue()
    total_count = harness.scale_count(3000)
    harness.send_batch(queue, range(total_count))
    gate = harness.create_gate()

    harness.start_consumer(queue, lambda message: gate.wait(), concurrency=1).wait_for_runs()

    assert_in_flight_at_most(harness, queue, total_count, total_count // 5)


@pytest.mark.proves(9, "backpressure")
def test_prefetch_is_bounded_in_bytes(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, ["x" * 20_000] * 100)
    gate = harness.create_gate()

    blocked = harness.start_consumer(
        queue, lambda message: gate.wait(), concurrency=1, prefetch_bytes=50_000
    )
    blocked.wait_for_runs()

    # The consumer cannot estimate message sizes until its first receive returns.
    assert_in_flight_at_most(harness, queue, 100, 40)


@pytest.mark.proves("backpressure")
def test_slow_jobs_are_rebalanced_to_a_new_worker(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, [mqkit.Outgoing(number, key=str(number)) for number in range(200)])
    gate = harness.create_gate()
    slow = harness.start_consumer(queue, lambda message: gate.wait(0.5), concurrency=1)
    slow.wait_for_successes()

    new_worker = harness.start_consumer(queue, broker=harness.connect_broker())

    new_worker.wait_for_successes(50)
    gate.set()
    wait_until(lambda: len({*slow.succeeded_payloads, *new_worker.succeeded_payloads}) == 200)
    assert sorted(slow.started_payloads + new_worker.started_payloads) == list(range(200))


@pytest.mark.proves(10, "backpressure")
def test_max_depth_refuses_sends_but_not_retries_or_dead_letters(harness):
    queue = harness.create_queue(max_depth=5)
    if not harness.limits.counts_ready:
        harness.report_narrowed("no max_depth, since the broker does not tell its depth")
        with pytest.raises(mqkit.ConfigError, match="max_depth"):
            harness.create_producer(queue).send("job")
        return
    producer = harness.create_producer(queue)

    def try_send():
        try:
            return producer.send("job")
        except mqkit.QueueFull:
            return None

    assert [bool(try_send()) for _ in range(7)] == [True] * 5 + [False] * 2
    harness.send_batch(mqkit.Queue("jobs", partitions=2), ["from a producer with no limit"] * 3)

    harness.start_consumer(queue, raise_error, retry=make_fast_retry(2)).wait_for_runs(16)
    assert len(harness.wait_for_dead_letters(queue, 8)) == 8
    wait_until(try_send, "the queue stayed full after it was drained")


@pytest.mark.proves("backpressure")
def test_rate_limit_applies_across_all_worker_threads(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(30))
    start_time = time.time()

    recorder = harness.start_consumer(queue, rate_limit=10, concurrency=4)

    assert sorted(recorder.wait_for_successes(30)) == list(range(30))
    # The rate limit allows an initial burst of 10 messages.
    assert max(run.timestamp for run in recorder.runs) - start_time >= 1.9


@pytest.mark.proves(5, "backpressure")
def test_a_paused_consumer_starts_nothing_until_it_is_resumed(harness):
    queue = harness.create_queue()
    recorder = Recorder()
    consumer = harness.create_consumer(queue, lease=harness.lease, retry=make_fast_retry(1))
    consumer.start(recorder.handle_message)
    harness.send_batch(queue, [0])
    recorder.wait_for_successes()

    consumer.pause()
    harness.send_batch(queue, range(1, 10))
    assert stays_true(lambda: recorder.started_payloads == [0], harness.lease + 1)
    consumer.resume()

    assert sorted(recorder.wait_for_successes(10)) == list(range(10))
    assert {run.attempt for run in recorder.runs} == {1}


@pytest.mark.proves("priorities")
def test_high_priority_messages_run_before_a_low_priority_backlog(harness):
    queue = harness.create_queue(priorities=2)
    backlog_count = harness.scale_count(10_000)
    harness.send_batch(queue, ["low"] * backlog_count)
    harness.send_batch(queue, [mqkit.Outgoing("high", priority=1)] * 5)

    recorder = harness.start_consumer(queue, lambda message: time.sleep(0.05), concurrency=1)

    wait_until(lambda: recorder.succeeded_payloads.count("high") == 5)
    assert recorder.succeeded_payloads.count("low") < backlog_count / 2


@pytest.mark.proves("priorities")
def test_low_priorities_are_not_starved_and_their_dead_letters_are_listed(harness):
    queue = harness.create_queue(priorities=2)
    harness.send_batch(queue, [mqkit.Outgoing("high", priority=1)] * 400)
    harness.send_batch(queue, ["low", "bad low", mqkit.Outgoing("bad high", priority=1)])
    low_priority_handled = harness.create_gate()

    def handle_message(message):
        if message.payload == "low":
            low_priority_handled.set()
        elif message.payload == "high":
            low_priority_handled.wait(0.05)
        else:
            raise mqkit.Reject("bad")

    payloads = harness.start_consumer(queue, handle_message, concurrency=1).wait_for_successes(401)

    assert payloads.index("low") < 300
    dead_letters = harness.wait_for_dead_letters(queue, 2)
    assert sorted(entry.message.payload for entry in dead_letters) == ["bad high", "bad low"]
