"""Pulling, batch handlers, apps, middleware, graceful stop and at-most-once delivery."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import mqkit

from .broker_harness import NO_RETRY, make_fast_retry
from .models import Order, Refund
from .recorder import Recorder, raise_error, raise_on_first_attempt
from .waiting import TEST_TIMEOUT, wait_until


def receive_exactly(consumer, count):
    messages = []
    while len(messages) < count:
        remaining_count = count - len(messages)
        received = consumer.receive(max_messages=remaining_count, timeout=TEST_TIMEOUT)
        assert 0 < len(received) <= remaining_count
        messages += received
    return messages


@pytest.mark.proves(2, "pull")
def test_pulled_messages_are_settled_individually_and_the_first_outcome_is_final(harness):
    queue = harness.create_queue()
    with harness.broker.consumer(queue) as consumer:
        assert consumer.receive(timeout=0.2) == []
        harness.send_batch(queue, ["ack", "retry", "dead letter"])
        messages = {message.payload: message for message in receive_exactly(consumer, 3)}

        retried_at = time.time()
        messages["retry"].retry(delay=1)
        messages["retry"].ack()
        messages["ack"].ack()
        messages["ack"].dead_letter("too late")
        messages["dead letter"].dead_letter("rejected")
        messages["dead letter"].retry(delay=0)

        [retried] = receive_exactly(consumer, 1)
        assert time.time() >= retried_at + 1
        assert (retried.payload, retried.attempt) == ("retry", 2)
        retried.ack()

    assert [
        (entry.message.payload, entry.reason) for entry in harness.wait_for_dead_letters(queue, 1)
    ] == [("dead letter", "rejected")]
    harness.assert_drained(queue)


@pytest.mark.proves(2, "pull")
def test_unsettled_pulled_messages_are_redelivered_to_the_next_consumer(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(5))

    with harness.broker.consumer(queue, lease=harness.lease) as consumer:
        assert next(iter(consumer)).payload in range(5)

    recorder = harness.start_consumer(queue, retry=NO_RETRY)
    assert sorted(recorder.wait_for_successes(5)) == list(range(5))
    assert {run.attempt for run in recorder.runs} == {1}


@pytest.mark.proves("pull", "threads and fork")
def test_threads_share_one_pulling_consumer(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(80))

    def pull_payloads(_):
        payloads = []
        for _ in range(10):
            [message] = receive_exactly(consumer, 1)
            payloads.append(message.payload)
            message.ack()
        return payloads

    with harness.broker.consumer(queue) as consumer, ThreadPoolExecutor(8) as executor:
        pulled = [
            payload for payloads in executor.map(pull_payloads, range(8)) for payload in payloads
        ]

    assert sorted(pulled) == list(range(80))
    harness.wait_for_stats(queue, ready=0, in_flight=0)


@pytest.mark.proves("threads and fork")
def test_run_blocks_until_stopped_and_uses_exactly_its_concurrency(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(24))
    barrier = threading.Barrier(4, timeout=TEST_TIMEOUT)
    slots = threading.Semaphore(4)

    def handle_message(message):
        assert slots.acquire(blocking=False)
        barrier.wait()
        slots.release()

    recorder = Recorder(handle_message)
    consumer = harness.create_consumer(queue, concurrency=4, retry=NO_RETRY)
    run_thread = threading.Thread(target=consumer.run, args=[recorder.handle_message], daemon=True)
    run_thread.start()

    assert sorted(recorder.wait_for_successes(24)) == list(range(24))
    assert run_thread.is_alive()
    consumer.stop(grace=TEST_TIMEOUT)
    wait_until(lambda: not run_thread.is_alive(), "run() did not return after stop()")


@pytest.mark.proves(2, "batch handlers")
def test_one_failed_message_does_not_fail_the_rest_of_its_batch(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(30))
    sizes, done = [], []

    def handle_message(messages):
        sizes.append(len(messages))
        for message in messages:
            if message.payload == 7:
                message.dead_letter("bad payload")
            elif message.payload == 8 and message.attempt == 1:
                message.retry(delay=0.1)
            else:
                done.append((message.payload, message.attempt))

    consumer = harness.create_consumer(queue)
    consumer.start_batches(handle_message, size=8, wait=0.5)
    wait_until(lambda: len(done) >= 29)
    consumer.stop(grace=TEST_TIMEOUT)

    assert sorted(done) == [
        (number, 2 if number == 8 else 1) for number in range(30) if number != 7
    ]
    assert 1 < max(sizes) <= 8
    assert [
        (entry.message.payload, entry.reason) for entry in harness.wait_for_dead_letters(queue, 1)
    ] == [(7, "bad payload")]
    harness.wait_for_stats(queue, ready=0, in_flight=0, delayed=0)


@pytest.mark.proves(2, "batch handlers")
def test_a_batch_handler_that_raises_retries_only_its_unsettled_messages(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(10))
    runs = []

    def handle_message(messages):
        runs.extend((message.payload, message.attempt) for message in messages)
        for message in messages:
            if message.payload % 2 == 0 or message.attempt == 2:
                message.ack()
        raise ValueError("boom")

    consumer = harness.create_consumer(queue, retry=make_fast_retry(3))
    consumer.start_batches(handle_message, size=10, wait=0.2)
    wait_until(lambda: sum(attempt == 2 for _, attempt in runs) >= 5)
    consumer.stop(grace=TEST_TIMEOUT)

    assert sorted(run for run in runs if run[0] % 2 == 0) == [(n, 1) for n in range(0, 10, 2)]
    assert sorted(run for run in runs if run[1] > 1) == [(n, 2) for n in range(1, 10, 2)]
    harness.wait_for_stats(queue, ready=0, in_flight=0, delayed=0, dead=0)


@pytest.mark.proves(4, "batch handlers")
@pytest.mark.parametrize("ordered", [False, True])
def test_a_failed_batch_is_split_so_that_only_its_bad_message_spends_attempts(harness, ordered):
    queue = harness.create_queue(ordered=ordered)
    harness.send_batch(queue, [mqkit.Outgoing(number, key=f"k{number}") for number in range(30)])
    handled = set()

    def insert_rows(messages):
        if any(message.payload == 7 for message in messages):
            raise ValueError("bad row")
        handled.update((message.payload, message.attempt) for message in messages)

    consumer = harness.create_consumer(queue, retry=make_fast_retry(2))
    consumer.start_batches(insert_rows, size=30, wait=0.2)
    wait_until(lambda: len(handled) >= 29)

    [dead_letter] = harness.wait_for_dead_letters(queue, 1)
    assert (dead_letter.message.payload, dead_letter.attempts) == (7, 2)
    assert handled == {(number, 1) for number in range(30) if number != 7}


@pytest.mark.proves("apps and middleware")
def test_an_app_dispatches_on_payload_type_within_each_group(harness):
    topic = harness.create_topic(Order | Refund, groups=["billing", "audit"])
    app = mqkit.App()
    calls = []

    @app.handler(topic, group="billing")
    def handle_order(message: mqkit.Message[Order]):
        calls.append(("charge", message.payload.order_id))

    @app.handler(topic, group="billing")
    def handle_refund(message: mqkit.Message[Refund]):
        calls.append(("refund", message.payload.order_id))

    @app.handler(topic, group="audit", retry=make_fast_retry(2))
    def audit_event(message: mqkit.Message[Order | Refund]):
        raise_on_first_attempt(message)
        calls.append(("audit", message.payload.order_id))

    harness.send_batch(topic, [Order("A", 1), Refund("B")])
    app_workers = app.start(harness.broker)
    try:
        wait_until(lambda: len(calls) >= 4)
    finally:
        app_workers.stop(grace=TEST_TIMEOUT)

    assert sorted(calls) == [("audit", "A"), ("audit", "B"), ("charge", "A"), ("refund", "B")]
    harness.wait_for_stats(topic, "billing", ready=0, in_flight=0)


@pytest.mark.proves("apps and middleware")
def test_middleware_wraps_every_attempt_with_the_first_outermost(harness):
    queue = harness.create_queue()
    events = []

    def make_middleware(name):
        def wrap_handler(handler):
            def call_handler(message):
                events.append(f"{name} in")
                try:
                    return handler(message)
                finally:
                    events.append(f"{name} out")

            return call_handler

        return wrap_handler

    harness.send_batch(queue, ["job"])
    recorder = harness.start_consumer(
        queue,
        raise_on_first_attempt,
        retry=make_fast_retry(2),
        middleware=[make_middleware("a"), make_middleware("b")],
    )
    recorder.wait_for_successes()
    harness.stop_consumers(recorder)

    assert events == ["a in", "b in", "b out", "a out"] * 2


@pytest.mark.proves(2, "graceful stop")
def test_stop_finishes_the_running_message_and_releases_the_rest_without_an_attempt(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(50))

    def finish_after_cancellation(message):
        wait_until(lambda: message.cancelled)
        time.sleep(0.5)

    first = harness.start_consumer(
        queue, finish_after_cancellation, retry=NO_RETRY, concurrency=1, prefetch=20
    )
    first.wait_for_runs()
    harness.stop_consumers(first)
    assert len(first.succeeded_messages) == len(first.runs) == 1

    second = harness.start_consumer(queue, retry=NO_RETRY)
    assert sorted(first.succeeded_payloads + second.wait_for_successes(49)) == list(range(50))
    assert {run.attempt for run in second.runs} == {1}
    assert harness.wait_for_dead_letters(queue) == []


@pytest.mark.proves(2, "graceful stop")
def test_stop_does_not_wait_for_a_stuck_handler_and_its_message_is_redelivered(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, ["job"])
    gate = harness.create_gate()
    stuck = harness.start_consumer(
        queue, lambda message: gate.wait(TEST_TIMEOUT), retry=NO_RETRY, lease=harness.lease
    )
    stuck.wait_for_runs()

    harness.stop_consumers(stuck, grace=0.5)

    assert stuck.succeeded_messages == []
    assert stuck.runs[0].message.cancelled
    successor = harness.start_consumer(queue, retry=NO_RETRY)
    successor.wait_for_successes()
    assert successor.get_attempts("job") == [1]


@pytest.mark.proves("at most once")
def test_at_most_once_never_runs_a_failed_message_again(harness):
    if harness.limits.duplicates:
        harness.report_narrowed("needs dedupe, since the broker may duplicate")
        with pytest.raises(mqkit.ConfigError, match="dedupe"):
            harness.start_consumer(mqkit.Queue("jobs", partitions=2), delivery="at_most_once")
    queue = harness.create_queue(dedupe=harness.limits.duplicates)
    harness.send_batch(queue, range(10))

    failing = harness.start_consumer(queue, raise_error, delivery="at_most_once")
    failing.wait_for_runs(10)
    harness.stop_consumers(failing)

    assert sorted(failing.started_payloads) == list(range(10))
    harness.assert_drained(queue)
