"""Another service's message is read as its labels specify, or refused with the cause."""

import asyncio
import codecs
import gzip
import json
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
import pytest

import mqkit
import mqkit.aio
from mqkit import ConfigError, PayloadError, Queue
from mqkit._wire.envelope import get_identity_attributes, has_stable_key, parse_time, read_event
from mqkit._wire.metadata import DeliveryMetadata, NewerVersion, UnknownSchema, decode_metadata
from mqkit._wire.payload_reader import PayloadReader
from mqkit.adapter import ENVELOPE_TYPE, Delivery
from mqkit.message import MessageState, Origin

JSON = "application/json"
ATTRIBUTES = {"specversion": "1.0", "id": "e1", "source": "/shop", "type": "sold"}
BLOB_REFERENCE = "q/" + "0" * 32


@mqkit.schema("paid", version=2)
@dataclass
class Paid:
    amount: int


@mqkit.upcaster(Paid, from_version=1)
def convert_dollars_to_cents(old):
    return {"amount": old["amount"] * 100}


@mqkit.schema("order.placed")
@dataclass
class Placed:
    order_id: str = ""


@mqkit.schema("order.cancelled")
@dataclass
class Cancelled:
    order_id: str


@dataclass
class Point:
    x: int


class EchoCodec:
    def __init__(self, content_type):
        self.content_type = content_type

    def encode(self, payload):
        raise NotImplementedError

    def decode(self, data, payload_type):
        return ("decoded", data)


def create_bare(body, content_type=None, **fields):
    return Delivery(body, None, content_type=content_type, **fields)


def create_structured(content_type=ENVELOPE_TYPE, **members):
    return create_bare(json.dumps(ATTRIBUTES | members).encode(), content_type)


def create_binary(body, content_type=None, **attributes):
    headers = {f"ce_{name}": value for name, value in (ATTRIBUTES | attributes).items()}
    return create_bare(body, content_type, headers=headers)


def read_message(delivery, payload_type=Any, *, bare=False, **options):
    metadata = decode_metadata(delivery.note, delivery.body)
    event = read_event(delivery, metadata, bare=bare)
    payload = PayloadReader(payload_type, **options).read(event)
    return mqkit.Message(payload, 1, MessageState(delivery, Origin("q"), event, metadata))


@pytest.mark.parametrize("payload_type", [Any, dict[str, str]])
@pytest.mark.parametrize(
    ("charset", "content_type"),
    [
        ("utf-8-sig", JSON),
        ("utf-8-sig", None),
        ("utf-8-sig", "application/json; charset=iso-8859-1"),
        ("utf-16", None),
        ("utf-32", JSON),
        ("utf-16-le", "application/json; charset=utf-16"),
        ("utf-16-be", "application/json; charset=utf-16"),
        ("cp1252", ' Application/Vnd.Shop+JSON ;v=2; CharSet="Windows-1252"'),
        ("utf-8", "application/json;charset=US-ASCII"),
    ],
)
def test_json_is_decoded_in_its_charset(charset, content_type, payload_type):
    delivery = create_bare('{"name": "déjà"}'.encode(charset), content_type)
    assert read_message(delivery, payload_type).payload == {"name": "déjà"}


@pytest.mark.parametrize("payload_type", [Any, str])
@pytest.mark.parametrize(
    ("charset", "content_type", "headers"),
    [
        ("latin-1", "text/plain; charset=ISO-8859-1", None),
        ("utf-16-le", "TEXT/plain; charset=utf-16le", None),
        ("utf-16", "text/csv", None),
        ("utf-8-sig", None, None),
        ("latin-1", "text/plain", {"amqp.content_encoding": "ISO-8859-1"}),
        ("latin-1", None, {"Content-Type": "text/plain; charset=latin1"}),
    ],
)
def test_text_is_decoded_in_its_charset(charset, content_type, headers, payload_type):
    delivery = create_bare("déjà".encode(charset), content_type, headers=headers)
    assert read_message(delivery, payload_type).payload == "déjà"


