"""The workers: threads or tasks that take messages from the dispatcher and call the handler."""

import contextvars
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple
lazy import asyncio

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import SUCCEEDED, Cause, Failed, Status
from mqkit._engine.consume.dispatcher import Dispatcher
from mqkit._engine.consume.handlers import await_result, check_completed, is_async, is_pending
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable
from mqkit._engine.consume.orphans import HandlerCall
from mqkit._engine.consume.outcomes import HANDLED
from mqkit._engine.consume.policy import OutcomePolicy
from mqkit._engine.runtime.event_loop import (
    current_consumer,
    current_work,
    guard_task_exits,
    shared_loop,
)
from mqkit._engine.runtime.threads import StartThread
from mqkit._engine.runtime.waiters import LoopWaiter, ThreadWaiter, Waiter, run_blocking
from mqkit._wire.result import encode_result
from mqkit.errors import PayloadError
from mqkit.message import Message, match_results
from mqkit.options import Handler

_SPARE_THREADS = 32
"""How many threads, beyond twice the concurrency, may be stuck in overdue handlers."""
_CALLS_BETWEEN_YIELDS = 16

type Work = InFlightMessage | list[InFlightMessage]

_request_settlement = InFlightMessage.request_settlement


class BatchOptions(NamedTuple):
    size: int
    wait: float
    """Seconds to wait for a full batch, from its first message."""


def list_messages(work: Work) -> list[InFlightMessage]:
    return work if isinstance(work, list) else [work]


class _Worker:
    def __init__(self, waiter: Waiter) -> None:
        self.waiter = waiter
        self.work: Work = []
        """What the current handler call received."""
        self.future: Future[Any] | None = None
        """What a thread is waiting for on the event loop."""

    def is_handling(self, messages: set[InFlightMessage]) -> bool:
        return not messages.isdisjoint(list_messages(self.work))

    def has_work(self, work: Work) -> bool:
        return self.work is work or shared_loop.has_thread_for(work)

    def cancel_work(self) -> None:
        """Cancel the current call if it is async, and take no more messages."""
        self.waiter.cancel_waits()
        if future := self.future:
            future.cancel()


