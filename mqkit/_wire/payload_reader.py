"""Decodes an event's data as its content type, charset and content encoding specify."""

import codecs
import sys
from contextlib import suppress
from types import NoneType
from typing import Any

import msgspec
from msgspec import UNSET, Raw

from mqkit._wire.annotations import get_runtime_class
from mqkit._wire.content_types import (
    BYTE_ORDER_MARKS,
    RAW_BYTES_ADVICE,
    ContentType,
    convert_charset,
    create_charset_error,
    parse_content_type,
)
from mqkit._wire.envelope import UNLABELLED, ConvertedEvent, Event
from mqkit._wire.foreign_attributes import is_json_string
from mqkit._wire.nesting import MAX_NESTING_DEPTH, check_nesting
from mqkit._wire.payloads import BYTES, OCTET_STREAM, Payloads, describe_error
from mqkit._wire.schema_resolver import MAX_CACHE_SIZE, Reader, SchemaResolver
from mqkit._wire.transient_errors import is_transient
from mqkit.codec import Codec
from mqkit.errors import PayloadError, Unavailable

_JSON_CONTAINER_PREFIXES = (b"{", b"[")


class PayloadReader:
    """Reads the payloads of one destination. The parameters are that destination's options."""

    def __init__(
        self, payload_type: Any, codec: Codec | None = None, bare_version: int | None = None
    ) -> None:
        self._payloads = payloads = Payloads(payload_type, codec)
        self._resolver = SchemaResolver(payloads, codec, bare_version)
        self._codec_label = codec.content_type if codec else None
        self._accepts_only_bytes = payloads.members == (bytes,)
        self._accepts_text = not payloads.members or str in payloads.members
        has_string_type = any(issubclass(get_runtime_class(m), str) for m in payloads.members)
        self._constrained_text = payloads.plain if has_string_type else None
        """Validates text for a member such as `Literal["a"]`, which not every `str` matches."""
        self._accepts_none = not payloads.members or NoneType in payloads.members
        self._envelope_readers: dict[tuple[str, int | None, int | None], Reader] = {}

    def read(self, event: Event) -> Any:
        """Decode, upcast and validate the data of `event`.

        Raises `UnknownSchema` for a type or version that this worker lacks, `Unavailable` if a
        codec, upcaster or validator cannot reach a service, and otherwise `PayloadError`.
        """
        try:
            if (data := event.data) is not UNSET and (
                reader := self._envelope_readers.get(
                    (event.type, event.dataversion, event.mqkitversion)
                )
            ):
                return reader(data)
            if data is not UNSET:
                return self._read_data_member(event, data)
            if event.data_base64 is None:
                return self._read_absent_data(event)
            return self._read_bytes(event, event.data_base64)
        except PayloadError:
            raise
        except Exception as error:  # Codecs, upcasters and validators are the user's code.
            failure = error
        # Outside the handler, `sys.exception()` is the one that the caller may be handling.
        try:
            if is_transient(failure, sys.exception()):
                text = f"its payload cannot be decoded now: {describe_error(failure)}"
                raise Unavailable(text) from failure
            raise PayloadError(f"its payload is invalid: {describe_error(failure)}") from failure
        finally:
            del failure  # Its traceback refers to this frame.

    def _read_data_member(self, event: Event, data: Raw) -> Any:
        if event.mqkitversion:
            payload = self._read_json(event, data)
            self._cache_reader(event)
            return payload
        content_type = parse_content_type(event.datacontenttype)
        # Under a content type other than JSON, a string is the data itself.
        if content_type.media_type and not content_type.is_json and is_json_string(data):
            text = msgspec.json.decode(data, type=str)
            if self._accepts_only_bytes:
                return text.encode()
            if self._matches_codec(content_type):
                return self._resolver.decode_data(event, text.encode(), use_codec=True)
            if not _get_encoding(event) and self._accepts_text:
                return text
            return self._read_bytes(event, text.encode(), is_utf8=True)
        if self._accepts_only_bytes:
            return bytes(data)
        if self._codec_label and content_type.is_json and self._matches_codec(content_type):
            return self._resolver.decode_data(event, bytes(data), use_codec=True)
        if _get_encoding(event):
            self._check_encoding(event, bytes(data))
        return self._read_json(event, data)

    def _cache_reader(self, event: Event) -> None:
        """Enable the fast path of `read`, unless `bare_version` may have changed `event`."""
        candidate, *others = self._resolver.get_candidates(event)
        is_exact = event.type in self._payloads.models or (candidate.version or 1) == 1
        has_capacity = len(self._envelope_readers) < MAX_CACHE_SIZE
        if is_exact and not others and has_capacity:
            key = (event.type, event.dataversion, event.mqkitversion)
            self._envelope_readers[key] = candidate.read

    def _read_absent_data(self, event: Event) -> Any:
        if self._accepts_only_bytes:
            return b""
        if self._accepts_none:
            self._resolver.get_candidates(event)  # Refuses an unknown type.
            return None
        # With a `dataref` the data exists elsewhere, so the fields' defaults would be wrong.
        has_reference = isinstance(event, ConvertedEvent) and "dataref" in (event.extensions or ())
        names_class = event.type in self._payloads.models
        try:
            return self._read_json(event, b"{}" if names_class and not has_reference else b"null")
        except ValueError, msgspec.DecodeError:
            raise PayloadError(
                "it has no data; add None to payload_type to accept such messages"
            ) from None

    def _read_bytes(self, event: Event, data: bytes, *, is_utf8: bool = False) -> Any:
        if self._accepts_only_bytes:
            return data
        label = event.datacontenttype
        if label == OCTET_STREAM and self._payloads.accepts_bytes and not self._codec_label:
            return data
        if label is None and not self._payloads.accepts_bytes:
            label = UNLABELLED
        if self._codec_label and label in (self._codec_label, UNLABELLED):
            return self._resolver.decode_data(event, data, use_codec=True)
        content_type = parse_content_type(label)
        is_textual = content_type.is_json or content_type.is_text
        if self._codec_label and self._matches_codec(content_type):
            if is_textual and content_type.charset and not _get_encoding(event):
                codec_charset = parse_content_type(self._codec_label).charset
                data = convert_charset(data, content_type.charset, codec_charset)
            return self._resolver.decode_data(event, data, use_codec=True)
        if not data and self._means_no_data(event, content_type):
            return self._read_absent_data(event)
        if label == UNLABELLED:
            return self._read_unlabelled(event, data)
        if not is_textual and not self._is_text_for_destination(content_type):
            if self._payloads.accepts_bytes and not self._has_codec_media_type(content_type):
                return data
            raise self._create_content_type_error(event)
        # mqkit writes JSON and text as plain UTF-8, whatever headers the sender passed.
        if not event.mqkitversion or event.type == BYTES:
            self._check_encoding(event, data)
            if not is_utf8:
                data = convert_charset(data, content_type.charset or _get_charset(event))
        # Many clients label everything text/plain, including JSON.
        if not content_type.is_json and self._accepts_text:
            return _decode_text(data)
        if not content_type.is_json and self._constrained_text:
            with suppress(ValueError, msgspec.DecodeError):
                return self._constrained_text.convert_value(data.decode())
        return self._read_json(event, data)

    def _read_unlabelled(self, event: Event, data: bytes) -> Any:
        """Read `data` as JSON, or else text, or else bytes, as far as the destination allows."""
        accepts_bytes, charset = self._payloads.accepts_bytes, _get_charset(event)
        if accepts_bytes and _get_encoding(event) and not data.startswith(_JSON_CONTAINER_PREFIXES):
            return data
        self._check_encoding(event, data)
        try:
            text_data = convert_charset(data, charset)
        except PayloadError:
            if accepts_bytes and not charset:
                return data
            raise
        if self._payloads.members != (str,):
            outer_error = sys.exception()
            try:
                return self._read_json(event, text_data, may_be_other_format=True)
            except (ValueError, msgspec.DecodeError) as error:
                if not (self._accepts_text or accepts_bytes) or is_transient(error, outer_error):
                    raise
        # Binary data can start with the two bytes of a UTF-16 mark by chance.
        has_wide_mark = data.startswith(BYTE_ORDER_MARKS) and not data.startswith(codecs.BOM_UTF8)
        if accepts_bytes and (not self._accepts_text or (has_wide_mark and not charset)):
            return data
        try:
            return _decode_text(text_data)
        except PayloadError:
            if accepts_bytes and not charset:
                return data
            raise

    def _read_json(self, event: Event, data: Any, *, may_be_other_format: bool = False) -> Any:
        # mqkit checks its own payloads when it sends them, and a scan can cost more than decoding.
        if len(data) > MAX_NESTING_DEPTH and not event.mqkitversion:
            try:
                check_nesting(data)
            except PayloadError:
                # The brackets of text or binary data are not nesting.
                if not may_be_other_format or _is_json(data):
                    raise
        return self._resolver.decode_data(event, data)

    def _means_no_data(self, event: Event, content_type: ContentType) -> bool:
        """Return whether an empty body is absent data, and not an empty `str` or `bytes`."""
        if content_type.media_type:
            return content_type.is_json
        if event.specversion and self._accepts_none:
            return event.datacontenttype == UNLABELLED
        return not (self._accepts_text or self._payloads.accepts_bytes)

    def _is_text_for_destination(self, content_type: ContentType) -> bool:
        is_xml = content_type.media_type.endswith(("/xml", "+xml"))
        requires_text = self._accepts_text and not self._payloads.accepts_bytes
        return requires_text and (is_xml or content_type.charset not in (None, "binary"))

    def _matches_codec(self, content_type: ContentType) -> bool:
        return self._has_codec_media_type(content_type) and content_type.is_compatible_with(
            parse_content_type(self._codec_label)
        )

    def _has_codec_media_type(self, content_type: ContentType) -> bool:
        if not self._codec_label:
            return False
        return content_type.media_type == parse_content_type(self._codec_label).media_type

    def _check_encoding(self, event: Event, data: bytes) -> None:
        # Clients put arbitrary values in this label, and no encoding produces a JSON container.
        if (encoding := _get_encoding(event)) and not data.startswith(_JSON_CONTAINER_PREFIXES):
            self._resolver.get_candidates(event)  # An unknown type is the more useful error.
            raise PayloadError(
                f"its content encoding {encoding!r:.60} is not supported; "
                f"give the destination a codec= that decodes it, or {RAW_BYTES_ADVICE}"
            )

    def _create_content_type_error(self, event: Event) -> PayloadError:
        self._resolver.get_candidates(event)  # An unknown type is the more useful error.
        return PayloadError(
            f"its content type {event.datacontenttype!r:.140} is not JSON"
            + (f" or the codec's {self._codec_label!r}" if self._codec_label else "")
            + f"; give the destination a codec= with that content_type, or {RAW_BYTES_ADVICE}"
        )


def _get_encoding(event: Event) -> str | None:
    return event.content_encoding if isinstance(event, ConvertedEvent) else None


def _get_charset(event: Event) -> str | None:
    return event.charset if isinstance(event, ConvertedEvent) else None


def _decode_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError:
        raise create_charset_error("utf_8") from None


def _is_json(data: bytes) -> bool:
    try:
        msgspec.json.decode(data, type=Raw)
    except RecursionError:
        return True
    except msgspec.DecodeError:
        return False
    return True
