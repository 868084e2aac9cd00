"""Conversion of records to AMQP properties, and of AMQP messages to deliveries."""

from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from pika import BasicProperties
from pika.spec import PERSISTENT_DELIVERY_MODE

from mqkit.adapter import (
    ENVELOPE_TYPE,
    NOTE_HEADER,
    NOTE_ROOM,
    UNCOUNTED,
    Delivery,
    MessageTooLarge,
    Record,
    portable_key,
)
from mqkit_rabbitmq.fields import EncodedProperties, Fields, encode_text

ROUTING_KEY_HEADER = "amqp.routing_key"
LOST_HEADER = "mqkit-lost-headers"
MAX_SHORT_STRING = 255

ESCAPE_PREFIX = "mqkit-header-"
ORIGINAL_PREFIX = "mqkit-original-"
"""Starts the header in which a copy stores a property or header that it cannot carry natively."""
COUNT_HEADERS = ("x-delivery-count", "x-acquired-count")
DEATH_HEADERS = (
    "x-death",
    *(f"x-{n}-death-{of}" for n in ("first", "last") for of in ("exchange", "queue", "reason")),
)
ROUTING_HEADERS = ("CC", "BCC")

_KEY_HEADER = "mqkit-key"
_HIDDEN_HEADERS = frozenset(
    [NOTE_HEADER, _KEY_HEADER, *COUNT_HEADERS, *DEATH_HEADERS]
    + [ORIGINAL_PREFIX + name for name in ("expiration", "priority", "user-id", *DEATH_HEADERS)]
)
_RESERVED_HEADERS = _HIDDEN_HEADERS.union(ROUTING_HEADERS)
"""Names that the broker or mqkit interprets. A user's header with such a name is escaped."""
_PROPERTY_HEADERS = {
    f"amqp.{name}": name
    for name in ("app_id", "content_encoding", "correlation_id", "reply_to", "type")
}
# All properties share one frame of 128 KiB with the headers that the broker adds.
_MAX_HEADER_BYTES = (120 << 10) - NOTE_ROOM
_MAX_LOST_NAMES_BYTES = 512
_ENVELOPE_ONLY = b"".join(
    BasicProperties(ENVELOPE_TYPE, delivery_mode=PERSISTENT_DELIVERY_MODE).encode()
)
# pika decodes 64-bit integers to a subclass of int.
_json = msgspec.json.Encoder(enc_hook=int, decimal_format="number")


def encode_properties(record: Record, *, keyed: bool, truncate: bool = False) -> BasicProperties:
    """Encode the properties of a record that has no `native` original.

    Args:
        record: The record to publish.
        keyed: Whether to store the record's key.
        truncate: Whether to drop the largest headers if they exceed the frame.

    Raises:
        MessageTooLarge: A value would make the broker or pika close the connection.
    """
    if not record.headers and record.note is None:
        return _encode_plain_properties(record.content_type, record.key if keyed else None)
    return _encode_properties(record, keyed=keyed, truncate=truncate)


def create_delivery(
    method: Any, properties: BasicProperties, body: bytes, tag: int, source: Any = None
) -> Delivery:
    """Convert a received message. `Delivery.native` is its encoded properties."""
    table, encoded = properties.headers, getattr(properties, "encoded", None)
    if encoded == _ENVELOPE_ONLY and not table and not method.redelivered:
        return Delivery(body, tag, None, ENVELOPE_TYPE, source=source)
    table = table or {}
    headers = {
        _to_text(name).removeprefix(ESCAPE_PREFIX): _to_text(value)
        for name, value in table.items()
        if name not in _HIDDEN_HEADERS
    }
    for header, name in _PROPERTY_HEADERS.items():
        if (value := getattr(properties, name)) is not None:
            headers[header] = _to_text(value)
    return Delivery(
        body,
        tag,
        _to_optional_text(table.get(_KEY_HEADER)),
        _to_optional_text(properties.content_type),
        _to_optional_text(table.get(NOTE_HEADER)),
        headers or None,
        _count_redeliveries(table) if method.redelivered else 0,
        _to_text(properties.message_id) if properties.message_id else None,
        properties.timestamp,
        source,
        encoded,
        _to_text(properties.type) if properties.type else None,
    )


