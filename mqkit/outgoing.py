"""Validates and encodes outgoing messages, independently of any broker."""

from collections.abc import Mapping
from datetime import datetime
from itertools import chain
from typing import Any, Final, Unpack

from msgspec import Raw, Struct, to_builtins

from mqkit._option_checks import check_known
from mqkit._wire.envelope import (
    JSON,
    MAX_HEADER_BYTES,
    MAX_HEADER_COUNT,
    VERSION,
    Event,
    encode_event,
    format_timestamp,
)
from mqkit._wire.metadata import DeliveryMetadata
from mqkit.adapter import ENVELOPE_TYPE, NOTE_HEADER, NOTE_ROOM, Record
from mqkit.clock import Duration, to_seconds
from mqkit.destinations import Destination
from mqkit.errors import ConfigError, Error, MessageTooLarge, PayloadError
from mqkit.options import SendOptions
lazy from mqkit._wire.envelope_template import EnvelopeTemplate, new_id
lazy from mqkit._wire.payloads import TEXT, Payloads, Writer, describe_error

MAX_KEY_LENGTH = 512

_NO_HEADERS: Mapping[str, str] = {}


class Outgoing[T = Any]:
    """A `payload` for `send_batch`, with the `options` that `send` takes (see `SendOptions`)."""

    __slots__ = ("options", "payload")

    # pyright infers a covariant T only if Final is in the class body.
    payload: Final[T]  # type: ignore[misc]

    def __init__(self, payload: T, **options: Unpack[SendOptions]) -> None:
        self.payload = payload
        self.options = options


class Encoded(Struct, gc=False):
    """An encoded message, which can be stored and given to `send_batch` later."""

    id: str
    record: Record
    priority: int = 0
    send_id: str | None = None
    """Distinguishes this message's result from those of other sends with the same `id`."""


class Encoder[T = Any]:
    """Encodes messages for one destination. It needs no broker."""

    def __init__(self, destination: Destination[T]) -> None:
        self._destination = destination
        payloads = Payloads(destination.payload_type, destination.codec)
        self._get_writer = payloads.get_writer
        self._sends_text = payloads.accepts_text and not destination.codec
        self._source = f"/mqkit/{destination.name}"
        self._templates: dict[type, EnvelopeTemplate] = {}
        self._cached_time = (0.0, "")

    def encode_message(self, payload: T, options: SendOptions, now: float) -> Encoded:
        """Encode `payload` with the `options` of a send, at the Unix time `now` in seconds.

        Raises `ConfigError` for an invalid option, `PayloadError` for an invalid payload, and
        `MessageTooLarge` for headers past their limits.
        """
        cls, key = type(payload), options.get("key")
        template = self._templates.get(cls) or self.get_template(cls)
        if key is not None:
            _check_label(key, "key")
        elif self._destination.ordered:
            raise ConfigError(f"{self._destination} is ordered, so each send needs a key=")
        has_only_key = len(options) == (0 if key is None else 1)
        try:
            if template and has_only_key:
                id, data = new_id(), template.write(payload)
                return Encoded(id, template.create_record(id, self.format_time(now), data, key))
            return self._encode_with_options(payload, options, now)
        except Exception as error:  # Codecs and serializers are the user's code.
            raise self.create_error(error)  # noqa: B904

    def create_error(self, error: Exception) -> Error:
        """Return the mqkit error to raise for an `error` that occurred during encoding."""
        if isinstance(error, ConfigError | MessageTooLarge):
            return error
        payload_error = PayloadError(
            f"this message for {self._destination} cannot be encoded: {describe_error(error):.2000}"
        )
        payload_error.__cause__ = error
        return payload_error

    def get_template(self, cls: type) -> EnvelopeTemplate | None:
        """Return the template for payloads of `cls`, if they are sent as JSON in an envelope.

        Raises `PayloadError` if the destination does not accept `cls`.
        """
        writer = self._get_writer(cls)
        if (
            cls not in self._templates
            and self._destination.envelope
            and writer.content_type is JSON
        ):
            self._templates[cls] = EnvelopeTemplate(self._create_event(writer, ""), writer.encode)
        return self._templates.get(cls)

    def format_time(self, now: float) -> str:
        """Return the Unix time `now` as an RFC 3339 timestamp, accurate to a millisecond."""
        cached = self._cached_time
        if not 0 <= now - cached[0] < 0.001:
            cached = self._cached_time = (now, format_timestamp(now))
        return cached[1]

    def _create_event(self, writer: Writer, time: str) -> Event:
        type_name, version, content_type, _ = writer
        return Event("1.0", new_id(), self._source, type_name, time, VERSION, content_type, version)

    def _encode_with_options(self, payload: T, options: SendOptions, now: float) -> Encoded:
        writer = self._get_writer(type(payload))
        event = self._create_event(writer, self.format_time(now))
        destination, headers, delay, priority = self._destination, _NO_HEADERS, 0.0, 0
        for name, value in options.items():
            if name == "key":
                event.partitionkey = options["key"]
            elif name == "id":
                event.id = _check_label(value, name) or event.id
            elif name == "idempotency_key":
                event.idempotencykey = _check_label(value, name)
                if value is not None and not destination.dedupe:
                    raise ConfigError(f"idempotency_key needs dedupe=True on {destination}")
            elif name == "headers":
                headers = _check_headers(value)
            elif name == "priority":
                priority = self._check_priority(value)
            elif name in ("delay", "at", "ttl"):
                delay = self._get_delay(options, now)
                event.expirytime = _get_expiry_time(options.get("ttl"), delay, now)
            else:
                check_known(options, SendOptions.__annotations__, "a send")
        if options.get("id") is not None:
            if destination.results:
                event.mqkitsendid = new_id()
            if destination.dedupe:  # Tells a consumer that the sender relies on deduplication.
                event.idempotencykey = event.idempotencykey or event.id
        due = now + delay if delay else None
        if destination.envelope:
            if headers:
                event.set_headers(headers)
            record = _create_enveloped_record(event, writer.encode(payload))
            if due:
                record.note = DeliveryMetadata(due=due).encode_header(record.body)
        elif isinstance(payload, str) and self._sends_text:
            record = _create_bare_record(event, payload.encode(), TEXT, headers, due)
        else:
            record = _create_bare_record(
                event, writer.encode(payload), writer.content_type, headers, due
            )
        record.delay = delay
        return Encoded(event.id, record, priority, event.mqkitsendid)

    def _get_delay(self, options: SendOptions, now: float) -> float:
        delay, at = options.get("delay"), options.get("at")
        if delay is None and at is None:
            return 0.0
        if at is not None:
            if delay is not None:
                raise ConfigError("a send takes either delay= or at=, not both")
            if not isinstance(at, datetime) or at.utcoffset() is None:
                raise ConfigError(f"at must be a datetime with a time zone, not {at!r}")
            delay = max(at.timestamp() - now, 0)
        delay_seconds = to_seconds(delay, "delay")
        if delay_seconds and self._destination.ordered:
            raise ConfigError(f"{self._destination} is ordered, and a delay would reorder it")
        return delay_seconds

    def _check_priority(self, priority: object) -> int:
        if priority is None:
            return 0
        levels = self._destination.priorities
        if levels == 1:
            raise ConfigError(f"priority needs priorities=N on {self._destination}")
        if type(priority) is not int or not 0 <= priority < levels:
            raise ConfigError(f"priority must be from 0 to {levels - 1}, not {priority!r}")
        return priority


