"""Payload and header round trips, size limits, invalid bodies and schema versions."""

import json
from contextlib import suppress

import pytest

import mqkit
from mqkit.adapter import NOTE_ROOM

from .broker_harness import NO_RETRY, make_fast_retry
from .models import Order, OrderV1, OrderV3, Refund
from .recorder import raise_on_first_attempt
from .waiting import wait_until

EDGE_CASE_PAYLOADS = [
    *(None, True, 0, -1.5, 2**63 - 1, [], {}),
    *("", " \r\n\t", "nul\0", "🎉 שלום \uffff", "null", "aGVsbG8="),
    *(b"", b"\0", bytes(range(256)), b'{"looks": "like JSON"}'),
    {"specversion": "1.0", "type": "contract.order", "data_base64": "AA==", "dataref": "x"},
    {"__type__": "datetime", "nested": [{"": None}]},
]
EDGE_CASE_HEADERS = {
    "empty": "",
    "nul": "a\0b",
    "emoji 🎉": "🎉",
    "lines": " a\r\nb ",
    "CC": "elsewhere",
    "mqkit": "mine",
    "Case": "upper",
    "case": "lower",
} | {f"header-{number}": "x" * 100 for number in range(120)}


@pytest.mark.proves("payloads and headers")
def test_edge_case_payloads_and_headers_are_unchanged_by_a_retry(harness):
    queue = harness.create_queue()
    receipts = harness.send_batch(
        queue,
        [
            mqkit.Outgoing(payload, key="🔑 \0", headers=EDGE_CASE_HEADERS)
            for payload in EDGE_CASE_PAYLOADS
        ],
    )

    recorder = harness.start_consumer(queue, raise_on_first_attempt, retry=make_fast_retry(2))
    recorder.wait_for_successes(len(receipts))

    for receipt, payload in zip(receipts, EDGE_CASE_PAYLOADS, strict=True):
        first, second = [run.message for run in recorder.runs if run.message.id == receipt.id]
        assert first.body == second.body
        for message in (first, second):
            assert (message.payload, type(message.payload)) == (payload, type(payload))
            assert (message.key, message.headers) == ("🔑 \0", EDGE_CASE_HEADERS)


@pytest.mark.proves(2, "payloads and headers")
def test_the_largest_message_survives_a_retry_and_a_long_error(harness):
    queue = harness.create_queue()
    producer = harness.create_producer(queue)
    with pytest.raises(mqkit.MessageTooLarge, match="blobs"):
        producer.send("x" * harness.limits.max_bytes)
    max_size = harness.limits.max_bytes - NOTE_ROOM
    for size in range(max_size - 128, max_size - 1024, -64):
        with suppress(mqkit.MessageTooLarge):
            receipt = producer.send("x" * size)
            break
    else:
        pytest.fail("a payload about 1 KiB below max_bytes - NOTE_ROOM was refused")

    def handle_message(message):
        raise ValueError("💥" * 20_000)

    recorder = harness.start_consumer(queue, handle_message, retry=make_fast_retry(2))
    recorder.wait_for_runs(2)

    [dead_letter] = harness.wait_for_dead_letters(queue, 1)
    assert (dead_letter.id, dead_letter.attempts, len(dead_letter.message.payload)) == (
        receipt.id,
        2,
        size,
    )
    assert dead_letter.error.startswith("ValueError: 💥")


@pytest.mark.proves("payloads and headers")
def test_bare_payloads_are_sent_without_an_envelope_and_are_unchanged_by_a_retry(harness):
    queue = harness.create_queue(envelope=False)
    harness.send_batch(queue, [mqkit.Outgoing({"cents": 5}, headers={"tenant": "acme"})])

    recorder = harness.start_consumer(queue, raise_on_first_attempt, retry=make_fast_retry(2))
    recorder.wait_for_successes()

    assert recorder.get_attempts({"cents": 5}) == [1, 2]
    for run in recorder.runs:
        assert json.loads(run.message.body) == {"cents": 5}
        assert run.message.headers["tenant"] == "acme"


@pytest.mark.proves(8)
def test_undecodable_messages_are_dead_lettered_intact_and_the_rest_are_handled(harness):
    queue = harness.create_queue(Order, bare_version=2)
    invalid_bodies = [
        b"plain text",
        b"[1, 2]",
        b'{"order_id": "A", "cen',
        b'{"order_id": 1, "cents": "x"}',
    ]
    harness.send_batch(queue, [Order("first", 1)])
    harness.send_batch(mqkit.Queue("jobs", bytes, partitions=2, envelope=False), invalid_bodies)
    harness.send_batch(
        mqkit.Queue("jobs", partitions=2, envelope=False), [{"order_id": "bare", "cents": 2}]
    )
    harness.send_batch(queue, [Order("last", 3)])

    recorder = harness.start_consumer(queue, prefetch=1, concurrency=1)

    assert sorted(order.order_id for order in recorder.wait_for_successes(3)) == [
        "bare",
        "first",
        "last",
    ]
    dead_letters = harness.wait_for_dead_letters(queue, len(invalid_bodies))
    assert sorted(dead_letter.body for dead_letter in dead_letters) == sorted(invalid_bodies)
    for dead_letter in dead_letters:
        assert (dead_letter.reason, dead_letter.message) == ("invalid", None)
        assert dead_letter.error


