"""Topics, groups and messages that other services created."""

import json
import socket
import struct
from secrets import token_hex
from zlib import crc32

import pytest
from cloudevents.core.bindings import kafka as binding
from cloudevents.core.v1.event import CloudEvent

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import URL
from tests.adapters import receive

# Set up before the broker, and so closed after it.
pytestmark = pytest.mark.usefixtures("native")


def produce_raw(url, topic, value, header_name):
    """Write a raw Produce request, since no Python client sends a non-UTF-8 header name."""

    def prefix_length(data):
        return bytes([2 * len(data)]) + data

    record = prefix_length(
        b"\0\0\0\1"
        + prefix_length(value)
        + b"\2"
        + prefix_length(header_name)
        + prefix_length(b"v")
    )
    checked = struct.pack(">hiqqqhii", 0, 0, -1, -1, -1, -1, -1, 1) + record
    crc = 0xFFFFFFFF
    for byte in checked:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    batch = struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, crc ^ 0xFFFFFFFF) + checked
    request = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, 1, 60_000, 1, len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    with socket.create_connection(URL.parse(url).hosts[0], TEST_TIMEOUT) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        connection.recv(1000)


def test_a_header_name_that_is_not_text_does_not_stop_the_consumer(
    url, broker, native, declare_destination
):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_topic()))
    for _ in range(20):  # The interpreter specializes the call after some runs.
        native.produce_record(queue.address, b"1")
    produce_raw(url, queue.address, b"2", b"\xff")
    produce_raw(url, queue.address, b"3", b"fine")

    messages = receive(broker, queue, 22)

    assert [(m.payload, m.headers) for m in messages[19:]] == [(1, {}), (2, {}), (3, {"fine": "v"})]


def test_bare_json_text_and_bytes_arrive_from_an_existing_topic(
    broker, native, declare_destination
):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_topic()))
    native.produce_record(queue.address, b'{"n": 1}', key="k", timestamp=1_700_000_000_000)
    native.produce_record(queue.address, "héllo", headers={"content-type": "text/plain"})
    native.produce_record(
        queue.address, b"\xff\x00", headers={"content-type": "application/octet-stream"}
    )

    messages = receive(broker, queue, 3)

    assert [message.payload for message in messages] == [{"n": 1}, "héllo", b"\xff\x00"]
    first = messages[0]
    checksum = crc32(b'k{"n": 1}')
    assert (first.id, first.key) == (f"{queue.address}:0:0:1700000000000:{checksum}", "k")
    assert first.sent_at.timestamp() == 1_700_000_000


def test_binary_headers_keys_and_tombstones_are_delivered_and_dead_lettered_intact(
    broker, native, declare_destination
):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_topic()))
    native.produce_record(
        queue.address, b"1", key=b"\xfe", headers=[("raw", b"\xff"), ("null", None)]
    )
    native.produce_record(queue.address, None, key="deleted")
    seen = []

    def reject_message(message):
        seen.append((message.body, message.key, dict(message.headers)))
        raise mqkit.Reject("no")

    consumer = broker.consumer(queue)
    consumer.start(reject_message)
    letters = broker.dead_letters(queue)
    wait_until(lambda: len(letters.list()) == 2)
    consumer.stop()
    letters.redrive(all=True)

    expected = [(b"1", "\udcfe", {"raw": "\udcff", "null": ""}), (b"", "deleted", {})]
    assert seen == expected
    assert [(m.body, m.key, dict(m.headers)) for m in receive(broker, queue, 2)] == expected


@pytest.mark.parametrize("encode", [binding.to_structured_event, binding.to_binary_event])
def test_cloudevents_arrive_in_either_mode(broker, native, declare_destination, encode):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_topic()))
    attributes = {"id": "e-1", "type": "order.placed", "source": "/shop", "specversion": "1.0"}
    sent = encode(CloudEvent(attributes | {"datacontenttype": "application/json"}, {"n": 1}))
    native.produce_record(queue.address, sent.value, key=sent.key, headers=sent.headers)

    [message] = receive(broker, queue)

    assert (message.id, message.type, message.payload) == ("e-1", "order.placed", {"n": 1})


def test_the_cloudevents_sdk_reads_what_mqkit_sends(broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_topic()))
    receipt = broker.producer(queue).send({"n": 1}, key="k")

    [sent] = native.read_records(queue.address, 1)

    message = binding.KafkaMessage(dict(sent.headers()), sent.key(), sent.value())
    event = binding.from_kafka_event(message)
    assert (event.get_id(), event.get_data(), sent.key()) == (receipt.id, {"n": 1}, b"k")


def test_a_native_client_reads_bare_payloads(broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_topic(), envelope=False))
    broker.producer(queue).send({"n": 1}, key="k", headers={"tenant": "a"})

    [sent] = native.read_records(queue.address, 1)

    headers = dict(sent.headers())
    assert (json.loads(sent.value()), sent.key()) == ({"n": 1}, b"k")
    assert (headers["tenant"], headers["content-type"]) == (b"a", b"application/json")


@pytest.mark.parametrize(("start", "first"), [("earliest", 1), ("latest", 2), (None, 2)])
def test_a_group_on_an_existing_topic_follows_its_start_option(
    broker, native, declare_destination, start, first
):
    address = native.create_topic()
    native.produce_record(address, b"1")
    topic = declare_destination(
        mqkit.Topic("orders", address=address, groups=[mqkit.Group("a", start=start)])
    )
    native.produce_record(address, b"2")

    assert receive(broker, topic, group="a")[0].payload == first


def test_deleting_a_destination_leaves_what_existed_before(broker, native):
    address, dead, name = native.create_topic(), native.create_topic(), f"native.{token_hex(5)}"
    group = mqkit.Group("billing", address=name, dead_letter=dead)
    topic = mqkit.Topic("orders", address=address, groups=[group])
    broker.declare(topic)

    broker.delete(topic)

    assert native.has_topic(address)
    assert native.has_topic(dead)
    assert native.get_committed_offset(name, address).offset == 0


def test_other_clients_dead_letters_are_purged_one_by_one_though_they_share_a_key(
    broker, native, declare_destination
):
    group = mqkit.Group("billing", dead_letter=native.create_topic(partitions=2))
    topic = declare_destination(
        mqkit.Topic("orders", address=native.create_topic(), groups=[group])
    )
    for body in (b"1", b"2"):
        native.produce_record(group.dead_letter, body, key="same")
    letters = broker.dead_letters(topic, group="billing")

    letters.purge(ids=[letters.list()[0].id])

    assert [letter.body for letter in letters.list()] == [b"2"]


@pytest.mark.parametrize(
    ("address", "error"), [("no.such.topic", mqkit.NotFound), ("no such topic", mqkit.ConfigError)]
)
def test_a_missing_or_invalid_address_is_reported_and_not_created(broker, native, address, error):
    with pytest.raises(error, match=address):
        broker.producer(mqkit.Queue("jobs", address=address)).send("job")

    assert not native.has_topic(address)
