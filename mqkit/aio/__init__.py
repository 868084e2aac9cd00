"""The async API: the same names, on the same engine. Nothing here blocks the loop."""

import asyncio
import builtins
from collections.abc import Collection
from functools import partial
from typing import Any, Self, Unpack

from mqkit import broker, dead_letters
from mqkit._typing import with_options_of
from mqkit.adapter import URL, Limits, Plan, Stats
from mqkit.aio.consumer import Consumer, run_until_stopped
from mqkit.aio.producer import Producer, Receipt
from mqkit.app import App, Workers
from mqkit.clock import Duration
from mqkit.config import ConnectOptions
from mqkit.dead_letters import DeadLetter, Filter
from mqkit.destinations import Destination, Group
from mqkit.message import Message
from mqkit.options import ConsumerOptions

__all__ = ["Broker", "Consumer", "DeadLetters", "Message", "Producer", "Receipt", "connect"]


class DeadLetters[T = Any]:
    """Has the methods, parameters and defaults of `mqkit.DeadLetters`, as coroutines."""

    def __init__(self, inner: dead_letters.DeadLetters[T]) -> None:
        self._inner = inner

    async def list(self, limit: int | None = 100) -> builtins.list[DeadLetter[T]]:
        return await asyncio.to_thread(self._inner.list, limit)

    async def redrive(
        self,
        ids: Collection[str] | None = None,
        *,
        all: bool = False,
        where: Filter[T] | None = None,
        rate: float | None = None,
    ) -> int:
        return await asyncio.to_thread(self._inner.redrive, ids, all=all, where=where, rate=rate)

    async def purge(
        self,
        ids: Collection[str] | None = None,
        *,
        all: bool = False,
        where: Filter[T] | None = None,
    ) -> int:
        return await asyncio.to_thread(self._inner.purge, ids, all=all, where=where)


class Broker:
    """Has the methods, parameters and defaults of `mqkit.Broker`. Those with I/O are awaited."""

    def __init__(self, inner: broker.Broker) -> None:
        self._inner = inner

    def producer[T = Any](self, destination: Destination[T] | str) -> Producer[T]:
        return Producer(self._inner._get_shared_producer(destination))

    @with_options_of(ConsumerOptions)
    def consumer[T = Any](
        self, destination: Destination[T] | str, /, **options: Any
    ) -> Consumer[T]:
        return self._inner._create_consumer(Consumer, destination, options)

    def dead_letters[T = Any](
        self, destination: Destination[T] | str, group: Group | str | None = None
    ) -> DeadLetters[T]:
        return DeadLetters(self._inner.dead_letters(destination, group))

    async def run(self, app: App) -> None:
        """Run an app's handlers on this loop, until cancelled."""
        workers = Workers(app, self._inner)
        await run_until_stopped(
            workers.consumers, partial(workers._start_runners, asyncio.get_running_loop())
        )

    async def declare(self, destination: Destination[Any] | str) -> None:
        await asyncio.to_thread(self._inner.declare, destination)

    async def delete(self, destination: Destination[Any] | str) -> None:
        await asyncio.to_thread(self._inner.delete, destination)

    async def prune_blobs(
        self,
        destination: Destination[Any] | str,
        *,
        older_than: Duration,
        dry_run: bool = False,
        force: bool = False,
    ) -> int:
        return await asyncio.to_thread(
            self._inner.prune_blobs,
            destination,
            older_than=older_than,
            dry_run=dry_run,
            force=force,
        )

    async def stats(
        self, destination: Destination[Any] | str, group: Group | str | None = None
    ) -> Stats:
        return await asyncio.to_thread(self._inner.stats, destination, group)

    async def result(
        self,
        destination: Destination[Any] | str,
        id: str,
        group: str | None = None,
        *,
        timeout: Duration | None = None,
        type: Any = Any,
    ) -> Any:
        receipt = Receipt(id, self._inner._bind_destination(destination))
        return await receipt.result(timeout, group=group, type=type)

    def plan(self, destination: Destination[Any] | str) -> Plan:
        return self._inner.plan(destination)

    def limits(self, destination: Destination[Any] | str) -> Limits:
        return self._inner.limits(destination)

    @property
    def has_store(self) -> bool:
        return self._inner.has_store

    @property
    def url(self) -> URL:
        return self._inner.url

    @property
    def closed(self) -> bool:
        return self._inner.closed

    def redact(self, text: str) -> str:
        return self._inner.redact(text)

    async def close(self) -> None:
        await asyncio.to_thread(self._inner.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return repr(self._inner)


def connect(url: str | None = None, **options: Unpack[ConnectOptions]) -> Broker:
    """See `mqkit.connect`. It does no I/O, so is not awaited; use it with `async with`."""
    return Broker(broker.connect(url, **options))
