"""A failed batch is split, so that only the messages that fail alone spend attempts."""

import threading

import pytest
from sqlalchemy import create_engine

import mqkit
from mqkit.sql import Inbox, create_tables

NO_RETRY = mqkit.Retry(attempts=1)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("error", [ValueError(), mqkit.Reject(), mqkit.RetryLater(0)], ids=repr)
@pytest.mark.parametrize("options", [{}, {"dedupe": True}, {"priorities": 2}], ids=repr)
def test_only_the_bad_messages_are_dead_lettered(
    broker, wait_until_empty, is_async, error, options
):
    queue, bad, handled, calls = mqkit.Queue("q", **options), {3, 499, 500}, [], []

    def insert_rows(messages):
        calls.append(len(messages))
        numbers = [message.payload.pop("n") for message in messages]  # Modifies the payloads.
        if not bad.isdisjoint(numbers):
            raise error
        handled.extend(numbers)

    async def insert_rows_async(messages):
        insert_rows(messages)

    broker.producer(queue).send_batch({"n": number} for number in range(1000))
    consumer = broker.consumer(queue, retry=NO_RETRY)
    consumer.start_batches(insert_rows_async if is_async else insert_rows, size=500, wait=0.05)
    wait_until_empty(broker, queue, dead=3)

    assert {entry.message.payload["n"] for entry in broker.dead_letters(queue)} == bad
    assert sorted(handled) == sorted(set(range(1000)) - bad)
    assert len(calls) < 200


def test_a_deferred_batch_is_not_split(broker, wait_until_empty):
    sizes = []

    def defer_once(messages):
        sizes.append(len(messages))
        if len(sizes) == 1:
            raise mqkit.Defer(0)

    broker.producer("q").send_batch(range(8))
    broker.consumer("q", retry=NO_RETRY).start_batches(defer_once, size=8, wait=60)
    wait_until_empty(broker, "q")
    assert sizes == [8, 8]


def test_an_at_most_once_batch_never_runs_again(broker, wait_until_empty):
    runs = []

    def raise_error(messages):
        runs.extend(message.payload for message in messages)
        raise ValueError

    broker.producer("q").send_batch(range(4))
    broker.consumer("q", delivery="at_most_once").start_batches(raise_error, size=4, wait=60)
    wait_until_empty(broker, "q", dead=4)
    assert sorted(runs) == [0, 1, 2, 3]


def test_after_a_timeout_each_message_runs_alone(broker, wait_until, wait_until_empty):
    batches = []

    def hang_on_zero(messages):
        batches.append([message.payload for message in messages])
        if 0 in batches[-1]:
            wait_until(lambda: messages[0].cancelled)

    broker.producer("q").send_batch(range(4))
    consumer = broker.consumer("q", retry=NO_RETRY, max_runtime=1)
    consumer.start_batches(hang_on_zero, size=4, wait=0.9)
    wait_until_empty(broker, "q", dead=1)

    assert [batches[0], *sorted(batches[1:])] == [[0, 1, 2, 3], [0], [1], [2], [3]]
    [entry] = broker.dead_letters("q")
    assert (entry.message.payload, entry.reason) == (0, "timeout")


def test_a_stop_during_a_failing_batch_charges_nothing(broker, wait_until):
    started = threading.Event()

    def fail_when_stopped(messages):
        started.set()
        wait_until(lambda: messages[0].cancelled)
        raise ValueError

    broker.producer("q").send_batch(range(4))
    consumer = broker.consumer("q", retry=NO_RETRY)
    consumer.start_batches(fail_when_stopped, size=4, wait=60)
    wait_until(started.is_set)
    consumer.stop()
    assert broker.stats("q") == mqkit.Stats(4, 0, 0, 0)


def test_a_split_waits_for_the_delay_of_retry_later(broker, wait_until):
    sizes = []

    def request_retry(messages):
        sizes.append(len(messages))
        raise mqkit.RetryLater(600)

    broker.producer("q").send_batch(range(8))
    broker.consumer("q", retry=NO_RETRY).start_batches(request_retry, size=8, wait=60)
    wait_until(lambda: broker.stats("q") == mqkit.Stats(0, 0, 8, 0))
    assert sizes == [8]


@pytest.mark.parametrize("uses_inbox", [False, True])
def test_results_follow_a_batch_that_the_handler_has_sorted(broker, tmp_path, uses_inbox):
    def square_sorted(messages, session=None):
        messages.sort(key=lambda message: message.payload)
        return [message.payload**2 for message in messages]

    create_tables(engine := create_engine(f"sqlite:///{tmp_path}/app.db"))
    handler = Inbox(engine).handler(square_sorted) if uses_inbox else square_sorted
    queue = mqkit.Queue("q", results=True)
    receipts = broker.producer(queue).send_batch([3, 1, 2])
    with broker.consumer(queue).start_batches(handler, size=3, wait=60):
        assert [receipt.result(60) for receipt in receipts] == [9, 1, 4]
    engine.dispose()


def test_results_of_a_batch_whose_list_was_emptied_are_refused(broker):
    queue = mqkit.Queue("q", results=True)
    receipts = broker.producer(queue).send_batch([1, 2])
    consumer = broker.consumer(queue, retry=NO_RETRY)
    consumer.start_batches(lambda batch: [batch.pop().payload for _ in batch[:]], size=2, wait=60)
    with pytest.raises(mqkit.TaskFailed, match="must not add to or remove"):
        receipts[0].result(60)
