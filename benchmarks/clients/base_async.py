"""The base of asyncio clients. Each method submits one coroutine to the loop's own thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from benchmarks.clients.base import SENDER_COUNT, Client
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import Payload, RunConfig


class AsyncClient(Client):
    bulk_concurrency = 256
    send: Callable[[Payload], Awaitable[object]]

    def __init__(self, config: RunConfig, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(config)
        self._loop = loop
        self._thread = threading.Thread(target=loop.run_forever, daemon=True)
        self._thread.start()
        self.run_coroutine(self.open_connection())

    async def open_connection(self) -> None:
        """Connect to the broker and assign `send`."""
        raise NotImplementedError

    async def start_consumer(self, counter: HandlerCounter) -> None:
        raise NotImplementedError

    async def close_connection(self) -> None:
        raise NotImplementedError

    def send_each(self, payloads: Iterable[Payload]) -> None:
        self.run_coroutine(self._send_each(payloads))

    def send_concurrently(self, payloads: list[Payload], concurrency: int = SENDER_COUNT) -> None:
        async def send_all() -> None:
            await asyncio.gather(
                *(self._send_each(payloads[i::concurrency]) for i in range(concurrency))
            )

        self.run_coroutine(send_all())

    def start(self, counter: HandlerCounter) -> None:
        self.run_coroutine(self.start_consumer(counter))

    def close(self) -> None:
        self.run_coroutine(self.close_connection())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        super().close()

    def run_coroutine(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _send_each(self, payloads: Iterable[Payload]) -> None:
        send = self.send
        for payload in payloads:
            await send(payload)
