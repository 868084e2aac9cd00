"""The event loop of the sync API's async handlers, and a guard against `sys.exit` in tasks."""

import threading
from collections.abc import Coroutine
from contextvars import ContextVar
from typing import Any
lazy import asyncio

from mqkit._engine.runtime.backoff import log
from mqkit._engine.runtime.fork import reset_after_fork
from mqkit._engine.runtime.threads import start_thread
lazy from mqkit._engine.runtime.tracking_executor import TrackingExecutor

current_consumer: ContextVar[object | None] = ContextVar("mqkit_consumer", default=None)
"""Identifies the consumer whose handler runs in this context."""
current_work: ContextVar[Any] = ContextVar("mqkit_work", default=None)
"""What a handler call that uses an event loop has received. Its subtasks inherit this."""


class TaskExit(BaseException):
    """Replaces `SystemExit` or `KeyboardInterrupt` in a task, where they would stop the loop."""

    def __init__(self, original: BaseException) -> None:
        super().__init__(original)
        self.original = original


class _SharedLoop:
    """One loop for the process, so that handlers can share clients that are bound to a loop."""

    def __init__(self) -> None:
        self._reset_process_state()
        reset_after_fork(self)

    def _reset_process_state(self) -> None:
        self._lock = threading.Lock()  # Protects what follows.
        self._users: set[object] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._executor: TrackingExecutor | None = None

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def has_thread_for(self, work: object) -> bool:
        """Whether a thread that the call with this `current_work` started is still running."""
        return self._executor is not None and self._executor.has_job_for(work)

    def acquire_loop(self, user: object) -> asyncio.AbstractEventLoop:
        """Return the loop, which runs until each `user` has called `release_loop`."""
        with self._lock:
            self._users.add(user)
            if self._loop is None:
                loop = self._loop = asyncio.new_event_loop()
                guard_task_exits(loop)
                self._executor = TrackingExecutor(current_work.get)
                loop.set_default_executor(self._executor)
                self._thread = start_thread("loop", lambda: self._run_loop(loop))
            return self._loop

    def release_loop(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if self._loop and not self._users:
                loop, self._loop = self._loop, None
                loop.call_soon_threadsafe(loop.stop)

    def _run_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        with asyncio.Runner(loop_factory=lambda: loop):
            while True:
                try:
                    loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    log.error("a callback on the handlers' loop raised %s", type(error).__name__)
                if self._loop is not loop:
                    return


shared_loop = _SharedLoop()


class _TaskFactory:
    """Guards the tasks that handlers create, and leaves all others as they are."""

    def __init__(self, previous: Any) -> None:
        self._previous = previous

    def __call__(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any
    ) -> asyncio.Future[Any]:
        guarded = None if current_consumer.get() is None else _replace_exit(coroutine)
        task: asyncio.Future[Any]
        if self._previous:
            task = self._previous(loop, guarded or coroutine, **options)
        else:
            task = asyncio.Task(guarded or coroutine, loop=loop, **options)
        if guarded:  # If the task is cancelled before its first step, nothing awaits `coroutine`.
            task.add_done_callback(lambda _: coroutine.close())
        return task


def guard_task_exits(loop: asyncio.AbstractEventLoop) -> None:
    """Make a handler's subtasks on `loop` raise `TaskExit`, instead of stopping the loop."""
    if not isinstance(previous := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(_TaskFactory(previous))


async def _replace_exit[R](coroutine: Coroutine[Any, Any, R]) -> R:
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as error:
        raise TaskExit(error) from error
