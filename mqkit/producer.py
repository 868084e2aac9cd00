"""The synchronous producer and its receipts."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NoReturn, Self, Unpack

from msgspec import Struct

from mqkit._engine.runtime.fork import check_fork
from mqkit.clock import Duration
from mqkit.errors import Closed, ConfigError
from mqkit.options import SendOptions
from mqkit.outgoing import Encoded, Outgoing
lazy from mqkit._engine.bound_destination import BoundDestination
lazy from mqkit._engine.produce.batch_send import BatchSend
lazy from mqkit._engine.produce.buffer import Buffer, PendingSends
lazy from mqkit._engine.produce.logging_guard import guard_active_handlers
lazy from mqkit._engine.produce.send_request import SendRequest
lazy from mqkit._engine.produce.shared_producer import SharedProducer
lazy from mqkit._engine.results import wait_for_result
lazy from mqkit._engine.runtime.waiters import ThreadWaiter, run_blocking


class BaseReceipt(Struct, frozen=True, eq=False, gc=False):
    id: str
    _bound: BoundDestination
    _send_id: str | None = None

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "a Receipt cannot be pickled, because it refers to its broker; pass receipt.id to the "
            "other process, and call broker.result(destination, id) there"
        )

    def __repr__(self) -> str:
        return f"Receipt(id={self.id!r})"


class Receipt(BaseReceipt, frozen=True):
    """Confirms that the broker has stored the message `id`."""

    def result(
        self, timeout: Duration | None = None, *, group: str | None = None, type: Any = Any
    ) -> Any:
        """Wait for the handler's return value. The destination needs `results=True`.

        Raises `TaskFailed` if the message was dead-lettered, and `ResultTimeout` after `timeout`.

        Args:
            timeout: In seconds or as a `timedelta`. By default there is none.
            group: The topic's group whose result to return. By default its only listed group.
            type: The type to decode the value as. By default it is returned as JSON values.
        """
        return run_blocking(
            wait_for_result(
                ThreadWaiter(), self._bound, self.id, group, timeout, type, self._send_id
            )
        )


class _SendFuture(Future[Receipt]):
    """Reports to the buffer that its outcome was observed, so that `close` does not raise it."""

    buffer: Buffer
    send_number: int
    receipt: Receipt

    def set_outcome(self, request: SendRequest) -> None:
        if request.failures:
            self.set_exception(request.failures[0])
        else:
            self.set_result(self.receipt)

    def result(self, timeout: float | None = None) -> Receipt:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.buffer.mark_observed(self.send_number)
        return error


class BaseProducer[T = Any]:
    """The state that the sync and async producers have in common."""

    def __init__(self, shared: SharedProducer) -> None:
        self._shared = shared
        self._pending_sends = PendingSends()
        self._closed = False

    @property
    def _shared_producer(self) -> SharedProducer:
        check_fork()
        if self._closed:
            raise Closed(f"{self!r} is closed; make a new one with broker.producer()")
        return self._shared.adapt_to_logging_handler() if guard_active_handlers() else self._shared

    def _get_pending_sends(self, shared: SharedProducer) -> PendingSends:
        return self._pending_sends if shared is self._shared else PendingSends()

    def __reduce__(self) -> NoReturn:
        raise ConfigError(
            "a Producer cannot be pickled or copied, because its broker owns connections and "
            "threads; call mqkit.connect() and broker.producer() in the other process"
        )

    def __repr__(self) -> str:
        return f"<Producer for {self._shared.bound.destination}>"


class Producer[T = Any](BaseProducer[T]):
    """Sends to one destination. Safe to share between threads, and to use after a fork."""

    def send(
        self, payload: T, *, timeout: Duration | None = None, **options: Unpack[SendOptions]
    ) -> Receipt:
        """Send one message, and return once the broker has confirmed it.

        Args:
            payload: A value of the destination's payload type.
            timeout: How long to retry while the broker is unavailable, in seconds or as a
                `timedelta`. By default the URL's `timeout`, which is 10 s unless set.
            **options: See `SendOptions`.
        """
        shared = self._shared_producer
        encoded = shared.encode_message(payload, options)
        sender = shared.senders[encoded.priority]
        if error := sender.send_now(encoded.record, shared.get_timeout(timeout)):
            raise error
        return Receipt(encoded.id, shared.bound, encoded.send_id)

    def send_batch(
        self, payloads: Iterable[T | Outgoing[T] | Encoded], *, timeout: Duration | None = None
    ) -> list[Receipt]:
        """Send any number of messages and return their receipts, in input order.

        If any message fails, raises `BatchError` with the outcome of each. After a timeout, an
        iterator is not read further: `outcomes` then covers only the items that were read.

        Args:
            payloads: Payloads, or `Outgoing` items for messages with options.
            timeout: How long to retry while the broker confirms nothing, in seconds or as a
                `timedelta`. By default the URL's `timeout`, which is 10 s unless set.
        """
        return run_blocking(
            BatchSend(self._shared_producer, ThreadWaiter(), timeout).send(payloads, Receipt)
        )

    def send_nowait(
        self, payload: T, *, timeout: Duration | None = None, **options: Unpack[SendOptions]
    ) -> Future[Receipt]:
        """Buffer a message to be sent in the background, and return a future of its receipt.

        If the buffer is full, waits up to `timeout` and raises `QueueFull`. On an ordered
        destination, once a send has failed, raises `Unavailable` for its key until `flush`.

        Args:
            payload: A value of the destination's payload type.
            timeout: How long to retry while the broker is unavailable, in seconds or as a
                `timedelta`. By default the URL's `timeout`, which is 10 s unless set.
            **options: See `SendOptions`.
        """
        shared = self._shared_producer
        encoded, timeout_seconds = (
            shared.encode_message(payload, options),
            shared.get_timeout(timeout),
        )
        future = _SendFuture()
        future.set_running_or_notify_cancel()
        future.buffer = shared.buffer
        future.receipt = Receipt(encoded.id, shared.bound, encoded.send_id)
        future.send_number = shared.buffer.add_message(
            self._get_pending_sends(shared), encoded, timeout_seconds, future.set_outcome, wait=True
        )
        return future

    def flush(self, timeout: Duration | None = None) -> None:
        """Wait for all earlier `send_nowait` calls, and raise their first unflushed failure.

        Args:
            timeout: When to raise `Unavailable` instead, in seconds or as a `timedelta`. By default
                only the sends' own timeouts apply.
        """
        run_blocking(self._shared.buffer.flush(self._pending_sends, ThreadWaiter(), timeout))

    def close(self) -> None:
        """Send the buffered messages, and raise a failure that no future or flush has reported."""
        self._closed = True
        run_blocking(self._shared.buffer.drain_sends(self._pending_sends, ThreadWaiter()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
