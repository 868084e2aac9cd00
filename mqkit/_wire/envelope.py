"""The envelope, format version 1: a CloudEvents 1.0 document in structured JSON mode.

Every other kind of message is converted to the same type, so the rest of mqkit sees only `Event`.
"""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from mqkit._wire.content_types import (
    BYTE_ORDER_MARKS,
    convert_charset,
    find_encodings,
    parse_content_type,
)
from mqkit._wire.foreign_attributes import DECODE_ERRORS as DECODE_ERRORS
from mqkit._wire.foreign_attributes import (
    MQKIT_EXTENSIONS,
    NULL,
    REQUIRED_ATTRIBUTES,
    TRACING_ATTRIBUTES,
    decode_packed_headers,
    parse_binary_mode,
    parse_extensions,
    parse_structured_mode,
    remove_binary_mode_headers,
    split_attributes,
)
from mqkit._wire.metadata import DeliveryMetadata, NewerVersion, fits_in_metadata
from mqkit._wire.names import compute_sha256
from mqkit._wire.nesting import create_nesting_error
from mqkit.adapter import ENVELOPE_TYPE, Delivery
from mqkit.errors import PayloadError

VERSION = 1
JSON = "application/json"
UNLABELLED = ""
"""The `datacontenttype` of a body that has neither an envelope nor a content type."""

MAX_HEADER_COUNT = 4096
"""The maximum number of headers of one message."""
MAX_HEADER_BYTES = 1 << 20
"""The maximum total size of one message's header names and values, in bytes of UTF-8."""
MAX_ID_LENGTH = 4096
"""The maximum number of characters in a received `id`, `source`, `type` or `idempotencykey`."""
MAX_RECEIVED_KEY_LENGTH = 65_536
"""The maximum number of characters in a received key. Kafka keys can be whole documents."""

_ATTRIBUTE_LIMITS = dict.fromkeys(("id", "source", "type", "idempotencykey"), MAX_ID_LENGTH) | {
    "partitionkey": MAX_RECEIVED_KEY_LENGTH
}
_ENVELOPE_PREFIX = b'{"specversion":"1.0","id":'
_LEAP_SECOND = re.compile(r"(?<=\d\d:\d\d:)60")


class Event(Struct, omit_defaults=True, gc=False):
    """An envelope. The names and order of the fields are part of the stored format."""

    specversion: str
    id: str
    source: str
    type: str
    time: str | None = None
    mqkitversion: int | None = None
    datacontenttype: str | None = None
    dataversion: int | None = None
    data: Raw | UnsetType = UNSET
    data_base64: bytes | None = None
    dataref: str | None = None
    partitionkey: str | None = None
    idempotencykey: str | None = None
    expirytime: str | None = None
    traceparent: str | None = None
    tracestate: str | None = None
    correlationid: str | None = None
    mqkitheaders: str | None = None
    """A JSON object in a string, because CloudEvents attributes cannot be nested."""
    mqkitsendid: str | None = None
    """Distinguishes the results of sends that reuse one `id`."""
    mqkitdatasize: int | None = None
    mqkitdatasha256: str | None = None
    """With `mqkitdatasize`, verifies the blob that `dataref` names."""

    def set_headers(self, headers: Mapping[str, str]) -> None:
        """Store `headers` in the tracing attributes and `mqkitheaders`."""
        remaining = dict(headers)
        for name in TRACING_ATTRIBUTES:
            if remaining.get(name):
                setattr(self, name, remaining.pop(name))
        if remaining:
            self.mqkitheaders = msgspec.json.encode(remaining).decode()


class ConvertedEvent(Event, gc=False):
    """A received message that could not be decoded directly as an `Event`. Never encoded."""

    follows_envelope_format: bool = False
    extensions: dict[str, str] | None = None
    """Another service's attributes that belong in `Message.headers`."""
    content_encoding: str | None = None
    charset: str | None = None
    """Applies if `datacontenttype` has no charset parameter."""
    has_sender_id: bool = False
    """False if `id` is the broker's, or generated."""


class _VersionField(Struct):
    mqkitversion: int | None = None


