"""Conversion between records and stream entries, including entries from other clients.

A copy of an entry has the original fields in their original order, followed by the metadata
header. If the payload is not where a reader of `BODY` would look for it, the copy also has a
trailer, `body BODY mqkit-field NAME`, before the metadata header. `NAME` is the body field that
the original fields were read with. Releases that predate the trailer read its `body`.
"""

import json
from collections.abc import Sequence
from itertools import batched
from typing import Final
from zlib import crc32

import msgspec

from mqkit.adapter import ENVELOPE_TYPE, NOTE_HEADER, ConfigError, Delivery, Record
from mqkit_redis.keys import decode_text, encode_text

BODY = b"body"
SPREAD = b"*"
"""As the body field: each member of a JSON object is a separate field."""

KEY = b"mqkit-key"
_CONTENT_TYPE = b"content-type"
_METADATA = NOTE_HEADER.encode()
_PACKED_HEADERS = b"mqkit-headers"
_ORIGINAL_BODY_FIELD = b"mqkit-field"
_TRAILER_NAMES = [BODY, _ORIGINAL_BODY_FIELD, _METADATA]
RESERVED_FIELDS = frozenset(
    map(decode_text, (KEY, _CONTENT_TYPE, _METADATA, _PACKED_HEADERS, _ORIGINAL_BODY_FIELD))
)
_ENVELOPE_PREFIX = b'{"specversion":'
_IMPLICIT_CONTENT_TYPES: Final = (ENVELOPE_TYPE, None)
# Lua passes fewer than 8,000 arguments to a command, and each field takes two.
_MAX_FIELDS = 1000
_MAX_COPIED_FIELDS = 3900

type Entry = tuple[bytes, list[bytes]]
"""An entry id, and alternating field names and values."""

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class NativeEntry(msgspec.Struct, gc=False):
    """`Delivery.native`: an entry's fields, and the name of the body field they were read with."""

    fields: list[bytes]
    body_field: bytes


def are_plain(records: Sequence[Record]) -> bool:
    """Return whether `records` have nothing to store except bodies and keys."""
    for record in records:
        if record.note or record.headers or record.delay:
            return False
        if record.content_type not in _IMPLICIT_CONTENT_TYPES:
            return False
    return True


def encode_fields(record: Record, body_field: bytes, *, keyed: bool) -> list[bytes]:
    """Return alternating field names and values, with the body under `body_field`.

    The key is included only if `keyed`. Raises `ConfigError` if `record` cannot be stored.
    """
    try:
        is_spread = body_field == SPREAD
        fields = _spread_members(record.body) if is_spread else [body_field, record.body]
        if keyed and record.key is not None:
            fields += KEY, encode_text(record.key)
        if record.content_type not in _IMPLICIT_CONTENT_TYPES and not is_spread:
            fields += _CONTENT_TYPE, encode_text(record.content_type)
        if record.note:
            fields += _METADATA, encode_text(record.note)
        if headers := record.headers:
            has_conflict = decode_text(body_field) in headers or not RESERVED_FIELDS.isdisjoint(
                headers
            )
            if is_spread or has_conflict or len(headers) > _MAX_FIELDS:
                encode_text("".join([*headers, *headers.values()]))  # The reader requires this.
                fields += _PACKED_HEADERS, json.dumps(headers).encode()
            else:
                fields += [encode_text(text) for header in headers.items() for text in header]
    except UnicodeError:
        raise ConfigError("a key, header or field has a lone surrogate or invalid UTF-8") from None
    return fields


def encode_copy(record: Record) -> list[bytes]:
    """Return the fields of a retry, dead-letter or redrive copy, restoring `Record.native`."""
    native = record.native
    if not isinstance(native, NativeEntry) or len(native.fields) > 2 * _MAX_COPIED_FIELDS:
        return encode_fields(record, BODY, keyed=True)
    pairs = [pair for pair in batched(native.fields, 2, strict=True) if pair[0] != _METADATA]
    fields = [item for pair in pairs for item in pair]
    names = set(fields[::2])
    is_read_alike = native.body_field == BODY or names.isdisjoint((BODY, native.body_field))
    if not is_read_alike or not names or _ORIGINAL_BODY_FIELD in names:
        fields += BODY, record.body, _ORIGINAL_BODY_FIELD, native.body_field
    elif not record.note:
        return fields
    return [*fields, _METADATA, encode_text(record.note or "")]


