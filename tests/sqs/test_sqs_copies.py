"""Retry, dead-letter and redrive copies of other services' messages."""

import json

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT
from mqkit.adapter import ENVELOPE_TYPE, Record
from mqkit_sqs.encoding import decode_message, encode_record

ATTRIBUTES = {
    "count": {"DataType": "Number", "StringValue": "7"},
    "ratio": {"DataType": "Number.float", "StringValue": "1.5"},
    "digest": {"DataType": "Binary", "BinaryValue": b"\xff\x00"},
    "image": {"DataType": "Binary.gif", "BinaryValue": b"GIF89a"},
    "tags": {"DataType": "String.Array", "StringValue": '["a"]'},
    "content-type": {"DataType": "String.mime", "StringValue": "application/json"},
}
TRACE = "Root=1-5759e988-bd862e3fe1be46a994272793"


def send_original(native, queue, attributes):
    native.sqs.send_message(
        QueueUrl=queue.address,
        MessageBody="{}",
        MessageAttributes=attributes,
        MessageSystemAttributes={"AWSTraceHeader": {"DataType": "String", "StringValue": TRACE}},
        MessageGroupId="tenant-1",
    )


def assert_original(message):
    assert message["MessageAttributes"].pop("mqkit")
    assert message["MessageAttributes"] == ATTRIBUTES
    system = message["Attributes"]
    assert (system["AWSTraceHeader"], system["MessageGroupId"]) == (TRACE, "tenant-1")


def decode_attributes(attributes):
    system = {"ApproximateReceiveCount": "1", "SentTimestamp": "0"}
    message = {"Body": "{}", "MessageId": "id", "ReceiptHandle": "handle", "Attributes": system}
    return decode_message(message | {"MessageAttributes": attributes})


def copy_attributes(attributes, note):
    delivery = decode_attributes(attributes)
    record = Record(b"{}", None, delivery.content_type, note, delivery.headers, 0, delivery.native)
    return encode_record(record, fifo=False)["MessageAttributes"]


@pytest.mark.parametrize("outcome", ["retry", "dead letter", "redrive"])
def test_a_copy_keeps_attribute_types_and_system_attributes(
    broker, native, declare_destination, outcome
):
    queue = declare_destination(
        mqkit.Queue("jobs", address=native.create_queue(), dead_letter=native.create_queue())
    )
    send_original(native, queue, ATTRIBUTES)

    with broker.consumer(queue, prefetch=1, lease=2) as consumer:
        [message] = consumer.receive(timeout=TEST_TIMEOUT)
        message.retry(delay=1.5) if outcome == "retry" else message.dead_letter("no")
    if outcome == "redrive":
        assert broker.dead_letters(queue).redrive(all=True) == 1

    assert_original(
        native.receive_message(queue.dead_letter if outcome == "dead letter" else queue.address)
    )


def test_attributes_past_the_tenth_keep_their_types_in_the_encoding_header():
    attributes = {f"h{index}": ATTRIBUTES["count"] for index in range(9)}
    attributes["digest"] = ATTRIBUTES["digest"]

    copied = copy_attributes(attributes, "note")

    assert copied["mqkit-encoding"]["StringValue"] == (
        r'{"v":1,"headers":{"digest":"\udcff\u0000","h8":"7"},'
        r'"types":{"digest":"Binary","h8":"Number"}}'
    )
    assert copy_attributes(copied, None) == attributes


@pytest.mark.parametrize(
    ("data_type", "value"), [("Number", "seven"), ("Other", "7"), ("Binary", "\ud800")]
)
def test_a_type_that_sqs_would_refuse_stays_in_the_encoding_header(data_type, value):
    text = json.dumps({"v": 1, "headers": {"h": value}, "types": {"h": data_type}})

    copied = copy_attributes({"mqkit-encoding": {"DataType": "String", "StringValue": text}}, None)

    assert list(copied) == ["mqkit-encoding"]
    assert decode_attributes(copied).headers == {"h": value}


def test_a_copy_keeps_the_cloudevents_content_type():
    attributes = {"content-type": {"DataType": "String", "StringValue": ENVELOPE_TYPE}}

    assert copy_attributes(attributes, None) == attributes
