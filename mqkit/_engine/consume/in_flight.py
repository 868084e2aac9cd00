"""The messages that a consumer holds, and their transitions. No I/O.

    received -> waiting -> running -> (settler)
                ^ delayed, after a retry in place

The thread that removes a message from the waiting or the running set owns it. Removal is atomic,
so a worker, a stop and a recall can race for a message without a lock. The losers skip the stale
entries in their queues.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

from mqkit._engine.consume.causes import SUCCEEDED, Cause, Failed, HandlerTimeout
from mqkit._engine.consume.key_queues import KeyQueues
from mqkit._engine.consume.leases import LeaseSet
from mqkit._engine.consume.outcomes import Outcome, OutcomeKind
from mqkit._wire.envelope import Event
from mqkit._wire.metadata import EMPTY_METADATA, DeliveryMetadata
from mqkit.adapter import Delivery
from mqkit.message import Message, MessageState, Origin

_MAX_REMEMBERED = 10_000
_POLL_INTERVAL = 0.05
_UNDECODED = Event("", "", "", "")


class InFlightMessage(MessageState):
    """One attempt at a delivery. A retry in place is a new instance for the same delivery."""

    leases: LeaseSet
    table: InFlightTable
    attempt: int = 1
    payload: Any = None
    cause: Cause | None = None
    """Set by the decoder if the message must not run, or by the handler's settle call."""
    outcome: Outcome | None = None
    """Written only by the policy."""
    result: bytes | None = None
    """The handler's encoded return value."""
    view: Message[Any] | None = None
    """What the handler received. Kept only for observers."""
    expires_at: float = math.inf
    """When the TTL ends, on the monotonic clock."""
    start_by: float = math.inf
    """The earlier of `expires_at` and the end of the dedupe claim."""
    claimed_key: str | None = None
    needs_payload: bool = False
    """Whether decoding was postponed, for a blob or a suspect."""
    is_suspect: bool = False
    """Whether its redeliveries suggest that it crashes the worker process."""
    runs_alone: bool = False
    """Whether it must start only while its process runs no other handler."""
    holds_key: bool = False
    """Whether it is at the head of its ordering key's queue."""
    is_acked: bool = False
    """Whether it was acked before its run, for at-most-once delivery."""
    is_released: bool = False
    """Whether it returned to the broker unchanged, by its outcome or by a lost lease."""
    is_settled: bool = False
    """Of a suspect: whether the settler has made its first attempt at the outcome."""

    @property
    def is_leased(self) -> bool:
        return self.is_acked or self.leases.is_held(self.delivery, monotonic())

    @property
    def has_waited(self) -> bool:
        """Whether it is a retry, or was delayed or deferred."""
        return self.metadata.due is not None

    @property
    def is_revoked(self) -> bool:
        """Whether it must return to the broker instead of starting."""
        is_recalled = self.table.is_stopping or self.leases.is_recalled(self.delivery)
        return not self.is_acked and (is_recalled or not self.is_leased)

    @property
    def is_cancelled(self) -> bool:
        if self.table.is_stopping:
            return True
        if self.outcome is None:
            return not self.is_leased
        return isinstance(self.outcome.error, HandlerTimeout)

    def request_settlement(self, error: Exception | None) -> None:
        """Record the handler's first `ack`, `retry` or `dead_letter` call."""
        self.cause = self.cause or (SUCCEEDED if error is None else Failed(error))


type Settle = Callable[[list[InFlightMessage], Cause], None]
"""Passes messages that the caller owns to the policy."""


