"""Existing streams, and entries that other clients write and read."""

import json
from itertools import chain
from zlib import crc32

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

import mqkit
from contract_tests.waiting import wait_until
from mqkit.adapter import Channel, Inlet, LeaseLost
from tests.adapters import receive_one


@pytest.fixture
def connect(server, native, cleanup):
    native.xgroup_create("events", "theirs", mkstream=True)
    return lambda options="", **connect_options: cleanup.enter_context(
        mqkit.connect(f"{server.url}?timeout=60&{options}", **connect_options)
    )


@pytest.mark.parametrize(
    ("fields", "payload", "headers"),
    [
        ({"body": '{"n": 1}', "tenant": "acme"}, {"n": 1}, {"tenant": "acme"}),
        ({"content-type": "text/plain", "body": "héllo"}, "héllo", {}),
        ({"body": b"\xff\0", "content-type": "application/octet-stream"}, b"\xff\0", {}),
        ({"order": "A1", "cents": 995}, {"order": "A1", "cents": "995"}, {}),
        ({"mqkit-headers": "[", "body": "1"}, 1, {"mqkit-headers": "["}),
    ],
    ids=["json", "text", "bytes", "own fields", "clashing field"],
)
def test_another_clients_entry_reaches_a_handler(connect, native, fields, payload, headers):
    entry_id = native.xadd("events", fields).decode()
    [(_, stored)] = native.xrange("events")
    id = f"{entry_id}@events:{crc32(b'\0'.join(chain.from_iterable(stored.items())))}"
    message = receive_one(connect(), mqkit.Queue("jobs", address="events"))
    assert (message.id, message.payload, message.headers) == (id, payload, headers)


@pytest.mark.parametrize("mode", ["structured", "binary"])
def test_cloudevents_arrive_in_either_mode(connect, native, mode):
    attributes = {"id": "e1", "type": "order.placed", "source": "/shop", "specversion": "1.0"}
    if mode == "structured":
        event = CloudEvent(attributes | {"datacontenttype": "application/json"}, {"n": 1})
        native.xadd("events", {"body": JSONFormat().write(event)})
    else:
        fields = {f"ce_{name}": value for name, value in attributes.items()}
        native.xadd("events", fields | {"content-type": "application/json", "body": '{"n": 1}'})

    message = receive_one(connect(), mqkit.Queue("jobs", address="events"))
    assert (message.id, message.type, message.payload) == ("e1", "order.placed", {"n": 1})


def test_the_cloudevents_sdk_reads_what_mqkit_sends(connect, native):
    receipt = connect().producer(mqkit.Queue("jobs", address="events")).send({"n": 1})
    [(_, fields)] = native.xrange("events")
    event = JSONFormat().read(CloudEvent, fields[b"body"])
    assert (event.get_id(), event.get_data()) == (receipt.id, {"n": 1})


def test_a_bare_payload_goes_in_the_field_that_the_url_names(connect, native):
    broker, queue = connect("field=data"), mqkit.Queue("jobs", address="events", envelope=False)
    broker.producer(queue).send({"n": 1}, headers={"tenant": "acme"})

    [(_, fields)] = native.xrange("events")
    assert (json.loads(fields[b"data"]), fields[b"tenant"]) == ({"n": 1}, b"acme")
    assert receive_one(broker, queue).payload == {"n": 1}


def test_a_payloads_members_can_be_the_entrys_fields(connect, native):
    broker, queue = connect("field=*"), mqkit.Queue("jobs", address="events", envelope=False)
    with pytest.raises(mqkit.BatchError) as batch:
        broker.producer(queue).send_batch([{"body": "é", "cents": 995}, "not an object"])

    assert [outcome.status for outcome in batch.value.outcomes] == ["sent", "refused"]
    [(_, fields)] = native.xrange("events")
    del fields[b"mqkit"]
    assert fields == {b"body": "é".encode(), b"cents": b"995"}
    assert receive_one(broker, queue).payload == {"body": "é", "cents": "995"}
    with pytest.raises(mqkit.ConfigError, match="envelope=False"):
        broker.producer(mqkit.Queue("jobs", address="events")).send({"n": 1})


def test_an_existing_group_retries_and_dead_letters_with_nothing_created(connect, native):
    native.xadd("failed", {"body": "older"})
    native.xadd("events", {"body": "1"})
    broker = connect(create=False)
    group = mqkit.Group("billing", address="theirs", dead_letter="failed")
    topic = mqkit.Topic("orders", address="events", groups=[group])
    attempts = []

    def fail_message(message):
        attempts.append(message.attempt)
        raise ValueError

    with broker.consumer(topic, group=group, retry=mqkit.Retry(attempts=2, delay=0.01)) as consumer:
        consumer.start(fail_message)
        wait_until(lambda: native.xlen("failed") == 2)

    assert attempts == [1, 2]
    assert native.xpending("events", "theirs")["pending"] == 0
    assert sorted(native.keys()) == [b"events", b"failed"]


def test_an_existing_stream_is_never_trimmed_or_deleted(connect, native):
    broker, queue = connect(), mqkit.Queue("jobs", address="events")
    broker.producer(queue).send(1)
    receive_one(broker, queue)
    broker.delete(queue)

    assert (native.keys(), native.xlen("events")) == ([b"events"], 1)
    assert [group["name"] for group in native.xinfo_groups("events")] == [b"theirs"]
    with pytest.raises(mqkit.NotFound, match="absent"):
        broker.declare(mqkit.Queue("jobs", address="absent"))


@pytest.mark.parametrize("settle", ["ack", "release", "extend"])
def test_a_group_is_shared_with_clients_that_claim_by_idle_time(harness, native, settle):
    native.xgroup_create("events", "theirs", mkstream=True)
    inlet = Inlet(Channel("orders", fanout=True, address="events"), "billing", "theirs")
    harness.adapter.declare(inlet.channel, [inlet])
    abandoned, stolen, deleted = (native.xadd("events", {"body": n}) for n in range(3))
    native.xreadgroup("theirs", "other", {"events": ">"}, count=1)
    subscription = harness.subscribe(inlet, lease=600)
    deliveries = harness.receive_deliveries(subscription, 2)
    assert [delivery.body for delivery in deliveries] == [b"1", b"2"]

    native.xclaim("events", "theirs", "other", 0, [stolen])
    native.xdel("events", deleted)
    failures = getattr(subscription, settle)(deliveries)
    assert {index: type(error) for index, error in failures.items()} == {0: LeaseLost}
    assert native.xpending_range("events", "theirs", stolen, stolen, 1)[0]["consumer"] == b"other"

    native.xclaim("events", "theirs", "other", 0, [abandoned], idle=700_000)
    assert harness.receive_deliveries(subscription, 1)[0].body == b"0"
    assert harness.adapter.stats(inlet).in_flight == 2
