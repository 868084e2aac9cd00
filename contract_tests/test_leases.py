"""Lease extension, handler timeouts, and workers that are killed or suspended."""

import signal
import time

import pytest

import mqkit

from .broker_harness import NO_RETRY, make_fast_retry
from .waiting import TEST_TIMEOUT, stays_true, wait_until
from .worker_processes import make_job


@pytest.mark.proves(5)
def test_running_and_buffered_messages_have_their_leases_extended_and_run_once(harness):
    queue = harness.create_queue()
    gate = harness.create_gate()
    cancelled = []

    def handle_message(message):
        gate.wait()
        cancelled.append(message.cancelled)

    options = {"lease": harness.lease, "concurrency": 1, "prefetch": 4, "retry": NO_RETRY}
    harness.send_batch(queue, [mqkit.Outgoing(number, key=str(number)) for number in range(6)])
    first = harness.start_consumer(queue, handle_message, **options)
    first.wait_for_runs()
    second = harness.start_consumer(
        queue, handle_message, broker=harness.connect_broker(), **options
    )
    time.sleep(2.5 * harness.lease)
    gate.set()

    wait_until(lambda: len({*first.succeeded_payloads, *second.succeeded_payloads}) == 6)
    harness.stop_consumers(first, second)
    assert sorted(first.started_payloads + second.started_payloads) == list(range(6))
    assert not any(cancelled)
    harness.assert_drained(queue)


@pytest.mark.proves(5)
def test_an_idle_consumer_logs_no_errors_and_still_receives(harness, caplog):
    queue = harness.create_queue()
    recorder = harness.start_consumer(queue, lease=harness.lease)

    time.sleep(harness.lease + 1)
    harness.send_batch(queue, ["after idling"])

    assert recorder.wait_for_successes() == ["after idling"]
    assert [
        record.getMessage() for record in caplog.records if record.name.startswith("mqkit")
    ] == []


@pytest.mark.proves(4, 5)
def test_exceeding_max_runtime_dead_letters_the_message_and_the_consumer_continues(harness):
    queue = harness.create_queue()
    gate = harness.create_gate()

    def handle_message(message):
        if message.payload == "hang":
            gate.wait()

    harness.send_batch(queue, ["hang", "a", "b"])
    recorder = harness.start_consumer(
        queue, handle_message, max_runtime=2, retry=make_fast_retry(2), concurrency=1
    )

    [dead_letter] = harness.wait_for_dead_letters(queue, 1)
    assert (dead_letter.message.payload, dead_letter.reason, dead_letter.attempts) == (
        "hang",
        "timeout",
        2,
    )
    assert recorder.get_attempts("hang") == [1]  # A second run would overlap the first.
    assert all(run.message.cancelled for run in recorder.get_runs("hang"))
    assert sorted(recorder.wait_for_successes(2)) == ["a", "b"]
    gate.set()
    harness.send_batch(queue, ["after"])
    wait_until(lambda: "after" in recorder.succeeded_payloads)
    assert len(harness.wait_for_dead_letters(queue)) == 1


@pytest.mark.processes
@pytest.mark.proves(2)
def test_a_killed_workers_message_is_redelivered_although_later_ones_finished(harness, workers):
    queue = harness.create_queue()
    jobs = [make_job(0, "hang"), *map(make_job, range(1, 10))]
    harness.send_batch(queue, [mqkit.Outgoing(payload, key="k") for payload in jobs])
    worker = workers.start_consumer(queue, concurrency=4)
    workers.wait_for_events("start", count=10)
    workers.wait_for_events("done", count=9)

    worker.kill()

    successor = harness.start_consumer(queue, lease=harness.lease)
    wait_until(lambda: jobs[0] in successor.succeeded_payloads, "the unfinished message was lost")


