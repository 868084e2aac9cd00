"""AMQP consumers. After construction, a `QueueConsumer` runs only on its connection's thread."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from pika.channel import Channel as AMQPChannel

from mqkit.adapter import Delivery, Unavailable
from mqkit_rabbitmq.connection import Connection, Reply
from mqkit_rabbitmq.errors import convert_error
from mqkit_rabbitmq.wire import ROUTING_KEY_HEADER, create_delivery

# A quorum queue puts requeued messages behind earlier requeues. A shard stays in order only if each
# owner receives all that the previous one had at once, so this must never change.
_SHARD_PREFETCH = 128
_FILL_TIMEOUT = 0.25
# A channel sends a quorum queue 32 commands at a time, and discards the rest if it closes.
_MAX_ACKS_IN_FLIGHT = 16


class DeliveryBuffer:
    """Passes deliveries from the connection's thread to the receiving thread."""

    def __init__(self) -> None:
        self._deliveries: deque[Delivery] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._is_woken = False

    def __bool__(self) -> bool:
        return bool(self._deliveries)

    def add_deliveries(self, deliveries: Iterable[Delivery]) -> None:
        with self._changed:
            self._deliveries.extend(deliveries)
            self._changed.notify()

    def take_deliveries(self, limit: int, timeout: float) -> list[Delivery]:
        with self._changed:
            if not self._deliveries and not self._is_woken:
                self._changed.wait(timeout)
            self._is_woken = False
            return [self._deliveries.popleft() for _ in range(min(limit, len(self._deliveries)))]

    def remove_deliveries(self, consumer: QueueConsumer) -> list[int]:
        """Remove the deliveries of `consumer`, and return their tags."""
        with self._changed:
            tags = [d.handle for d in self._deliveries if d.source is consumer]
            self._deliveries = deque(d for d in self._deliveries if d.source is not consumer)
        return tags

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()


class QueueConsumer(ABC):
    """An AMQP channel that consumes one queue. It is the `source` of its deliveries."""

    def __init__(self, connection: Connection, queue: str, buffer: DeliveryBuffer) -> None:
        self.queue = queue
        self.channel = connection.open_channel()
        self.closed = False
        self._connection = connection
        self._buffer = buffer
        self._arrived: list[Delivery] = []
        self._unsettled: dict[int, Delivery] = {}
        self._last_tag = self._acks_sent = 0
        connection.post_task(self._add_callbacks)

    def ack(self, tags: Sequence[int], confirmed: Reply | None = None) -> None:
        # A second ack would close the channel.
        tags = [tag for tag in tags if self._unsettled.pop(tag, None)]
        oldest = next(iter(self._unsettled), self._last_tag + 1)
        if run := [tag for tag in tags if tag < oldest]:
            self.channel.basic_ack(max(run), multiple=True)
        for tag in tags:
            if tag > oldest:
                self.channel.basic_ack(tag)
        self._acks_sent += len(tags) - len(run) + bool(run)
        if confirmed:
            # An ack has no response, but a channel processes its commands in order.
            self.channel.basic_qos(prefetch_count=1, callback=confirmed)

    @abstractmethod
    def release(self, tags: Sequence[int]) -> None: ...

    def close(self) -> None:
        """Requeue all unsettled deliveries and stop consuming, atomically."""
        if not self.closed:
            self.closed = True
            if self._acks_sent > _MAX_ACKS_IN_FLIGHT:
                self._flush_acks()
            # pika would first cancel the consumer. The broker would then deliver to a shard's next
            # consumer before it requeues this one's messages.
            self.channel.basic_cancel = lambda *_, **__: None  # type: ignore[method-assign]
            self.channel.close()

    def _flush_acks(self) -> None:
        """Start and cancel a consumer, which makes the channel wait for the queue's commands."""
        self.channel.basic_qos(prefetch_count=1)
        consumer_tag = self.channel.basic_consume(self.queue, lambda *_: None)
        self.channel.basic_cancel(consumer_tag, lambda _: None)

    def _start_consumer(self, prefetch: int, arguments: dict[str, Any] | None = None) -> str:
        self.channel.basic_qos(prefetch_count=prefetch)
        return self.channel.basic_consume(self.queue, self._on_message, arguments=arguments)

    def _on_message(self, _: AMQPChannel, method: Any, properties: Any, body: bytes) -> None:
        if not self._arrived:
            self._connection.loop.call_later(0, self._flush_arrivals)
        self._last_tag = tag = method.delivery_tag
        self._unsettled[tag] = delivery = create_delivery(method, properties, body, tag, self)
        self._arrived.append(delivery)

    def _flush_arrivals(self) -> None:
        """Buffer all deliveries of one socket read, with a single notification."""
        arrived, self._arrived = self._arrived, []
        self._buffer.add_deliveries(arrived)

    def _add_callbacks(self) -> None:
        self.channel.add_on_close_callback(self._on_closed)
        self.channel.add_on_cancel_callback(self._on_cancelled)

    def _on_closed(self, _: AMQPChannel, reason: BaseException) -> None:
        if not self.closed:
            self.closed = True
            self._connection.abort_connection(convert_error(self._connection.url, reason))
        # Break the reference cycle, because the garbage collector does not track deliveries.
        self._unsettled, self._arrived = {}, []
        self._buffer.remove_deliveries(self)

    def _on_cancelled(self, _: object) -> None:
        self._connection.abort_connection(
            Unavailable(f"{self._connection.url} stopped the consumer of {self.queue!r}")
        )


