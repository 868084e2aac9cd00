"""The async producer."""

import asyncio
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, Self, Unpack

from mqkit._engine.produce.batch_send import BatchSend
from mqkit._engine.produce.buffer import Buffer
from mqkit._engine.produce.send_request import SendRequest
from mqkit._engine.results import wait_for_result
from mqkit._engine.runtime.waiters import LoopCallQueue, LoopWaiter
from mqkit.clock import Duration
from mqkit.options import SendOptions
from mqkit.outgoing import Encoded, Outgoing
from mqkit.producer import BaseProducer, BaseReceipt


class Receipt(BaseReceipt, frozen=True):
    """See `mqkit.Receipt`."""

    async def result(
        self, timeout: Duration | None = None, *, group: str | None = None, type: Any = Any
    ) -> Any:
        """See `mqkit.Receipt.result`, which has the same parameters and defaults."""
        return await wait_for_result(
            LoopWaiter(), self._bound, self.id, group, timeout, type, self._send_id
        )


class _SendFuture(asyncio.Future[Receipt]):
    """Reports to the buffer that its outcome was observed, so that `close` does not raise it."""

    buffer: Buffer
    send_number: int

    def __await__(self) -> Generator[Any, None, Receipt]:
        try:
            return (yield from super().__await__())
        finally:
            self.buffer.mark_observed(self.send_number)

    def result(self) -> Receipt:
        self.buffer.mark_observed(self.send_number)
        return super().result()

    def exception(self) -> BaseException | None:
        self.buffer.mark_observed(self.send_number)
        return super().exception()


class Producer[T = Any](BaseProducer[T]):
    """See `mqkit.Producer`, whose parameters and defaults apply.

    Cancelling a call stops the wait, but its messages may still be sent.
    """

    async def send(
        self, payload: T, *, timeout: Duration | None = None, **options: Unpack[SendOptions]
    ) -> Receipt:
        """Send one message, and return once the broker has confirmed it."""
        shared = self._shared_producer
        encoded = shared.encode_message(payload, options)
        future: asyncio.Future[Receipt] = asyncio.get_running_loop().create_future()
        shared.submit_request(
            encoded, shared.get_timeout(timeout), self._create_callback(future, encoded)
        )
        return await future

    async def send_batch(
        self, payloads: Iterable[T | Outgoing[T] | Encoded], *, timeout: Duration | None = None
    ) -> list[Receipt]:
        """Send any number of messages, or raise `BatchError` with the outcome of each."""
        return await BatchSend(self._shared_producer, LoopWaiter(), timeout).send(payloads, Receipt)

    def send_nowait(
        self, payload: T, *, timeout: Duration | None = None, **options: Unpack[SendOptions]
    ) -> asyncio.Future[Receipt]:
        """Buffer a message. Unlike the sync API, raises `QueueFull` at once on a full buffer."""
        shared = self._shared_producer
        encoded = shared.encode_message(payload, options)
        future = _SendFuture()
        on_done = self._create_callback(future, encoded)
        future.buffer = shared.buffer
        future.send_number = shared.buffer.add_message(
            self._get_pending_sends(shared),
            encoded,
            shared.get_timeout(timeout),
            on_done,
            wait=False,
        )
        return future

    async def flush(self, timeout: Duration | None = None) -> None:
        """Wait for all earlier `send_nowait` calls, and raise their first unflushed failure."""
        await self._shared.buffer.flush(self._pending_sends, LoopWaiter(), timeout)
        await asyncio.sleep(0)  # Runs the callbacks that resolve the last futures.

    async def close(self) -> None:
        """Send the buffered messages, and raise a failure that no future or flush has reported."""
        self._closed = True
        await self._shared.buffer.drain_sends(self._pending_sends, LoopWaiter())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def _create_callback(
        self, future: asyncio.Future[Receipt], encoded: Encoded
    ) -> Callable[[SendRequest], None]:
        """Return a callback that resolves `future` from any thread."""
        post = LoopCallQueue.get_for_loop(future.get_loop()).post_call
        return partial(
            post, _set_outcome, future, Receipt(encoded.id, self._shared.bound, encoded.send_id)
        )


def _set_outcome(future: asyncio.Future[Receipt], receipt: Receipt, request: SendRequest) -> None:
    if future.cancelled():
        return
    if request.failures:
        future.set_exception(request.failures[0])
        asyncio.Future.exception(future)  # Stops asyncio from logging each failed future.
    else:
        future.set_result(receipt)
