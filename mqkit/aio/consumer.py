"""The async consumer."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Self

from mqkit._engine.runtime.waiters import LoopWaiter
from mqkit.clock import Duration
from mqkit.consumer import BaseConsumer, stop_all
from mqkit.message import Message
from mqkit.options import Handler
lazy from mqkit._engine.consume.runner import ConsumerRunner


class Consumer[T = Any](BaseConsumer[T]):
    """See `mqkit.Consumer`. `async def` handlers run on the caller's loop, others on threads."""

    async def run(self, handler: Callable[[Message[T]], object]) -> None:
        """Call `handler` for each message until `stop`. If cancelled, stop gracefully first."""
        await run_until_stopped([self], lambda: [self._start_on_loop(handler)])

    async def run_batches(
        self, handler: Callable[[list[Message[T]]], object], *, size: int = 100, wait: Duration = 0
    ) -> None:
        """Like `run`, with up to `size` messages a call, and `wait` seconds to fill a batch."""
        batch = self._check_batch(size, wait)
        await run_until_stopped([self], lambda: [self._start_on_loop(handler, batch)])

    async def start(self, handler: Callable[[Message[T]], object]) -> Self:
        """Like `run`, in the background."""
        await asyncio.to_thread(self._start_on_loop(handler).wait_until_started)
        return self

    async def start_batches(
        self, handler: Callable[[list[Message[T]]], object], *, size: int = 100, wait: Duration = 0
    ) -> Self:
        """Like `run_batches`, in the background."""
        runner = self._start_on_loop(handler, self._check_batch(size, wait))
        await asyncio.to_thread(runner.wait_until_started)
        return self

    async def receive(
        self, max_messages: int = 1, timeout: Duration | None = None
    ) -> list[Message[T]]:
        """Return up to `max_messages`, or none after `timeout` seconds (default: no limit)."""
        await asyncio.sleep(0)  # Otherwise a long backlog would starve the loop.
        buffered = self._pull_buffered(max_messages)
        return buffered or await self._pull_messages(LoopWaiter(), max_messages, timeout)

    async def __aiter__(self) -> AsyncIterator[Message[T]]:
        waiter = LoopWaiter()
        while messages := self._pull_buffered(1) or await self._pull_next(waiter):
            yield messages[0]
            await waiter.yield_to_loop()

    async def stop(self, grace: Duration | None = None) -> None:
        """Release what has not started, and wait `grace` seconds (default 30) for handlers."""
        await asyncio.to_thread(stop_all, [self], grace)

    async def close(self) -> None:
        """`stop` with the default grace."""
        await self.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self._fail_unsettled(error)
        await self.stop()

    def _start_on_loop(
        self, handler: Handler, batch: tuple[int, float] | None = None
    ) -> ConsumerRunner:
        return self._start_handler(handler, batch, asyncio.get_running_loop())


async def run_until_stopped(
    consumers: Sequence[BaseConsumer[Any]], start: Callable[[], list[ConsumerRunner]]
) -> None:
    """Call `start`, and wait until one of `consumers` stops or this task is cancelled."""
    if any(consumer._was_stopped_unused for consumer in consumers):
        return
    waiter = LoopWaiter()
    unused = [consumer for consumer in consumers if not consumer._runner]
    try:
        for runner in (runners := start()):
            runner.add_stop_callback(waiter.wake)
        await waiter.wait_for_wake()
    finally:
        await asyncio.to_thread(stop_all, unused)
    for runner in runners:
        runner.raise_failure()
