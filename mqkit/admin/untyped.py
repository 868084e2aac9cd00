"""Reads messages as they were sent, without converting them to a payload type."""

import dataclasses
from contextlib import suppress
from typing import Any

import msgspec

from mqkit._wire.content_types import convert_charset, parse_content_type
from mqkit._wire.envelope import DECODE_ERRORS, ConvertedEvent
from mqkit._wire.models import encode_untyped
from mqkit.broker import Broker
from mqkit.consumer import Consumer
from mqkit.destinations import Destination
from mqkit.errors import PayloadError
from mqkit.message import Message

_UNTYPED: Any = None


def remove_payload_type(destination: Destination[Any]) -> Destination[Any]:
    """Return `destination` without its payload type, unless its codec needs that to decode."""
    if destination.codec:
        return destination
    return dataclasses.replace(destination, payload_type=_UNTYPED)


def create_untyped_consumer(
    broker: Broker, destination: Destination[Any], group: str | None, prefetch: int | None = None
) -> Consumer[Any]:
    """Return a consumer for `receive()` that ignores the payload type, `dedupe` and `results`.

    Args:
        broker: The broker. Connect with `create=False`, so that no mistyped group is created.
        destination: The queue or topic.
        group: The topic's group, or None for a queue.
        prefetch: The maximum number of unsettled messages. Automatic by default.
    """
    untyped = dataclasses.replace(remove_payload_type(destination), dedupe=False, results=False)
    # The config's `concurrency` is meant for handlers, and `receive()` refuses it.
    consumer = broker.consumer(untyped, group=group, prefetch=prefetch, concurrency=1)
    consumer._checks_dedupe = False
    return consumer


def get_payload_json(message: Message[Any]) -> bytes:
    """Return the payload of an untyped `message` as one line of JSON, with the sender's digits.

    A payload of bytes becomes a base64 string.
    """
    payload, event = message.payload, message._state.event
    if isinstance(payload, (bytes, str)):
        return msgspec.json.encode(payload)
    if event.data is not msgspec.UNSET:
        return msgspec.json.format(event.data, indent=-1)
    if data := event.data_base64:  # A bare body or a blob, in JSON or in a codec's format.
        charset = parse_content_type(event.datacontenttype).charset
        if isinstance(event, ConvertedEvent):
            charset = charset or event.charset
        with suppress(*DECODE_ERRORS, PayloadError):
            text = convert_charset(data, charset)
            if msgspec.json.decode(text) == payload:
                return msgspec.json.format(text, indent=-1)
    return encode_untyped(payload)