@pytest.mark.proves("versions")
def test_an_older_version_is_upcast_and_union_members_are_distinguished(harness):
    queue = harness.create_queue(Order | Refund)
    [old] = harness.send_batch(mqkit.Queue("jobs", OrderV1, partitions=2), [OrderV1("A", 9.95)])
    current, refund = harness.send_batch(queue, [Order("B", 5), Refund("C")])

    recorder = harness.start_consumer(queue)
    recorder.wait_for_successes(3)

    assert {
        message.id: (message.type, message.payload) for message in recorder.succeeded_messages
    } == {
        old.id: ("contract.order", Order("A", 995)),
        current.id: ("contract.order", Order("B", 5)),
        refund.id: ("contract.refund", Refund("C")),
    }


@pytest.mark.proves(8, "versions")
@pytest.mark.parametrize("on_unknown", ["wait", "skip"])
def test_a_newer_version_is_deferred_without_using_an_attempt(harness, on_unknown):
    old_queue = harness.create_queue(Order)
    new_queue = mqkit.Queue("jobs", OrderV3, partitions=2)
    harness.send_batch(new_queue, [mqkit.Outgoing(OrderV3("A", 1, "EUR"), key="k")])
    harness.send_batch(old_queue, [mqkit.Outgoing(Order("B", 2), key="k")])

    old = harness.start_consumer(
        old_queue, retry=NO_RETRY, prefetch=1, concurrency=1, on_unknown=on_unknown
    )
    assert old.wait_for_successes() == [Order("B", 2)]
    harness.stop_consumers(old)

    new = harness.start_consumer(new_queue, retry=NO_RETRY)
    assert new.wait_for_successes() == [OrderV3("A", 1, "EUR")]
    assert (new.succeeded_messages[0].version, new.succeeded_messages[0].attempt) == (3, 1)


@pytest.mark.proves(8, "versions")
def test_on_unknown_dead_letters_or_skips(harness):
    topic = harness.create_topic(Order, groups=["strict"])
    newer_topic = mqkit.Topic("events", OrderV3 | Refund, groups=["strict"], partitions=2)
    # on_unknown="skip" defers a newer version, so that group is declared after this send.
    unknown_receipts = harness.send_batch(newer_topic, [OrderV3("A", 1, "EUR")])
    lenient = harness.start_consumer(topic, group="lenient", on_unknown="skip")
    unknown_receipts += harness.send_batch(newer_topic, [Refund("B")])
    harness.send_batch(topic, [Order("C", 3)])

    strict = harness.start_consumer(topic, group="strict", on_unknown="dead_letter")

    wait_until(lambda: strict.succeeded_payloads == lenient.succeeded_payloads == [Order("C", 3)])
    dead_letters = harness.wait_for_dead_letters(topic, 2, "strict")
    assert {(entry.id, entry.reason) for entry in dead_letters} == {
        (receipt.id, "unknown") for receipt in unknown_receipts
    }
    harness.wait_for_stats(topic, "lenient", ready=0, in_flight=0, delayed=0)
    assert harness.wait_for_dead_letters(topic, group="lenient") == []


@pytest.mark.proves("large payloads")
def test_fifty_megabytes_survive_fan_out_retry_dead_letter_and_redrive(harness, tmp_path):
    broker = harness.connect_broker(blobs=tmp_path.as_uri())
    topic = harness.create_topic(groups=["healthy", "flaky"])
    payload = "0123456789" * 5_000_000
    [receipt] = harness.send_batch(topic, [payload], broker)
    recovered = harness.create_gate()

    def handle_message(message):
        if not recovered.is_set():
            raise ValueError("boom")

    healthy = harness.start_consumer(topic, group="healthy", broker=broker)
    healthy.wait_for_successes()
    harness.stop_consumers(healthy)
    flaky = harness.start_consumer(
        topic, handle_message, group="flaky", broker=broker, retry=make_fast_retry(2)
    )
    flaky.wait_for_runs(2)
    dead_letters = broker.dead_letters(topic, group="flaky")
    assert [entry.id for entry in wait_until(lambda: dead_letters.list(limit=5))] == [receipt.id]
    recovered.set()
    assert dead_letters.redrive(all=True) == 1
    flaky.wait_for_successes()

    intact = [received == payload for received in healthy.started_payloads + flaky.started_payloads]
    assert intact == [True] * 4
