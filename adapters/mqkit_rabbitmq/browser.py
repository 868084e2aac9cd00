"""A pass over a queue, which gets messages without acking and requeues those not removed."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pika.spec import Basic

from mqkit.adapter import Browser, Delivery, Error, Failures, Record, Unavailable
from mqkit_rabbitmq.connection import Connection, Reply
from mqkit_rabbitmq.copies import Copy
from mqkit_rabbitmq.errors import Forbidden, Locked
from mqkit_rabbitmq.publisher import Publication, Publisher
from mqkit_rabbitmq.wire import create_delivery

_MAX_BROWSE_COUNT = 10
"""Half the default delivery limit of a 4.x quorum queue, past which it deletes a message."""
_REQUEUE_BATCH_SIZE = 16
"""The broker reorders requeues if over 32 commands are in flight."""
_SETTLE_TIMEOUT = 1.0


class QueueBrowser(Browser):
    """Reads `queue` while it holds the exclusive queue named `lock`.

    `publisher` is given for an existing queue, which may have a delivery limit. Messages that near
    the limit are then replaced by copies, published as `username`.
    """

    def __init__(
        self,
        connection: Connection,
        queue: str,
        lock: str,
        publisher: Publisher | None,
        username: str | None,
    ) -> None:
        self._connection = connection
        self._queue = queue
        self._publisher = publisher
        self._username = username
        self._unsettled_tags: set[int] = set()
        self._replacements: dict[int, Publication] = {}
        self._remaining_count: int | None = None
        """Set at the first message, so that a pass ends even if more messages keep arriving."""
        self._last_was_requeued = False
        self._acquire_lock(lock)
        self._channel = connection.open_channel()
        self._other_consumer_count = self._count_consumers()
        self._reply: Reply
        connection.post_task(
            lambda: self._channel.add_callback(
                lambda _: self._reply(None), [Basic.GetEmpty], one_shot=False
            )
        )

    def read(self, limit: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        while len(deliveries) < limit and (delivery := self._read_next()):
            deliveries.append(delivery)
        return deliveries

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        self._settle_tags([delivery.handle for delivery in deliveries], self._channel.basic_ack)
        return {}

    def close(self) -> None:
        with suppress(Error):
            # Requeued messages go behind earlier requeues. To keep the order, also get those that
            # an earlier, longer pass requeued.
            deadline = time.monotonic() + self._connection.timeout
            while self._last_was_requeued and time.monotonic() < deadline and self._read_next():
                pass
            if self._publisher:
                self._replace_messages(self._publisher)
            self._requeue_messages()
        self._connection.close()

    def _acquire_lock(self, lock: str) -> None:
        """Serialise browsers, which hide messages from each other, if the user may lock."""
        deadline = time.monotonic() + self._connection.timeout
        classic = {"x-queue-type": "classic"}
        while time.monotonic() < deadline:
            with suppress(Locked):
                with suppress(Forbidden):
                    channel = self._connection.open_channel()
                    self._connection.send_request(
                        channel, "queue_declare", lock, exclusive=True, arguments=classic
                    )
                return
            time.sleep(0.05)
        raise Unavailable(f"another client is reading queue {self._queue!r}; try again shortly")

    def _read_next(self) -> Delivery | None:
        message = self._remaining_count != 0 and self._connection.call_and_wait(
            self._request_message, self._channel
        )
        if not message:
            self._remaining_count = 0
            return None
        method, properties, body = message
        self._remaining_count = (
            method.message_count if self._remaining_count is None else self._remaining_count - 1
        )
        self._last_was_requeued = method.redelivered
        tag = method.delivery_tag
        delivery = create_delivery(method, properties, body, tag)
        self._unsettled_tags.add(tag)
        if self._publisher and delivery.redeliveries >= _MAX_BROWSE_COUNT:
            copy = Copy(Record(body, note=delivery.note, native=delivery.native), self._username)
            copy.suspend_expiration()
            self._replacements[tag] = ("", self._queue, body, copy.encode_properties(keyed=False))
        return delivery

    def _request_message(self, reply: Reply) -> None:
        def on_message(_: Any, *message: Any) -> None:
            reply(message)

        self._reply = reply
        self._channel.basic_get(self._queue, on_message)

    def _replace_messages(self, publisher: Publisher) -> None:
        """Replace the messages that near the delivery limit with copies."""
        if tags := sorted(self._replacements.keys() & self._unsettled_tags):
            failures = publisher.publish_batch(
                [self._replacements[tag] for tag in tags], self._connection.timeout
            )
            copied = [tag for index, tag in enumerate(tags) if index not in failures]
            self._settle_tags(copied, self._channel.basic_ack)

    def _requeue_messages(self) -> None:
        tags = sorted(self._unsettled_tags)
        for start in range(0, len(tags), _REQUEUE_BATCH_SIZE):
            self._settle_tags(tags[start : start + _REQUEUE_BATCH_SIZE], self._channel.basic_nack)

    def _settle_tags(self, tags: list[int], method: Callable[[int], None]) -> None:
        """Ack or requeue `tags` with `method`, and wait until the queue has applied it."""
        tags = [tag for tag in tags if tag in self._unsettled_tags]
        self._unsettled_tags.difference_update(tags)

        def settle_each() -> None:
            for tag in tags if self._channel.is_open else ():
                method(tag)

        self._connection.post_task(settle_each)
        # A quorum queue counts each unacked `basic_get` as a consumer.
        deadline = time.monotonic() + _SETTLE_TIMEOUT
        while (
            self._count_consumers() > self._other_consumer_count + len(self._unsettled_tags)
            and time.monotonic() < deadline
        ):
            time.sleep(0.001)

    def _count_consumers(self) -> int:
        state = self._connection.send_request(
            self._channel, "queue_declare", self._queue, passive=True
        )
        return int(state.consumer_count)
