"""The metadata header, format version 1: the state that mqkit adds to a message after its send.

It is one transport header, so the body is never rewritten, and a foreign or undecodable message
is retried intact.
"""

import json
from typing import Annotated, Any
from zlib import crc32

import msgspec
from msgspec import Meta, Struct

from mqkit.adapter import NOTE_ROOM
from mqkit.errors import PayloadError

VERSION = 1
MAX_ATTEMPT = 2**31 - 1
MAX_ATTRIBUTES_BYTES = NOTE_ROOM - 512
"""The maximum size of the encoded `event` field. The remainder holds a dead letter's fields."""

_TEXT_FIELDS = ("reason", "error", "traceback")
_MAX_ESCAPE_LENGTH = 12  # One character outside the BMP, as two \uXXXX escapes.

UnixTime = Annotated[float, Meta(ge=0, le=2e11)]


class UnknownSchema(PayloadError):
    """A type or version that this worker does not know, and another worker may."""


class UnhandledType(UnknownSchema):
    """A type that the destination declares, and for which this consumer has no handler."""


class NewerVersion(UnknownSchema):
    """A known type or format, at a version that is newer than this worker's."""


class DeliveryMetadata(Struct, frozen=True, omit_defaults=True, gc=False):
    """The header's fields. Their names are part of the stored format."""

    attempt: Annotated[int, Meta(ge=1, le=MAX_ATTEMPT)] = 1
    """The number of the next run. On a dead letter, the number of runs plus one."""
    due: UnixTime | None = None
    unknown_since: UnixTime | None = None
    redriven: UnixTime | None = None
    batch_limit: Annotated[int, Meta(ge=1)] | None = None
    """The largest batch that the message may join, because a larger one that held it failed."""
    event: dict[str, str | int | float | bool | None] | None = None
    """The CloudEvents attributes of a body that has no envelope."""
    failed: UnixTime | None = None
    reason: str | None = None
    error: str | None = None
    traceback: str | None = None

    def encode_header(self, body: bytes) -> str:
        """Return the header for a message with `body`, in printable ASCII.

        `reason`, `error` and `traceback` are truncated until it fits in `NOTE_ROOM` bytes.
        """
        fields = {"v": VERSION, **msgspec.to_builtins(self), "crc": _compute_checksum(body)}
        if self.attempt > MAX_ATTEMPT:
            fields["attempt"] = MAX_ATTEMPT
        while len(text := _encode_ascii(fields)) > NOTE_ROOM:
            name = max(_TEXT_FIELDS, key=lambda name: len(fields.get(name, "")))
            value = fields.get(name, "")
            kept_length = min(len(value) * 3 // 4 - 3, NOTE_ROOM)
            if kept_length < 1:
                break
            # The last lines of a traceback identify the error.
            fields[name] = (
                "..." + value[-kept_length:] if name == "traceback" else value[:kept_length] + "..."
            )
        return text


EMPTY_METADATA = DeliveryMetadata()


def decode_metadata(text: str | None, body: bytes) -> DeliveryMetadata:
    """Parse the header `text` of a message with `body`.

    Returns `EMPTY_METADATA` if there is no header, or if its checksum is that of another body.
    Raises `NewerVersion` for a newer format, and `PayloadError` for a malformed header.
    """
    if not text:
        return EMPTY_METADATA
    if len(text) > NOTE_ROOM:
        raise PayloadError(
            f"its mqkit header has {len(text):,} characters; the limit is {NOTE_ROOM:,}"
        )
    try:
        fields = _decode_json(text)
        if not isinstance(fields, dict) or type(fields.get("v")) not in (int, float):
            raise ValueError("expected a JSON object with a number in `v`")
        if fields["v"] > VERSION:
            raise NewerVersion(f"its mqkit header is of format {fields['v']!s:.20}; upgrade mqkit")
        if fields.get("crc") is not None and fields["crc"] != _compute_checksum(body):
            return EMPTY_METADATA
        metadata = msgspec.convert(fields, DeliveryMetadata)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise PayloadError(f"its mqkit header is malformed: {error!s:.200}") from None
    may_be_too_large = len(text) * _MAX_ESCAPE_LENGTH > MAX_ATTRIBUTES_BYTES
    if may_be_too_large and metadata.event and not fits_in_metadata(metadata.event):
        raise PayloadError(
            f"the `event` field of its mqkit header exceeds {MAX_ATTRIBUTES_BYTES:,} bytes"
        )
    return metadata


def fits_in_metadata(attributes: dict[str, Any]) -> bool:
    """Return whether `attributes` is small enough to be `DeliveryMetadata.event`."""
    return len(_encode_ascii(attributes)) <= MAX_ATTRIBUTES_BYTES


# The standard library's JSON is several times slower than msgspec's, but escapes non-ASCII text
# and accepts the lone surrogates that represent binary keys.
def _encode_ascii(value: dict[str, Any]) -> str:
    try:
        if (data := msgspec.json.encode(value)).isascii() and data.find(b"\x7f") < 0:
            return data.decode()
    except UnicodeError:
        pass
    return json.dumps(value, separators=(",", ":"))


def _decode_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, UnicodeError:
        return json.loads(text)


def _compute_checksum(body: bytes) -> int:
    # A transport that stores a JSON object's members as separate fields returns each value as a
    # string, so the bytes that this adds are excluded.
    return crc32(body.translate(None, b' "\\') if body.startswith(b"{") else body)