encode_event = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(Event, strict=False).decode
_decode_version = msgspec.json.Decoder(_VersionField, strict=False).decode
_get_mqkit_extensions = attrgetter("mqkitversion", *MQKIT_EXTENSIONS)
_EMPTY_ATTRIBUTES = dict.fromkeys(REQUIRED_ATTRIBUTES, "")
_ATTRIBUTE_NAMES = frozenset(Event.__struct_fields__) - {"data", "data_base64"}


def format_timestamp(unix_time: float) -> str:
    """Format `unix_time`, in seconds, as RFC 3339, in UTC."""
    return encode_event(datetime.fromtimestamp(unix_time, UTC))[1:-1].decode()


def parse_time(text: str) -> datetime:
    """Parse an RFC 3339 time, or raise `PayloadError`. A time with no offset is in UTC."""
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        try:  # RFC 3339 also allows lower case and leap seconds.
            parsed = datetime.fromisoformat(_LEAP_SECOND.sub("59", text.upper()))
        except ValueError:
            raise PayloadError(f"{text!r:.60} is not an RFC 3339 time") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def read_event(delivery: Delivery, metadata: DeliveryMetadata, *, bare: bool) -> Event:
    """Parse `delivery`, or raise `PayloadError`.

    With `bare`, the body is an envelope only if its content type says so.
    """
    headers, body = delivery.headers, delivery.body
    if metadata.event and "specversion" in metadata.event:  # Sent with envelope=False.
        return _convert_bare_body(delivery, metadata, parse_binary_mode(headers))
    if headers:
        _check_header_limits(headers)
    if (bare or headers) and not _has_envelope_type(delivery):
        binary_attributes = parse_binary_mode(headers)
        if bare or binary_attributes:
            return _convert_bare_body(delivery, metadata, binary_attributes)
    try:
        event = _decode_event(body)
    except DECODE_ERRORS:
        return _read_irregular_body(delivery, metadata, bare)
    if event.mqkitversion != VERSION or not event.id:
        # A short event with standard attributes needs no conversion, and is within the limits.
        event.partitionkey = key = event.partitionkey or delivery.key
        if len(body) + len(key or "") > MAX_ID_LENGTH or not _is_standard_event(event):
            return _read_irregular_body(delivery, metadata, bare)
    elif len(body) > MAX_ID_LENGTH:
        _check_limits(event)
    elif event.mqkitheaders is not None:
        decode_packed_headers(event.mqkitheaders)
    return event


def create_fallback_event(delivery: Delivery) -> Event:
    """Build an event from the broker's properties, for a body with no valid envelope."""
    id, time = _get_transport_id(delivery), _get_transport_time(delivery)
    return ConvertedEvent("", id, "", "", time, partitionkey=delivery.key)


def get_idempotency_key(event: Event) -> str:
    """Return the key by which `event` is deduplicated."""
    if event.idempotencykey:
        return event.idempotencykey
    # Another producer's id is unique only within its source.
    return event.id if event.mqkitversion or not event.source else f"{event.source} {event.id}"


def has_stable_key(event: Event, delivery: Delivery, metadata: DeliveryMetadata) -> bool:
    """Return whether a redelivery has the same idempotency key as `event`.

    False if the id was generated for this delivery, because the envelope, the broker and
    `metadata` supply none.
    """
    if not isinstance(event, ConvertedEvent) or event.has_sender_id:
        return True
    return bool(event.idempotencykey or delivery.id or (metadata.event or {}).get("id"))


def get_identity_attributes(event: Event) -> dict[str, Any] | None:
    """Return the attributes that a copy's metadata needs, because a copy loses the broker's."""
    if not isinstance(event, ConvertedEvent) or event.has_sender_id:
        return None
    attributes = {"id": event.id, "time": event.time}
    # Not `type`: older workers would take that for a schema's name, and upcast from version 1.
    optional = {"nativetype": event.type} if event.type and not event.specversion else {}
    if fits_in_metadata(attributes | optional):
        return attributes | optional
    return attributes if fits_in_metadata(attributes) else {"id": event.id}


