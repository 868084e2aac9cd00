"""The topics and subscriptions that the adapter creates and finds."""

import json
from secrets import token_hex

import pytest

import mqkit
from contract_tests.brokers import uses_pstest
from mqkit.adapter import (
    Channel,
    Inlet,
    NotFound,
    Place,
    Record,
    SubscriberCheck,
)
from mqkit_pubsub import api
from tests.pubsub.helpers import get_path, send_records


def test_subscriptions_never_expire_keep_messages_longest_and_count_deliveries(harness, proxy):
    inlet = harness.declare("billing", harness.connect_through(proxy))

    created = {
        s.name.removeprefix(get_path(inlet)): s for s in proxy.get_requests(api.CREATE_SUBSCRIPTION)
    }
    assert created.keys() == {"", "--retry", "--dead", "--trials"}
    for each in created.values():
        assert each.HasField("expiration_policy") and not each.expiration_policy.HasField("ttl")
        assert each.message_retention_duration.seconds == 31 * 86400
    for each in (created[""], created["--retry"]):
        policy = each.dead_letter_policy
        assert (policy.dead_letter_topic, policy.max_delivery_attempts) == (
            created["--dead"].topic,
            100,
        )
    planned = {name for _, name in harness.adapter.plan(inlet.channel, [inlet]).resources}
    created = proxy.get_requests(api.CREATE_TOPIC) + proxy.get_requests(api.CREATE_SUBSCRIPTION)
    assert planned == {each.name for each in created}


def test_a_topic_whose_subscription_is_gone_refuses_records(harness, native):
    inlet = harness.declare()
    for suffix in ("", "--dead"):
        native.subscriber.delete_subscription(subscription=get_path(inlet) + suffix)

    with pytest.raises(NotFound, match="no subscription"):
        harness.adapter.send(inlet.channel, [Record(b"lost")], 60)
    with pytest.raises(NotFound, match="no subscription"):
        harness.adapter.put(inlet, Place.DEAD, [Record(b"lost")])


def test_a_send_reports_a_listed_groups_deleted_subscription_and_the_next_recreates_it(
    url, native, cleanup, monkeypatch
):
    monkeypatch.setattr(SubscriberCheck, "interval", 0)
    broker = cleanup.enter_context(mqkit.connect(url))
    topic = mqkit.Topic(f"test-{token_hex(5)}", groups=["audit", "billing"])
    cleanup.callback(broker.delete, topic)
    broker.producer(topic).send("first")
    billing = f"projects/mqkit-test/subscriptions/{topic.name}--billing"
    native.subscriber.delete_subscription(subscription=billing)

    with pytest.raises(NotFound, match=r"--billing.* was deleted"):
        broker.producer(topic).send("refused")
    broker.producer(topic).send("second")

    assert json.loads(native.receive_message(billing).data)["data"] == "second"


@pytest.mark.skipif(uses_pstest(), reason="pstest keeps a deleted topic's subscription attached")
def test_a_recreated_topic_does_not_count_its_old_subscription(harness, native):
    inlet = harness.declare()
    native.publisher.delete_topic(topic=get_path(inlet, "topics"))
    native.publisher.create_topic(name=get_path(inlet, "topics"))

    with pytest.raises(NotFound, match="no subscription"):
        harness.adapter.send(inlet.channel, [Record(b"lost")], 60)


def test_a_send_follows_declare_though_the_subscription_is_not_listed_yet(harness, proxy):
    proxy.rules[api.LIST_SUBSCRIPTIONS] = lambda *_: api.LIST_SUBSCRIPTIONS.response()
    adapter = harness.connect_through(proxy)
    inlet = harness.declare(adapter=adapter)

    send_records(adapter, inlet, Record(b"sent"))

    assert harness.receive_deliveries(harness.subscribe(inlet), 1)[0].body == b"sent"


@pytest.mark.parametrize("name", ["q", "google-events"])
def test_names_that_pubsub_refuses_get_a_prefix(harness, emulator, name):
    adapter = harness.create_adapter(f"pubsub://test-{token_hex(5)}?emulator={emulator}")
    channel = Channel(name, fanout=True)

    adapter.declare(channel, [Inlet(channel, "a"), Inlet(channel, "b")])

    assert adapter.groups(channel) == ["a", "b"]
    adapter.delete(channel, [])
    with pytest.raises(NotFound):
        adapter.browse(Inlet(channel, "b"), Place.DEAD).read(1)


def test_a_missing_topic_is_distinguished_from_one_without_groups(harness):
    channel = Channel(f"test-{token_hex(5)}", fanout=True)
    with pytest.raises(NotFound):
        harness.adapter.groups(channel)

    harness.register_deletion(Inlet(channel, "unused"))
    harness.adapter.declare(channel, [])

    assert harness.adapter.groups(channel) == []