@pytest.mark.processes
@pytest.mark.proves(3)
def test_retries_and_delays_survive_a_kill_and_are_not_early(harness, workers):
    queue = harness.create_queue()
    worker = workers.start_consumer(queue, retry={"delays": [8]}, concurrency=1, prefetch=1)
    workers.wait_for_events("ready")
    sent_at = time.time()
    harness.send_batch(
        queue, [mqkit.Outgoing(make_job("delayed"), delay=8), make_job("retried", "fail once")]
    )
    failed_at = workers.wait_for_events("start", "retried")[0].timestamp
    # With prefetch=1, the worker receives the next message only after the retry is stored.
    harness.send_batch(queue, [make_job("next")])
    workers.wait_for_events("done", "next")
    harness.wait_for_stats(queue, ready=0, in_flight=0)  # An unconfirmed ack allows a redelivery.

    worker.kill()
    workers.start_consumer(queue)

    retried = workers.wait_for_events("done", "retried")[0]
    assert retried.attempt == 2
    assert retried.timestamp >= failed_at + 8
    assert workers.wait_for_events("done", "delayed")[0].timestamp >= sent_at + 8


@pytest.mark.processes
@pytest.mark.proves(4)
def test_only_the_message_that_crashes_its_worker_is_dead_lettered(harness, workers):
    queue = harness.create_queue()
    jobs = [make_job(0), make_job("poison", "crash"), *map(make_job, range(1, 8))]
    harness.send_batch(queue, [mqkit.Outgoing(payload, key="k") for payload in jobs])
    options = {"retry": {"attempts": 3, "delay": 0.1}, "concurrency": 2, "prefetch": 16}

    for _ in range(3):
        assert workers.start_consumer(queue, **options).wait(TEST_TIMEOUT) == 1
    last_worker = workers.start_consumer(queue, **options)

    wait_until(lambda: last_worker.poll() is not None or harness.wait_for_dead_letters(queue))
    assert len(workers.list_events("start", "poison")) == 3
    wait_until(lambda: {event.name for event in workers.list_events("done")} == set(range(8)))
    [dead_letter] = harness.wait_for_dead_letters(queue)
    assert (dead_letter.message.payload["name"], dead_letter.reason) == ("poison", "crashed")
    assert {event.attempt for event in workers.list_events("done")} == {1}


@pytest.mark.processes
@pytest.mark.proves(5)
def test_a_worker_suspended_past_its_lease_starts_and_settles_no_stale_message(harness, workers):
    queue = harness.create_queue()
    jobs = [make_job(number, "reject when cancelled") for number in range(4)]
    harness.send_batch(queue, [mqkit.Outgoing(payload, key="k") for payload in jobs])
    worker = workers.start_consumer(queue, concurrency=1, prefetch=8)
    [first] = workers.wait_for_events("start")

    worker.send_signal(signal.SIGSTOP)
    successor = harness.start_consumer(queue, lease=harness.lease)
    successor.wait_for_successes(4)
    harness.stop_consumers(successor)
    worker.send_signal(signal.SIGCONT)

    workers.wait_for_events("cancelled")
    harness.send_batch(queue, [make_job("after")])
    workers.wait_for_events("done", "after")
    assert [event.name for event in workers.list_events("start")] == [first.name, "after"]
    assert harness.wait_for_dead_letters(queue) == []


@pytest.mark.processes
@pytest.mark.proves("at most once")
def test_at_most_once_does_not_rerun_a_message_that_a_killed_worker_started(harness, workers):
    queue = harness.create_queue(dedupe=harness.limits.duplicates)
    harness.send_batch(queue, [make_job("poison", "crash")])

    assert workers.start_consumer(queue, delivery="at_most_once").wait(TEST_TIMEOUT) == 1

    successor = harness.start_consumer(queue, delivery="at_most_once", lease=harness.lease)
    harness.send_batch(queue, ["after"])
    successor.wait_for_successes()
    assert stays_true(lambda: successor.started_payloads == ["after"], harness.lease + 1)
