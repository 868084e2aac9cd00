"""SNS notifications that reach a queue without raw delivery."""

import asyncio
import json
from dataclasses import dataclass
from secrets import token_hex

import pytest

import mqkit
import mqkit.aio
from contract_tests.waiting import TEST_TIMEOUT
from mqkit.adapter import Channel, Inlet, Place
from mqkit_sqs.encoding import decode_message
from tests.adapters import receive_one

MINIMAL = {
    "Type": "Notification",
    "MessageId": "sns-1",
    "TopicArn": "arn:aws:sns:us-east-1:123456789012:orders",
    "Message": '{"amount": 5}',
    "Timestamp": "2030-01-02T00:00:00.000Z",
}
NOTIFICATION = MINIMAL | {"Signature": "c2ln", "SignatureVersion": "1", "UnsubscribeURL": "url"}


@dataclass
class Order:
    amount: int = 0


@pytest.fixture
def topic(native, declare_destination, cleanup):
    """An existing topic, whose group's queue is subscribed without raw delivery."""
    arn = native.sns.create_topic(Name=f"native-{token_hex(5)}")["TopicArn"]
    cleanup.callback(native.sns.delete_topic, TopicArn=arn)
    statement = {"Effect": "Allow", "Principal": "*", "Action": "sqs:*", "Resource": "*"}
    queue = native.create_queue(Policy=json.dumps({"Statement": [statement]}))
    endpoint = native.get_attributes(queue)["QueueArn"]
    native.sns.subscribe(TopicArn=arn, Protocol="sqs", Endpoint=endpoint)
    group = mqkit.Group("billing", address=queue, dead_letter=native.create_queue())
    return declare_destination(mqkit.Topic("orders", Order, address=arn, groups=[group]))


def decode_document(document, attributes=None):
    system = {"ApproximateReceiveCount": "1", "SentTimestamp": "0"}
    message = {"MessageId": "sqs-1", "ReceiptHandle": "handle", "Attributes": system}
    return decode_message(message | {"Body": json.dumps(document), "MessageAttributes": attributes})


def test_a_notification_is_unwrapped_and_its_copies_are_not(broker, native, topic):
    attributes = {"tenant": {"DataType": "String", "StringValue": "acme"}}
    message_id = native.sns.publish(
        TopicArn=topic.address, Message='{"amount": 5}', MessageAttributes=attributes
    )["MessageId"]
    [group], runs = topic.listed_groups, []

    def fail_message(message):
        runs.append((message.id, message.payload, message.headers, message.attempt))
        raise ValueError

    with broker.consumer(topic, group="billing", retry=mqkit.Retry(delays=[0.1])) as consumer:
        consumer.start(fail_message)
        dead = native.receive_message(group.dead_letter)

    assert runs == [(message_id, Order(5), {"tenant": "acme"}, attempt) for attempt in (1, 2)]
    document = json.loads(dead["Body"])
    assert (document["MessageId"], document["Message"]) == (message_id, '{"amount": 5}')
    assert list(dead["MessageAttributes"]) == ["mqkit"]


@pytest.mark.parametrize("envelope", [True, False])
def test_an_async_send_arrives_without_raw_delivery(url, broker, topic, envelope):
    async def send_order():
        destination = mqkit.Topic("orders", Order, address=topic.address, envelope=envelope)
        async with mqkit.aio.connect(url, create=False) as async_broker:
            return await async_broker.producer(destination).send(Order(5), headers={"a b": "c"})

    receipt = asyncio.run(asyncio.wait_for(send_order(), TEST_TIMEOUT))

    message = receive_one(broker, topic, group="billing")
    assert (message.id, message.payload, message.headers) == (receipt.id, Order(5), {"a b": "c"})


def test_the_subject_time_and_binary_attributes_are_read():
    attributes = {
        "digest": {"Type": "Binary", "Value": "/wA="},
        "content-type": {"Type": "String", "Value": "text/plain"},
    }

    delivery = decode_document(NOTIFICATION | {"Subject": "s", "MessageAttributes": attributes})

    assert delivery.headers == {"sns.subject": "s", "digest": "\udcff\x00"}
    assert (delivery.content_type, delivery.sent_at) == ("text/plain", 1_893_542_400)


@pytest.mark.parametrize(
    "document", [MINIMAL, MINIMAL | {"SequenceNumber": "1"}, NOTIFICATION | {"NewField": 1}]
)
def test_unsigned_and_extended_notifications_are_unwrapped(document):
    delivery = decode_document(document)

    assert (delivery.id, delivery.body) == ("sns-1", b'{"amount": 5}')


@pytest.mark.parametrize(
    "document",
    [
        *({k: v for k, v in NOTIFICATION.items() if k != missing} for missing in MINIMAL),
        MINIMAL | {"order_id": 7},
        NOTIFICATION | {"Type": "SubscriptionConfirmation"},
        NOTIFICATION | {"TopicArn": "orders"},
        NOTIFICATION | {"Message": {"amount": 5}},
        NOTIFICATION | {"Message": "\ud800"},
        NOTIFICATION | {"Timestamp": "yesterday"},
        NOTIFICATION | {"MessageAttributes": {"a": {"Type": "Binary", "Value": "?"}}},
        {"data": NOTIFICATION},
        [NOTIFICATION],
    ],
)
def test_a_document_that_only_resembles_a_notification_is_the_body(document):
    delivery = decode_document(document)

    assert (delivery.id, json.loads(delivery.body)) == ("sqs-1", document)


@pytest.mark.parametrize("envelope", [True, False])
def test_a_notification_that_is_sent_as_a_payload_stays_whole(
    broker, declare_destination, envelope
):
    queue = declare_destination(mqkit.Queue("jobs", envelope=envelope))

    broker.producer(queue).send(NOTIFICATION)

    assert receive_one(broker, queue).payload == NOTIFICATION


def test_two_dead_letters_of_one_notification_are_both_listed(harness, native):
    inlet = Inlet(Channel("jobs"), dead_letter=native.create_queue())
    for _ in range(2):
        native.send(inlet.dead_letter, json.dumps(NOTIFICATION))

    deliveries = harness.adapter.browse(inlet, Place.DEAD).read(2)

    assert [delivery.id for delivery in deliveries] == ["sns-1"] * 2