def limit_header_size(fields: Fields, *, truncate: bool) -> None:
    """Raise `MessageTooLarge` if `fields` exceed the frame, or with `truncate` drop the largest."""
    size = sum(map(len, fields)) + sum(map(len, fields.values())) + len(fields)
    if size <= _MAX_HEADER_BYTES:
        return
    if not truncate:
        raise MessageTooLarge(
            f"the headers are {size} bytes, and the limit on RabbitMQ is {_MAX_HEADER_BYTES}; "
            "move them into the payload"
        )
    lost = []
    for name in sorted(fields, key=lambda name: len(name) + len(fields[name]), reverse=True):
        if size <= _MAX_HEADER_BYTES - 2 * _MAX_LOST_NAMES_BYTES:
            break
        size -= len(name) + len(fields.pop(name)) + 1
        lost.append(name)
    fields[LOST_HEADER.encode()] = encode_text(_to_text(b", ".join(lost)[:_MAX_LOST_NAMES_BYTES]))


def add_own_headers(fields: Fields, record: Record, *, keyed: bool) -> None:
    """Add the record's metadata header and, if `keyed`, its key to `fields`."""
    if keyed and record.key is not None:
        fields[_KEY_HEADER.encode()] = encode_text(portable_key(record.key))
    if record.note is not None:
        fields[NOTE_HEADER.encode()] = encode_text(record.note)


def encode_short_string(text: str, description: str) -> Any:
    """Return `text` as bytes, which pika accepts wherever its annotations say `str`.

    Raises `MessageTooLarge`, starting with `description`, if it exceeds 255 bytes.
    """
    encoded = text.encode(errors="surrogateescape")
    if len(encoded) > MAX_SHORT_STRING:
        raise MessageTooLarge(
            f"{description} {text[:40]!r}... is over RabbitMQ's limit of 255 bytes"
        )
    return encoded


@lru_cache(maxsize=4096)
def _encode_plain_properties(content_type: str | None, key: str | None) -> BasicProperties:
    return _encode_properties(Record(b"", key, content_type), keyed=True, truncate=False)


def _encode_properties(record: Record, *, keyed: bool, truncate: bool) -> BasicProperties:
    properties = BasicProperties(delivery_mode=PERSISTENT_DELIVERY_MODE)
    if record.content_type is not None:
        properties.content_type = encode_short_string(record.content_type, "the content type")
    fields: Fields = {}
    if record.headers:
        for name, text in record.headers.items():
            if name in _PROPERTY_HEADERS:
                value = text.encode(errors="surrogateescape")
                if len(value) <= MAX_SHORT_STRING:
                    setattr(properties, _PROPERTY_HEADERS[name], value)
                    continue
            is_reserved = name in _RESERVED_HEADERS or name.startswith(ESCAPE_PREFIX)
            escaped = ESCAPE_PREFIX + name if is_reserved else name
            fields[encode_short_string(escaped, "the header name")] = encode_text(text)
        limit_header_size(fields, truncate=truncate)
    add_own_headers(fields, record, keyed=keyed)
    return EncodedProperties(properties, fields)


def _count_redeliveries(table: dict[Any, Any]) -> int:
    count = table.get("x-delivery-count")
    if isinstance(count, int):
        return max(int(count), 0)
    # From 4.3 a release is not counted as a delivery. Classic queues keep no count.
    return 0 if "x-acquired-count" in table else UNCOUNTED


def _to_optional_text(value: object) -> str | None:
    return None if value is None else _to_text(value)


def _to_text(value: object) -> str:
    match value:
        case str():
            return value
        case None:
            return ""
        case bytes():
            return value.decode(errors="surrogateescape")
        case datetime():
            return value.isoformat()
        case bool() | list() | dict():
            return _json.encode(value).decode()
        case int():
            return str(int(value))
        case _:
            return str(value)
