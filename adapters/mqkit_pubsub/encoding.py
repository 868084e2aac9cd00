"""Conversion of records to Pub/Sub messages, and of Pub/Sub messages to deliveries.

A header that fits an attribute is sent as one. A long metadata header continues in `mqkit.1`,
`mqkit.2` and so on. Other headers are stored as JSON in an `EncodingHeader`, split the same way.
"""

import json
import re
from collections.abc import Iterable
from enum import Enum
from typing import Any, Literal

import msgspec

from mqkit.adapter import ENVELOPE_TYPE, NOTE_HEADER, Delivery, Record, portable_key

ENCODING_HEADER = "mqkit-encoding"
DUE_HEADER = "mqkit-due"
CONTENT_TYPE = "content-type"

_MAX_VALUE_BYTES = 1024
_MAX_NAME_BYTES = 256
_MAX_ATTRIBUTE_COUNT = 100
_MAX_ATTRIBUTE_BYTES = 60 << 10
# These leave space for the longest metadata header and encoding header.
_MAX_HEADER_COUNT = 80
_MAX_HEADER_BYTES = 40 << 10
_MAX_ENCODING_BYTES = 12 * _MAX_VALUE_BYTES

_OWN_NAME = r"mqkit(-encoding|-due)?(\.\d+)?\Z|content-type\Z"
_RESERVED_NAME = re.compile(f"goog|{_OWN_NAME}", re.IGNORECASE)
# Google's own client publishes the two trace attributes.
_RESERVED_NAME_IN_COPY = re.compile(rf"(?!googclient_trace(parent|state)\Z)(?i:goog)|{_OWN_NAME}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ENVELOPE_ONLY = {CONTENT_TYPE: ENVELOPE_TYPE}


class EncodingHeader(msgspec.Struct, omit_defaults=True):
    v: Literal[1]
    headers: dict[str, str] = {}
    content_type: str | None = None
    prefix: int = 0
    """The length of the actual header, if it is too long for attributes and precedes the body."""


class ContentTypeName(Enum):
    """`Delivery.native`: the spelling of the original's content type attribute."""

    LOWER_CASE = CONTENT_TYPE
    TITLE_CASE = "Content-Type"


_LOWER_CASE, _TITLE_CASE = ContentTypeName


def encode_record(record: Record, now: float | None) -> tuple[bytes, dict[str, str]]:
    """Return the data and attributes of `record`.

    With `now`, in seconds since the epoch, `record.delay` is stored as a due time.
    """
    is_plain = not (record.headers or record.note or record.delay or record.native)
    if is_plain and record.content_type == ENVELOPE_TYPE:
        return record.body, _ENVELOPE_ONLY
    if isinstance(record.native, ContentTypeName):
        # A copy keeps every attribute as an attribute, unless that exceeds Pub/Sub's limits.
        data, attributes = _encode_within_limits(
            record, now, _MAX_ATTRIBUTE_COUNT, _MAX_ATTRIBUTE_BYTES
        )
        size = sum(len(f"{name}{value}".encode()) for name, value in attributes.items())
        if len(attributes) <= _MAX_ATTRIBUTE_COUNT and size <= _MAX_ATTRIBUTE_BYTES:
            return data, attributes
    return _encode_within_limits(record, now, _MAX_HEADER_COUNT, _MAX_HEADER_BYTES)


def get_ordering_key(key: str, native: object, *, ordered: bool) -> str:
    """Return the ordering key for a record's `key` and `native`. A copy keeps the original's."""
    if isinstance(native, ContentTypeName):
        return key
    return portable_key(key) if ordered else ""


def decode_messages(received: Iterable[Any], subscription: str) -> list[Delivery]:
    """Convert pulled messages. `Delivery.handle` is the pair (`subscription`, ack id)."""
    deliveries = []
    for each in received:
        message = each.message
        attributes = message.attributes
        delivery = Delivery(
            message.data,
            (subscription, each.ack_id),
            message.ordering_key or None,
            attributes.get(CONTENT_TYPE),
            None,
            None,
            (each.delivery_attempt or 1) - 1,  # It is 0 without a dead-letter policy.
            message.message_id,
            None,
            None,
            _LOWER_CASE,
        )
        if len(attributes) != 1 or delivery.content_type != ENVELOPE_TYPE:
            delivery.sent_at = message.publish_time.seconds + message.publish_time.nanos / 1e9
            _decode_attributes(delivery, dict(attributes))
        deliveries.append(delivery)
    return deliveries


def get_due_time(message: Any) -> float | None:
    """Return when a retry is due, in seconds since the epoch, or None if it has no due time."""
    try:
        return float(message.attributes.get(DUE_HEADER, ""))
    except ValueError:
        return None


def _encode_within_limits(
    record: Record, now: float | None, max_count: int, max_bytes: int
) -> tuple[bytes, dict[str, str]]:
    """Encode `record`, with up to `max_count` headers and about `max_bytes` as attributes."""
    encoding, body, content_type = EncodingHeader(1), record.body, record.content_type
    is_copy = isinstance(record.native, ContentTypeName)
    reserved = _RESERVED_NAME_IN_COPY if is_copy else _RESERVED_NAME
    attributes: dict[str, str] = {}
    if content_type is not None:
        if _fits_attribute(content_type, _MAX_VALUE_BYTES):
            attributes[record.native.value if is_copy else CONTENT_TYPE] = content_type
            max_count += 1
        else:
            encoding.content_type = content_type
    for name, value in (record.headers or {}).items():
        if (
            name
            and len(attributes) < max_count
            and max_bytes > 0
            and not reserved.match(name)
            and (name != "Content-Type" or CONTENT_TYPE in attributes)
            and _fits_attribute(name, _MAX_NAME_BYTES)
            and _fits_attribute(value, _MAX_VALUE_BYTES)
        ):
            attributes[name] = value
            max_bytes -= len(name.encode()) + len(value.encode())
        else:
            encoding.headers[name] = value
    if record.note:
        attributes |= _split_attribute(NOTE_HEADER, record.note)
    if now is not None and record.delay:
        attributes[DUE_HEADER] = f"{now + record.delay:.3f}"
    # Pub/Sub refuses a message with neither data nor attributes.
    if encoding != EncodingHeader(1) or not (body or attributes):
        text = _dump_header(encoding)
        if len(text) > _MAX_ENCODING_BYTES:
            body, text = text.encode() + body, _dump_header(EncodingHeader(1, prefix=len(text)))
        attributes |= _split_attribute(ENCODING_HEADER, text)
    return body, attributes


def _decode_attributes(delivery: Delivery, headers: dict[str, str]) -> None:
    headers.pop(DUE_HEADER, None)
    if headers.pop(CONTENT_TYPE, None) is None and "Content-Type" in headers:
        delivery.content_type, delivery.native = headers.pop("Content-Type"), _TITLE_CASE
    delivery.note = _pop_split_attribute(NOTE_HEADER, headers) or None
    if ENCODING_HEADER in headers:
        others = dict(headers)
        try:
            encoding = _load_header(_pop_split_attribute(ENCODING_HEADER, others))
            if prefix_size := encoding.prefix:
                encoding = _load_header(delivery.body[:prefix_size])
        except ValueError, RecursionError:
            pass  # mqkit did not write it, so it is an ordinary header.
        else:
            headers, delivery.body = others | encoding.headers, delivery.body[prefix_size:]
            delivery.content_type = encoding.content_type or delivery.content_type
    delivery.headers = headers or None


def _split_attribute(name: str, text: str) -> dict[str, str]:
    parts = [text[i : i + _MAX_VALUE_BYTES] for i in range(0, len(text), _MAX_VALUE_BYTES)]
    return {f"{name}.{index}" if index else name: part for index, part in enumerate(parts)}


def _pop_split_attribute(name: str, attributes: dict[str, str]) -> str:
    parts = [attributes.pop(name, "")]
    while part := attributes.pop(f"{name}.{len(parts)}", ""):
        parts.append(part)
    return "".join(parts)


def _dump_header(encoding: EncodingHeader) -> str:
    # Unlike msgspec, json escapes everything but ASCII, including lone surrogates.
    return json.dumps(msgspec.to_builtins(encoding), separators=(",", ":"))


def _load_header(text: str | bytes) -> EncodingHeader:
    return msgspec.convert(json.loads(text), EncodingHeader)


def _fits_attribute(text: str, max_bytes: int) -> bool:
    return not _SURROGATE.search(text) and len(text.encode()) <= max_bytes