@pytest.mark.parametrize(
    ("delivery", "payload_type", "expected"),
    [
        (create_bare(b"\xff\xfe\x01\x02"), Any, b"\xff\xfe\x01\x02"),
        (create_bare(codecs.BOM_UTF8 + b"{}", JSON), bytes, codecs.BOM_UTF8 + b"{}"),
        (create_bare(b"[" * 300 + b" text"), Any, "[" * 300 + " text"),
        (create_bare(b"<a/>", "application/xml"), Any, b"<a/>"),
        (create_bare(b"<a>\xe9</a>", "application/xml; charset=latin1"), str, "<a>é</a>"),
        (create_bare(b"red", "text/plain"), Literal["red"], "red"),
        (create_bare(b"\x1f\x8b", headers={"content-encoding": "gzip"}), Any, b"\x1f\x8b"),
        (create_bare(b"[1]", JSON, headers={"amqp.content_encoding": "json"}), Any, [1]),
        (create_bare(b"1", JSON, headers={"amqp.content_encoding": "binary"}), Any, 1),
        (create_bare(b"\xff"), Paid | bytes, b"\xff"),
        (create_bare(b""), Any, ""),
        (create_bare(b""), Point | None, None),
        (create_bare(b"", JSON), Any, None),
        (create_binary(b""), Any, None),
        (create_binary(b"", JSON), Any, None),
        (create_binary(b"", "text/plain"), Any, ""),
        (create_binary(b"1", datacontenttype="text/plain"), Any, "1"),
        (create_binary(b"", JSON, type="order.placed"), Placed, Placed()),
        (create_structured(), Any, None),
        (create_structured(), bytes, b""),
        (create_structured(type="order.cancelled"), Cancelled | None, None),
        (create_structured(data={"x": 1}), bytes, b'{"x": 1}'),
        (create_structured(data=None, data_base64="AP8="), Any, b"\x00\xff"),
        (create_structured(data_base64="eyJ4IjogMX0="), Point, Point(1)),
        (create_structured(data="<é/>", datacontenttype="application/xml"), Any, "<é/>"),
        (create_structured(data="<a/>", datacontenttype="application/xml"), bytes, b"<a/>"),
        (create_structured(data="é", datacontenttype="text/plain; charset=latin1"), str, "é"),
        (create_structured(data='{"x": 1}', datacontenttype="text/plain"), Point, Point(1)),
    ],
)
def test_data_is_read_by_its_labels_and_the_payload_type(delivery, payload_type, expected):
    assert read_message(delivery, payload_type).payload == expected


@pytest.mark.parametrize(
    ("delivery", "payload_type", "cause"),
    [
        (create_bare(b"a", "text/plain; charset=unicode_escape"), Any, "charset.*payload_type="),
        (create_bare(b"\xe9", "text/plain"), Any, "charset utf-8.*payload_type=bytes"),
        (create_bare(b"abc", "text/plain; charset=utf-16le"), Any, "charset utf-16-le"),
        (create_bare(b'{"x": 1}', "application/data"), Point, "'application/data'.*codec="),
        (create_bare(b"abc", "text/plain"), Annotated[str, msgspec.Meta(max_length=2)], "invalid"),
        (
            create_bare(gzip.compress(b"1"), JSON, headers={"Content-Encoding": "gzip"}),
            Any,
            "content encoding 'gzip'.*codec=",
        ),
        (
            create_bare(b"aGk=", "text/plain", headers={"amqp.content_encoding": "base64"}),
            Any,
            "content encoding 'base64'",
        ),
        (
            create_bare(b"x\x9c", JSON, headers={"compression": "application/x-gzip"}),
            Any,
            "content encoding 'application/x-gzip'",
        ),
        (
            create_bare(b"\x1f\x8b", ENVELOPE_TYPE, headers={"content-encoding": "gzip"}),
            Any,
            "content encoding 'gzip'",
        ),
        (
            create_structured(specversion="0.3", data="aGk=", datacontentencoding="base64"),
            Any,
            "encoding 'base64'",
        ),
        (create_structured(None, data_base64="?"), Any, "data_base64 is malformed"),
        (create_structured(None, data=float("nan")), Any, "envelope is malformed.*envelope=False"),
        (create_structured(None, id="\ud800", mqkitversion=1), Any, "envelope is malformed"),
        (create_structured(id=5), Any, "`id` is missing or not a string"),
        (create_bare(b'{"x": 1}', ENVELOPE_TYPE), Any, "envelope=False"),
        (create_structured(), Point, "no data; add None to payload_type"),
        (create_structured(type="order.placed", dataref="urn:1"), Placed, "no data"),
    ],
)
def test_unreadable_data_is_refused_with_the_cause(delivery, payload_type, cause):
    with pytest.raises(PayloadError, match=cause):
        read_message(delivery, payload_type)