def get_headers(event: Event, delivery: Delivery) -> dict[str, str]:
    """Return the native headers, overridden by those of `event`."""
    headers = dict(delivery.headers or ())
    if isinstance(event, ConvertedEvent) and event.extensions is not None:
        headers = remove_binary_mode_headers(headers) | event.extensions
    elif not isinstance(event, ConvertedEvent) and not event.mqkitversion:
        headers = remove_binary_mode_headers(headers) | parse_extensions(delivery.body)
    for name in TRACING_ATTRIBUTES:
        if (value := getattr(event, name)) is not None:
            headers[name] = value
    return headers | decode_packed_headers(event.mqkitheaders)


def _is_standard_event(event: Event) -> bool:
    has_one_data_member = event.data is UNSET or (event.data_base64 is None and event.data != NULL)
    has_no_extensions = _get_mqkit_extensions(event) == (None,) * (len(MQKIT_EXTENSIONS) + 1)
    return (
        has_one_data_member and has_no_extensions and event.specversion == "1.0" and bool(event.id)
    )


def _get_transport_id(delivery: Delivery) -> str:
    id = delivery.id or os.urandom(16).hex()
    if len(id) > (512 if id.isascii() else 256):  # Escaped, it must fit in the metadata header.
        return compute_sha256(id.encode(errors="surrogatepass"))
    return id


def _get_transport_time(delivery: Delivery) -> str | None:
    sent_at = delivery.sent_at
    return format_timestamp(sent_at) if sent_at and 0 < sent_at < 2e11 else None


def _has_envelope_type(delivery: Delivery) -> bool:
    label = _get_content_type(delivery)
    return label == ENVELOPE_TYPE or parse_content_type(label).media_type == ENVELOPE_TYPE


def _get_content_type(delivery: Delivery) -> str | None:
    if delivery.content_type or not delivery.headers:
        return delivery.content_type
    return next((v for n, v in delivery.headers.items() if n.lower() == "content-type"), None)


def _read_irregular_body(delivery: Delivery, metadata: DeliveryMetadata, bare: bool) -> Event:
    """Read a body that may be a structured event, but is not a valid envelope in plain UTF-8."""
    body, content_type = delivery.body, parse_content_type(_get_content_type(delivery))
    is_labelled = content_type.media_type == ENVELOPE_TYPE
    encoding, charset = find_encodings(delivery.headers) if delivery.headers else (None, None)
    if (charset := content_type.charset or charset) or body.startswith(BYTE_ORDER_MARKS):
        try:
            body = convert_charset(body, charset)
        except PayloadError:
            if is_labelled and not bare:
                raise
    is_marked = body.find(b'"specversion"') >= 0 or body.find(b'"mqkitversion"') >= 0
    if not is_marked and (bare or not is_labelled):
        return _convert_bare_body(delivery, metadata, {})
    version = None
    try:
        if (version := _read_format_version(body)) == VERSION:
            event = _decode_event(body)
            if not event.id:
                raise msgspec.ValidationError("the attribute `id` is empty")
            _check_limits(event)
            return event
        attributes, data_members = parse_structured_mode(body)
    except DECODE_ERRORS as error:
        is_envelope = is_labelled or version == VERSION or body.startswith(_ENVELOPE_PREFIX)
        # With no content type, an event with a JSON syntax error would be delivered as text.
        is_invalid_json = body.startswith(b"{") and not isinstance(error, msgspec.ValidationError)
        if not (is_envelope or (is_invalid_json and not content_type.media_type)):
            return _convert_bare_body(delivery, metadata, {})
        if isinstance(error, RecursionError):
            raise create_nesting_error() from None
        cause = f"the content encoding {encoding!r:.60} is not supported" if encoding else error
        advice = (
            ""
            if is_marked and is_labelled
            else "; set envelope=False if the body is not a CloudEvent"
        )
        raise PayloadError(f"its CloudEvents envelope is malformed: {cause}{advice}") from None
    foreign_event = _convert_attributes(delivery, metadata, attributes, is_structured=True)
    foreign_event.data = data_members.get("data", UNSET)
    foreign_event.data_base64 = data_members.get("data_base64")
    if foreign_event.specversion == "0.3":
        foreign_event.content_encoding = attributes.get("datacontentencoding")
    return foreign_event


