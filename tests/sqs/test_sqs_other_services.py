"""Queues, topics and messages that mqkit did not create."""

import json
from secrets import token_hex

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

import mqkit
from contract_tests.waiting import wait_until
from mqkit.adapter import Channel, Inlet, Place
from tests.adapters import receive_one

EVENT = {"id": "e-1", "type": "order.placed", "source": "/shop", "specversion": "1.0"}


def create_with_dead_letters(native, limit):
    dead = native.create_queue()
    policy = {
        "deadLetterTargetArn": native.get_attributes(dead)["QueueArn"],
        "maxReceiveCount": limit,
    }
    return native.create_queue(RedrivePolicy=json.dumps(policy)), dead


def test_bare_json_and_text_arrive_with_their_attributes(broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue()))
    attributes = {
        "count": {"DataType": "Number", "StringValue": "7"},
        "tenant": {"DataType": "String", "StringValue": "acme"},
    }

    native.sqs.send_message(
        QueueUrl=queue.address, MessageBody='{"n": 1}', MessageAttributes=attributes
    )
    message = receive_one(broker, queue)
    assert (message.payload, message.headers) == ({"n": 1}, {"count": "7", "tenant": "acme"})

    native.send(queue.address, "aGVsbG8=", {"content-type": "text/plain"})
    assert receive_one(broker, queue).payload == "aGVsbG8="


def test_cloudevents_arrive_in_either_mode(broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue()))
    event = CloudEvent(EVENT | {"datacontenttype": "application/json"}, {"n": 1})
    binary = {f"ce-{name}": value for name, value in EVENT.items()}

    native.send(queue.address, JSONFormat().write(event).decode())
    native.send(queue.address, '{"n": 1}', binary | {"content-type": "application/json"})

    for message in (receive_one(broker, queue), receive_one(broker, queue)):
        assert (message.id, message.type, message.payload) == ("e-1", "order.placed", {"n": 1})


def test_a_sent_message_is_a_cloudevent(broker, native, declare_destination):
    queue = declare_destination(mqkit.Queue("jobs", address=native.create_queue()))

    receipt = broker.producer(queue).send({"n": 1})

    event = JSONFormat().read(CloudEvent, native.receive_message(queue.address)["Body"])
    assert (event.get_id(), event.get_data()) == (receipt.id, {"n": 1})


def test_an_existing_topics_subscriber_gets_the_bare_payload(broker, native, cleanup):
    arn, queue = (
        native.sns.create_topic(Name=f"native-{token_hex(5)}")["TopicArn"],
        native.create_queue(),
    )
    cleanup.callback(native.sns.delete_topic, TopicArn=arn)
    statement = {"Effect": "Allow", "Principal": "*", "Action": "sqs:*", "Resource": "*"}
    policy = json.dumps({"Statement": [statement]})
    native.sqs.set_queue_attributes(QueueUrl=queue, Attributes={"Policy": policy})
    native.sns.subscribe(
        TopicArn=arn,
        Protocol="sqs",
        Endpoint=native.get_attributes(queue)["QueueArn"],
        Attributes={"RawMessageDelivery": "true"},
    )
    topic = mqkit.Topic("orders", address=arn, envelope=False)

    broker.producer(topic).send({"n": 1}, headers={"tenant": "acme"})
    broker.delete(topic)

    message = native.receive_message(queue)
    assert json.loads(message["Body"]) == {"n": 1}
    assert message["MessageAttributes"]["tenant"]["StringValue"] == "acme"
    assert len(native.sns.list_subscriptions_by_topic(TopicArn=arn)["Subscriptions"]) == 1


@pytest.mark.parametrize("form", ["url", "arn"])
def test_an_existing_queue_retries_and_dead_letters_with_no_admin_permissions(
    native, proxy, cleanup, form
):
    url, dead = create_with_dead_letters(native, 50)
    proxy.refuse_requests("CreateQueue", "SetQueueAttributes", "ListQueues", "GetCallerIdentity")
    broker = cleanup.enter_context(mqkit.connect(proxy.url, create=False))
    queue = mqkit.Queue(
        "jobs", address=url if form == "url" else native.get_attributes(url)["QueueArn"]
    )
    headers = {f"h{index}": "v" for index in range(10)}
    native.send(url, '{"n": 1}', headers)
    runs = []

    def fail_message(message):
        runs.append((message.attempt, message.headers))
        raise ValueError

    with broker.consumer(queue, retry=mqkit.Retry(attempts=2, delay=0.1)) as consumer:
        consumer.start(fail_message)
        dead_letter = native.receive_message(dead)

    assert runs == [(1, headers), (2, headers)]
    assert dead_letter["Body"] == '{"n": 1}'


def test_an_existing_queue_reports_its_delivery_limit_and_survives_delete(harness, native):
    url, dead = create_with_dead_letters(native, 3)
    inlet = Inlet(Channel(f"test-{token_hex(5)}", address=url))
    before = native.get_attributes(url)

    assert harness.adapter.inspect(inlet).places == {Place.RETRY, Place.DEAD}
    harness.adapter.declare(inlet.channel, [inlet])
    facilities = harness.adapter.inspect(inlet)
    [created] = native.sqs.list_queues(QueueNamePrefix=inlet.name)["QueueUrls"]
    harness.adapter.delete(inlet.channel, [inlet])

    assert (facilities.places, facilities.delivery_limit) == (set(Place), 3)
    assert created.endswith("--trials")
    assert native.get_attributes(url) == before
    assert native.get_attributes(dead)["ApproximateNumberOfMessages"] == "0"


def test_messages_that_sqs_dead_lettered_can_be_listed(broker, native, declare_destination):
    url, _ = create_with_dead_letters(native, 1)
    queue = declare_destination(mqkit.Queue("jobs", address=url))
    native.send(url, '"poison"')

    def list_dead_letters():
        native.sqs.receive_message(QueueUrl=url, VisibilityTimeout=0)
        return broker.dead_letters(queue).list()

    assert [dead_letter.body for dead_letter in wait_until(list_dead_letters)] == [b'"poison"']


def test_options_that_an_existing_queue_cannot_support_are_refused_at_start(url, native):
    address = native.create_queue()

    with mqkit.connect(url, create=False) as broker:
        with pytest.raises(mqkit.Error, match="dead"):
            broker.consumer(mqkit.Queue("jobs", address=address)).start(print)
        with pytest.raises(mqkit.ConfigError, match="not FIFO"):
            broker.producer(mqkit.Queue("jobs", address=address, ordered=True)).send(1, key="k")
        with pytest.raises(mqkit.ConfigError, match="region"):
            broker.stats(mqkit.Queue("jobs", address="arn:aws:sqs:eu-west-1:000000000000:jobs"))
