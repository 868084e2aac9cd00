"""Exchanges, queues and messages that mqkit did not create."""

import json
from datetime import UTC, datetime
from decimal import Decimal
from secrets import token_hex

import pytest
from cloudevents.core.bindings import rabbitmq as binding
from cloudevents.core.v1.event import CloudEvent

import mqkit
from contract_tests.waiting import wait_until
from tests.adapters import receive

# Set up before the broker, and so closed after it.
pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_bare_json_text_and_bytes_arrive_from_an_existing_queue(
    broker, native, declare_destination, kind
):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue(kind)))
    native.publish_message(
        queue.address, b'{"n": 1}', content_type="application/json", message_id="m-1"
    )
    native.publish_message(queue.address, "héllo".encode(), content_type="text/plain")
    native.publish_message(queue.address, b"\xff\x00", content_type="application/octet-stream")

    messages = receive(broker, queue, 3)
    assert [message.payload for message in messages] == [{"n": 1}, "héllo", b"\xff\x00"]
    assert messages[0].id == "m-1"


def publish_nested_headers(native, monkeypatch, queue):
    headers = {}
    for _ in range(40):
        headers = {"nested": headers}
    with monkeypatch.context() as patch:
        patch.setattr("pika.data._MAX_FIELD_NESTING_DEPTH", 50)
        native.publish_message(queue, b'"deep"', headers=headers)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_message_whose_headers_pika_cannot_decode_is_dead_lettered(
    broker, native, declare_destination, monkeypatch, kind
):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue(kind)))
    publish_nested_headers(native, monkeypatch, queue.address)
    native.publish_message(queue.address, b'"plain"')
    handled = []

    with broker.consumer(queue) as consumer:
        consumer.start(lambda message: handled.append(message.payload))
        wait_until(lambda: handled and broker.stats(queue).dead)

    [dead_letter] = broker.dead_letters(queue).list()
    assert (dead_letter.body, dead_letter.reason, handled) == (b'"deep"', "invalid", ["plain"])
    assert "nest more than 32 deep" in dead_letter.message.headers["mqkit-lost-headers"]
    assert native.get_depth(queue.address) == 0


def test_a_dead_letter_whose_headers_pika_cannot_decode_is_listed(
    broker, native, declare_destination, monkeypatch
):
    queue = declare_destination(
        mqkit.Queue("jobs", address=native.create_queue(), dead_letter=native.create_queue())
    )
    publish_nested_headers(native, monkeypatch, queue.dead_letter)

    [dead_letter] = broker.dead_letters(queue).list()

    assert (dead_letter.body, dead_letter.reason) == (b'"deep"', "broker")


def test_headers_too_large_to_copy_retry_in_place_and_are_omitted_from_the_dead_letter(
    broker, native, declare_destination
):
    def fail_message(message):
        seen.append(message.headers)
        raise ValueError("no")

    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue()))
    headers, seen = {"large": "v" * 125_000, "small": "kept"}, []
    native.publish_message(queue.address, b'"wide"', headers=headers)

    with broker.consumer(queue, retry=mqkit.Retry(delays=[0.1])) as consumer:
        consumer.start(fail_message)
        wait_until(lambda: broker.stats(queue).dead)

    [dead_letter] = broker.dead_letters(queue).list()
    assert seen == [headers] * 2
    assert (dead_letter.body, dead_letter.reason) == (b'"wide"', "failed")
    assert dead_letter.message.headers == {"small": "kept", "mqkit-lost-headers": "large"}


def test_typed_headers_and_properties_arrive_as_text(broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue()))
    headers = {
        "int": 7,
        "long": 2**40,
        "float": 1.5,
        "decimal": Decimal("9.95"),
        "bool": True,
        "null": None,
        "bytes": b"raw",
        "time": datetime(2030, 1, 2, tzinfo=UTC),
        "table": {"list": [2**40, "a"]},
    }
    native.publish_message(
        queue.address, b"{}", headers=headers, reply_to="me", correlation_id="c-1"
    )

    assert receive(broker, queue)[0].headers == {
        "int": "7",
        "long": "1099511627776",
        "float": "1.5",
        "decimal": "9.95",
        "bool": "true",
        "null": "",
        "bytes": "raw",
        "time": "2030-01-02T00:00:00+00:00",
        "table": '{"list":[1099511627776,"a"]}',
        "amqp.reply_to": "me",
        "amqp.correlation_id": "c-1",
    }


