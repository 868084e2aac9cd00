"""One AMQP connection, and the thread that owns it."""

import copy
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import pika
from pika.channel import Channel as AMQPChannel

from mqkit.adapter import URL, Error, Unavailable
from mqkit_rabbitmq.errors import convert_error
from mqkit_rabbitmq.event_loop import EventLoop
from mqkit_rabbitmq.pika_connection import PikaConnection

Reply = Callable[[Any], None]

_MAX_IDLE_TICKS = 4
"""A tick is half a heartbeat interval. A live broker sends a frame at least every two ticks."""


class Connection:
    """Only the connection's thread uses pika. Others use `post_task` and `call_and_wait`."""

    def __init__(self, url: URL, parameters: pika.ConnectionParameters, timeout: float) -> None:
        self.url = url
        self.timeout = timeout
        self.loop = EventLoop()
        self.failure: Error | None = None
        """Why the connection closed, or None. It never reconnects."""
        self.on_failure: Callable[[], None] = lambda: None
        self.unblocked = threading.Event()
        """Clear while a memory or disk alarm keeps the broker from reading this connection."""
        self.unblocked.set()
        self._parameters = parameters
        self._tick = parameters.heartbeat / 2  # type: ignore[operator]
        self._opened = threading.Event()
        self._is_closed = False
        self._calls: dict[SimpleQueue[Any], AMQPChannel | None] = {}
        self._thread = threading.Thread(target=self._run_loop, name="mqkit-amqp", daemon=True)

    def start_connection(self, timeout: float) -> None:
        """Start the thread, and wait up to `timeout` seconds for the connection to open."""
        self._thread.start()
        if not self._opened.wait(timeout):
            self.abort_connection(self._create_timeout_error())
        self.raise_if_failed()

    def is_alive(self) -> bool:
        return not self.failure

    def raise_if_failed(self) -> None:
        if self.failure:
            raise copy.copy(self.failure)

    def post_task(self, task: Callable[[], object]) -> None:
        """Run `task` on the connection's thread, unless the connection has failed by then."""

        def run() -> None:
            if not self.failure:
                task()

        self._schedule_task(run)

    def call_and_wait(
        self,
        start: Callable[[Reply], object],
        channel: AMQPChannel | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Run `start` on the connection's thread, and return the value it passes to its callback.

        Raises if `channel` closes first, or after `timeout` seconds (default: the connection's).
        """
        replies: SimpleQueue[Any] = SimpleQueue()

        def run() -> None:
            if channel is None or channel.is_open:
                start(replies.put)
            else:
                replies.put(Unavailable(f"{self.url} closed a channel"))

        self._calls[replies] = channel
        try:
            self.raise_if_failed()
            result = self._wait_for_reply(
                run, replies, self.timeout if timeout is None else max(timeout, 0)
            )
        except Empty:
            result = self._create_timeout_error()
        finally:
            del self._calls[replies]
        if isinstance(result, Error):
            raise copy.copy(result)
        return result

    def send_request(self, channel: AMQPChannel, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call the pika `method` of `channel`, and return the broker's response."""
        send = getattr(channel, method)
        return self.call_and_wait(
            lambda reply: send(*args, callback=reply, **kwargs), channel
        ).method

    def open_channel(self, timeout: float | None = None) -> AMQPChannel:
        channel: AMQPChannel = self.call_and_wait(self.start_opening_channel, timeout=timeout)
        return channel

    def start_opening_channel(self, on_open: Callable[[AMQPChannel], object]) -> None:
        """Open a channel and pass it to `on_open`. Only for the connection's thread."""
        channel = self._pika_connection.channel(on_open_callback=on_open)
        channel.add_on_close_callback(self._on_channel_closed)

    def close_channel(self, channel: AMQPChannel) -> None:
        self.post_task(lambda: channel.close() if channel.is_open else None)

    def abort_connection(self, reason: Error) -> None:
        """Fail with `reason` and close the socket. The broker requeues unsettled deliveries."""
        self._set_failure(reason)
        self._schedule_task(self.loop.shut_down_socket)

    def close(self, timeout: float = 1.0) -> None:
        """Close with the AMQP handshake, and abort if it takes over `timeout` seconds."""
        if self.unblocked.is_set() and not self.failure:
            self.post_task(self._close_gracefully)
            self._thread.join(timeout)
        self.abort_connection(Unavailable(f"the connection to {self.url} was closed"))
        self._thread.join(0.1)

    def _schedule_task(self, task: Callable[[], None]) -> None:
        self.loop.add_callback_threadsafe(task)

    def _wait_for_reply(
        self, start: Callable[[], None], replies: SimpleQueue[Any], timeout: float
    ) -> Any:
        self.post_task(start)
        return replies.get(timeout=timeout)

    def _run_iteration(self) -> None:
        self.loop.run_once()

    def _run_loop(self) -> None:
        self.loop.acquire_ownership()
        try:
            self._pika_connection = PikaConnection(
                self._parameters, self._on_open, self._on_closed, self._on_closed, self.loop
            )
            while not self._is_closed:
                self._run_iteration()
        except Exception as error:
            self._set_failure(convert_error(self.url, error))
            self.loop.shut_down_socket()
        finally:
            self.loop.close()

    def _on_open(self, pika_connection: pika.connection.Connection) -> None:
        pika_connection.add_on_connection_blocked_callback(lambda *_: self.unblocked.clear())
        pika_connection.add_on_connection_unblocked_callback(lambda *_: self.unblocked.set())
        self._check_liveness(last_byte_count=0, idle_ticks=0)
        self._opened.set()
        if self.failure:
            self.loop.shut_down_socket()

    def _check_liveness(self, last_byte_count: int, idle_ticks: int) -> None:
        # pika's own heartbeat check takes up to ten seconds longer.
        received = self._pika_connection.bytes_received
        idle_ticks = idle_ticks + 1 if received == last_byte_count else 0
        if idle_ticks < _MAX_IDLE_TICKS:
            self.loop.call_later(self._tick, lambda: self._check_liveness(received, idle_ticks))
        else:
            self.abort_connection(
                Unavailable(f"the connection to {self.url} stopped responding to heartbeats")
            )

    def _on_channel_closed(self, channel: AMQPChannel, reason: BaseException) -> None:
        for replies, awaited_channel in self._calls.copy().items():
            if awaited_channel is channel:
                replies.put(self.failure or convert_error(self.url, reason))

    def _on_closed(self, _: object, reason: BaseException) -> None:
        self._set_failure(convert_error(self.url, reason))
        self._is_closed = True

    def _set_failure(self, reason: Error) -> None:
        self.failure = self.failure or reason
        self._opened.set()
        self.unblocked.set()
        for replies in self._calls.copy():
            replies.put(self.failure)
        self.on_failure()

    def _close_gracefully(self) -> None:
        self._set_failure(Unavailable(f"the connection to {self.url} was closed"))
        if self._pika_connection.is_open:
            self._pika_connection.close()

    def _create_timeout_error(self) -> Unavailable:
        return Unavailable(f"{self.url} did not respond before the timeout")


class SendConnection(Connection):
    """A connection that receives only replies, so that its thread can sleep between calls.

    A caller with no concurrent calls runs the loop itself, which saves two thread switches per
    send.
    """

    def __init__(self, url: URL, parameters: pika.ConnectionParameters, timeout: float) -> None:
        super().__init__(url, parameters, timeout)
        self._work_event = threading.Event()

    def is_alive(self) -> bool:
        # The broker may have closed the connection while no thread ran the loop.
        self._run_in_loop(self.loop.process_pending_input)
        return super().is_alive()

    def _schedule_task(self, task: Callable[[], None]) -> None:
        super()._schedule_task(task)
        self._work_event.set()

    def _wait_for_reply(
        self, start: Callable[[], None], replies: SimpleQueue[Any], timeout: float
    ) -> Any:
        def run_until_reply() -> None:
            timer = self.loop.call_later(timeout, lambda: replies.put(self._create_timeout_error()))
            self.loop.process_timeouts()  # Tasks that were posted earlier run first.
            if not self.failure:
                start()
            while replies.empty():
                self.loop.run_once()
            self.loop.remove_timeout(timer)

        if len(self._calls) == 1 and self._run_in_loop(run_until_reply):
            return replies.get()
        return super()._wait_for_reply(start, replies, timeout)

    def _run_in_loop(self, task: Callable[[], None]) -> bool:
        """Run `task` on this thread as the loop's owner. Return False if it has another owner."""
        if self.failure or not self.loop.acquire_ownership(wait=False):
            return False
        try:
            task()
        except BaseException as error:
            # Any exception, even KeyboardInterrupt, may leave a partly written message.
            self.abort_connection(convert_error(self.url, error))
            if not isinstance(error, Exception):
                raise
        finally:
            self.loop.release_ownership()
            if self._is_busy():
                self._work_event.set()
        return True

    def _is_busy(self) -> bool:
        settled = self._opened.is_set() and self.unblocked.is_set() and not self.failure
        return not settled or any(replies.empty() for replies in self._calls.copy())

    def _run_iteration(self) -> None:
        if self._is_busy():
            self.loop.run_once()
            return
        # Twice, so that a heartbeat that comes due is also written.
        self.loop.run_once(wait=False)
        self.loop.run_once(wait=False)
        self.loop.release_ownership()
        self._work_event.wait(0 if self._is_closed else self._tick / 2)
        self._work_event.clear()
        self.loop.acquire_ownership()


class SharedConnection:
    """A connection that is opened on first use, and again after it fails."""

    def __init__(self, url: URL, open_connection: Callable[[float], Connection]) -> None:
        self._url = url
        self._open_connection = open_connection
        self._connection: Connection | None = None
        self._connect_lock = threading.Lock()

    def get_connection(self, timeout: float) -> Connection:
        if (connection := self._connection) and connection.is_alive():
            return connection
        deadline = time.monotonic() + timeout
        if not self._connect_lock.acquire(timeout=max(timeout, 0)):
            raise Unavailable(f"connecting to {self._url} timed out")
        try:
            if not self._connection or self._connection.failure:
                self._connection = self._open_connection(deadline - time.monotonic())
            return self._connection
        finally:
            self._connect_lock.release()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
