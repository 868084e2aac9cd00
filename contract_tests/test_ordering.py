"""Per-key order through retries, restarts, rebalances and crashes."""

import signal
import time
from collections import defaultdict

import pytest

import mqkit

from .broker_harness import make_fast_retry
from .recorder import raise_error
from .waiting import stays_true, wait_until
from .worker_processes import make_job

pytestmark = pytest.mark.proves(6)


def make_messages(keys, numbers):
    return [mqkit.Outgoing([key, number], key=key) for number in numbers for key in keys]


def group_by_key(pairs):
    numbers = defaultdict(list)
    for key, number in pairs:
        numbers[key].append(number)
    return numbers


def test_the_messages_of_a_key_run_in_order_and_never_concurrently(harness):
    queue = harness.create_queue(ordered=True)
    keys = ["a", "b", "c", "with space", "🔑", "k" * 300]
    producer = harness.create_producer(queue)
    producer.send_batch(make_messages(keys, range(12)))
    for number in range(12, 20):
        for key in keys:
            producer.send_nowait([key, number], key=key)
    producer.flush()
    starts_and_ends = []

    def handle_message(message):
        starts_and_ends.append((message.key, message.payload[1]))
        time.sleep(0.005)
        starts_and_ends.append((message.key, message.payload[1]))

    harness.start_consumer(queue, handle_message, concurrency=8).wait_for_successes(20 * len(keys))

    assert group_by_key(starts_and_ends) == {key: sorted([*range(20)] * 2) for key in keys}


@pytest.mark.proves(1)
def test_a_refused_send_fails_later_items_of_its_key_and_resending_keeps_the_order(harness):
    queue = harness.create_queue(ordered=True)
    producer = harness.create_producer(queue)
    too_large = mqkit.Outgoing("x" * harness.limits.max_bytes, key="a")

    with pytest.raises(mqkit.BatchError) as caught:
        producer.send_batch([*make_messages("ab", [0]), too_large, *make_messages("ab", [2])])
    producer.send_batch(make_messages("a", [1, 2]))

    statuses = [outcome.status for outcome in caught.value.outcomes]
    assert statuses == ["sent", "sent", "refused", "refused", "sent"]
    assert group_by_key(harness.start_consumer(queue, concurrency=4).wait_for_successes(5)) == {
        "a": [0, 1, 2],
        "b": [0, 2],
    }


def test_a_retry_blocks_only_its_own_key(harness):
    queue = harness.create_queue(ordered=True, partitions=1)
    harness.send_batch(queue, [*make_messages("a", range(3)), *make_messages("b", range(1))])
    other_key_ran = harness.create_gate()

    def handle_message(message):
        if message.key == "b":
            other_key_ran.set()
        elif message.attempt == 1 or not other_key_ran.is_set():
            raise mqkit.RetryLater(0.3)

    recorder = harness.start_consumer(
        queue, handle_message, retry=make_fast_retry(300), concurrency=1, prefetch=16
    )

    assert recorder.wait_for_successes(4) == [["b", 0], ["a", 0], ["a", 1], ["a", 2]]
    started = group_by_key(recorder.started_payloads)["a"]
    assert started == sorted(started)


def test_a_dead_letter_leaves_a_gap_and_each_group_keeps_the_order(harness):
    topic = harness.create_topic(groups=["healthy", "flaky"], ordered=True, partitions=1)
    harness.send_batch(topic, make_messages("a", range(5)))

    def handle_message(message):
        if message.payload == ["a", 2]:
            raise_error(message)

    flaky = harness.start_consumer(
        topic, handle_message, group="flaky", retry=make_fast_retry(2), concurrency=4
    )
    healthy = harness.start_consumer(topic, group="healthy", concurrency=4)

    flaky.wait_for_successes(4)
    assert group_by_key(flaky.started_payloads) == {"a": [0, 1, 2, 2, 3, 4]}
    assert group_by_key(healthy.wait_for_successes(5)) == {"a": [0, 1, 2, 3, 4]}
    dead_letters = harness.wait_for_dead_letters(topic, 1, "flaky")
    assert [entry.message.payload for entry in dead_letters] == [["a", 2]]


@pytest.mark.proves(3, "graceful stop")
def test_a_key_that_was_waiting_to_retry_resumes_in_order_after_a_restart(harness):
    queue = harness.create_queue(ordered=True, partitions=1)
    harness.send_batch(queue, make_messages("a", range(5)))

    def handle_message(message):
        if message.payload == ["a", 2]:
            raise_error(message)

    first = harness.start_consumer(
        queue, handle_message, retry=mqkit.Retry(delays=[2] * 40), lease=harness.lease
    )
    first.wait_for_runs(3)
    assert stays_true(lambda: ["a", 3] not in first.started_payloads, 0.5)
    harness.stop_consumers(first)

    second = harness.start_consumer(queue, concurrency=4)
    assert group_by_key(first.succeeded_payloads + second.wait_for_successes(3)) == {
        "a": [0, 1, 2, 3, 4]
    }


def test_keys_keep_their_order_when_workers_join_and_leave(harness):
    queue = harness.create_queue(ordered=True, partitions=4)
    keys = [f"key-{number}" for number in range(16)]
    producer = harness.create_producer(queue)
    done = []
    round_count = 0

    def handle_message(message):
        time.sleep(0.01)
        done.append(message.payload)

    def send_round():
        nonlocal round_count
        producer.send_batch(make_messages(keys, [round_count]))
        round_count += 1

    first = harness.start_consumer(queue, handle_message, concurrency=2, lease=harness.lease)
    send_round()
    first.wait_for_successes()
    second = harness.start_consumer(
        queue, handle_message, concurrency=2, lease=harness.lease, broker=harness.connect_broker()
    )
    wait_until(
        lambda: send_round() or second.succeeded_messages, "the second worker received no message"
    )
    send_round()
    harness.stop_consumers(first)
    send_round()

    wait_until(lambda: len(done) >= round_count * len(keys))
    assert group_by_key(done) == {key: list(range(round_count)) for key in keys}


@pytest.mark.processes
def test_two_hundred_accounts_keep_their_order_through_failures_and_a_kill(harness, workers):
    queue = harness.create_queue(ordered=True, partitions=6)
    harness.broker.declare(queue)
    accounts = [f"account-{number}" for number in range(200)]
    steps = ["1 deposit", "2 withdraw", "3 deposit"]
    entries = [(account, step) for step in steps for account in accounts]
    actions = dict.fromkeys(range(0, len(entries), 19), "fail once") | {300: "kill once"}
    retry = {"attempts": 5, "delay": 0.1}
    processes = [workers.start_consumer(queue, concurrency=8, retry=retry) for _ in range(3)]
    workers.wait_for_events("ready", count=3)

    harness.send_batch(
        queue,
        [
            mqkit.Outgoing(make_job(entry, actions.get(index, "nothing")), key=entry[0])
            for index, entry in enumerate(entries)
        ],
    )

    def list_first_successes():
        return dict.fromkeys(tuple(event.name) for event in workers.list_events("done"))

    wait_until(
        lambda: len(list_first_successes()) == len(entries),
        lambda: f"only {len(list_first_successes())} of {len(entries)} entries were handled",
    )
    assert group_by_key(list_first_successes()) == dict.fromkeys(accounts, steps)
    assert [process.poll() for process in processes].count(-signal.SIGKILL) == 1
    assert len({event.pid for event in workers.list_events("start")}) > 1
