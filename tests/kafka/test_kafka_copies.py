"""Message ids, and what retry, dead-letter and redrive copies keep of another client's record."""

import asyncio
from contextlib import closing
from secrets import token_hex

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import ENVELOPE_TYPE, Channel, Inlet, Place, Record
from mqkit.admin import Move
from tests.adapters import receive

# Set up before the broker, and so closed after it.
pytestmark = pytest.mark.usefixtures("native")

TIMESTAMP = 1_700_000_000_000
HEADERS = [
    ("content-type", b"application/json"),
    ("hop", b"a"),
    ("null", None),
    ("hop", b"b"),
    ("empty", b""),
    ("binary", b"\xff\0"),
]


def get_original_headers(message):
    return [pair for pair in message.headers() or () if not pair[0].startswith("mqkit")]


def copy_delivery(delivery):
    fields = (delivery.body, delivery.key, delivery.content_type, "metadata", delivery.headers)
    return Record(*fields, native=delivery.native)


def test_records_of_a_recreated_topic_are_not_duplicates(url, native, cleanup):
    queue = mqkit.Queue("jobs", address=native.create_topic(), envelope=False, dedupe=True)
    options = {"namespace": queue.address.replace(".", "-"), "store": "memory://kafka-ids"}
    broker = cleanup.enter_context(mqkit.connect(url, **options))
    cleanup.callback(broker.delete, queue)
    native.produce_record(queue.address, b'"same"', timestamp=TIMESTAMP)
    native.produce_record(queue.address, b'"old"', timestamp=TIMESTAMP)
    assert [message.payload for message in receive(broker, queue, 2)] == ["same", "old"]

    native.admin.delete_topics([queue.address])[queue.address].result()
    wait_until(lambda: not native.has_topic(queue.address))
    native.create_topic(name=queue.address)
    native.produce_record(queue.address, b'"same"', timestamp=TIMESTAMP + 1)
    native.produce_record(queue.address, b'"new"', timestamp=TIMESTAMP)

    async def receive_payloads():
        payloads = []
        async with (
            mqkit.aio.connect(url, **options) as async_broker,
            async_broker.consumer(queue) as consumer,
        ):
            while len(payloads) < 2:
                [message] = await consumer.receive(timeout=TEST_TIMEOUT)
                payloads.append(message.payload)
                await message.ack()
        return payloads

    assert asyncio.run(receive_payloads()) == ["same", "new"]


def test_an_id_is_the_same_on_redelivery(harness):
    inlet = harness.declare()
    harness.send(inlet, [7, 7])
    with closing(harness.subscribe(inlet)) as subscription:
        ids = [delivery.id for delivery in harness.receive_deliveries(subscription, 2)]

    assert [
        delivery.id for delivery in harness.receive_deliveries(harness.subscribe(inlet), 2)
    ] == ids
    assert len(set(ids)) == 2


def test_retry_dead_letter_and_redrive_copies_keep_the_whole_record(
    broker, namespace, native, declare_destination
):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_topic()))
    native.produce_record(queue.address, b"1", key=b"\xfe", headers=HEADERS, timestamp=TIMESTAMP)
    seen = []

    def fail_message(message):
        seen.append((message.id, message.sent_at, dict(message.headers)))
        raise ValueError

    letters = broker.dead_letters(queue)
    with broker.consumer(queue, retry=mqkit.Retry(delays=[0])) as consumer:
        consumer.start(fail_message)
        wait_until(lambda: broker.stats(queue).dead)
    assert letters.redrive(all=True) == 1

    prefix = f"{namespace}__jobs"
    [dead] = native.read_records(f"{prefix}--dead", 1)
    retry, redriven = native.read_records(f"{prefix}--retry", 2)
    assert seen[0] == seen[1]
    assert (dead.value(), dead.timestamp()[1]) == (b"1", TIMESTAMP)
    assert get_original_headers(dead) == HEADERS
    for copy in (retry, redriven):
        assert (copy.value(), copy.key(), get_original_headers(copy)) == (b"1", b"\xfe", HEADERS)
        assert ("mqkit-timestamp", b"1700000000000") in copy.headers()
        assert copy.timestamp()[1] > TIMESTAMP


@pytest.mark.parametrize("headers", [[], [("content-type", ENVELOPE_TYPE.encode())]])
def test_null_and_empty_values_and_keys_survive_the_dead_letter_topic(harness, native, headers):
    inlet = harness.declare()
    originals = [(None, None), (None, b""), (b"", None)]
    for value, key in originals:
        native.produce_record(inlet.name, value, key=key, headers=headers)
    deliveries = harness.receive_deliveries(harness.subscribe(inlet), 3)

    assert harness.adapter.put(inlet, Place.DEAD, [*map(copy_delivery, deliveries)]) == {}
    with closing(harness.adapter.browse(inlet, Place.DEAD)) as browser:
        letters = browser.read(9)
    assert harness.adapter.put(inlet, Place.RETRY, [*map(copy_delivery, letters)]) == {}

    assert [letter.headers for letter in letters] == [None] * 3
    copies = native.read_records(f"{inlet.name}--retry", 3)
    assert [(copy.value(), copy.key()) for copy in copies] == originals
    assert [get_original_headers(copy) for copy in copies] == [headers] * 3


@pytest.mark.parametrize(
    "config",
    [{}, {"cleanup.policy": "compact", "message.timestamp.before.max.ms": "60000"}],
    ids=["would expire it", "would reject it"],
)
def test_an_old_timestamp_goes_in_a_header_if_the_topic_cannot_keep_it(harness, native, config):
    channel = Channel(native.create_topic().replace(".", "-"), address=native.create_topic())
    inlet = Inlet(channel, dead_letter=native.create_topic(**config))
    harness.register_deletion(inlet)
    harness.adapter.declare(channel, [inlet])
    native.produce_record(channel.address, b"1", timestamp=TIMESTAMP)
    [delivery] = harness.receive_deliveries(harness.subscribe(inlet), 1)

    assert harness.adapter.put(inlet, Place.DEAD, [copy_delivery(delivery)]) == {}

    [dead] = native.read_records(inlet.dead_letter, 1)
    assert dead.headers() == [("mqkit", b"metadata"), ("mqkit-timestamp", b"1700000000000")]
    assert dead.timestamp()[1] > TIMESTAMP


def test_a_move_keeps_null_and_repeated_headers(url, broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", partitions=1))
    native.produce_record(broker.plan(queue).resources[0][1], b"{}", headers=HEADERS)

    with mqkit.connect(url, namespace=f"test-{token_hex(5)}") as target:
        try:
            Move(queue, broker, target).run(lambda count: None)
            [message] = receive(target, queue)
        finally:
            target.delete(queue)

    assert message._state.delivery.native.headers[: len(HEADERS)] == HEADERS