@pytest.mark.parametrize("encode", [binding.to_structured_event, binding.to_binary_event])
def test_cloudevents_arrive_in_either_mode(broker, native, declare_destination, encode):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue()))
    attributes = {"id": "e-1", "type": "order.placed", "source": "/shop", "specversion": "1.0"}
    sent = encode(CloudEvent(attributes | {"datacontenttype": "application/json"}, {"n": 1}))
    native.publish_message(
        queue.address, sent.body, headers=sent.headers, content_type=sent.content_type
    )

    [message] = receive(broker, queue)
    assert (message.id, message.type, message.payload) == ("e-1", "order.placed", {"n": 1})


def test_the_cloudevents_sdk_reads_a_sent_message(broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue()))
    receipt = broker.producer(queue).send({"n": 1})

    _, properties, body = native.get_message(queue.address)
    event = binding.from_rabbitmq_event(binding.RabbitMQMessage({}, properties.content_type, body))
    assert (event.get_id(), event.get_data()) == (receipt.id, {"n": 1})
    assert properties.delivery_mode == 2


def test_a_native_client_reads_bare_payloads_under_the_given_routing_key(
    broker, native, declare_destination
):
    exchange, queue = native.create_exchange("direct"), native.create_queue()
    native.channel.queue_bind(queue, exchange, "order.placed")
    topic = declare_destination(
        mqkit.Topic("orders", address=f"{exchange}/order.placed", envelope=False)
    )
    broker.producer(topic).send({"n": 1}, headers={"tenant": "a", "amqp.reply_to": "me"})

    _, properties, body = native.get_message(queue)
    assert json.loads(body) == {"n": 1}
    assert (properties.headers["tenant"], properties.reply_to) == ("a", "me")
    assert properties.content_type == "application/json"


def test_a_group_on_an_existing_exchange_gets_its_keys_and_retries_alone(
    broker, native, declare_destination
):
    exchange, other_queue = native.create_exchange("topic"), native.create_queue()
    native.channel.queue_bind(other_queue, exchange, "#")
    topic = declare_destination(
        mqkit.Topic("orders", address=f"{exchange}/order.*,refund", groups=["billing"])
    )
    keys = ["user.new", "order.placed", "refund"]
    for key in keys:
        native.publish_message(key, b"{}", exchange)
    seen = []

    def handle_message(message):
        seen.append((message.headers["amqp.routing_key"], message.attempt))
        if message.attempt == 1:
            raise mqkit.RetryLater(1.1)

    broker.consumer(topic, group="billing").start(handle_message)
    wait_until(lambda: len(seen) == 4)
    assert sorted(seen) == [("order.placed", 1), ("order.placed", 2), ("refund", 1), ("refund", 2)]
    assert native.get_depth(other_queue) == len(keys)


def test_deleting_a_destination_keeps_existing_resources(broker, native):
    exchange, queue, dead = (
        native.create_exchange("fanout"),
        native.create_queue(),
        native.create_queue(),
    )
    group = mqkit.Group("billing", address=queue, dead_letter=dead)
    topic = mqkit.Topic("orders", address=exchange, groups=[group])
    broker.declare(topic)
    broker.delete(topic)

    native.channel.exchange_declare(exchange, passive=True)
    assert native.get_depth(queue) == native.get_depth(dead) == 0


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_bound_queue_retries_and_dead_letters_with_nothing_created(url, native, kind):
    exchange, queue, dead = (
        native.create_exchange("fanout"),
        native.create_queue(kind),
        native.create_queue(kind),
    )
    native.channel.queue_bind(queue, exchange)
    group = mqkit.Group("billing", address=queue, dead_letter=dead)
    topic = mqkit.Topic(f"orders-{token_hex(5)}", address=exchange, groups=[group])
    attempts = []

    def fail_message(message):
        attempts.append(message.attempt)
        raise ValueError

    with mqkit.connect(url, create=False) as broker:
        broker.producer(topic).send("job")
        broker.consumer(topic, group="billing", retry=mqkit.Retry(delays=[0.1])).start(fail_message)
        [dead_letter] = wait_until(broker.dead_letters(topic, group="billing").list)
    assert (dead_letter.message.payload, attempts) == ("job", [1, 2])


@pytest.mark.parametrize("kind", [mqkit.Queue, mqkit.Topic])
def test_an_address_that_names_nothing_is_reported_and_not_created(broker, kind):
    for _ in range(2):
        with pytest.raises(mqkit.NotFound, match=r"no\.such\.thing"):
            broker.declare(kind("jobs", address="no.such.thing"))
