"""Publishing with pipelined confirms, on a dedicated connection."""

import re
import threading
import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from pika import BasicProperties
from pika.channel import Channel as AMQPChannel
from pika.spec import Basic

from mqkit.adapter import Error, Failures, MessageTooLarge, NotFound, QueueFull, Unavailable
from mqkit_rabbitmq.connection import Connection, Reply, SharedConnection
from mqkit_rabbitmq.errors import Conflict

Publication = tuple[str, str, bytes, BasicProperties]
"""Exchange, routing key, body and properties."""

_SIZE_LIMIT = re.compile(r"larger than (?:configured )?max size (\d+)")


class _Batch:
    def __init__(self, publications: Sequence[Publication]) -> None:
        self.publications = publications
        self.unconfirmed = set(range(len(publications)))
        self.failures: Failures = {}
        self.reply: Reply


class _ConfirmChannel:
    """An AMQP channel in confirm mode. Only the connection's thread uses its state."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self.channel = connection.open_channel(timeout)
        self._pending: dict[int, tuple[_Batch, int]] = {}
        self._last_sent = self._last_confirmed = self._last_returned = 0
        connection.post_task(self._enable_confirms)

    def is_open_on(self, connection: Connection) -> bool:
        return self._connection is connection and self.channel.is_open

    def publish_batch(self, batch: _Batch, reply: Reply) -> None:
        batch.reply = reply
        publish = self.channel.basic_publish
        for exchange, key, body, properties in batch.publications:
            publish(exchange, key, body, properties, True)
        entries = [(batch, index) for index in range(len(batch.publications))]
        self._pending.update(zip(count(self._last_sent + 1), entries))
        self._last_sent += len(entries)

    def _enable_confirms(self) -> None:
        self.channel.confirm_delivery(self._on_confirm)
        self.channel.add_on_return_callback(self._on_return)

    def _on_confirm(self, frame: Any) -> None:
        method = frame.method
        first = last = method.delivery_tag
        if method.multiple:
            first, self._last_confirmed = self._last_confirmed + 1, last
        elif last == self._last_confirmed + 1:
            self._last_confirmed = last
        refused = isinstance(method, Basic.Nack)
        for number in range(first, last + 1):
            if entry := self._pending.pop(number, None):
                batch, index = entry
                if refused:
                    batch.failures[index] = _create_nack_error(batch.publications[index])
                batch.unconfirmed.discard(index)
                if not batch.unconfirmed:
                    batch.reply(None)

    def _on_return(self, _: AMQPChannel, method: Any, __: object, body: bytes) -> None:
        # A return has no sequence number, but returns arrive in order, each before its confirm.
        key = method.routing_key
        keys = (key, key.encode()) if isinstance(key, str) else (key,)
        for number in range(
            max(self._last_returned, self._last_confirmed) + 1, self._last_sent + 1
        ):
            if entry := self._pending.get(number):
                batch, index = entry
                exchange, sent_key, sent_body, _properties = batch.publications[index]
                if exchange == method.exchange and sent_key in keys and sent_body == body:
                    batch.failures[index] = _create_unroutable_error(exchange, key)
                    self._last_returned = number
                    return


class Publisher:
    """Thread-safe. An alarm blocks each connection that publishes, so no other one does."""

    def __init__(self, connection: SharedConnection) -> None:
        self._connection = connection
        self._confirm_channels: dict[str, _ConfirmChannel] = {}
        self._opening = threading.Lock()

    def publish_batch(self, publications: Sequence[Publication], timeout: float) -> Failures:
        """Publish, and wait up to `timeout` seconds for the confirms. Returns errors by index."""
        deadline = time.monotonic() + timeout
        connection = self._connection.get_connection(timeout)
        if not connection.unblocked.is_set() and not connection.unblocked.wait(
            deadline - time.monotonic()
        ):
            raise Unavailable(_describe_alarm(connection))
        connection.raise_if_failed()
        confirm_channel = self._get_confirm_channel(connection, publications[0][0], deadline)
        batch = _Batch(publications)
        try:
            connection.call_and_wait(
                lambda reply: confirm_channel.publish_batch(batch, reply),
                confirm_channel.channel,
                deadline - time.monotonic(),
            )
        except Error as error:
            # Copy in this order, or a nack that arrives in between would be in neither copy.
            unconfirmed, failures = batch.unconfirmed.copy(), batch.failures.copy()
            return {
                n: _get_unconfirmed_error(connection, error, publications[n]) for n in unconfirmed
            } | failures
        return batch.failures

    def close(self) -> None:
        self._connection.close()

    def _get_confirm_channel(
        self, connection: Connection, exchange: str, deadline: float
    ) -> _ConfirmChannel:
        # Publishing to a missing or forbidden exchange closes the channel, so each has its own.
        if (confirm_channel := self._confirm_channels.get(exchange)) and confirm_channel.is_open_on(
            connection
        ):
            return confirm_channel
        opened = _ConfirmChannel(connection, deadline - time.monotonic())
        with self._opening:
            if (
                confirm_channel := self._confirm_channels.get(exchange)
            ) and confirm_channel.is_open_on(connection):
                connection.close_channel(opened.channel)
                return confirm_channel
            self._confirm_channels[exchange] = opened
            return opened


def _get_unconfirmed_error(connection: Connection, error: Error, publication: Publication) -> Error:
    """Return the error of an unconfirmed `publication`, after the wait failed with `error`."""
    # The reply code is that of any failed precondition. Only the text has the limit.
    limit = _SIZE_LIMIT.search(str(error)) if isinstance(error, Conflict) else None
    if limit and len(publication[2]) > int(limit[1]):
        return MessageTooLarge(f"{error}; add max_message_size={limit[1]} to the URL")
    if connection.failure or isinstance(error, Unavailable | Conflict):
        return Unavailable(
            str(error) if connection.unblocked.is_set() else _describe_alarm(connection),
            maybe_sent=True,
        )
    return error


def _describe_alarm(connection: Connection) -> str:
    return f"{connection.url} has a memory or disk alarm, and accepts no messages until it clears"


def _create_nack_error(publication: Publication) -> Error:
    exchange, key, *_ = publication
    if not exchange:
        return QueueFull(f"queue {key!r} refused the message; it is at its length limit")
    return Unavailable(
        f"a queue bound to {exchange!r} refused the message, and others may have stored it; "
        "check their length limits",
        maybe_sent=True,
    )


def _create_unroutable_error(exchange: str, key: str) -> NotFound:
    if not exchange:
        return NotFound(f"queue {key!r} does not exist; declare it first")
    return NotFound(
        f"exchange {exchange!r} has no queue bound for routing key {key!r}; declare a group first"
    )