def _create_enveloped_record(event: Event, data: bytes) -> Record:
    if event.datacontenttype is JSON:
        event.data = Raw(data)
    else:
        event.data_base64 = data
    return Record(encode_event(event), event.partitionkey, ENVELOPE_TYPE)


def _create_bare_record(
    event: Event, data: bytes, content_type: str, headers: Mapping[str, str], due: float | None
) -> Record:
    native = dict(headers)
    if NOTE_HEADER in native:
        raise ConfigError(f'with envelope=False, the header name "{NOTE_HEADER}" is reserved')
    event.datacontenttype = None
    encode_event((event, native))  # Refuses text that is not valid Unicode.
    metadata = DeliveryMetadata(due=due, event=to_builtins(event)).encode_header(data)
    if len(metadata) > NOTE_ROOM // 2:
        raise ConfigError("with envelope=False, the id and keys must fit in 1,500 bytes together")
    content_type = native.pop("content-type", content_type)
    return Record(data, event.partitionkey, content_type, metadata, native or None)


def _check_label(value: object, option: str) -> str | None:
    if value is None or (isinstance(value, str) and 0 < len(value) <= MAX_KEY_LENGTH):
        return value
    raise ConfigError(f"{option} must be a str of 1 to {MAX_KEY_LENGTH} characters")


def _get_expiry_time(ttl: Duration | None, delay: float, now: float) -> str | None:
    if ttl is None:
        return None
    ttl_seconds = to_seconds(ttl, "ttl", positive=True)
    if ttl_seconds <= delay:
        raise ConfigError(f"ttl={ttl_seconds:g} must be longer than the delay of {delay:g} s")
    return format_timestamp(now + ttl_seconds)


def _check_headers(headers: Any) -> Mapping[str, str]:
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        raise ConfigError(f"headers must be a dict of str to str, not {type(headers).__name__}")
    if len(headers) > MAX_HEADER_COUNT:
        raise MessageTooLarge(
            f"the message has {len(headers):,} headers; the limit is {MAX_HEADER_COUNT:,}"
        )
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise ConfigError(f"header {name!r:.60} must have a str as its name and its value")
    size = len("".join(chain.from_iterable(headers.items())).encode(errors="replace"))
    if size > MAX_HEADER_BYTES:
        raise MessageTooLarge(f"the headers are {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    return headers
