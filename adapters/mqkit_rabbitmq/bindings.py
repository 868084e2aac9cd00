"""Detects a binding that an earlier `address` of a topic left on a group's queue.

AMQP cannot list bindings, so they are recorded in a queue that holds one JSON message. Holding
that message unacked is also the lock on the record.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from pika.channel import Channel as AMQPChannel
from pika.spec import Basic

from mqkit.adapter import DefinitionMismatch, Error, Inlet, NotFound, Record, Unavailable
from mqkit_rabbitmq import topology
from mqkit_rabbitmq.connection import Connection
from mqkit_rabbitmq.publisher import Publisher
from mqkit_rabbitmq.wire import encode_properties

type Route = tuple[str, str]
"""An exchange and a binding key."""

_POLL_SECONDS = 0.02


class _BindingRecord(msgspec.Struct):
    v: Literal[1]
    bindings: list[Route]


def check_bindings(
    connection: Connection, publisher: Publisher, inlet: Inlet, *, is_new: bool
) -> None:
    """Refuse an address that omits a recorded binding, and record the address's bindings.

    The binding is not removed, because a process that still has the previous definition would
    remove the new bindings in turn, and messages would be lost without an error.

    Args:
        connection: The connection on which to read the record.
        publisher: Writes the record.
        inlet: A topic's group, whose queue mqkit creates.
        is_new: Whether the group's queue did not exist, which makes any record obsolete.

    Raises:
        DefinitionMismatch: A recorded binding delivers messages that the address excludes.
    """
    queue, routes = topology.get_bindings_queue(inlet), topology.get_address_routes(inlet.channel)
    channel = connection.open_channel()
    try:
        with suppress(NotFound):  # The group was deleted meanwhile.
            last_tag, recorded = _read_record(connection, channel, queue)
            if is_new:
                recorded = set()
            if stale := sorted(r for r in recorded if not _is_covered(r, routes)):
                raise _create_stale_binding_error(inlet, stale)
            if is_new or last_tag != 1 or not recorded.issuperset(routes):
                is_written = _write_record(
                    publisher, queue, recorded.union(routes), connection.timeout
                )
                if is_written and last_tag:
                    connection.post_task(
                        lambda: channel.basic_ack(last_tag, True) if channel.is_open else None
                    )
                    connection.send_request(
                        channel, "queue_declare", queue, passive=True
                    )  # Flushes the ack.
    finally:
        connection.close_channel(channel)  # Requeues the record, unless it was replaced.


def _read_record(
    connection: Connection, channel: AMQPChannel, queue: str
) -> tuple[int, set[Route]]:
    """Get the record, and any duplicates. Returns the last delivery tag, or 0, and the routes."""
    last_tag, routes = 0, set[Route]()
    deadline = time.monotonic() + connection.timeout
    replies: list[Any] = []
    connection.post_task(
        lambda: channel.add_callback(lambda _: replies.pop()(None), [Basic.GetEmpty], False)
    )

    def request_message(reply: Any) -> None:
        replies[:] = [reply]
        channel.basic_get(queue, lambda _, method, __, body: reply((method.delivery_tag, body)))

    while True:
        state = connection.send_request(channel, "queue_declare", queue, passive=True)
        if state.message_count and (message := connection.call_and_wait(request_message, channel)):
            last_tag, body = message
            with suppress(msgspec.DecodeError):
                routes.update(msgspec.json.decode(body, type=_BindingRecord).bindings)
        # A quorum queue counts each unacked `basic_get` as a consumer.
        elif last_tag or not (state.message_count or state.consumer_count):
            return last_tag, routes
        elif time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        else:
            raise Unavailable(f"another client is reading queue {queue!r}; try again shortly")


def _write_record(publisher: Publisher, queue: str, routes: set[Route], timeout: float) -> bool:
    record = Record(msgspec.json.encode(_BindingRecord(1, sorted(routes))))
    publication = ("", queue, record.body, encode_properties(record, keyed=False))
    # An alarm must not keep a consumer from starting. The next `declare` writes the record.
    with suppress(Error):
        return not publisher.publish_batch([publication], timeout)
    return False


def _is_covered(route: Route, routes: Iterable[Route]) -> bool:
    exchange, key = route
    return any(
        other == exchange and _includes_pattern(pattern.split("."), key.split("."))
        for other, pattern in routes
    )


def _includes_pattern(pattern: Sequence[str], words: Sequence[str]) -> bool:
    """Return whether the topic pattern matches every routing key that `words` matches."""
    matched_lengths = {0}
    for part in pattern:
        if part == "#" and matched_lengths:
            matched_lengths = set(range(min(matched_lengths), len(words) + 1))
        else:
            matched_lengths = {
                index + 1
                for index in matched_lengths
                if index < len(words) and words[index] != "#" and part in ("*", words[index])
            }
    return len(words) in matched_lengths


def _create_stale_binding_error(inlet: Inlet, stale: list[Route]) -> Error:
    bindings = ", ".join(f"{exchange!r} with key {key!r}" for exchange, key in stale)
    return DefinitionMismatch(
        f"queue {inlet.name!r} exists as a group that is bound to {bindings}, which "
        f"address={inlet.channel.address!r} excludes; keep the previous address, use a new group "
        f"name, or remove those bindings and delete queue {topology.get_bindings_queue(inlet)!r}"
    )
