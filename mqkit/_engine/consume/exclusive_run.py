"""Suspends every consumer of the process for one suspect, because a crash ends them all."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from mqkit._engine.consume.dispatcher import Dispatcher
from mqkit._engine.consume.in_flight import InFlightTable
from mqkit._engine.runtime.fork import reset_after_fork
from mqkit._engine.runtime.threads import Timers

SUSPEND_TIMEOUT = 5.0
"""Seconds to wait for running handlers, and again to run suspects, while others are suspended."""


class _Registry:
    """The dispatchers of the process."""

    def __init__(self) -> None:
        self._reset_process_state()
        reset_after_fork(self)

    def _reset_process_state(self) -> None:
        self.run_lock = threading.Lock()  # Held for the length of an exclusive run.
        self._lock = threading.Lock()  # Protects what follows.
        self._dispatchers: set[Dispatcher] = set()
        self._owner: Dispatcher | None = None
        self._suspended: set[Dispatcher] = set()

    def add_dispatcher(self, dispatcher: Dispatcher) -> None:
        with self._lock:
            self._dispatchers.add(dispatcher)
            if self._owner:  # At start-up, an exclusive run may begin before the next consumer.
                self._suspended.add(dispatcher)
                dispatcher.suspend_starts(self._owner)

    def remove_dispatcher(self, dispatcher: Dispatcher) -> None:
        with self._lock:
            self._dispatchers.discard(dispatcher)

    def suspend_others(self, owner: Dispatcher) -> set[Dispatcher]:
        """Return the suspended dispatchers, as a live set that identifies this suspension."""
        with self._lock:
            self._owner, self._suspended = owner, self._dispatchers - {owner}
            for dispatcher in self._suspended:
                dispatcher.suspend_starts(owner)
            return self._suspended

    def resume_others(self, suspended: set[Dispatcher]) -> None:
        with self._lock:
            if self._owner and suspended is self._suspended:
                while suspended:
                    suspended.pop().resume_starts(self._owner)
                self._owner = None


_registry = _Registry()


class ExclusiveRunner:
    """Registers one consumer with the process, from construction until `close`."""

    def __init__(self, dispatcher: Dispatcher, in_flight: InFlightTable, timers: Timers) -> None:
        self._dispatcher = dispatcher
        self._in_flight = in_flight
        self._timers = timers
        _registry.add_dispatcher(dispatcher)

    @property
    def is_quiescent(self) -> bool:
        return self._dispatcher.is_quiescent

    @contextmanager
    def suspend_process(self, *, must_be_alone: bool) -> Iterator[bool]:
        """Suspend all dispatchers. Yields whether their running handlers ended in time.

        With `must_be_alone`, there is no timeout for this consumer's own handlers, nor for other
        consumers' exclusive runs.
        """
        in_flight, own = self._in_flight, self._dispatcher
        run_lock, deadline = _registry.run_lock, monotonic() + SUSPEND_TIMEOUT
        while not run_lock.acquire(timeout=0.05):
            if in_flight.is_stopping or (not must_be_alone and monotonic() > deadline):
                yield False
                return
        own.suspend_starts(own)
        others = _registry.suspend_others(own)
        try:
            self._timers.call_later(2 * SUSPEND_TIMEOUT, lambda: _registry.resume_others(others))
            is_alone = in_flight.wait_until(
                lambda: in_flight.is_stopping or all(d.is_quiescent for d in (own, *others)),
                SUSPEND_TIMEOUT,
            )
            if must_be_alone and not is_alone:
                is_alone = in_flight.wait_until(lambda: in_flight.is_stopping or own.is_quiescent)
            yield is_alone and not in_flight.is_stopping
        finally:
            _registry.resume_others(others)
            own.resume_starts(own)
            run_lock.release()

    def close(self) -> None:
        _registry.remove_dispatcher(self._dispatcher)