def _spread_members(body: bytes) -> list[bytes]:
    try:
        members = _decode_members(body)
    except ValueError, RecursionError:
        members = {}
    if not 0 < len(members) <= _MAX_FIELDS or not RESERVED_FIELDS.isdisjoint(members):
        raise ConfigError(
            f"with field=* a payload must be an object of 1 to {_MAX_FIELDS} members, "
            f"none of them named {' or '.join(sorted(RESERVED_FIELDS))}"
        )
    fields: list[bytes] = []
    for name, raw in members.items():
        value = bytes(raw)
        fields += (
            encode_text(name),
            encode_text(json.loads(value)) if value.startswith(b'"') else value,
        )
    return fields


class StreamSource:
    """A stream that deliveries come from. A delivery's handle is its entry id.

    Args:
        key: The stream's key.
        body_field: The field that holds the body, or `SPREAD`.
        external: Whether the stream belongs to another service.
        envelope: Whether bodies are expected to be envelopes, which have their own id and time.
    """

    def __init__(
        self,
        key: bytes,
        body_field: bytes = BODY,
        *,
        external: bool = False,
        envelope: bool = False,
    ) -> None:
        self.key = key
        self.external = external
        self._body_field = body_field
        self._trusts_envelopes = envelope and not external and body_field == BODY
        self._name = decode_text(key)

    def decode_entries(
        self, entries: Sequence[Entry], counts: Sequence[int] = ()
    ) -> list[Delivery]:
        """Convert `entries` to deliveries. `counts` has the redeliveries of the first entries."""
        body_field, trusts_envelopes, deliveries = self._body_field, self._trusts_envelopes, []
        for entry_id, fields in entries:
            deliveries.append(delivery := Delivery(fields[1], entry_id, source=self))
            if fields[0] != body_field or body_field != BODY:
                _decode_fields(delivery, fields, body_field)
            elif len(fields) > 2:
                if len(fields) == 4 and fields[2] == KEY:  # The usual entry of an ordered channel.
                    delivery.key = decode_text(fields[3])
                else:
                    _decode_fields(delivery, fields, body_field)
            if not (trusts_envelopes and delivery.body.startswith(_ENVELOPE_PREFIX)):
                # An entry id is unique only within one stream, until that stream is deleted.
                milliseconds = int(entry_id.partition(b"-")[0])
                delivery.id = f"{entry_id.decode()}@{self._name}:{crc32(b'\0'.join(fields))}"
                delivery.sent_at = milliseconds / 1000
        for delivery, count in zip(deliveries, counts, strict=False):
            delivery.redeliveries = count
        return deliveries


def _decode_fields(delivery: Delivery, fields: list[bytes], body_field: bytes) -> None:
    """Set the body, key, content type, metadata and headers of `delivery` from `fields`."""
    if len(fields) >= 6 and fields[-4] == _ORIGINAL_BODY_FIELD and fields[-6::2] == _TRAILER_NAMES:
        body_field = fields[-3]
        fields = fields[:-6] + (fields[-2:] if fields[-1] else [])
    delivery.native = NativeEntry(fields, body_field)
    values = dict(zip(fields[::2], fields[1::2], strict=True))
    if KEY in values:
        delivery.key = decode_text(values.pop(KEY))
    if _METADATA in values:
        delivery.note = decode_text(values.pop(_METADATA))
    headers = _unpack_headers(values[_PACKED_HEADERS]) if _PACKED_HEADERS in values else {}
    if headers:
        del values[_PACKED_HEADERS]
    if body_field in values and body_field != SPREAD:
        delivery.body = values.pop(body_field)
        if _CONTENT_TYPE in values:
            delivery.content_type = decode_text(values.pop(_CONTENT_TYPE))
        if values:
            headers = _decode_values(values) | headers
    else:
        delivery.body = encode_text(json.dumps(_decode_values(values), ensure_ascii=False))
        delivery.content_type = "application/json"
    delivery.headers = headers or None


def _unpack_headers(data: bytes) -> dict[str, str]:
    """Return the headers in `data`, or {} if it is malformed and so is an ordinary field."""
    try:
        headers = msgspec.convert(json.loads(data), dict[str, str])
        # JSON can hold a lone surrogate that stands for no bytes, which no copy could store.
        encode_text("".join([*headers, *headers.values()]))
    except ValueError, RecursionError:
        return {}
    return headers


def _decode_values(values: dict[bytes, bytes]) -> dict[str, str]:
    return {decode_text(name): decode_text(value) for name, value in values.items()}
