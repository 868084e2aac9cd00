"""Single, batch and buffered sends, including from threads and forked processes."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import mqkit

from .waiting import TEST_TIMEOUT

pytestmark = pytest.mark.proves(1)


def test_a_message_is_stored_until_the_first_consumer_and_arrives_intact(harness):
    queue = harness.create_queue()
    before = datetime.now(UTC) - timedelta(seconds=1)
    with harness.connect_broker() as sender:
        producer = sender.producer(queue)
        receipt = producer.send({"to": "ada"}, key="k", headers={"tenant": "acme"})
        assert producer.send("named", id="my-id").id == "my-id"

    recorder = harness.start_consumer(queue)
    recorder.wait_for_successes(2)
    harness.stop_consumers(recorder)

    messages = {message.id: message for message in recorder.succeeded_messages}
    message = messages[receipt.id]
    assert (message.payload, message.key, message.attempt) == ({"to": "ada"}, "k", 1)
    assert message.headers == {"tenant": "acme"}
    assert before <= message.sent_at <= datetime.now(UTC)
    assert (messages["my-id"].payload, messages["my-id"].key) == ("named", None)
    harness.assert_drained(queue)


def test_a_batch_is_split_by_count_and_by_bytes(harness):
    queue = harness.create_queue()
    large_size = min(harness.limits.max_bytes // 2, harness.limits.batch_bytes // 4)
    sizes = [large_size] * 6 + [0] * (harness.limits.batch_count + 15)

    receipts = harness.send_batch(
        queue, ([number, "x" * size] for number, size in enumerate(sizes))
    )

    recorder = harness.start_consumer(queue)
    recorder.wait_for_successes(len(sizes))
    assert {
        message.id: (message.payload[0], len(message.payload[1]))
        for message in recorder.succeeded_messages
    } == {receipt.id: item for receipt, item in zip(receipts, enumerate(sizes), strict=True)}


def test_a_batch_reports_each_outcome_and_sends_the_valid_items(harness):
    queue = harness.create_queue()

    with pytest.raises(mqkit.BatchError) as caught:
        harness.send_batch(queue, ["a", object(), "b", "x" * harness.limits.max_bytes, "c"])

    outcomes = caught.value.outcomes
    assert [outcome.status for outcome in outcomes] == [
        "sent",
        "refused",
        "sent",
        "refused",
        "sent",
    ]
    assert isinstance(outcomes[1].error, mqkit.PayloadError)
    assert isinstance(outcomes[3].error, mqkit.MessageTooLarge)
    recorder = harness.start_consumer(queue)
    recorder.wait_for_successes(3)
    assert {message.payload: message.id for message in recorder.succeeded_messages} == {
        payload: outcome.id for payload, outcome in zip("abc", outcomes[::2], strict=True)
    }


def test_send_nowait_copies_the_payload_and_is_flushed_by_flush_and_close(harness):
    queue = harness.create_queue()
    payload = {}
    futures = []
    with harness.broker.producer(queue) as producer:
        for number in range(40):
            payload["number"] = number
            futures.append(producer.send_nowait(payload))
            if number == 19:
                producer.flush()
                assert all(future.done() for future in futures)

    ids = [future.result(timeout=0).id for future in futures]
    with pytest.raises(mqkit.Closed):
        producer.send("too late")
    recorder = harness.start_consumer(queue)
    recorder.wait_for_successes(40)
    assert {
        message.payload["number"]: message.id for message in recorder.succeeded_messages
    } == dict(enumerate(ids))


def test_a_send_to_a_topic_with_no_group_raises(harness):
    with pytest.raises(mqkit.NotFound, match="events"):
        harness.create_producer(harness.create_topic()).send("event")


def test_a_send_to_a_deleted_queue_raises(harness):
    queue = harness.create_queue()
    producer = harness.create_producer(queue)
    producer.send("first")

    harness.connect_broker().delete(queue)

    with pytest.raises((mqkit.NotFound, mqkit.Unavailable)):
        producer.send("second", timeout=5)


@pytest.mark.processes
def test_a_script_that_exits_without_closing_loses_nothing(harness, workers):
    queue = harness.create_queue()

    assert workers.start_program("send_and_exit", queue, count=100).wait(TEST_TIMEOUT) == 0

    assert sorted(harness.start_consumer(queue).wait_for_successes(100)) == list(range(100))


@pytest.mark.proves("threads and fork")
def test_sixteen_threads_share_one_producer(harness):
    queue = harness.create_queue()
    producer = harness.create_producer(queue)
    count_per_thread = harness.scale_count(3200) // 16

    def send_numbers(thread_index):
        futures = []
        for number in range(thread_index * count_per_thread, (thread_index + 1) * count_per_thread):
            if number % 10:
                futures.append(producer.send_nowait(number))
            else:
                producer.send(number)
        for future in futures:
            future.result(TEST_TIMEOUT)

    with ThreadPoolExecutor(16) as executor:
        list(executor.map(send_numbers, range(16)))

    assert sorted(
        harness.start_consumer(queue, concurrency=4).wait_for_successes(16 * count_per_thread)
    ) == list(range(16 * count_per_thread))


@pytest.mark.processes
@pytest.mark.proves("threads and fork")
def test_a_producer_works_in_the_parent_and_the_child_after_a_fork(harness, workers):
    queue = harness.create_queue()

    assert workers.start_program("send_across_fork", queue).wait(TEST_TIMEOUT) == 0

    recorder = harness.start_consumer(queue)
    recorder.wait_for_successes(6)
    harness.stop_consumers(recorder)
    sent = ["after", "before", "buffered", "child", "child, buffered", "parent"]
    assert sorted(recorder.succeeded_payloads) == sent
    harness.wait_for_stats(queue, ready=0)
