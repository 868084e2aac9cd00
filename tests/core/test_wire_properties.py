"""For any input, the envelope, metadata and payload parsers return a value or `PayloadError`."""

import json
from contextlib import suppress
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import mqkit
from mqkit import PayloadError
from mqkit._wire.envelope import (
    Event,
    create_fallback_event,
    get_headers,
    get_idempotency_key,
    get_identity_attributes,
    has_stable_key,
    parse_time,
    read_event,
)
from mqkit._wire.metadata import EMPTY_METADATA, DeliveryMetadata, decode_metadata
from mqkit._wire.payload_reader import PayloadReader
from mqkit.adapter import ENVELOPE_TYPE, NOTE_ROOM, Delivery

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

ATTRIBUTES = {"specversion": "1.0", "id": "1", "source": "s", "type": "point"}
NAMES = [*Event.__struct_fields__, "nativetype", "extensions", "charset", "other", "\ud800"]
CHARSETS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp037", "iso2022_jp"]


@mqkit.schema("point", version=2)
@dataclass
class Point:
    x: int = 0


mqkit.upcaster(Point, from_version=1)(lambda old: {"x": old["x"] * 2})


class JsonCodec:
    content_type = "text/csv; v=1"

    def encode(self, payload):
        raise NotImplementedError

    def decode(self, data, payload_type):
        return json.loads(data)


READERS = [
    *map(PayloadReader, [None, str, bytes, Point, Point | str | bytes | None, list[int]]),
    PayloadReader(Point | dict, bare_version=1),
    PayloadReader(None, JsonCodec()),
]

texts = (
    st.text(max_size=5)
    | st.sampled_from(["", "1", "2", "1.0", "0.3", "²", "\udcff", "{}", "point", "mqkit.bytes"])
    | st.sampled_from(["0001-01-01T00:00:00+23:59", "9999-12-31t23:59:60z", "q/" + "0" * 32])
    | st.builds(
        str.__mul__,
        st.sampled_from(["9", "\0", "\x7f", "💥", "\udcff", "["]),
        st.sampled_from([40, 256, 290, 512, 600, 3500, 5000]),
    )
)
content_types = st.builds(
    "{}{}".format,
    st.sampled_from([ENVELOPE_TYPE, "application/json", "text/plain", "TEXT/csv", "a/b+xml", ""]),
    st.just("") | (st.sampled_from(CHARSETS) | texts).map("; charset={}".format),
)
values = texts | content_types | st.integers() | st.floats() | st.sampled_from([None, True, [], {}])
attribute_changes = st.dictionaries(st.sampled_from(NAMES), values, max_size=3)
events = st.builds(
    lambda base, changes: ATTRIBUTES | base | changes,
    st.sampled_from([{}, {"data": {"x": 1}}, {"mqkitversion": 1, "data": "a"}]),
    attribute_changes,
)
documents = st.builds(
    lambda value, charset: json.dumps(value).encode(charset),
    events | values | st.just({"x": 1}),
    st.just("utf-8") | st.sampled_from(CHARSETS),
)
corrupted_documents = st.builds(
    lambda data, index, patch: data[:index] + patch + data[index + 1 :],
    documents,
    st.integers(0, 120),
    st.binary(max_size=2),
)
metadata_headers = texts | st.builds(
    lambda fields, ensure_ascii: json.dumps({"v": 1} | fields, ensure_ascii=ensure_ascii),
    st.dictionaries(st.sampled_from(["v", "crc", *DeliveryMetadata.__struct_fields__]), values)
    | st.fixed_dictionaries({"event": events | attribute_changes}),
    st.booleans(),
)
native_headers = st.builds(
    dict.__or__,
    st.sampled_from([{}, {"ce_specversion": "1.0"}, {f"CE-{n}": v for n, v in ATTRIBUTES.items()}]),
    st.dictionaries(
        st.sampled_from([*(f"ce_{name}" for name in NAMES), "Content-Type", "content-encoding"]),
        texts | content_types | st.sampled_from(CHARSETS),
        max_size=3,
    ),
)
deliveries = st.builds(
    Delivery,
    body=documents | corrupted_documents | st.binary(max_size=8),
    handle=st.none(),
    key=st.none() | texts,
    content_type=st.none() | content_types,
    note=st.none() | metadata_headers,
    headers=st.none() | native_headers,
    id=st.none() | texts,
    sent_at=st.none() | st.floats(),
    type=st.none() | texts,
)


def parse_delivery(delivery, bare):
    """Return the metadata and the event as a consumer has them, and whether both were valid."""
    metadata = EMPTY_METADATA
    try:
        metadata = decode_metadata(delivery.note, delivery.body)
        return metadata, read_event(delivery, metadata, bare=bare), True
    except PayloadError:
        return metadata, create_fallback_event(delivery), False


def encode_dead_letter_metadata(metadata, body, text):
    changes = dict.fromkeys(["due", "unknown_since", "redriven", "failed"], 1798891200.1234567)
    changes |= dict.fromkeys(["reason", "error", "traceback"], text)
    header = replace(metadata, attempt=metadata.attempt + 1, **changes).encode_header(body)
    assert header.isascii() and header.isprintable() and len(header) <= NOTE_ROOM
    return header


@seeded
@given(deliveries, st.booleans(), texts)
def test_any_delivery_can_be_copied_and_keeps_its_identity(delivery, bare, error_text):
    metadata, event, is_valid = parse_delivery(delivery, bare)
    headers = get_headers(event, delivery)
    assert all(isinstance(text, str) for text in (*headers, *headers.values(), event.id))
    with suppress(PayloadError):
        parse_time(event.expirytime or "").timestamp()
    if is_valid and has_stable_key(event, delivery, metadata):
        assert get_idempotency_key(parse_delivery(delivery, bare)[1]) == get_idempotency_key(event)

    copied = replace(metadata, event=metadata.event or get_identity_attributes(event))
    header = encode_dead_letter_metadata(copied, delivery.body, error_text)
    assert decode_metadata(header, delivery.body).failed
    if is_valid and not metadata.event:
        copy = replace(delivery, note=header, id="the copy's id", sent_at=1.0)
        _, copied_event, is_copy_valid = parse_delivery(copy, bare)
        assert is_copy_valid and get_idempotency_key(copied_event) == get_idempotency_key(event)


@seeded
@given(metadata_headers, texts)
def test_any_accepted_metadata_header_can_be_extended_for_a_dead_letter(header, error_text):
    try:
        metadata = decode_metadata(header, b"")
    except PayloadError as error:
        assert "mqkit header" in str(error)
    else:
        extended = decode_metadata(encode_dead_letter_metadata(metadata, b"", error_text), b"")
        assert (extended.event or {}).keys() == (metadata.event or {}).keys()


@seeded
@given(deliveries.map(lambda delivery: replace(delivery, note=None)))
def test_any_payload_is_read_or_refused_the_same_way_twice(delivery):
    for reader in READERS:
        outcomes = []
        for _ in range(2):
            _, event, _ = parse_delivery(delivery, bare=False)
            try:
                outcomes.append((repr(reader.read(event)), event.dataversion))
            except PayloadError as error:
                # Anything else would be a bug in the reader that was reported as a bad payload.
                assert isinstance(error.__cause__, ValueError | LookupError | TypeError | None)
                outcomes.append(str(error))
        assert outcomes[0] == outcomes[1]
