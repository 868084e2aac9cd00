"""The last stage: queues ready messages, and starts them for workers and pulling callers."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from time import monotonic

from mqkit._engine.consume.causes import Blocked, Cause, Status
from mqkit._engine.consume.circuit import Circuit
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable, Settle
from mqkit._engine.consume.ready_queues import (
    CircuitQueue,
    PriorityReadyQueue,
    RateLimitedQueue,
    ReadyQueue,
)
from mqkit._engine.runtime.threads import Timers
from mqkit._engine.runtime.waiters import Waiter


class Dispatcher:
    def __init__(
        self,
        in_flight: InFlightTable,
        settle: Settle,
        timers: Timers,
        *,
        priorities: int,
        rate_limit: float | None,
        circuit: Circuit | None,
        is_pull: bool,
    ) -> None:
        def limit_rate(queue: ReadyQueue) -> ReadyQueue:
            schedule_wake = partial(timers.call_later, callback=self._wake_one)
            return RateLimitedQueue(queue, rate_limit, schedule_wake) if rate_limit else queue

        self._in_flight = in_flight
        self._settle = settle
        self._is_pull = is_pull
        self._circuit = circuit
        self._ready = limit_rate(PriorityReadyQueue(priorities) if priorities > 1 else deque())
        if circuit:
            circuit.on_change = self._wake_one
            wake_at = partial(timers.call_at, callback=self._wake_one)
            self._ready = CircuitQueue(self._ready, circuit, wake_at)
        self._isolated = limit_rate(deque())
        """For the suspect that runs alone."""
        self._source = self._ready
        """The queue from which messages start. An empty one while paused or suspended."""
        self._suspended_by: Dispatcher | None = None
        self._lock = threading.Lock()  # Serializes the writers of `_source`.
        self._idle_waiters: deque[Callable[[], None]] = deque()
        self._worker_factories: deque[Callable[[], None]] = deque()

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        if self._in_flight.is_isolating:
            self._isolated.extend([message for message in messages if message.runs_alone])
            messages = [message for message in messages if not message.runs_alone]
        self._ready.extend(messages)
        self._wake_one()

    def add_worker_factory(self, start_worker: Callable[[], None]) -> None:
        """Call `start_worker` once, when a message is ready and no worker is idle."""
        self._worker_factories.append(start_worker)
        self._wake_one()

    def list_ready(self) -> list[InFlightMessage]:
        return list(filter(self._in_flight.is_waiting, self._ready.copy()))

    # Starting messages

    def start_next(self, now: float) -> InFlightMessage | None:
        """Mark the next ready message as running from the monotonic time `now`. Never waits."""
        while True:
            try:
                message = self._source.popleft()
            except IndexError:
                return None
            if self._in_flight.try_start(message, now) or self._start_or_settle(message):
                return message
            now = monotonic()

    def start_ready(self, max_count: int) -> list[InFlightMessage]:
        return list(islice(iter(partial(self.start_next, monotonic()), None), max_count))

    def _fill_batch(self, batch: list[InFlightMessage], max_count: int) -> int:
        """Start messages into `batch`. Returns `max_count`, reduced by their `batch_limit`."""
        now = monotonic()
        while message := self.start_next(now):
            if (limit := message.metadata.batch_limit) and not self._is_pull:
                if len(batch) >= limit:
                    self._return_to_front(message)
                    return len(batch)
                max_count = min(max_count, limit)
            batch.append(message)
            if len(batch) >= max_count:
                break
        return max_count

    def _return_to_front(self, message: InFlightMessage) -> None:
        if taken := self._in_flight.take_running([message]):
            self._settle(self._in_flight.mark_waiting(taken), Status.NOT_STARTED)
            self._ready.appendleft(message)
            if self._circuit:
                self._circuit.end_probe(message)

    async def wait_for_messages(
        self, waiter: Waiter, max_count: int, *, timeout: float | None = None, linger: float = 0
    ) -> list[InFlightMessage]:
        """Start up to `max_count`: wait `timeout` seconds for the first, `linger` for the rest."""
        in_flight = self._in_flight
        messages: list[InFlightMessage] = []
        deadline = None if timeout is None else monotonic() + timeout
        try:
            while True:
                was_empty = not messages
                max_count = self._fill_batch(messages, max_count)
                if messages and was_empty:  # The part of a split batch has already waited.
                    deadline = monotonic() + (0 if messages[0].metadata.batch_limit else linger)
                remaining = None if deadline is None else deadline - monotonic()
                is_late = remaining is not None and remaining <= 0
                if is_late or in_flight.is_stopping or waiter.is_cancelled:
                    return messages
                # Lingering is useless if the other messages are waiting for these to finish.
                blocks_others = self._source is not self._ready or in_flight.key_queues.queued_count
                if len(messages) == max_count or (messages and blocks_others):
                    return messages
                await self._wait_while_idle(waiter, remaining)
        except BaseException:
            self._settle(in_flight.take_running(messages), Status.INTERRUPTED)
            raise
        finally:
            self._wake_one()

    async def _wait_while_idle(self, waiter: Waiter, timeout: float | None) -> None:
        self._idle_waiters.append(waiter.wake)
        try:
            self._wake_one()  # A message or a stop may have come before this registration.
            if not self._in_flight.is_stopping:
                await waiter.wait_for_wake(timeout)
        finally:
            with suppress(ValueError):
                self._idle_waiters.remove(waiter.wake)

    def _start_or_settle(self, message: InFlightMessage) -> bool:
        """Handle a failed `try_start`. Returns whether the message has started after all."""
        cause: Cause
        if not message.is_acked:  # After a delay of 0, the stages check its TTL and claim again.
            cause = Blocked(0) if message.is_leased else Status.NOT_STARTED
        else:
            message.start_by = message.expires_at  # Its key is done, so its claim is irrelevant.
            if self._in_flight.try_start(message, monotonic()):
                return True
            cause = Status.EXPIRED
        self._settle(self._in_flight.take_waiting([message]), cause)
        return False

    def _wake_one(self) -> None:
        """One is enough, because each worker that wakes to a message wakes the next."""
        callbacks = self._idle_waiters or self._worker_factories
        if callbacks and self._source:
            try:
                callback = callbacks.pop()
            except IndexError:  # Another thread was first, and its worker will wake the next.
                return
            callback()

    def wake_all(self) -> None:
        for wake in list(self._idle_waiters):
            wake()

    # Pausing, and suspending for a suspect

    @property
    def is_quiescent(self) -> bool:
        """Whether no handler is running. A caller blocked in `receive` counts as idle."""
        return not self._in_flight.running_count or (self._is_pull and bool(self._idle_waiters))

    def suspend_starts(self, owner: Dispatcher) -> None:
        """Start nothing until `resume_starts`, except `owner`'s messages with `runs_alone`."""
        self._suspended_by = owner
        self.update_source()

    def resume_starts(self, owner: Dispatcher) -> None:
        if self._suspended_by is owner:
            self._suspended_by = None
            self.update_source()

    def update_source(self) -> None:
        """Apply a change of the table's `is_paused` or `is_stopping`."""
        in_flight = self._in_flight
        with self._lock:
            in_flight.is_isolating = self._suspended_by is self
            if in_flight.is_isolating and not in_flight.is_paused:
                self._source = self._isolated
            elif in_flight.is_stopping or not (in_flight.is_paused or self._suspended_by):
                self._source = self._ready
            else:
                self._source = deque()
        self._wake_one()
