"""Decodes a message's payload, for the stages that have its data."""

from typing import Any

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import NotDue, Undecodable
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.runtime.backoff import Backoff
from mqkit._wire.payloads import describe_error
from mqkit.errors import PayloadError, Unavailable
from mqkit.message import Message
from mqkit.options import KeyFunction

_MIN_CODEC_DELAY = 1.0
_MAX_CODEC_DELAY = 16.0


class PayloadDecoder:
    def __init__(self, bound: BoundDestination, key_function: KeyFunction | None) -> None:
        """`key_function` is the consumer's `idempotency_key` option."""
        self._read_payload = bound.create_payload_reader().read
        self._key_function = key_function
        self._clock = bound.handle.adapter.clock
        task = f"decode messages of {bound.destination}"
        self._backoff = Backoff(task, bound.redact, _MAX_CODEC_DELAY)
        self._is_failing = False

    def decode_payloads(self, messages: list[InFlightMessage]) -> None:
        """Set each message's `payload`, or else its `cause`."""
        read_payload, key_function = self._read_payload, self._key_function
        for message in messages:
            try:
                message.payload = read_payload(message.event)
                if key_function:
                    message.event.idempotencykey = _call_key_function(key_function, message)
            except PayloadError as error:
                message.cause = Undecodable(error)
            except Unavailable as error:  # A codec's schema registry, for example.
                self._is_failing = True
                delay = max(self._backoff.record_failure(error), _MIN_CODEC_DELAY)
                message.cause = NotDue(self._clock.time() + delay)
        if self._is_failing and messages and not messages[-1].cause:
            self._is_failing = False
            self._backoff.record_success()


def _call_key_function(key_function: KeyFunction, message: InFlightMessage) -> str:
    try:
        key: Any = key_function(Message(message.payload, message.attempt, message))
        if not isinstance(key, str) or not key:
            raise TypeError(f"it returned {'an empty' if key == '' else type(key).__name__} value")
        key.encode()  # Stores take only valid Unicode.
    except Exception as error:
        raise PayloadError(
            f"the idempotency_key function must return a non-empty str: {describe_error(error)}"
        ) from error
    return key