def _convert_bare_body(
    delivery: Delivery, metadata: DeliveryMetadata, binary_attributes: Mapping[str, str]
) -> Event:
    event = _convert_attributes(delivery, metadata, binary_attributes, is_structured=False)
    event.datacontenttype = _get_content_type(delivery) or event.datacontenttype or UNLABELLED
    event.data_base64 = delivery.body
    if delivery.headers:
        event.content_encoding, event.charset = find_encodings(delivery.headers)
    return event


def _convert_attributes(
    delivery: Delivery,
    metadata: DeliveryMetadata,
    attributes: Mapping[str, str],
    *,
    is_structured: bool,
) -> ConvertedEvent:
    """Merge the broker's properties, `metadata.event` and `attributes`. A later one overrides."""
    stored = fields = metadata.event or {}
    if not stored.keys() <= _ATTRIBUTE_NAMES:
        fields = {name: value for name, value in stored.items() if name in _ATTRIBUTE_NAMES}
    extensions, follows_format = None, "type" in stored
    if attributes:
        version = str(attributes.get("mqkitversion", stored.get("mqkitversion")))
        if version == str(VERSION):
            fields = fields | {n: v for n, v in attributes.items() if n in _ATTRIBUTE_NAMES}
        else:
            if version.isascii() and version.isdecimal() and len(version) < 10:
                _check_format_version(int(version))
            own_fields, extensions, follows_format = split_attributes(attributes, is_structured)
            _check_header_limits(extensions)
            fields = fields | own_fields
        if not fields.get("id"):
            fields["id"] = stored.get("id", "")
    try:
        event = (
            msgspec.convert(_EMPTY_ATTRIBUTES | fields, ConvertedEvent, strict=False)
            if fields
            else ConvertedEvent("", "", "", "")
        )
    except (msgspec.ValidationError, UnicodeError) as error:
        raise PayloadError(f"its CloudEvents attributes are malformed: {error}") from None
    event.extensions, event.follows_envelope_format = extensions, follows_format
    event.has_sender_id = bool(attributes.get("id") or (event.id and "specversion" in stored))
    event.id = event.id or _get_transport_id(delivery)
    event.type = event.type or str(stored.get("nativetype") or delivery.type or "")
    event.partitionkey = event.partitionkey or delivery.key
    if is_structured or "expirytime" in attributes:
        event.time = attributes.get("time")  # A redrive restarts the TTL from the sender's time.
    elif "time" not in fields:
        event.time = _get_transport_time(delivery)
    _check_format_version(event.mqkitversion)
    _check_limits(event)
    return event


def _read_format_version(body: bytes) -> int | None:
    try:
        version = _decode_version(body).mqkitversion
    except DECODE_ERRORS:
        return None
    _check_format_version(version)
    return version


def _check_format_version(version: int | None) -> None:
    if version is not None and version > VERSION:
        raise NewerVersion(f"its envelope is of format {version!s:.20}; upgrade mqkit")


def _check_limits(event: Event) -> None:
    names = f"{event.id}{event.source}{event.type}{event.idempotencykey}{event.partitionkey}"
    if len(names) > MAX_ID_LENGTH:
        for name, limit in _ATTRIBUTE_LIMITS.items():
            if (length := len(getattr(event, name) or "")) > limit:
                raise PayloadError(f"its {name} has {length:,} characters; the limit is {limit:,}")
    if event.mqkitheaders:
        _check_header_limits(decode_packed_headers(event.mqkitheaders))


def _check_header_limits(headers: Mapping[str, str]) -> None:
    if len(headers) > MAX_HEADER_COUNT:
        raise PayloadError(f"it has {len(headers):,} headers; the limit is {MAX_HEADER_COUNT:,}")
    size = len(("".join(headers) + "".join(headers.values())).encode("utf-8", "replace"))
    if size > MAX_HEADER_BYTES:
        raise PayloadError(f"its headers have {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
