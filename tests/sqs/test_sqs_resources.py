"""The queues, topics and subscriptions that the adapter creates, finds and deletes."""

import json
import time
from secrets import token_hex

import pytest

import mqkit
from contract_tests.brokers import Certificates
from mqkit.adapter import (
    Channel,
    ConfigError,
    Inlet,
    NotFound,
    Place,
    Record,
    SubscriberCheck,
)
from tests.sqs.emulator_proxy import EmulatorProxy
from tests.sqs.helpers import send_records


def delete_queues(native, *names):
    for name in names:
        native.sqs.delete_queue(QueueUrl=native.sqs.get_queue_url(QueueName=name)["QueueUrl"])


def test_a_group_gets_the_policies_and_retention_that_aws_needs(harness, native):
    inlet = harness.declare("billing")
    queue, dead = native.get_attributes(inlet.name), native.get_attributes(f"{inlet.name}--dead")
    topic = queue["QueueArn"].replace(":sqs:", ":sns:").removesuffix("--billing")

    for attributes in (queue, dead):
        assert attributes["MessageRetentionPeriod"] == "1209600"
        assert json.loads(attributes["Policy"])["Statement"] == [
            {
                "Effect": "Allow",
                "Principal": {"Service": "sns.amazonaws.com"},
                "Action": "sqs:SendMessage",
                "Resource": attributes["QueueArn"],
                "Condition": {"ArnEquals": {"aws:SourceArn": topic}},
            }
        ]
    target = {"deadLetterTargetArn": dead["QueueArn"]}
    assert json.loads(queue["RedrivePolicy"]) == target | {"maxReceiveCount": 1000}
    [found] = native.sns.list_subscriptions_by_topic(TopicArn=topic)["Subscriptions"]
    settings = native.sns.get_subscription_attributes(SubscriptionArn=found["SubscriptionArn"])
    assert settings["Attributes"]["RawMessageDelivery"] == "true"
    assert json.loads(settings["Attributes"]["RedrivePolicy"]) == target


def test_an_existing_group_queue_keeps_its_policy_and_allows_the_topic(harness, native):
    channel = harness.declare("first").channel
    existing_statement = {"Effect": "Allow", "Principal": "*", "Action": "sqs:GetQueueUrl"}
    name, policy = f"{channel.name}--second", json.dumps({"Statement": existing_statement})
    native.sqs.create_queue(QueueName=name, Attributes={"Policy": policy})

    for _ in range(2):
        harness.adapter.declare(channel, [Inlet(channel, "second")])

    kept, added = json.loads(native.get_attributes(name)["Policy"])["Statement"]
    assert (kept, added["Action"]) == (existing_statement, "sqs:SendMessage")
    assert harness.adapter.groups(channel) == ["first", "second"]


def test_delete_finds_unlisted_groups(harness, native):
    channel = harness.declare("g" * 64).channel

    harness.adapter.delete(channel, [])

    assert not native.sqs.list_queues(QueueNamePrefix=channel.name).get("QueueUrls")
    with pytest.raises(NotFound):
        harness.adapter.groups(channel)


def test_a_topic_with_no_subscription_refuses_a_send(harness):
    channel = harness.declare("only").channel
    harness.adapter.delete(channel, [])
    harness.adapter.declare(channel, [])

    with pytest.raises(NotFound, match="no group"):
        harness.adapter.send(channel, [Record(b"lost")], 60)


@pytest.mark.parametrize("deleted", ["queues", "subscription"])
def test_a_send_reports_a_listed_group_that_was_deleted_and_the_next_recreates_it(
    url, native, cleanup, monkeypatch, deleted
):
    monkeypatch.setattr(SubscriberCheck, "interval", 0)
    broker = cleanup.enter_context(mqkit.connect(url))
    topic = mqkit.Topic(f"test-{token_hex(5)}", groups=["audit", "billing"])
    cleanup.callback(broker.delete, topic)
    broker.producer(topic).send("first")
    billing = f"{topic.name}--billing"
    if deleted == "queues":
        delete_queues(native, billing, f"{billing}--dead")
    else:
        queue = native.get_attributes(billing)["QueueArn"]
        arn = queue.replace(":sqs:", ":sns:").removesuffix("--billing")
        found = native.sns.list_subscriptions_by_topic(TopicArn=arn)["Subscriptions"]
        [subscription] = [each["SubscriptionArn"] for each in found if each["Endpoint"] == queue]
        native.sns.unsubscribe(SubscriptionArn=subscription)

    with pytest.raises(NotFound, match=r"--billing.* was deleted"):
        broker.producer(topic).send("refused")
    broker.producer(topic).send("second")

    ready = [broker.stats(topic, group).ready for group in ("audit", "billing")]
    assert ready == [2, 1 if deleted == "queues" else 2]


