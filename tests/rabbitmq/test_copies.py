"""Retry, dead-letter and redrive copies of other services' messages."""

import asyncio
import struct
from datetime import UTC, datetime
from decimal import Decimal
from secrets import token_hex

import pika
import pytest

import mqkit
import mqkit.aio
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import ENVELOPE_TYPE, Channel, Inlet, Place, Record
from mqkit.admin import Move
from mqkit_rabbitmq.fields import EncodedProperties, read_fields

# Set up before the broker, and so closed after it.
pytestmark = pytest.mark.usefixtures("native")

HEADERS = {
    "eta": None,
    "retries": 3,
    "long": 2**40,
    "ratio": 1.5,
    "price": Decimal("9.95"),
    "ignore_result": False,
    "binary": b"\xff\x00",
    "time": datetime(2030, 1, 2, tzinfo=UTC),
    "timelimit": [None, 30],
    "stamps": {"batch": {"size": 2}},
    "amqp.type": "a header, not the property",
}
PROPERTIES = {
    "content_type": "application/json",
    "content_encoding": "utf-8",
    "delivery_mode": 2,
    "priority": 9,
    "correlation_id": "c-1",
    "reply_to": "replies",
    "message_id": "m-1",
    "timestamp": 1_700_000_000,
    "type": "order.placed",
    "user_id": "guest",
    "app_id": "shop",
    "cluster_id": "east",
}


def assert_original(properties):
    assert {name: getattr(properties, name) for name in PROPERTIES} == PROPERTIES
    headers = {name: properties.headers[name] for name in HEADERS}
    assert headers == HEADERS
    assert all(isinstance(headers[name], type(value)) for name, value in HEADERS.items())


def put_copy(harness, inlet, place, delivery, delay=0):
    record = Record(delivery.body, None, None, "note", delivery.headers, delay, delivery.native)
    assert harness.adapter.put(inlet, place, [record]) == {}


def receive_and_ack(harness, inlet):
    subscription = harness.subscribe(inlet)
    [delivery] = harness.receive_deliveries(subscription, 1)
    assert subscription.ack([delivery], confirm=True) == {}
    subscription.close()
    return delivery


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("delay", [0, 1.5], ids=["direct", "delayed"])
def test_a_retry_keeps_properties_and_typed_headers(
    broker, native, declare_destination, kind, delay
):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue(kind)))
    native.publish_message(queue.address, b"{}", headers=HEADERS, **PROPERTIES)

    with broker.consumer(queue, prefetch=1) as consumer:
        [message] = consumer.receive(timeout=TEST_TIMEOUT)
        message.retry(delay=delay)

    _, properties, _ = native.get_message(queue.address)
    assert "mqkit" in properties.headers
    assert_original(properties)


def test_an_async_dead_letter_and_its_redrive_keep_everything(
    url, broker, native, declare_destination
):
    async def reject_message():
        async with (
            mqkit.aio.connect(url, create=False) as async_broker,
            async_broker.consumer(queue) as consumer,
        ):
            [message] = await consumer.receive(timeout=TEST_TIMEOUT)
            message.dead_letter("no")

    queue = declare_destination(
        mqkit.Queue("jobs", address=native.create_queue(), dead_letter=native.create_queue())
    )
    native.publish_message(queue.address, b"{}", headers=HEADERS, expiration="600000", **PROPERTIES)
    asyncio.run(reject_message())

    _, dead, body = native.get_message(queue.dead_letter)
    assert_original(dead)
    assert (dead.expiration, dead.headers["mqkit-original-expiration"]) == (None, "600000")

    native.channel.basic_publish("", queue.dead_letter, body, dead)
    assert broker.dead_letters(queue).redrive(all=True) == 1
    _, redriven, _ = native.get_message(queue.address)
    assert_original(redriven)
    assert redriven.expiration == "600000"
    assert "mqkit-original-expiration" not in redriven.headers


def test_a_copy_keeps_the_amqp_types_that_pika_cannot_write(harness, native):
    inlet = harness.declare()
    fields = {
        b"int8": b"b\xff",
        b"uint8": b"B\xff",
        b"int16": b"s\xff\xfe",
        b"uint16": b"u\xff\xfe",
        b"uint32": b"i\xff\xff\xff\xfe",
        b"float32": b"f" + struct.pack(">f", 0.1),
        b"latin-1": b"S\x00\x00\x00\x01\xe9",
        b"array": b"A\x00\x00\x00\x03s\x00\x01",
    }
    properties = EncodedProperties(pika.BasicProperties("text/plain", "utf-8"), fields)
    native.channel.basic_publish("", inlet.name, b"m", properties)

    put_copy(harness, inlet, Place.RETRY, receive_and_ack(harness, inlet), delay=1)

    assert read_fields(receive_and_ack(harness, inlet).native).items() >= fields.items()


def test_an_envelope_without_headers_keeps_its_properties(harness, native):
    inlet = harness.declare()
    native.publish_message(
        inlet.name, b"{}", content_type=ENVELOPE_TYPE, message_id="m-1", priority=1
    )

    put_copy(harness, inlet, Place.DEAD, receive_and_ack(harness, inlet))

    _, properties, _ = native.get_message(f"{inlet.name}--dead")
    assert (properties.message_id, properties.priority, properties.delivery_mode) == ("m-1", 1, 2)