class WorkerPool:
    """Starts a worker when a message is ready and none is idle, up to `concurrency`."""

    def __init__(
        self,
        bound: BoundDestination,
        in_flight: InFlightTable,
        dispatcher: Dispatcher,
        policy: OutcomePolicy,
        handler: Handler,
        *,
        concurrency: int,
        batch: BatchOptions | None,
        loop: asyncio.AbstractEventLoop | None,
        start_thread: StartThread,
        on_error: Callable[[BaseException], None],
    ) -> None:
        """`loop` is the async API's loop, or None. `on_error` gets what ends a worker."""
        self._in_flight = in_flight
        self._dispatcher = dispatcher
        self._policy = policy
        self._handler = handler
        self._is_async = is_async(handler)
        self._observers = bound.observers
        self._keeps_results = bool(bound.destination.results)
        self._concurrency = concurrency
        self._batch = batch
        self._loop = loop
        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop that the handler runs on, from its first use."""
        self._start_thread = start_thread
        self._on_error = on_error
        self._context = contextvars.copy_context()
        """Each handler call runs in a new copy."""
        self._context.run(current_consumer.set, self)
        self._lock = threading.RLock()  # Protects what follows.
        self._workers: set[_Worker] = set()
        self._tasks: set[object] = set()
        self._missing_count = 0
        """How many workers cannot be replaced until a stuck one returns."""
        self._is_closed = False

    @property
    def is_exhausted(self) -> bool:
        return self._missing_count > 0

    @property
    def is_in_handler(self) -> bool:
        """Whether the caller is one of this pool's handlers, or blocks the loop of these."""
        shares_loop = self._is_async and self._loop is None and shared_loop.is_current_thread
        return shares_loop or current_consumer.get() is self

    def start(self) -> None:
        if self._loop:
            guard_task_exits(self._loop)
        for _ in range(self._concurrency):
            self._dispatcher.add_worker_factory(self._start_worker)

    def list_calls(self, messages: list[InFlightMessage]) -> list[HandlerCall]:
        """Return the handler calls that have any of `messages`."""
        selected = set(messages)
        with self._lock:
            return [
                HandlerCall(list_messages(work), partial(worker.has_work, work))
                for worker in self._workers
                if not selected.isdisjoint(list_messages(work := worker.work))
            ]

    def select_loop_users(self, messages: Iterable[InFlightMessage]) -> set[InFlightMessage]:
        """Return those running `messages` that need the event loop in order to finish."""
        if self._is_async:
            return set(messages)
        with self._lock:
            waiting = [each for each in self._workers if each.future and not each.future.done()]
        return {message for worker in waiting for message in list_messages(worker.work)}

    def replace_workers(self, messages: list[InFlightMessage]) -> None:
        """Cancel the workers that are handling `messages`, and allow new ones."""
        overdue, replacement_count = set(messages), 0
        with self._lock:
            for worker in self._workers:
                if not worker.waiter.is_cancelled and worker.is_handling(overdue):
                    worker.cancel_work()
                    if len(self._workers) < 3 * self._concurrency + _SPARE_THREADS:
                        replacement_count += 1
                    else:
                        self._missing_count += 1
        for _ in range(replacement_count):
            self._dispatcher.add_worker_factory(self._start_worker)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.cancel_work()
            shared_loop.release_loop(self)

    # The life of a worker

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the consumer has stopped")
            self.loop = self._loop or shared_loop.acquire_loop(self)
            return self.loop

    def _start_worker(self) -> None:
        if self._is_async:
            with suppress(RuntimeError):  # The pool or the loop is closed.
                context = contextvars.Context()
                self._get_loop().call_soon_threadsafe(self._start_task, context=context)
        else:
            self._start_thread("worker", lambda: run_blocking(self._run_worker(ThreadWaiter)))

    def _start_task(self) -> None:
        self._tasks.add(task := asyncio.create_task(self._run_worker(LoopWaiter)))
        task.add_done_callback(self._tasks.discard)

    async def _run_worker(self, create_waiter: Callable[[], Waiter]) -> None:
        worker = _Worker(create_waiter())
        with self._lock:
            self._workers.add(worker)
            worker.waiter.is_cancelled = self._is_closed
        try:
            await (
                self._run_batches(worker, self._batch) if self._batch else self._run_singly(worker)
            )
        except BaseException as error:
            if not worker.waiter.is_cancelled:  # The loop is shutting down, or this is a bug.
                self._on_error(error)
        finally:
            worker.work = []
            with self._lock:
                self._workers.discard(worker)
                is_missing = self._missing_count > 0 and not self._in_flight.is_stopping
                self._missing_count -= is_missing
            if is_missing:
                self._dispatcher.add_worker_factory(self._start_worker)

    async def _wait_for_messages(
        self, waiter: Waiter, max_count: int, linger: float
    ) -> list[InFlightMessage]:
        while not waiter.is_cancelled:
            if messages := await self._dispatcher.wait_for_messages(
                waiter, max_count, linger=linger
            ):
                return messages
            # While stopping, stay for the messages that are already acked, and so must run.
            await waiter.wait_for_wake(0.05)
        return []

    async def _run_singly(self, worker: _Worker) -> None:
        waiter, start_next = worker.waiter, self._dispatcher.start_next
        settle_run, copy_context = self._policy.settle_run, self._context.copy
        handler, is_observed = self._handler, self._observers is not None
        loop, call_count = asyncio.get_running_loop() if self._is_async else None, 0
        # After each wait, and so at first, the dispatcher wakes or starts the next worker.
        while messages := await self._wait_for_messages(waiter, 1, 0):
            message: InFlightMessage | None = messages.pop()
            while message:
                worker.work = message
                view = Message(message.payload, message.attempt, message, _request_settlement)
                if loop:
                    call = self._call_async(view, message)
                    task = asyncio.Task(call, loop=loop, context=copy_context(), eager_start=True)
                    cause = task.result() if task.done() else await self._join_task(worker, task)
                    call_count += 1
                elif is_observed:
                    cause = copy_context().run(self._call_sync, worker, view, message)
                else:  # `_call_sync` without its frame, which costs 5% of a drain.
                    context, cause = copy_context(), SUCCEEDED
                    try:
                        if (result := context.run(handler, view)) is not None:
                            result = context.run(self._wait_for_result, worker, result)
                            self._keep_result(result, view, message)
                    except BaseException as error:
                        cause = Failed(error)
                if cause is not SUCCEEDED and self._release_if_cancelled(worker, cause):
                    return
                settle_run(message, cause, now := monotonic())
                if call_count >= _CALLS_BETWEEN_YIELDS or message.outcome is not HANDLED:
                    await waiter.yield_to_loop()
                    call_count, now = 0, monotonic()
                message = None if waiter.is_cancelled else start_next(now)
            worker.work = []

    async def _run_batches(self, worker: _Worker, batch: BatchOptions) -> None:
        in_flight = self._in_flight
        while messages := await self._wait_for_messages(worker.waiter, batch.size, batch.wait):
            if batch.wait:  # Filling the batch took time, which is not the handler's.
                self._release_running([message for message in messages if not message.is_leased])
                if not (messages := in_flight.reset_start_times(messages)):
                    continue
            worker.work, context = messages, self._context.copy()
            views = [Message(m.payload, m.attempt, m, _request_settlement) for m in messages]
            if self._is_async:
                call = self._call_async(views, messages)
                task = asyncio.Task(
                    call, loop=asyncio.get_running_loop(), context=context, eager_start=True
                )
                cause = await self._join_task(worker, task)
            else:
                cause = context.run(self._call_sync, worker, views, messages)
            if self._release_if_cancelled(worker, cause):
                return
            worker.work = []
            self._policy.settle_batch(messages, cause)
            await worker.waiter.yield_to_loop()

    async def _join_task(self, worker: _Worker, task: asyncio.Task[Cause]) -> Cause:
        """A cancellation of the worker's task reaches `task`, which returns it as a cause."""
        try:
            cause = await task
        except asyncio.CancelledError as error:  # The handler cancelled its task, then returned.
            cause = Failed(error)
        own_task = asyncio.current_task()
        if own_task and own_task.cancelling() and not worker.waiter.is_cancelled:
            worker.waiter.is_cancelled = True  # The caller's loop is shutting down.
            self._on_error(asyncio.CancelledError())
        return cause

    def _release_if_cancelled(self, worker: _Worker, cause: Cause) -> bool:
        """A cancellation by the pool or the loop is not the messages' failure."""
        is_interrupt = isinstance(cause, Failed) and not isinstance(cause.error, Exception)
        if is_interrupt and worker.waiter.is_cancelled:
            self._release_running(list_messages(worker.work))
            return True
        return False

    def _release_running(self, messages: list[InFlightMessage]) -> None:
        self._policy.settle_messages(self._in_flight.take_running(messages), Status.INTERRUPTED)

    # One handler call. `argument` and `work` are a message and its state, or lists of these.

    def _call_sync(self, worker: _Worker, argument: Any, work: Any) -> Cause:
        try:
            with self._observe_call(argument, work) if self._observers else nullcontext():
                self._keep_result(
                    self._wait_for_result(worker, self._handler(argument)), argument, work
                )
        except BaseException as error:
            return Failed(error)
        return SUCCEEDED

    async def _call_async(self, argument: Any, work: Any) -> Cause:
        current_work.set(work)
        try:
            if self._observers is None:
                if (result := await self._handler(argument)) is not None:
                    self._keep_result(await await_result(result), argument, work)
            else:
                with self._observe_call(argument, work):
                    self._keep_result(await await_result(self._handler(argument)), argument, work)
        except BaseException as error:
            return Failed(error)
        return SUCCEEDED

    def _observe_call(self, argument: Any, work: Any) -> Any:
        assert self._observers is not None
        views, messages = (list(argument), work) if self._batch else ([argument], [work])
        for message, view in zip(messages, views, strict=True):
            message.view = view
        return self._observers.handling(views)

    def _wait_for_result(self, worker: _Worker, result: Any) -> Any:
        """On a thread: run an awaitable on the event loop, in the call's context."""
        while isinstance(result, Future):
            result = result.result()
        if not is_pending(result):
            return result
        current_work.set(worker.work)
        worker.future = future = asyncio.run_coroutine_threadsafe(
            await_result(result), self._get_loop()
        )
        if worker.waiter.is_cancelled:
            future.cancel()
        return future.result()

    def _keep_result(self, result: Any, argument: Any, work: Any) -> None:
        """Encode at once, because the handler may modify its return value in a later call."""
        check_completed(result)
        if result is None or not self._keeps_results:
            return
        if not self._batch:
            work.result = encode_result(result)
            return
        states = [getattr(view, "_state", None) for view in argument]
        if (items := match_results(work, states, result)) is None:
            raise PayloadError(
                "with results=True, a batch handler returns None or one result for each message "
                "in its list, and must not add to or remove from that list"
            )
        for message, item in zip(work, items, strict=True):
            message.result = encode_result(item)