def test_envelope_false_reads_a_body_with_a_copied_cloudevents_content_type():
    assert read_message(create_bare(b'{"x": 1}', ENVELOPE_TYPE), Point, bare=True).payload.x == 1


@pytest.mark.parametrize("extension", [{}, {"mqkitversion": 1}])
@pytest.mark.parametrize(
    ("charset", "content_type"),
    [("utf-8-sig", None), ("utf-16-le", "Application/CloudEvents+JSON; charset=UTF-16LE")],
)
def test_a_structured_event_is_decoded_in_its_charset(charset, content_type, extension):
    body = json.dumps(ATTRIBUTES | extension | {"data": "é"}, ensure_ascii=False).encode(charset)
    message = read_message(create_bare(body, content_type))
    assert (message.id, message.payload) == ("e1", "é")


@pytest.mark.parametrize(
    ("codec_type", "delivery", "expected"),
    [
        ("application/msgpack", create_bare(b"\x90", "Application/MsgPack"), b"\x90"),
        ("application/msgpack", create_bare(b"\x90", "application/msgpack; charset=x"), b"\x90"),
        ("application/x-proto; type=A", create_bare(b"", "application/x-proto"), b""),
        ("application/x-proto; type=A", create_bare(b"", 'application/x-proto;TYPE="A"'), b""),
        ("text/csv", create_bare(b"\xe9", "text/csv; charset=latin1"), "é".encode()),
        ("text/csv", create_structured(data="a,b", datacontenttype="text/csv"), b"a,b"),
        (JSON, create_bare(b"\x1f", JSON, headers={"content-encoding": "gzip"}), b"\x1f"),
    ],
)
def test_a_codec_decodes_its_media_type(codec_type, delivery, expected):
    assert read_message(delivery, codec=EchoCodec(codec_type)).payload == ("decoded", expected)


def test_a_parameter_that_conflicts_with_the_codec_is_refused():
    with pytest.raises(PayloadError, match=r"type=B.*type=A"):
        read_message(create_bare(b"1", "a/b; type=B"), codec=EchoCodec("a/b; type=A"))


@pytest.mark.parametrize("content_type", [ENVELOPE_TYPE, None])
@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("dataversion", "2.1", "2.1"),
        ("dataversion", -1, "-1"),
        ("dataref", "urn:shop:1", "urn:shop:1"),
        ("dataref", "../../etc/passwd", "../../etc/passwd"),
        ("mqkitheaders", "other", "other"),
        ("mqkitversion", "beta", "beta"),
        ("mqkitdatasize", True, "true"),
        ("correlationid", 17, "17"),
    ],
)
def test_an_extension_of_another_form_is_a_header(name, value, text, content_type):
    message = read_message(create_structured(content_type, data=[1], **{name: value}))
    assert (message.id, message.payload, message.version) == ("e1", [1], 1)
    assert message.headers == {"source": "/shop", name: text}


