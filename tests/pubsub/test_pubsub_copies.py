"""Retry, dead-letter and redrive copies of other services' messages."""

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT
from mqkit.adapter import NOTE_ROOM, Record
from mqkit_pubsub.api import PUBLISH, PULL
from mqkit_pubsub.encoding import decode_messages, encode_record
from tests.pubsub.request_limits import find_violations

ATTRIBUTES = {
    "Content-Type": "application/json",
    "MQKIT": "not the metadata header",
    "googclient_traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    "empty": "",
    **{f"h{index}": "v" for index in range(90)},
}
ORDERING_KEY = "customer 7, café"


def decode_message(data, attributes):
    response = PULL.response()
    response.received_messages.add(message={"data": data, "attributes": attributes})
    return decode_messages(response.received_messages, "subscription")[0]


def test_a_retry_and_a_dead_letter_keep_attributes_and_ordering_key(
    broker, native, declare_destination
):
    source, dead = native.create_subscription(), native.create_subscription()
    queue = declare_destination(mqkit.Queue("jobs", address=source.name, dead_letter=dead.topic))
    original = {"data": b"{}", "attributes": ATTRIBUTES, "ordering_key": ORDERING_KEY}
    [message_id] = native.publisher.publish(topic=source.topic, messages=[original]).message_ids
    ids = []

    def receive_message():
        [message] = consumer.receive(timeout=TEST_TIMEOUT)
        ids.append(message.id)
        return message

    with broker.consumer(queue) as consumer:
        receive_message().retry(delay=0)
        receive_message().dead_letter("no")
        copy = native.receive_message(dead.name)

    attributes = dict(copy.attributes)
    assert attributes.pop("mqkit")
    assert (attributes, copy.ordering_key) == (ATTRIBUTES, ORDERING_KEY)
    assert ids == [message_id] * 2


@pytest.mark.parametrize(
    "attributes",
    [
        {f"h{index}": "v" for index in range(100)},
        {f"h{index}": "v" * 1000 for index in range(60)},
        {"content-type": "a", "Content-Type": "b", "googclient_schemaname": "s"},
        {"mqkit-encoding": '{"v":1,"headers":{"Content-Type":"b"}}'},
    ],
    ids=["count", "size", "reserved", "encoded"],
)
def test_a_copy_at_the_limits_is_a_legal_message_with_the_same_headers(attributes):
    first = decode_message(b"m", attributes)
    record = Record(b"m", None, first.content_type, "n" * NOTE_ROOM, first.headers, 1, first.native)

    data, copied = encode_record(record, 1000.0)

    messages = [{"data": data, "attributes": copied}]
    assert (
        list(find_violations(PUBLISH.request(topic="projects/p/topics/jobs", messages=messages)))
        == []
    )
    second = decode_message(data, copied)
    assert second.body == b"m"
    assert (second.content_type, second.headers) == (first.content_type, first.headers)
