"""Where messages wait for a worker: a plain deque, unless an option changes their flow."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Protocol

from mqkit._engine.consume.circuit import Circuit
from mqkit._engine.consume.in_flight import InFlightMessage

_LOW_PRIORITY_INTERVAL = 10
"""One start in this many goes to a lower priority, if one is waiting."""
_MAX_BURST_SECONDS = 0.02
"""How much unused rate is kept, to compensate for late timers."""


class ReadyQueue(Protocol):
    """The part of `deque`'s interface that the dispatcher uses."""

    def popleft(self) -> InFlightMessage: ...
    def extend(self, messages: Iterable[InFlightMessage], /) -> None: ...
    def appendleft(self, message: InFlightMessage, /) -> None: ...

    def copy(self) -> Iterable[InFlightMessage]: ...


class PriorityReadyQueue:
    def __init__(self, priorities: int) -> None:
        self._levels: list[deque[InFlightMessage]] = [deque() for _ in range(priorities)]
        self._pop_count = 0

    def popleft(self) -> InFlightMessage:
        candidates = [level for level in self._levels if level]
        self._pop_count += 1
        cycle, offset = divmod(self._pop_count, _LOW_PRIORITY_INTERVAL)
        if offset == 0 and len(candidates) > 1:
            candidates.append(candidates[cycle % (len(candidates) - 1)])
        for level in reversed(candidates):
            try:
                return level.popleft()
            except IndexError:  # Another worker emptied it.
                continue
        raise IndexError

    def extend(self, messages: Iterable[InFlightMessage], /) -> None:
        for message in messages:
            self._levels[message.leases.priority].append(message)

    def appendleft(self, message: InFlightMessage, /) -> None:
        self._levels[message.leases.priority].appendleft(message)

    def copy(self) -> Iterable[InFlightMessage]:
        return [message for level in reversed(self._levels) for message in level.copy()]

    def __bool__(self) -> bool:
        return any(self._levels)


class _GatedQueue:
    """Wraps a queue, to restrict when its messages leave."""

    def __init__(self, queue: ReadyQueue) -> None:
        self._queue = queue

    def extend(self, messages: Iterable[InFlightMessage], /) -> None:
        self._queue.extend(messages)

    def appendleft(self, message: InFlightMessage, /) -> None:
        self._queue.appendleft(message)

    def copy(self) -> Iterable[InFlightMessage]:
        return self._queue.copy()


class CircuitQueue(_GatedQueue):
    """While the circuit is open, appears empty except when a probe may start."""

    def __init__(
        self, queue: ReadyQueue, circuit: Circuit, schedule_wake: Callable[[float], None]
    ) -> None:
        """`schedule_wake` gets the time of the next probe, on the circuit's clock."""
        super().__init__(queue)
        self._circuit = circuit
        self._schedule_wake = schedule_wake
        self._scheduled_wake = 0.0

    def popleft(self) -> InFlightMessage:
        if self._circuit.is_open:
            return self._circuit.start_probe(self._pop_waiting)
        return self._queue.popleft()

    def _pop_waiting(self) -> InFlightMessage:
        """Prefer a message that has not failed, since those that have may all be bad."""
        for message in self._queue.copy():
            if not message.has_waited and message.table.is_waiting(message):
                return message  # Its entry becomes stale.
        while not (message := self._queue.popleft()).table.is_waiting(message):
            pass
        return message

    def __bool__(self) -> bool:
        circuit = self._circuit
        if not circuit.is_open or circuit.can_probe:
            return bool(self._queue)
        if self._scheduled_wake != (next_probe_at := circuit.next_probe_at):
            self._scheduled_wake = next_probe_at
            self._schedule_wake(next_probe_at)
        return False


class RateLimitedQueue(_GatedQueue):
    """Appears empty until the next start is allowed."""

    def __init__(
        self, queue: ReadyQueue, rate: float, schedule_wake: Callable[[float], None]
    ) -> None:
        """`rate` is in messages a second. `schedule_wake` gets the seconds to the next start."""
        super().__init__(queue)
        self._interval = 1 / rate
        self._schedule_wake = schedule_wake
        self._lock = threading.Lock()  # Protects the two times below.
        self._next_start = monotonic()
        self._scheduled_wake = 0.0

    def popleft(self) -> InFlightMessage:
        with self._lock:
            now = monotonic()
            if now < self._next_start:
                raise IndexError
            message = self._queue.popleft()
            if message.outcome is None and now < message.start_by:  # Otherwise it will not run.
                self._next_start = max(self._next_start, now - _MAX_BURST_SECONDS) + self._interval
            return message

    def __bool__(self) -> bool:
        with self._lock:
            now = monotonic()
            if not self._queue or now >= self._next_start:
                return bool(self._queue)
            if self._scheduled_wake != self._next_start:
                self._scheduled_wake = self._next_start
                self._schedule_wake(self._next_start - now)
            return False
