"""Topics, subscriptions and messages that mqkit did not create."""

import json
from secrets import token_hex

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

import mqkit
from contract_tests.brokers import uses_pstest
from mqkit.adapter import Channel, Facilities, Inlet, Place
from mqkit_pubsub import api
from tests.adapters import receive_one

EVENT = {"id": "e-1", "type": "order.placed", "source": "/shop", "specversion": "1.0"}


def create_with_dead_letters(native, limit):
    dead = native.create_subscription()
    policy = {"dead_letter_topic": dead.topic, "max_delivery_attempts": limit}
    return native.create_subscription(dead_letter_policy=policy), dead


@pytest.mark.parametrize(
    ("data", "attributes", "payload"),
    [
        (b'{"n": 1}', {}, {"n": 1}),
        ("héllo".encode(), {"content-type": "text/plain"}, "héllo"),
        (b"\xff\x00", {"Content-Type": "application/octet-stream"}, b"\xff\x00"),
    ],
)
def test_bare_payloads_arrive_with_their_attributes(
    broker, native, declare_destination, data, attributes, payload
):
    existing = native.create_subscription()
    queue = declare_destination(mqkit.Queue("jobs", address=existing.name))

    native.publish_message(existing.topic, data, attributes | {"tenant": "acme"})

    message = receive_one(broker, queue)
    assert (message.payload, message.headers) == (payload, {"tenant": "acme"})


def test_cloudevents_arrive_in_either_mode(broker, native, declare_destination):
    topic = declare_destination(
        mqkit.Topic("orders", address=native.create_topic(), groups=["billing"])
    )
    event = CloudEvent(EVENT | {"datacontenttype": "application/json"}, {"n": 1})
    binary = {f"ce-{name}": value for name, value in EVENT.items()}

    for data, attributes in (
        (JSONFormat().write(event), {"content-type": "application/cloudevents+json"}),
        (b'{"n": 1}', binary | {"content-type": "application/json"}),
    ):
        native.publish_message(topic.address, data, attributes)
        message = receive_one(broker, topic, group="billing")
        assert (message.id, message.type, message.payload) == ("e-1", "order.placed", {"n": 1})


def test_a_sent_message_is_a_cloudevent(broker, native):
    existing = native.create_subscription()

    receipt = broker.producer(mqkit.Topic("orders", address=existing.topic)).send({"n": 1})

    message = native.receive_message(existing.name)
    event = JSONFormat().read(CloudEvent, message.data)
    assert message.attributes["content-type"] == "application/cloudevents+json"
    assert (event.get_id(), event.get_data()) == (receipt.id, {"n": 1})


def test_without_an_envelope_other_services_get_the_bare_payload(broker, native):
    existing = native.create_subscription()
    topic = mqkit.Topic("orders", address=existing.topic, envelope=False)

    broker.producer(topic).send({"n": 1}, headers={"tenant": "acme"})

    message = native.receive_message(existing.name)
    assert (json.loads(message.data), message.attributes["tenant"]) == ({"n": 1}, "acme")


def test_an_existing_subscription_retries_and_dead_letters_with_no_admin_permissions(
    native, proxy, cleanup
):
    existing, dead = native.create_subscription(), native.create_subscription()
    proxy.refuse_requests(
        api.CREATE_TOPIC, api.CREATE_SUBSCRIPTION, api.GET_TOPIC, api.LIST_SUBSCRIPTIONS
    )
    broker = mqkit.connect(proxy.url, create=False, client_options=proxy.client_options)
    cleanup.enter_context(broker)
    group = mqkit.Group("billing", address=existing.name, dead_letter=dead.topic)
    topic = mqkit.Topic("orders", address=existing.topic, groups=[group])
    attempts = []

    def fail_message(message):
        attempts.append(message.attempt)
        raise ValueError

    receipt = broker.producer(topic).send({"n": 1})
    with broker.consumer(topic, group="billing", retry=mqkit.Retry(2, delay=0.1)) as consumer:
        consumer.start(fail_message)
        dead_letter = native.receive_message(dead.name)

    assert attempts == [1, 2]
    assert json.loads(dead_letter.data)["id"] == receipt.id


def test_an_existing_subscription_reports_its_delivery_limit_and_survives_delete(harness, native):
    existing, dead = create_with_dead_letters(native, 5)
    inlet = Inlet(Channel(f"test-{token_hex(5)}", address=existing.name))

    assert harness.adapter.inspect(inlet) == Facilities(frozenset([Place.DEAD]), 5)
    harness.adapter.declare(inlet.channel, [inlet])
    assert harness.adapter.inspect(inlet) == Facilities(frozenset(Place), 5)
    harness.adapter.delete(inlet.channel, [inlet])

    for each in (existing, dead):
        assert native.subscriber.get_subscription(subscription=each.name) == each
        assert list(native.publisher.list_topic_subscriptions(topic=each.topic)) == [each.name]


def test_options_that_an_existing_resource_cannot_support_are_refused_at_start(
    url, broker, native, cleanup
):
    existing = native.create_subscription()
    ordered = mqkit.Queue("jobs", address=existing.name, ordered=True)
    earliest_topic = mqkit.Topic(
        "log", address=existing.topic, groups=[mqkit.Group("g", start="earliest")]
    )
    restricted_broker = cleanup.enter_context(mqkit.connect(url, create=False))

    with pytest.raises(mqkit.Error, match="dead"):
        restricted_broker.consumer(mqkit.Queue("jobs", address=existing.name)).start(print)
    with pytest.raises(mqkit.ConfigError, match="without message ordering"):
        restricted_broker.consumer(ordered).start(print)
    with pytest.raises(mqkit.ConfigError, match="keeps no messages"):
        broker.declare(earliest_topic)


@pytest.mark.skipif(uses_pstest(), reason="pstest crashes after Seek")
def test_a_new_group_can_start_at_the_earliest_message_that_a_topic_keeps(
    broker, native, declare_destination
):
    address = native.create_topic(message_retention_duration={"seconds": 600})
    native.publish_message(address, b'"before"')

    topic = declare_destination(
        mqkit.Topic("log", address=address, groups=[mqkit.Group("g", start="earliest")])
    )

    assert receive_one(broker, topic, group="g").payload == "before"
