"""A message as a handler sees it."""

from collections.abc import Callable, Generator, Sequence
from datetime import datetime
from typing import Any, Final, NamedTuple

from msgspec import Struct

from mqkit._wire.envelope import Event, get_headers, get_idempotency_key, has_stable_key, parse_time
from mqkit._wire.metadata import DeliveryMetadata
from mqkit.adapter import Delivery
from mqkit.clock import Duration, to_seconds
from mqkit.errors import Closed, Defer, PayloadError, Reject, RetryLater, SettleRequest


class CompletedAwaitable:
    """Settling never blocks. Async code may still `await` it."""

    def __await__(self) -> Generator[Any]:
        yield from ()


_COMPLETED = CompletedAwaitable()


class Origin(NamedTuple):
    """Where a message was received."""

    destination: str
    group: str | None = None
    namespace: str | None = None


class MessageState(Struct, eq=False):
    """The data behind a `Message`'s properties."""

    delivery: Delivery
    origin: Origin
    event: Event
    metadata: DeliveryMetadata

    @property
    def is_cancelled(self) -> bool:
        return False


def _refuse_settlement(state: MessageState, error: Exception | None) -> None:
    raise Closed("this message is a read-only view; for a dead letter, use redrive or purge")


class Message[T = Any]:
    """One delivery of one message.

    Only the first call of `ack`, `retry`, `defer` or `dead_letter` counts. In a handler, it takes
    effect when the handler ends, and replaces the handler's own outcome.
    """

    __slots__ = ("_on_settle", "_state", "attempt", "payload")

    payload: Final[T]  # type: ignore[misc]  # Declared here, so that pyright infers covariance.

    def __init__(
        self,
        payload: T,
        attempt: int,
        state: MessageState,
        on_settle: Callable[[Any, SettleRequest | None], None] = _refuse_settlement,
    ) -> None:
        """For mqkit's own use. In tests, use `mqkit.testing.message`."""
        self.payload = payload
        self.attempt = attempt
        """The number of this run, from 1."""
        self._state = state
        self._on_settle = on_settle

    @property
    def id(self) -> str:
        return self._state.event.id

    @property
    def key(self) -> str | None:
        """The `key` that the message was sent with."""
        return self._state.event.partitionkey

    @property
    def idempotency_key(self) -> str:
        """From the consumer's `idempotency_key` function, or as sent, or else the id.

        For another service's CloudEvent, the default is its source and id.
        """
        return get_idempotency_key(self._state.event)

    @property
    def has_stable_key(self) -> bool:
        """False if a redelivery would have another `idempotency_key`."""
        state = self._state
        return has_stable_key(state.event, state.delivery, state.metadata)

    @property
    def headers(self) -> dict[str, str]:
        """A new dict of the sender's headers, including native ones."""
        return get_headers(self._state.event, self._state.delivery)

    @property
    def type(self) -> str | None:
        """The schema's name, or the sender's type label. None if the message has neither."""
        return self._state.event.type or None

    @property
    def version(self) -> int:
        """The payload's version as it was sent, before any upcasting."""
        return self._state.event.dataversion or 1

    @property
    def sent_at(self) -> datetime | None:
        """None only for another service's message that states no valid time."""
        time = self._state.event.time
        try:
            return parse_time(time) if time else None
        except PayloadError:
            return None

    @property
    def body(self) -> bytes:
        """The bytes as they were received."""
        return self._state.delivery.body

    @property
    def destination(self) -> str:
        """The name of the queue or topic from which it was received."""
        return self._state.origin.destination

    @property
    def group(self) -> str | None:
        """The name of the group that received it. None on a queue."""
        return self._state.origin.group

    @property
    def namespace(self) -> str | None:
        return self._state.origin.namespace

    @property
    def cancelled(self) -> bool:
        """Whether the lease is lost, `max_runtime` has passed or the consumer is stopping."""
        return self._state.is_cancelled

    def ack(self) -> CompletedAwaitable:
        """Mark the message as handled."""
        self._on_settle(self._state, None)
        return _COMPLETED

    def retry(self, delay: Duration | None = None) -> CompletedAwaitable:
        """Spend this attempt, and run again after `delay` seconds (default: the policy's delay)."""
        seconds = None if delay is None else to_seconds(delay, "delay")
        self._on_settle(self._state, RetryLater(seconds))
        return _COMPLETED

    def defer(self, delay: Duration) -> CompletedAwaitable:
        """Run again after `delay` seconds, without spending an attempt. The TTL still applies."""
        self._on_settle(self._state, Defer(to_seconds(delay, "delay")))
        return _COMPLETED

    def dead_letter(self, reason: str = "") -> CompletedAwaitable:
        """Move the message to the dead-letter queue, with `reason` (default: "rejected")."""
        self._on_settle(self._state, Reject(reason))
        return _COMPLETED

    def __repr__(self) -> str:
        # The payload and headers are omitted, because they may be large or secret.
        return f"Message(id={self.id!r}, type={self.type!r}, attempt={self.attempt})"


def intercept_settlement[T](
    message: Message[T], callback: Callable[[SettleRequest | None], None]
) -> Message[T]:
    """Return a view of `message` whose settle methods only call `callback`.

    `callback` gets None for an ack, and otherwise the exception that has the same effect.
    """
    return Message(message.payload, message.attempt, message._state, lambda _, e: callback(e))


def match_results(
    original: Sequence[object], argument: Sequence[object], results: object
) -> list[Any] | None:
    """Return a batch handler's `results` in the order of `original`, or None if that is unknown.

    `argument` is the list that the handler got, which it may have reordered.
    """
    if not isinstance(results, list | tuple) or not len(results) == len(argument) == len(original):
        return None
    by_identity = dict(zip(map(id, argument), results, strict=True))
    if by_identity.keys() != set(map(id, original)):
        return None
    return [by_identity[id(item)] for item in original]