def test_expiration_and_death_history_are_restored_after_a_delay(harness, native):
    inlet = harness.declare()
    # With this history in a delay queue, the broker would drop the copy as a dead-letter cycle.
    history = [{"queue": inlet.name, "reason": "expired", "count": 2}]
    headers = {"x-death": history, "x-first-death-queue": inlet.name}
    native.publish_message(inlet.name, b"m", headers=headers, expiration="600000", priority=9)

    put_copy(harness, inlet, Place.RETRY, receive_and_ack(harness, inlet), delay=1)
    delayed = receive_and_ack(harness, inlet)
    put_copy(harness, inlet, Place.RETRY, delayed)

    assert delayed.headers is None
    assert pika.BasicProperties().decode(delayed.native).expiration is None
    _, properties, _ = native.get_message(inlet.name)
    assert (properties.expiration, properties.priority) == ("600000", 9)
    assert properties.headers.items() >= headers.items()
    assert not [name for name in properties.headers if name.startswith("mqkit-original-")]


@pytest.mark.parametrize("has_address", [False, True])
def test_a_high_priority_copy_never_enters_the_shared_delay_queues(harness, native, has_address):
    inlet = harness.declare(address=native.create_queue() if has_address else None)
    native.publish_message(inlet.channel.address or inlet.name, b"m", priority=9)

    put_copy(harness, inlet, Place.RETRY, receive_and_ack(harness, inlet), delay=1)

    _, properties, _ = native.get_message(inlet.channel.address or inlet.name)
    expected = ("mqkit.v1.delay-1s-high", 9) if has_address else ("mqkit.v1.delay-1s", None)
    assert (properties.headers["x-first-death-queue"], properties.priority) == expected


def test_values_that_would_be_refused_or_misrouted_move_to_headers(harness, native):
    inlet, other_queue = harness.declare(), native.create_queue()
    headers = {"CC": [other_queue], "mqkit-original-expiration": "soon"}
    original = pika.BasicProperties(headers=headers, user_id="someone-else")
    record = Record(b"m", native=b"".join(original.encode()))

    assert harness.adapter.put(inlet, Place.RETRY, [record]) == {}

    _, properties, _ = native.get_message(inlet.name)
    assert (properties.user_id, properties.expiration) == (None, None)
    assert properties.headers["mqkit-original-user-id"] == "someone-else"
    assert properties.headers["mqkit-header-CC"] == [other_queue]
    assert native.get_depth(other_queue) == 0


def test_a_header_never_becomes_a_validated_user_id(harness, native):
    inlet = harness.declare()
    native.publish_message(inlet.name, b"m", headers={"mqkit-original-user-id": "guest"})

    put_copy(harness, inlet, Place.RETRY, receive_and_ack(harness, inlet))

    assert native.get_message(inlet.name)[1].user_id is None


def test_a_renewed_dead_letter_keeps_everything(harness, native):
    inlet = Inlet(Channel(harness.declare().name), dead_letter=native.create_queue())
    native.publish_message(inlet.dead_letter, b"{}", headers=HEADERS, **PROPERTIES)

    for _ in range(12):
        browser = harness.adapter.browse(inlet, Place.DEAD)
        delivery = wait_until(lambda browser=browser: browser.read(1))[0]
        browser.close()

    assert delivery.redeliveries < 10
    assert_original(native.get_message(inlet.dead_letter)[1])


def test_only_the_header_that_nests_too_deeply_is_dropped(harness, native):
    inlet, value = harness.declare(), b"V"
    for _ in range(40):
        value = b"A" + len(value).to_bytes(4) + value
    fields = {b"deep": value, b"flat": b"t\x01"}
    properties = EncodedProperties(pika.BasicProperties(message_id="m-1"), fields)
    native.channel.basic_publish("", inlet.name, b"m", properties)

    put_copy(harness, inlet, Place.DEAD, receive_and_ack(harness, inlet))

    _, dead, _ = native.get_message(f"{inlet.name}--dead")
    assert (dead.message_id, dead.headers["flat"]) == ("m-1", True)
    assert dead.headers["mqkit-lost-headers"].startswith("deep: ")


@pytest.mark.parametrize(("value", "expected"), [("v", "v"), ("", None), (None, None)])
def test_the_id_and_type_are_the_amqp_properties_or_none(harness, native, value, expected):
    inlet = harness.declare()
    native.publish_message(inlet.name, b"m", message_id=value, type=value)

    delivery = receive_and_ack(harness, inlet)

    assert (delivery.id, delivery.type) == (expected, expected)


def test_a_move_keeps_properties_and_typed_headers(url, broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs"))
    native.publish_message(broker.plan(queue).resources[0][1], b"{}", headers=HEADERS, **PROPERTIES)

    with mqkit.connect(url, namespace=f"test-{token_hex(5)}") as target:
        try:
            Move(queue, broker, target).run(lambda count: None)
            with target.consumer(queue) as consumer:
                [message] = consumer.receive(timeout=TEST_TIMEOUT)
        finally:
            target.delete(queue)

    assert_original(pika.BasicProperties().decode(message._state.delivery.native))
