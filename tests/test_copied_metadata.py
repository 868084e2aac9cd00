"""The metadata header applies only to the body that it was written for."""

import json
from dataclasses import dataclass

import pytest

import mqkit
from mqkit._wire.metadata import EMPTY_METADATA, DeliveryMetadata, decode_metadata
from mqkit.adapter import Record
from mqkit.outgoing import Encoder
from mqkit.testing import TestBroker
from mqkit_redis.entries import SPREAD, StreamSource, encode_fields


@mqkit.schema("order.placed")
@dataclass
class Order:
    skus: list[str]


@dataclass
class OrderLine:
    sku: str


@pytest.mark.parametrize("envelope", [True, False])
def test_records_that_copy_one_header_are_separate_messages(envelope):
    encoder = Encoder(mqkit.Queue("orders", Order, envelope=envelope))
    header = encoder.encode_message(Order(["a", "b", "c"]), {"delay": 3600}, 1e11).record.note
    records = [Record(json.dumps({"sku": sku}).encode(), note=header) for sku in "abc"]
    queue, app, messages = mqkit.Queue("lines", OrderLine), mqkit.App(), []
    app.handler(queue)(messages.append)
    with TestBroker() as broker:
        broker.declare(queue)
        bound = broker._bind_destination(queue)
        bound.handle.adapter.send(bound.channels[0], records, 1)
        broker.drain(app, advance=False)
    assert sorted(message.payload.sku for message in messages) == ["a", "b", "c"]
    assert len({message.idempotency_key for message in messages}) == 3


@pytest.mark.parametrize(
    ("body", "other_body"), [(b'{"n":1}', b'{"n":2}'), (b"\x91 ", b'\x91"'), (b"", b"\0")]
)
def test_a_header_for_another_body_is_absent(body, other_body):
    header = DeliveryMetadata(attempt=3).encode_header(body)
    assert decode_metadata(header, body).attempt == 3
    assert decode_metadata(header, other_body) is EMPTY_METADATA


def test_a_header_without_a_checksum_is_trusted():
    assert decode_metadata('{"v":1,"attempt":3}', b"any body").attempt == 3


def test_a_header_survives_a_body_that_redis_stores_as_separate_fields():
    payload = {"n": 1.5, "text": 'é "\\\n\0\x7f\u2028', "nested": {"a b": ["\t", None]}}
    encoded = Encoder(mqkit.Queue("q", envelope=False)).encode_message(payload, {}, 1.0)
    fields = encode_fields(encoded.record, SPREAD, keyed=False)
    (delivery,) = StreamSource(b"q", SPREAD).decode_entries([(b"1-0", fields)])
    assert delivery.body != encoded.record.body
    assert decode_metadata(delivery.note, delivery.body).event["id"] == encoded.id