class InFlightTable:
    def __init__(self, origin: Origin) -> None:
        self.is_stopping = self.is_paused = False
        """Written by the runner."""
        self.is_isolating = False
        """Whether one of this consumer's suspects has the process. Written by the dispatcher."""
        self.key_queues = KeyQueues[InFlightMessage]()
        """The messages behind the head of each ordering key. They are in no other set."""
        self.busy_seconds, self.finished_count = 0.0, 0
        """The total time in handlers, and the number of runs that have ended."""
        self.bypassed_count = 0
        """How many messages were settled without a run."""
        self._origin = origin
        self._waiting: set[InFlightMessage] = set()
        self._delayed: set[InFlightMessage] = set()  # A subset of `_waiting`.
        self._running: dict[InFlightMessage, float] = {}  # With the monotonic start time.
        self._remembered: dict[object, DeliveryMetadata] = {}
        self._progress = threading.Condition()

    # Queries

    @property
    def running_count(self) -> int:
        return len(self._running)

    @property
    def blocked_count(self) -> int:
        """How many messages wait for their key or their due time."""
        return len(self._delayed) + self.key_queues.queued_count

    @property
    def is_idle(self) -> bool:
        """Whether no message is running, and all that wait are delayed."""
        return not (self._running or self._waiting - self._delayed)

    def is_waiting(self, message: InFlightMessage) -> bool:
        return message in self._waiting

    def is_running(self, message: InFlightMessage) -> bool:
        return message in self._running

    def list_waiting(self) -> list[InFlightMessage]:
        return list(self._waiting)

    def count_due_retries(self) -> int:
        """Return how many waiting messages have reached the end of a delay."""
        return sum(message.has_waited for message in self._waiting - self._delayed)

    def list_delayed(self) -> list[InFlightMessage]:
        return list(self._delayed)

    def get_start_times(self) -> dict[InFlightMessage, float]:
        """Return the running messages, each with its monotonic start time."""
        return self._running.copy()

    # Transitions. `now` is the monotonic time.

    def create_messages(
        self, leases: LeaseSet, deliveries: Sequence[Delivery]
    ) -> list[InFlightMessage]:
        origin = self._origin
        messages = [
            InFlightMessage(delivery, origin, _UNDECODED, EMPTY_METADATA, leases, self)
            for delivery in deliveries
        ]
        for message in messages if self._remembered else ():
            message.metadata = self._remembered.pop(_identify_delivery(message), EMPTY_METADATA)
        return messages

    def create_delayed(self, old: InFlightMessage, metadata: DeliveryMetadata) -> InFlightMessage:
        """Return the next attempt at `old`'s delivery. The caller must mark it as waiting."""
        message = InFlightMessage(
            old.delivery, old.origin, old.event, metadata, old.leases, self, metadata.attempt
        )
        message.holds_key = old.holds_key
        self._delayed.add(message)
        return message

    def mark_waiting(self, messages: list[InFlightMessage]) -> list[InFlightMessage]:
        """Give up ownership of `messages`. Returns those that are revoked, still owned."""
        # Added before the check, so that a concurrent `take_revoked` cannot miss them.
        self._waiting.update(messages)
        checked = None
        for message in messages:
            if message.leases is not checked:
                checked = message.leases
                if self.is_stopping or checked.has_revocations:
                    return self.take_waiting([each for each in messages if each.is_revoked])
        return []

    def take_waiting(self, messages: Iterable[InFlightMessage]) -> list[InFlightMessage]:
        """Become the owner of those `messages` that are still waiting."""
        taken = []
        for message in messages:
            try:
                self._waiting.remove(message)
            except KeyError:
                continue
            taken.append(message)
        if self._delayed:
            self._delayed.difference_update(taken)
        return taken

    def take_revoked(self) -> list[InFlightMessage]:
        return self.take_waiting([each for each in self.list_waiting() if each.is_revoked])

    def try_start(self, message: InFlightMessage, now: float) -> bool:
        """Move `message` from waiting to running, if its lease and its `start_by` allow."""
        if now >= message.start_by:
            return False
        if now >= message.leases.all_held_until and not message.is_leased:
            return False
        try:
            self._waiting.remove(message)
        except KeyError:
            return False
        self._running[message] = now
        return True

    def reset_start_times(self, messages: Iterable[InFlightMessage]) -> list[InFlightMessage]:
        """Restart `max_runtime` for those `messages` that are still running, and return them."""
        running = [message for message in messages if message in self._running]
        self._running.update(dict.fromkeys(running, monotonic()))
        return running

    def finish_run(self, message: InFlightMessage, now: float) -> bool:
        """Become the owner of a running message. False if its run has already ended."""
        started_at = self._running.pop(message, None)
        if started_at is None:
            return False
        self.busy_seconds += now - started_at
        self.finished_count += 1
        return True

    def finish_batch(self, messages: Sequence[InFlightMessage]) -> list[InFlightMessage]:
        """`finish_run` for messages that started together. Returns those that are now owned."""
        now = monotonic()
        started_at = self._running.get(messages[0], now)
        taken = self.take_running(messages)
        self.busy_seconds += (now - started_at) * len(taken)
        self.finished_count += len(taken)
        return taken

    def take_running(self, messages: Iterable[InFlightMessage]) -> list[InFlightMessage]:
        """Become the owner of those `messages` that are running, without counting their runs."""
        return [message for message in messages if self._running.pop(message, None) is not None]

    def take_successors(self, head: InFlightMessage) -> list[InFlightMessage]:
        """Mark as released the messages behind `head` in its key and subscription."""
        key, leases = head.event.partitionkey, head.leases
        if key is None or not head.holds_key:
            return []
        successors = self.key_queues.take_while(key, lambda each: each.leases is leases)
        self.mark_released(successors)
        return successors

    def mark_released(self, messages: Iterable[InFlightMessage]) -> None:
        """Remember in-place attempts, which the broker does not store, for a redelivery."""
        for message in messages:
            message.is_released = True
            outcome, metadata = message.outcome, message.metadata
            if outcome and outcome.kind is OutcomeKind.RETRY:
                metadata = outcome.metadata
            if metadata.attempt > 1 and not self.is_stopping:
                if len(self._remembered) >= _MAX_REMEMBERED:  # Other consumers received them.
                    self._remembered.clear()
                self._remembered[_identify_delivery(message)] = metadata

    # Waiting for transitions

    def notify_progress(self) -> None:
        with self._progress:
            self._progress.notify_all()

    def wait_until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Block until `condition()` is true. Returns False after `timeout` seconds."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        with self._progress:
            while not condition():
                if (remaining := deadline - monotonic()) <= 0:
                    return False
                self._progress.wait(min(remaining, _POLL_INTERVAL))
        return True


def _identify_delivery(message: InFlightMessage) -> object:
    delivery = message.delivery
    return hash(delivery.body), delivery.note, delivery.id