class SharedConsumer(QueueConsumer):
    """The consumer of an unordered queue, for which workers compete.

    Changing the prefetch needs a new AMQP consumer. Cancelling the old one requeues the messages in
    transit, which counts as a delivery. So acks are deferred until its prefetch window is full,
    when none can be in transit, or for `_FILL_TIMEOUT` seconds.
    """

    def __init__(
        self,
        connection: Connection,
        queue: str,
        buffer: DeliveryBuffer,
        *,
        ack_timeout: float,
        add_routing_key: bool,
    ) -> None:
        super().__init__(connection, queue, buffer)
        self.prefetch = 0
        """The prefetch of the running AMQP consumer, or 0 if there is none."""
        self._arguments = {"x-consumer-timeout": int(ack_timeout * 1000)}
        self._add_routing_key = add_routing_key
        self._consumer_tag = ""
        self._first_tag = 0
        self._fill_timer: Any = None
        """While acks are deferred, the timer that ends the wait."""
        self._deferred_acks: list[int] = []
        self._released: list[int] = []
        self._is_pausing = False

    def start(self, prefetch: int) -> None:
        if not self.prefetch:
            self.prefetch, self._first_tag = prefetch, self._last_tag + 1
            self._consumer_tag = self._start_consumer(prefetch, self._arguments)

    def stop(self) -> None:
        if self._consumer_tag and not self._fill_timer:
            self._fill_timer = self._connection.loop.call_later(
                _FILL_TIMEOUT, self._cancel_consumer
            )
            self._cancel_if_full()

    def pause(self) -> None:
        """Stop consuming, and requeue the prefetched messages."""
        self._is_pausing = True
        self.release([])

    def ack(self, tags: Sequence[int], confirmed: Reply | None = None) -> None:
        self._deferred_acks += tags
        if confirmed or not self._is_stopping():
            tags, self._deferred_acks = self._deferred_acks, []
            super().ack(tags, confirmed)

    def release(self, tags: Sequence[int]) -> None:
        # A running consumer would receive them again at once, with a higher delivery count.
        self._released += tags
        self.stop()
        if not self.prefetch:
            self._requeue_messages()

    def close(self) -> None:
        if not self.closed:
            super().ack(self._deferred_acks)
        super().close()

    def _is_stopping(self) -> bool:
        return bool(self._fill_timer or (self.prefetch and not self._consumer_tag))

    def _on_message(self, channel: AMQPChannel, method: Any, properties: Any, body: bytes) -> None:
        if self._add_routing_key:
            # A retry arrives with another routing key, and has the original one in this header.
            properties.headers = {ROUTING_KEY_HEADER: method.routing_key} | (
                properties.headers or {}
            )
        QueueConsumer._on_message(self, channel, method, properties, body)

    def _flush_arrivals(self) -> None:
        super()._flush_arrivals()
        if self._fill_timer:
            self._cancel_if_full()

    def _cancel_if_full(self) -> None:
        if sum(tag >= self._first_tag for tag in self._unsettled) >= self.prefetch:
            self._cancel_consumer()

    def _cancel_consumer(self) -> None:
        self._connection.loop.remove_timeout(self._fill_timer)
        consumer_tag, self._consumer_tag, self._fill_timer = self._consumer_tag, "", None
        if self.channel.is_open:
            self.channel.basic_cancel(consumer_tag, self._on_stopped)

    def _on_stopped(self, _: object) -> None:
        self.prefetch = 0
        if self.channel.is_open:
            self.ack([])
            self._requeue_messages()
        self._buffer.wake()

    def _requeue_messages(self) -> None:
        if self._is_pausing:
            self._flush_arrivals()
            self._released += self._buffer.remove_deliveries(self)
        for tag in sorted(self._released):
            if self._unsettled.pop(tag, None):
                self.channel.basic_nack(tag)
        self._released, self._is_pausing = [], False


class ShardConsumer(QueueConsumer):
    """The consumer of a shard, which the broker assigns to one consumer at a time.

    Requeueing single messages would reorder them. So a shard is released only as a whole, by
    closing the channel once the core has settled every delivery that it received.
    """

    def __init__(self, connection: Connection, queue: str, buffer: DeliveryBuffer) -> None:
        super().__init__(connection, queue, buffer)
        self.is_releasing = False
        self._awaited: set[int] = set()
        connection.post_task(lambda: self._start_consumer(_SHARD_PREFETCH))

    def release_shard(self) -> list[Delivery]:
        """Stop buffering deliveries, and return those that the core has not settled."""
        if not self.is_releasing:
            self.is_releasing = True
            unread = [*self._buffer.remove_deliveries(self), *(d.handle for d in self._arrived)]
            self._awaited = self._unsettled.keys() - unread
            self._mark_settled([])
        return [self._unsettled[tag] for tag in sorted(self._awaited)]

    def ack(self, tags: Sequence[int], confirmed: Reply | None = None) -> None:
        super().ack(tags, confirmed)
        if self.is_releasing:
            self._mark_settled(tags)

    def release(self, tags: Sequence[int]) -> None:
        self.release_shard()
        self._mark_settled(tags)

    def _flush_arrivals(self) -> None:
        if not self.is_releasing:
            super()._flush_arrivals()

    def _mark_settled(self, tags: Sequence[int]) -> None:
        self._awaited.difference_update(tags)
        if not self._awaited:
            self.close()
