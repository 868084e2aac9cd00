"""Receives messages, with a handler or by pulling."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self
lazy import asyncio

from mqkit._engine.runtime.fork import check_fork, reset_after_fork
from mqkit._option_checks import check_count
from mqkit.clock import Duration, to_seconds
from mqkit.errors import Closed, ConfigError
from mqkit.message import Message
from mqkit.options import ConsumerOptions, Handler
lazy from mqkit._engine.bound_destination import BoundDestination, check_options
lazy from mqkit._engine.consume.runner import ConsumerRunner
lazy from mqkit._engine.runtime.signals import handle_sigterm
lazy from mqkit._engine.runtime.threads import AutoResetEvent
lazy from mqkit._engine.runtime.waiters import ThreadWaiter, Waiter, run_blocking

_DEFAULT_GRACE = 30.0
_MAX_BATCH_SIZE = 100_000


class BaseConsumer[T = Any]:
    """What the sync and async consumers share. A consumer is started once, or pulled from."""

    def __init__(self, bound: BoundDestination, options: ConsumerOptions) -> None:
        check_options(bound, options)
        bound.create_payload_reader()  # Reports a gap in a chain of upcasters now.
        self._bound = bound
        self._options = options
        self._group = bound.resolve_group(options.group)
        self._checks_dedupe = True
        """False for a tool that does not know the destination's definition."""
        self._is_paused = self._is_closed = False
        self._reset_process_state()
        reset_after_fork(self)

    def _reset_process_state(self) -> None:
        self._lock = threading.RLock()
        self._runner: ConsumerRunner | None = None
        self._is_pull = False

    def pause(self) -> None:
        """Start no more messages until `resume`. Running handlers finish."""
        self._set_paused(True)

    def resume(self) -> None:
        """Undo `pause`."""
        self._set_paused(False)

    @property
    def connected(self) -> bool:
        """Whether the consumer is subscribed and its leases are valid. For a readiness probe."""
        return self._runner is not None and self._runner.is_connected

    @property
    def stuck(self) -> bool:
        """Whether only a restart would help. An idle or reconnecting consumer is not stuck."""
        return self._runner is not None and self._runner.is_stuck

    def _is_in_handler(self) -> bool:
        return self._runner is not None and self._runner.is_in_handler

    def _set_paused(self, is_paused: bool) -> None:
        with self._lock:
            self._is_paused = is_paused
            if self._runner:
                self._runner.set_paused(is_paused)

    def _start_runner(
        self,
        handler: Handler | None,
        batch: tuple[int, float] | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> ConsumerRunner:
        check_fork()
        with self._lock:
            if self._is_closed:
                raise Closed(f"{self!r} was stopped; create a new one with broker.consumer()")
            if self._runner:
                raise ConfigError(f"{self!r} is already in use; create one consumer for each use")
            runner = ConsumerRunner(
                *(self._bound, self._group, self._options, handler, batch, loop),
                checks_dedupe=self._checks_dedupe,
            )
            runner.set_paused(self._is_paused)
            self._runner = runner
            runner.start()
            # This also keeps the consumer alive, so that its broker can stop it.
            runner.add_stop_callback(self._mark_closed)
            return runner

    def _start_handler(
        self,
        handler: Handler,
        batch: tuple[int, float] | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> ConsumerRunner:
        if handler is None:
            raise ConfigError("a handler must be a function that takes a message, not None")
        return self._start_runner(handler, batch, loop)

    def _mark_closed(self) -> None:
        self._is_closed = True

    def _check_batch(self, size: int, wait: Duration) -> tuple[int, float]:
        check_count(size, "size", maximum=_MAX_BATCH_SIZE, optional=False)
        seconds = to_seconds(wait, "wait")
        if seconds >= (max_runtime := to_seconds(self._options.max_runtime, "max_runtime")):
            raise ConfigError(f"wait={seconds:g} must be shorter than max_runtime={max_runtime:g}")
        return size, seconds

    def _pull_buffered(self, max_messages: int) -> list[Message[T]]:
        """The fast path of a pull: return prefetched messages without creating a waiter."""
        check_fork()
        runner = self._runner
        if runner and self._is_pull and not self._is_closed and type(max_messages) is int:
            return runner.pull.pull_buffered(max(max_messages, 0))
        return []

    async def _pull_messages(
        self, waiter: Waiter, max_messages: int, timeout: Duration | None
    ) -> list[Message[T]]:
        check_count(max_messages, "max_messages", optional=False)
        seconds = None if timeout is None else to_seconds(timeout, "timeout")
        with self._lock:
            if self._is_closed or not self._is_pull:
                if self._options.middleware or self._options.concurrency > 1:
                    raise ConfigError("middleware and concurrency need a handler, so use run()")
                self._start_runner(None)
                self._is_pull = True
            runner = self._runner
        assert runner is not None
        if not runner.has_started:
            await waiter.call_blocking(runner.wait_until_started)
        messages = await runner.pull.pull_messages(waiter, max_messages, seconds)
        if not messages:
            runner.raise_failure()
        return messages

    async def _pull_next(self, waiter: Waiter) -> list[Message[T]]:
        """Return one message, or none once the consumer has been stopped."""
        try:
            return await self._pull_messages(waiter, 1, None)
        except Closed:
            return []

    def _fail_unsettled(self, error: object) -> None:
        """An exception that leaves a pulling caller's `with` block fails the messages it holds."""
        if self._runner and self._is_pull and isinstance(error, Exception):
            self._runner.pull.fail_unsettled(error)

    @property
    def _was_stopped_unused(self) -> bool:
        """Whether another thread's `stop` came before the start, which ends a `run` at once."""
        return self._is_closed and not self._runner

    def _stop_receiving(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._runner:
            self._runner.stop_receiving()

    def __repr__(self) -> str:
        group = f', group "{self._group.name}"' if self._group else ""
        return f"<Consumer of {self._bound.destination}{group}>"


class Consumer[T = Any](BaseConsumer[T]):
    """Receives from one queue, or for one group of a topic.

    A message is acked when its handler returns, and retried when its handler raises. Durations
    are in seconds, or a `timedelta`.
    """

    def run(self, handler: Callable[[Message[T]], object]) -> None:
        """Call `handler` for each message until `stop`, SIGTERM or Ctrl-C, then stop gracefully."""
        run_until_stopped([self], lambda: self.start(handler))

    def run_batches(
        self, handler: Callable[[list[Message[T]]], object], *, size: int = 100, wait: Duration = 0
    ) -> None:
        """Like `run`, but `handler` gets a list of up to `size` messages (default 100).

        A batch starts when it is full, or `wait` seconds after its first message (default 0).
        """
        run_until_stopped([self], lambda: self.start_batches(handler, size=size, wait=wait))

    def start(self, handler: Callable[[Message[T]], object]) -> Self:
        """Like `run`, in the background. If the broker is down, the consumer keeps connecting."""
        self._start_handler(handler).wait_until_started()
        return self

    def start_batches(
        self, handler: Callable[[list[Message[T]]], object], *, size: int = 100, wait: Duration = 0
    ) -> Self:
        """Like `run_batches`, in the background."""
        self._start_handler(handler, self._check_batch(size, wait)).wait_until_started()
        return self

    def receive(self, max_messages: int = 1, timeout: Duration | None = None) -> list[Message[T]]:
        """Return up to `max_messages` (default 1) as soon as there is one. Each must be settled.

        Returns an empty list after `timeout` seconds (default: no limit), or on a stop.
        """
        buffered = self._pull_buffered(max_messages)
        return buffered or run_blocking(self._pull_messages(ThreadWaiter(), max_messages, timeout))

    def __iter__(self) -> Iterator[Message[T]]:
        """Receive until the consumer is stopped. Each message must be settled."""
        waiter = ThreadWaiter()
        while messages := self._pull_buffered(1) or run_blocking(self._pull_next(waiter)):
            yield messages[0]

    def stop(self, grace: Duration | None = None) -> None:
        """Release the messages that have not started, and wait `grace` seconds for the others.

        `grace` defaults to 30, or to 0 for a pulling caller. A stop spends no attempts. Called
        from a handler, it returns at once.
        """
        stop_all([self], grace)

    def close(self) -> None:
        """`stop` with the default grace."""
        self.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._fail_unsettled(error)
        self.stop()


def stop_all(consumers: Sequence[BaseConsumer[Any]], grace: Duration | None = None) -> None:
    """Stop `consumers` together, so that they share one grace period."""
    check_fork()
    seconds = None if grace is None else to_seconds(grace, "grace")
    started_at = time.monotonic()
    for consumer in consumers:
        consumer._stop_receiving()
    with ExitStack() as stack:  # Continues with the others if one is interrupted.
        for consumer in consumers:
            # A pulling caller is usually the one that stops, so it cannot be waited for.
            default = 0 if consumer._is_pull else _DEFAULT_GRACE
            if consumer._runner:
                deadline = started_at + (default if seconds is None else seconds)
                stack.callback(_stop_by_deadline, consumer._runner, deadline)


def _stop_by_deadline(runner: ConsumerRunner, deadline: float) -> None:
    runner.stop(max(deadline - time.monotonic(), 0))


def run_until_stopped(
    consumers: Sequence[BaseConsumer[Any]],
    start: Callable[[], object],
    grace: Duration | None = None,
) -> None:
    """Call `start`, and block until one of `consumers` stops, or until SIGTERM or Ctrl-C."""
    if any(consumer._was_stopped_unused for consumer in consumers):
        return
    stop_event = AutoResetEvent()
    with handle_sigterm(stop_event.set):
        unused = [consumer for consumer in consumers if not consumer._runner]
        try:
            start()
            runners = [consumer._runner for consumer in consumers if consumer._runner]
            for runner in runners:
                runner.add_stop_callback(stop_event.set)
            # With no timeout, a signal that another thread receives would not wake this one.
            while not stop_event.wait(0.2):
                pass
        finally:
            stop_all(unused, grace)
    for runner in runners:
        runner.raise_failure()
