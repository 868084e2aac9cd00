"""How code waits: on a thread, or in a task on an event loop.

Logic that waits is written once, as coroutines that take a `Waiter`. A `ThreadWaiter` blocks
instead of suspending, so `run_blocking` can run those coroutines without an event loop.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from time import monotonic
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, ref
lazy import asyncio

from mqkit._engine.runtime.threads import AutoResetEvent

_MAX_LOOP_BLOCK = 0.002


class Waiter(ABC):
    is_cancelled = False

    @abstractmethod
    def wake(self) -> None:
        """End the current `wait_for_wake`, or else the next. Safe from any thread."""

    @abstractmethod
    async def wait_for_wake(self, timeout: float | None = None) -> None:
        """Wait for `wake`, or for `timeout` seconds."""

    @abstractmethod
    async def call_blocking[R](self, blocking: Callable[[], R]) -> R:
        """Call `blocking` without blocking an event loop."""

    async def yield_to_loop(self) -> None:  # noqa: B027
        """Let other tasks run, if this one has kept the loop for long."""

    def cancel_waits(self) -> None:
        """Set `is_cancelled`, and wake the thread or cancel the task. Safe from any thread."""
        self.is_cancelled = True
        self.wake()


class ThreadWaiter(Waiter):
    def __init__(self) -> None:
        self._event = AutoResetEvent()

    def wake(self) -> None:
        self._event.set()

    async def wait_for_wake(self, timeout: float | None = None) -> None:
        self._event.wait(timeout)

    async def call_blocking[R](self, blocking: Callable[[], R]) -> R:
        return blocking()


class LoopCallQueue:
    """Passes calls from any thread to a loop, with one wake-up for all that are queued."""

    _by_loop: ClassVar[WeakKeyDictionary[asyncio.AbstractEventLoop, LoopCallQueue]] = (
        WeakKeyDictionary()
    )

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = ref(loop)
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_scheduled = False

    @classmethod
    def get_for_loop(cls, loop: asyncio.AbstractEventLoop) -> LoopCallQueue:
        return cls._by_loop.get(loop) or cls._by_loop.setdefault(loop, cls(loop))

    def post_call(self, callback: Callable[..., object], *args: Any) -> None:
        self._calls.append((callback, args))
        if not self._is_scheduled and (loop := self._loop()):
            self._is_scheduled = True
            try:
                loop.call_soon_threadsafe(self._run_calls, context=Context())
            except RuntimeError:  # The loop is closed.
                self._calls.clear()
                self._is_scheduled = False

    def _run_calls(self) -> None:
        self._is_scheduled = False
        while self._calls:
            callback, args = self._calls.popleft()
            callback(*args)


class LoopWaiter(Waiter):
    """Must be created in the task that waits."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()
        self._call_queue = LoopCallQueue.get_for_loop(self._loop)
        self._thread_id = threading.get_ident()
        self._event = asyncio.Event()
        self._yielded_at = 0.0

    def wake(self) -> None:
        if threading.get_ident() == self._thread_id:
            self._event.set()
        else:
            self._call_queue.post_call(self._event.set)

    async def wait_for_wake(self, timeout: float | None = None) -> None:
        timer = None if timeout is None else self._loop.call_later(timeout, self._event.set)
        try:
            await self._event.wait()
        finally:
            self._event.clear()
            if timer:
                timer.cancel()

    async def call_blocking[R](self, blocking: Callable[[], R]) -> R:
        return await asyncio.to_thread(blocking)

    async def yield_to_loop(self) -> None:
        if monotonic() - self._yielded_at > _MAX_LOOP_BLOCK:
            await asyncio.sleep(0)
            self._yielded_at = monotonic()

    def cancel_waits(self) -> None:
        self.is_cancelled = True
        if self._task:
            self._call_queue.post_call(self._task.cancel)


def run_blocking[R](coroutine: Coroutine[Any, Any, R]) -> R:
    """Run a coroutine that waits only through a `ThreadWaiter`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: R = stop.value
        return result
    raise AssertionError("a coroutine suspended in run_blocking")
