"""Conversion between mqkit's records and Kafka's. Invalid UTF-8 is read as surrogate escapes."""

from collections.abc import Iterable, Sequence
from operator import methodcaller
from typing import Any
from zlib import crc32

from confluent_kafka import Message
from msgspec import Struct

from mqkit.adapter import ENVELOPE_TYPE, NOTE_HEADER, Delivery, Record

type HeaderList = list[tuple[str, str | bytes | None]]

TIMESTAMP_HEADER = "mqkit-timestamp"
"""The original record's timestamp in milliseconds, on a copy that has a new timestamp."""
NULL_VALUE_HEADER = "mqkit-null-value"
"""Marks an empty value that stands for null, in a topic where null would be a tombstone."""

_CONTENT_TYPE = "content-type"
_ENVELOPE_HEADERS: HeaderList = [(_CONTENT_TYPE, ENVELOPE_TYPE.encode())]
_REWRITTEN_HEADERS = frozenset((NOTE_HEADER, TIMESTAMP_HEADER, NULL_VALUE_HEADER))
# The client can return with an exception set. A direct call that the interpreter has specialized
# skips the check for that, and the exception would then be raised by a later line.
_get_headers = methodcaller("headers")


class RecordColumns(Struct):
    """Records in columns, so that `map` can pass them to the client with no loop in Python."""

    values: list[bytes | None]
    keys: list[bytes | None]
    headers: list[HeaderList]
    partitions: Sequence[int] | None = None
    """By default a record is partitioned by its key, or round robin if it has none."""
    timestamps: Sequence[int] | None = None
    """In milliseconds. Zero, the default, means the current time."""


class NativeRecord(Struct, gc=False):
    """`Delivery.native`: the parts of a Kafka record that `Delivery` cannot represent."""

    headers: HeaderList | None
    """In their original order, with repeated names and null values."""
    timestamp: int
    """In milliseconds. Not positive if there is none, or if an envelope holds the time."""
    has_null_value: bool


def encode_records(records: Sequence[Record]) -> RecordColumns:
    """Encode new records. `Record.native` is ignored."""
    return RecordColumns(
        [record.body for record in records],
        [
            None if record.key is None else record.key.encode("utf-8", "surrogateescape")
            for record in records
        ],
        [
            _encode_headers(record)
            if record.note or record.headers or record.content_type != ENVELOPE_TYPE
            else _ENVELOPE_HEADERS
            for record in records
        ],
    )


def encode_copies(
    records: Sequence[Record], *, compacted: bool, max_timestamp: int = 0
) -> RecordColumns:
    """Encode retry, dead-letter or redrive copies, restoring what `Record.native` holds.

    Args:
        records: The copies.
        compacted: Whether a null value would be a tombstone in the target topic.
        max_timestamp: The latest original timestamp, in milliseconds, that may be the copy's own.
            Later ones are written to `TIMESTAMP_HEADER`, and by default all are.
    """
    columns = encode_records(records)
    columns.timestamps = timestamps = [0] * len(records)
    for index, record in enumerate(records):
        if not isinstance(native := record.native, NativeRecord):
            continue
        headers = [pair for pair in native.headers or () if pair[0] not in _REWRITTEN_HEADERS]
        if record.note:
            headers.append((NOTE_HEADER, record.note.encode("utf-8", "surrogateescape")))
        if native.timestamp > max_timestamp:
            headers.append((TIMESTAMP_HEADER, b"%d" % native.timestamp))
        elif native.timestamp > 0:
            timestamps[index] = native.timestamp
        if native.has_null_value and compacted:
            headers.append((NULL_VALUE_HEADER, b"1"))
        elif native.has_null_value:
            columns.values[index] = None
        columns.headers[index] = headers
    return columns


def _encode_headers(record: Record) -> HeaderList:
    own = {_CONTENT_TYPE: record.content_type, NOTE_HEADER: record.note}
    texts = {**(record.headers or {}), **{name: text for name, text in own.items() if text}}
    return [(name, text.encode("utf-8", "surrogateescape")) for name, text in texts.items()]


def decode_message(message: Message, handle: Any, source: Any = None) -> Delivery:
    """Convert a record from any client to a delivery with the given `handle` and `source`."""
    value = message.value()
    raw_key = message.key()
    key = None if raw_key is None else raw_key.decode("utf-8", "surrogateescape")
    try:
        pairs = _get_headers(message)
    except SystemError, UnicodeDecodeError:
        pairs = None  # If one header name is not UTF-8, the client returns no headers.
    if pairs == _ENVELOPE_HEADERS and value is not None:
        return Delivery(value, handle, key, ENVELOPE_TYPE, None, None, 0, None, None, source)

    body = value or b""
    timestamp = message.timestamp()[1]
    # A recreated topic, another cluster and a truncated log all reuse offsets. The timestamp and
    # the checksum tell their records apart, and are the same for every reader and redelivery.
    checksum = crc32(body, crc32(raw_key) if raw_key else 0)
    id = f"{message.topic()}:{message.partition()}:{message.offset()}:{timestamp}:{checksum}"
    native = NativeRecord(pairs, timestamp, value is None)
    sent_at = None if timestamp < 0 else timestamp / 1000
    delivery = Delivery(body, handle, key, None, None, None, 0, id, sent_at, source, native)
    if pairs:
        _decode_headers(pairs, delivery, native)
    return delivery


def _decode_headers(pairs: Iterable[Any], delivery: Delivery, native: NativeRecord) -> None:
    """Set the fields of `delivery` and `native` that the headers in `pairs` determine."""
    headers = {name: (value or b"").decode("utf-8", "surrogateescape") for name, value in pairs}
    delivery.content_type = headers.pop(_CONTENT_TYPE, None)
    delivery.note = headers.pop(NOTE_HEADER, None)
    if delivery.content_type == ENVELOPE_TYPE:
        native.timestamp = 0
    if headers:
        if (text := headers.pop(TIMESTAMP_HEADER, "")).isdecimal() and len(text) < 20:
            native.timestamp = int(text)
        if headers.pop(NULL_VALUE_HEADER, None) and not delivery.body:
            native.has_null_value = True
        delivery.headers = headers or None