@pytest.mark.parametrize(
    "delivery",
    [
        create_binary(b"1", idempotencykey="k", dataref=BLOB_REFERENCE),
        create_structured(idempotencykey="k", dataref=BLOB_REFERENCE, dataversion="2.1"),
    ],
    ids=["binary mode", "another extension differs"],
)
def test_an_event_outside_the_envelope_format_gets_none_of_its_meanings(delivery):
    message = read_message(delivery)
    assert (message.idempotency_key, message.headers["idempotencykey"]) == ("/shop e1", "k")
    assert read_event(delivery, DeliveryMetadata(), bare=False).dataref is None


def test_a_producer_that_follows_the_envelope_format_needs_no_mqkitversion():
    delivery = create_structured(
        type="paid", data={"amount": 12}, idempotencykey="k", mqkitheaders='{"tenant": "a"}'
    )
    message = read_message(delivery, Paid)
    assert (message.payload, message.version, message.idempotency_key) == (Paid(1200), 1, "k")
    assert message.headers["tenant"] == "a"
    blob_event = read_event(
        create_structured(dataref=BLOB_REFERENCE), DeliveryMetadata(), bare=False
    )
    assert blob_event.dataref == BLOB_REFERENCE


UNVERSIONED = [
    create_bare(b'{"amount": 12}'),
    create_bare(b'{"amount": 12}', JSON, type="paid"),
    create_binary(b'{"amount": 12}', JSON, type="paid"),
    create_structured(type="paid", dataversion="2.1", data={"amount": 12}),
    create_structured(type="mqkit.json", mqkitversion=1, data={"amount": 12}),
]


@pytest.mark.parametrize("payload_type", [Paid, Paid | Cancelled])
@pytest.mark.parametrize("delivery", UNVERSIONED)
def test_an_unversioned_body_needs_bare_version(delivery, payload_type):
    with pytest.raises(PayloadError, match="bare_version="):
        read_message(delivery, payload_type)
    for bare_version, amount in [(1, 1200), (2, 12)]:
        reader = PayloadReader(payload_type, bare_version=bare_version)
        for _ in range(2):  # The second read uses the reader's caches.
            event = read_event(delivery, DeliveryMetadata(), bare=False)
            assert (reader.read(event), event.dataversion or 1) == (Paid(amount), bare_version)


@pytest.mark.parametrize(
    ("delivery", "expected", "version"),
    [
        (create_binary(b'{"amount": 12}', type="paid", dataversion="1"), Paid(1200), 1),
        (create_structured(type="paid", mqkitversion=1, data={"amount": 12}), Paid(1200), 1),
        (create_structured(type="paid", data={"amount": 12}), Paid(12), 2),
        (create_bare(b'{"order_id": "A"}'), Cancelled("A"), 1),
    ],
)
def test_bare_version_yields_to_a_stated_or_only_version(delivery, expected, version):
    message = read_message(delivery, Paid | Cancelled, bare_version=2)
    assert (message.payload, message.version) == (expected, version)


def test_a_bare_version_that_no_class_can_read_is_a_config_error(broker):
    @mqkit.schema("current", version=2)
    @dataclass
    class WithoutUpcaster:
        pass

    with pytest.raises(ConfigError, match=r"bare_version=3.*latest payload version is 2"):
        broker.consumer(Queue("q", Paid, bare_version=3))
    with pytest.raises(ConfigError, match=r"bare_version=1.*no upcaster"):
        broker.consumer(Queue("q", WithoutUpcaster, bare_version=1))


