"""The bounded buffer of `send_nowait`."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.produce.send_request import SendRequest, StoppedKeys
from mqkit._engine.produce.sender import Sender
from mqkit._engine.runtime import signals
from mqkit._engine.runtime.backoff import log
from mqkit._engine.runtime.fork import check_fork, reset_after_fork
from mqkit._engine.runtime.threads import start_thread
from mqkit._engine.runtime.waiters import ThreadWaiter, Waiter, run_blocking
from mqkit.clock import Duration, to_seconds
from mqkit.errors import Closed, ConfigError, Error, QueueFull, Unavailable
from mqkit.outgoing import Encoded

MAX_COUNT = 100_000
MAX_BYTES = 64 << 20

_LOG_INTERVAL = 10.0
_POLL_INTERVAL = 0.05
_MAX_UNOBSERVED = 1000
_EXIT_THREAD_NAME = "mqkit-exit"

ResolveFuture = Callable[[SendRequest], object]


class PendingSends:
    """One producer's unfinished sends, and its failures since the last flush."""

    def __init__(self) -> None:
        self.unfinished: OrderedDict[int, None] = OrderedDict()
        self.stopped_keys: StoppedKeys = {}
        self.failure_count = 0
        self.first_failure: Error | None = None


class _BufferedSend(SendRequest):
    """Holds all of a send's state in one object, to keep garbage collection fast."""

    __slots__ = ("owner", "resolve_future", "send_number")

    owner: PendingSends
    send_number: int
    resolve_future: ResolveFuture


