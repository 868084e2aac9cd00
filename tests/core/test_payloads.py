import json
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
import pytest

import mqkit
from mqkit import ConfigError, PayloadError, Queue


@mqkit.schema("paid", version=3)
@dataclass
class Paid:
    cents: int
    currency: str


@mqkit.upcaster(Paid, from_version=1)
def convert_to_cents(old):
    return {"cents": round(old["dollars"] * 100)}


@mqkit.upcaster(Paid, from_version=2)
def add_currency(old):
    return {**old, "currency": "USD"}


@mqkit.schema("paid", version=1)
@dataclass
class PaidV1:
    dollars: float


@mqkit.schema("shipped")
class Shipped(msgspec.Struct):
    tracking_number: str
    at: datetime


@mqkit.schema("refunded")
class Refunded(pydantic.BaseModel):
    amount: Decimal = pydantic.Field(alias="Amount")
    at: datetime
    model_config = pydantic.ConfigDict(strict=True)


@dataclass
class Wrapper:
    refund: Refunded


class MessagePack:
    content_type = "application/msgpack"

    def encode(self, payload):
        return msgspec.msgpack.encode(payload)

    def decode(self, data, payload_type):
        return msgspec.msgpack.decode(data, type=payload_type)


NOW = datetime(2027, 1, 2, tzinfo=UTC)
REFUND = Refunded(Amount=Decimal("1.10"), at=NOW)


def receive_outcome(broker, destination, **options):
    """Return the payload that a consumer receives, or the dead letter that it writes."""
    with broker.consumer(destination, **options) as consumer:
        for _ in range(600):
            for message in consumer.receive(timeout=0.1):
                message.ack()
                return message.payload
            for entry in broker.dead_letters(destination).list():
                return entry
    raise AssertionError("no message or dead letter arrived within 60 s")


@pytest.mark.parametrize("envelope", [True, False])
@pytest.mark.parametrize("payload", [Paid(1, "EUR"), Shipped("p", NOW), REFUND, b"\xff", [1, 2]])
def test_each_member_of_a_union_is_decoded_as_its_own_type(broker, payload, envelope):
    queue = Queue("q", Paid | Shipped | Refunded | bytes | list[int], envelope=envelope)
    broker.producer(queue).send(payload)
    assert receive_outcome(broker, queue) == payload


@pytest.mark.parametrize("envelope", [True, False])
@pytest.mark.parametrize(
    "payload", ["", "12", b"", b"{}", None, 2**70, {"specversion": "1.0", "mqkitversion": 9}]
)
def test_untyped_payloads_keep_their_type(broker, payload, envelope):
    broker.producer(Queue("q", envelope=envelope)).send(payload)
    assert receive_outcome(broker, "q") == payload


def test_a_pydantic_model_can_be_nested_in_a_dataclass(broker):
    broker.producer(Queue("q", Wrapper)).send(Wrapper(REFUND))
    assert receive_outcome(broker, Queue("q", Wrapper)) == Wrapper(REFUND)


@pytest.mark.parametrize("codec", [None, MessagePack()])
def test_an_old_payload_passes_through_every_upcaster(broker, codec):
    broker.producer(Queue("q", PaidV1, codec=codec)).send(PaidV1(1.5))
    assert receive_outcome(broker, Queue("q", Paid, codec=codec)) == Paid(150, "USD")


def test_classes_for_two_versions_can_coexist(broker):
    broker.producer(Queue("q", PaidV1)).send(PaidV1(1.5))
    assert receive_outcome(broker, Queue("q", Paid | PaidV1)) == PaidV1(1.5)


def test_a_missing_upcaster_is_detected_at_startup(broker):
    @mqkit.schema("missing-upcaster", version=3)
    @dataclass
    class MissingUpcaster:
        pass

    mqkit.upcaster(MissingUpcaster, from_version=1)(lambda old: old)
    for create_client in (broker.consumer, broker.producer):
        with pytest.raises(ConfigError, match="no upcaster from version 2 to 3"):
            create_client(Queue("q", MissingUpcaster))


def test_the_output_of_a_codec_is_stored_in_the_envelope(broker):
    queue = Queue("q", Paid, codec=MessagePack())
    broker.producer(queue).send(Paid(1, "EUR"))
    (message,) = broker.consumer(queue).receive(timeout=60)
    assert message.payload == Paid(1, "EUR")
    assert json.loads(message.body)["datacontenttype"] == "application/msgpack"


@pytest.mark.parametrize(
    ("payload_type", "payload"), [(Paid, {"cents": 1}), (Paid, b"x"), (list[int], ["x"])]
)
def test_a_payload_of_the_wrong_type_is_refused(broker, payload_type, payload):
    with pytest.raises(PayloadError):
        broker.producer(Queue("q", payload_type)).send(payload)


@pytest.mark.parametrize(
    ("payload_type", "body", "content_type", "expected"),
    [
        (Any, b'{"a": 1}', None, {"a": 1}),
        (Any, b"hello", None, "hello"),
        (Any, b"aGVsbG8=", None, "aGVsbG8="),
        (Any, b"\xff", None, b"\xff"),
        (Any, b"12", "text/plain", "12"),
        (Any, b"12", "image/png", b"12"),
        (Any, b'{"specversion": 4}', None, {"specversion": 4}),
        (str, b"12", None, "12"),
        (bytes, b"12", "application/json", b"12"),
        (Paid, b'{"cents": 1, "currency": "X", "extra": 2}', "text/plain", Paid(1, "X")),
        (Paid | Shipped, b'{"cents": 1, "currency": "X"}', None, Paid(1, "X")),
    ],
)
def test_another_services_bare_body_is_read_by_its_content_type_and_the_payload_type(
    broker, send_raw_record, payload_type, body, content_type, expected
):
    send_raw_record(broker, "q", body, content_type=content_type)
    assert receive_outcome(broker, Queue("q", payload_type, bare_version=3)) == expected


def test_a_bare_body_that_fits_two_types_is_dead_lettered_as_ambiguous(broker, send_raw_record):
    send_raw_record(broker, "q", b'{"cents": 1, "currency": "X", "dollars": 2}')
    assert "fits 2" in receive_outcome(broker, Queue("q", Paid | PaidV1)).error


def test_a_validation_error_does_not_quote_the_payload(broker, send_raw_record):
    send_raw_record(broker, "q", b'{"Amount": "hunter2", "at": "hunter2"}')
    entry = receive_outcome(broker, Queue("q", Refunded))
    assert entry.reason == "invalid" and "Amount" in entry.error
    assert "hunter2" not in entry.error + entry.traceback


def test_a_newer_envelope_is_classified_as_unknown(broker, send_raw_record):
    send_raw_record(broker, "q", b'{"specversion": "1.0", "id": 5, "mqkitversion": 2}')
    entry = receive_outcome(broker, "q", on_unknown="dead_letter")
    assert (entry.reason, entry.message) == ("unknown", None)


@pytest.mark.parametrize(
    "reference", ["../../etc/passwd", "file:///etc/passwd", "q/../" + "0" * 32]
)
def test_a_reference_outside_the_blob_store_is_not_followed(
    url, send_raw_record, tmp_path, reference
):
    event = {"specversion": "1.0", "id": "1", "source": "s", "type": "t", "dataref": reference}
    event["mqkitversion"] = 1
    with mqkit.connect(url, blobs=tmp_path) as broker:
        send_raw_record(broker, "q", json.dumps(event).encode())
        assert "not inside the blob store" in receive_outcome(broker, "q").error