def test_the_native_type_selects_the_union_member_and_survives_a_copy():
    delivery = create_bare(b'{"order_id": "A"}', JSON, type="order.cancelled")
    identity = get_identity_attributes(read_event(delivery, DeliveryMetadata(), bare=False))
    header = DeliveryMetadata(event=identity).encode_header(delivery.body)
    for each in (delivery, create_bare(delivery.body, JSON, note=header)):
        message = read_message(each, Placed | Cancelled)
        assert (message.payload, message.type) == (Cancelled("A"), "order.cancelled")


@pytest.mark.parametrize("content_type", [JSON, None, "application/x-protobuf"])
def test_another_native_type_is_unknown(content_type):
    delivery = create_bare(b'{"order_id": "A"}', content_type, type="order.cancelled")
    with pytest.raises(UnknownSchema, match=r"order\.cancelled.*on_unknown") as raised:
        read_message(delivery, Placed)
    assert not isinstance(raised.value, NewerVersion)


@pytest.mark.parametrize(
    "delivery",
    [
        create_structured(type="paid", mqkitversion=1, dataversion=3, data={}),
        create_structured(type="mqkit.json", dataversion=3, data={}),
        create_structured(mqkitversion=2),
        create_binary(b"{}", type="paid", dataversion="3"),
        create_binary(b"{}", mqkitversion="2"),
        create_bare(b"{}", note='{"v":2}'),
        create_bare(b"{}", note='{"v":1,"event":{"specversion":"1.0","mqkitversion":2}}'),
    ],
)
def test_a_newer_version_is_distinguished_from_an_unknown_type(delivery):
    with pytest.raises(NewerVersion):
        read_message(delivery, Paid)


@pytest.mark.parametrize(
    "text",
    [
        "2030-06-30t23:59:59z",
        "2030-06-30 23:59:59Z",
        "2030-06-30T23:59:60Z",
        "2030-06-30T23:59:59.000000001-00:00",
        "2030-07-01t01:59:60+02:00",
    ],
)
def test_every_form_of_rfc_3339_is_parsed(text):
    assert parse_time(text) == datetime(2030, 6, 30, 23, 59, 59, tzinfo=UTC)


@pytest.mark.parametrize(
    ("delivery", "expected"),
    [
        (create_bare(b"1"), False),
        (create_binary(b"1", id=""), False),
        (create_structured(id=""), False),
        (create_bare(b"1", id="m1"), True),
        (create_bare(b"1", note='{"v":1,"event":{"id":"m1"}}'), True),
        (create_binary(b"1"), True),
        (create_structured(), True),
        (create_structured(mqkitversion=1), True),
    ],
)
def test_a_key_is_stable_unless_the_id_was_generated(delivery, expected):
    metadata = decode_metadata(delivery.note, delivery.body)
    assert (
        has_stable_key(read_event(delivery, metadata, bare=False), delivery, metadata) is expected
    )
    is_repeated = read_message(delivery).idempotency_key == read_message(delivery).idempotency_key
    assert is_repeated is expected


@pytest.mark.parametrize(
    "headers", [{}, {"content-type": "text/plain; charset=latin1", "content-encoding": "gzip"}]
)
def test_text_that_mqkit_sent_bare_arrives_unchanged(broker, headers):
    broker.producer(Queue("q", envelope=False)).send("\ufeffé", headers=headers)
    assert broker.consumer("q").receive(timeout=60)[0].payload == "\ufeffé"


def test_both_apis_apply_the_charset_and_bare_version(broker, url, send_raw_record):
    queue = Queue("q", Paid, bare_version=1)

    async def receive_async():
        async with mqkit.aio.connect(url) as async_broker, async_broker.consumer(queue) as consumer:
            (message,) = await consumer.receive(timeout=60)
            message.ack()
            return message

    send_raw_record(broker, queue, '{"amount": 12}'.encode("utf-16"))
    assert asyncio.run(receive_async()).payload == Paid(1200)
    send_raw_record(broker, queue, '{"amount": 13}'.encode("utf-16"))
    assert broker.consumer(queue).receive(timeout=60)[0].payload == Paid(1300)