def test_a_deleted_queue_is_not_a_group_though_its_subscription_remains(harness, url, native):
    channel = harness.declare("audit").channel
    harness.adapter.declare(channel, [Inlet(channel, "billing")])

    delete_queues(native, f"{channel.name}--billing")
    assert harness.create_adapter(url).groups(channel) == ["audit"]
    assert harness.create_adapter(url).send(channel, [Record(b"sent")], 60) == {}

    delete_queues(native, f"{channel.name}--audit")
    with pytest.raises(NotFound, match="no group"):
        harness.create_adapter(url).send(channel, [Record(b"lost")], 60)


@pytest.mark.parametrize("code", ["QueueDoesNotExist", "AccessDenied"])
def test_a_queue_that_is_hidden_from_a_producer_is_not_reported_as_deleted(harness, proxy, code):
    inlet = harness.declare("billing")
    proxy.refuse_requests("GetQueueUrl", status=400, code=code)
    adapter = harness.create_adapter(proxy.url)

    assert adapter.groups(inlet.channel) == ["billing"]
    send_records(adapter, inlet, Record(b"sent"))


def test_a_pending_subscription_is_not_a_subscriber(harness, proxy):
    inlet = harness.declare("billing")
    member = "<SubscriptionArn>PendingConfirmation</SubscriptionArn><Endpoint>e</Endpoint>"
    proxy.list_subscriptions(f"<member>{member}</member>")

    with pytest.raises(NotFound, match="no group"):
        harness.create_adapter(proxy.url).send(inlet.channel, [Record(b"lost")], 60)


def test_a_send_follows_declare_though_sns_does_not_list_the_subscription_yet(harness, proxy):
    inlet = Inlet(harness.declare("first").channel, "second")
    proxy.list_subscriptions("")
    adapter = harness.create_adapter(proxy.url)

    adapter.declare(inlet.channel, [inlet])
    send_records(adapter, inlet, Record(b"sent"))

    assert harness.receive_deliveries(harness.subscribe(inlet), 1)[0].body == b"sent"


def test_a_new_queue_is_not_used_for_a_second(harness, endpoint, cleanup, tmp_path):
    def record_creation(params, forward):
        created[params["QueueName"]] = time.monotonic()
        return forward(params)

    def record_queue_age(params, forward):
        ages.append(time.monotonic() - created[params["QueueUrl"].rpartition("/")[2]])
        return forward(params)

    created, ages = {}, []
    channel = harness.declare("first").channel
    certificates = Certificates(tmp_path)
    proxy = cleanup.enter_context(EmulatorProxy(endpoint.removeprefix("http://"), certificates))
    proxy.rules = {"CreateQueue": record_creation, "GetQueueAttributes": record_queue_age}

    adapter = harness.create_adapter(proxy.url, verify=str(certificates.ca))
    adapter.declare(channel, [Inlet(channel, "a"), Inlet(channel, "b")])

    assert min(ages) >= 1
    assert time.monotonic() - max(created.values()) >= 1


def test_an_existing_dead_letter_queue_allows_the_topic(harness, native):
    inlet = Inlet(harness.declare("first").channel, "second")
    native.sqs.create_queue(QueueName=f"{inlet.name}--dead")

    harness.adapter.declare(inlet.channel, [inlet])

    [statement] = json.loads(native.get_attributes(f"{inlet.name}--dead")["Policy"])["Statement"]
    assert statement["Condition"]["ArnEquals"]["aws:SourceArn"].endswith(inlet.channel.name)


@pytest.mark.parametrize("options", [{"fanout": True}, {"ordered": True}])
def test_a_name_cannot_be_declared_with_a_second_definition(harness, options):
    name = harness.declare().channel.name

    with pytest.raises(ConfigError, match="exists as a queue"):
        harness.adapter.declare(Channel(name, **options), [])


@pytest.mark.parametrize("status", [403, 503])
def test_a_queue_can_be_declared_without_sns_or_sts(harness, proxy, cleanup, status):
    proxy.refuse_requests("GetCallerIdentity", "GetTopicAttributes", status=status)
    inlet = Inlet(Channel(f"test-{token_hex(5)}"))
    cleanup.callback(harness.adapter.delete, inlet.channel, [inlet])

    harness.create_adapter(proxy.url).declare(inlet.channel, [inlet])

    assert harness.adapter.inspect(inlet).places == set(Place)