class Buffer:
    """Tracks the `send_nowait` calls to one destination.

    One thread resolves the futures, so that their callbacks cannot block the sender. A non-daemon
    thread runs while sends are unconfirmed, so that the process waits for them even where `atexit`
    does not run, as in a `multiprocessing` child.
    """

    def __init__(self, bound: BoundDestination, senders: list[Sender]) -> None:
        self._destination = bound.destination
        self._senders = senders
        self._termination_timeout = bound.handle.timeout
        self._log_time = -_LOG_INTERVAL
        self._last_send_number = self._failure_count = 0
        self._reset_process_state()
        reset_after_fork(self)

    def _reset_process_state(self) -> None:
        self._lock = threading.Lock()  # Protects the counters, the threads and each PendingSends.
        self.count = self._byte_count = 0
        self._last_inherited_number = self._last_send_number
        """Sends up to this number belong to the parent process."""
        self._unobserved: dict[int, tuple[PendingSends, Error]] = {}
        """Failures that neither a flush nor their future has reported, by send number."""
        self._finished: SimpleQueue[_BufferedSend] = SimpleQueue()
        self._on_send_done = self._finished.put
        self._thread: threading.Thread | None = None
        self._is_delaying_exit = False
        self._last_exit_number = self._exit_count = 0
        """At exit: the last send to wait for, and the count of unfinished sends up to it."""
        self._waiters: list[tuple[Callable[[], bool], Waiter]] = []

    def add_message(
        self,
        pending: PendingSends,
        encoded: Encoded,
        timeout: float,
        resolve_future: ResolveFuture,
        *,
        wait: bool,
    ) -> int:
        """Submit a message, and return its send number for `mark_observed`.

        A full buffer raises `QueueFull`: with `wait`, only after `timeout` seconds.
        """
        record = encoded.record
        if pending.stopped_keys and (cause := pending.stopped_keys.get(record.key)):
            raise Unavailable(
                f"not sent, to keep key {record.key!r:.100} in order after an earlier send_nowait "
                f"failed; call flush(), which raises that failure and resumes the key: {cause}"
            )
        if not self._has_capacity() and not (
            wait and run_blocking(self._wait_until(ThreadWaiter(), self._has_capacity, timeout))
        ):
            raise QueueFull(
                f"the send_nowait buffer is full: {self.count:,} sends to {self._destination} "
                "are unconfirmed; call flush() first"
            )
        send = _BufferedSend(
            [record], len(record.body), timeout, self._on_send_done, pending.stopped_keys
        )
        send.owner, send.resolve_future = pending, resolve_future
        if not self._is_delaying_exit:
            signals.flush_on_sigterm(self)
        while signals.terminating and threading.current_thread() is not self._thread:
            sleep(
                _POLL_INTERVAL
            )  # Returning would accept a message that the process no longer sends.
        with self._lock:
            if not self._thread:
                self._thread = start_thread("futures", self._resolve_futures)
            if not self._is_delaying_exit:
                threading.Thread(
                    target=self._delay_exit, name=_EXIT_THREAD_NAME, daemon=False
                ).start()
                self._is_delaying_exit = True
            self.count += 1
            self._byte_count += send.size
            self._last_send_number = send.send_number = send_number = self._last_send_number + 1
            pending.unfinished[send_number] = None
        try:
            self._senders[encoded.priority].submit_request(send)
        except Closed:
            send.on_done(send)  # As a success, so that no flush or close repeats the error.
            raise
        return send_number

    def mark_observed(self, send_number: int) -> None:
        """Record that the caller has seen a send's outcome, so that `close` does not raise it."""
        self._unobserved.pop(send_number, None)

    async def flush(self, pending: PendingSends, waiter: Waiter, timeout: Duration | None) -> None:
        """Wait for the sends of `pending`, and raise their first failure since the last flush."""
        await self._wait_for_sends(pending, waiter, timeout)
        with self._lock:
            failures, error = pending.failure_count, pending.first_failure
            pending.failure_count, pending.first_failure, pending.stopped_keys = 0, None, {}
        if error:
            self._take_unobserved(pending)
            error.add_note(f"{failures:,} calls to send_nowait have failed since the last flush")
            raise error

    async def drain_sends(self, pending: PendingSends | None, waiter: Waiter) -> None:
        """Wait for the sends of `pending`, or for all. Raise the first unobserved failure."""
        await self._wait_for_sends(pending, waiter, None)
        for error in self._take_unobserved(pending):
            error.add_note("raised by a send_nowait whose future was never inspected")
            raise error

    def flush_before_termination(self) -> None:
        """Wait for all sends, until none has finished for the URL's timeout. Log what is lost."""
        failure_count, count = self._failure_count, self.count + 1
        while 0 < self.count < count:
            count = self.count
            is_empty = self._wait_until(
                ThreadWaiter(), lambda: not self.count, self._termination_timeout
            )
            run_blocking(is_empty)
        if lost_count := self.count + self._failure_count - failure_count:
            text = "terminating on SIGTERM: %d send_nowait messages to %s were not confirmed"
            log.error(text, lost_count, self._destination)

    async def _wait_for_sends(
        self, pending: PendingSends | None, waiter: Waiter, timeout: Duration | None
    ) -> None:
        check_fork()
        if threading.current_thread() is self._thread:
            raise ConfigError("a future's callback cannot flush or close: it would wait for itself")
        last_number = self._last_send_number

        def are_finished() -> bool:
            with self._lock:
                if pending is None:
                    return not self.count
                own_numbers = (n for n in pending.unfinished if n > self._last_inherited_number)
                return next(own_numbers, last_number + 1) > last_number

        timeout_seconds = None if timeout is None else to_seconds(timeout, "timeout")
        if not await self._wait_until(waiter, are_finished, timeout_seconds):
            raise Unavailable(
                f"flush(timeout={timeout_seconds:g}) expired: {self.count:,} sends to "
                f"{self._destination} are unconfirmed",
                maybe_sent=True,
            )

    def _take_unobserved(self, pending: PendingSends | None) -> list[Error]:
        return [
            error
            for send_number, (owner, error) in self._unobserved.copy().items()
            if pending in (owner, None) and self._unobserved.pop(send_number, None) is not None
        ]

    def _has_capacity(self) -> bool:
        return self.count < MAX_COUNT and self._byte_count < MAX_BYTES

    def _resolve_futures(self) -> None:
        while True:
            try:
                send = self._finished.get(timeout=_POLL_INTERVAL)
            except Empty:
                with self._lock:
                    if not self.count:
                        self._thread = None
                        return
            else:
                self._finish_send(send)
                if self._waiters and self._finished.empty():
                    for condition, waiter in self._waiters[:]:
                        if condition():
                            waiter.wake()

    def _delay_exit(self) -> None:
        """Delay exit until the sends submitted before it finish. Later ones do not extend it."""
        while not _is_exiting():
            sleep(_POLL_INTERVAL)
            with self._lock:
                if not self.count:
                    self._is_delaying_exit = False
                    return
        with self._lock:
            self._last_exit_number, self._exit_count = self._last_send_number, self.count
        while self._exit_count:
            sleep(_POLL_INTERVAL)

    def _finish_send(self, send: _BufferedSend) -> None:
        if send.failures:
            self._record_failure(send.owner, send.send_number, send.failures[0])
        with suppress(SystemExit):  # Raised by a callback, it would end only this thread.
            send.resolve_future(send)
        with self._lock:  # Last, so that a flush returns with every future resolved.
            self.count -= 1
            self._exit_count -= send.send_number <= self._last_exit_number
            self._byte_count -= send.size
            del send.owner.unfinished[send.send_number]

    def _record_failure(self, pending: PendingSends, send_number: int, error: Error) -> None:
        with self._lock:
            self._failure_count += 1
            pending.failure_count += 1
            pending.first_failure = pending.first_failure or error
        if len(self._unobserved) < _MAX_UNOBSERVED or pending.failure_count == 1:
            self._unobserved[send_number] = (pending, error)
        if monotonic() - self._log_time > _LOG_INTERVAL:
            self._log_time = monotonic()
            log.error("send_nowait to %s failed: %s", self._destination, error)

    async def _wait_until(
        self, waiter: Waiter, condition: Callable[[], bool], timeout: float | None
    ) -> bool:
        deadline = float("inf") if timeout is None else monotonic() + timeout
        self._waiters.append(entry := (condition, waiter))
        try:
            while not condition():
                if (remaining_time := deadline - monotonic()) <= 0:
                    return False
                await waiter.wait_for_wake(min(remaining_time, 0.1))
        finally:
            self._waiters.remove(entry)
        return True


def _is_exiting() -> bool:
    """Return whether only the buffers' threads keep the process alive."""
    threads = threading.enumerate()
    return not any(t.is_alive() and not t.daemon and t.name != _EXIT_THREAD_NAME for t in threads)
