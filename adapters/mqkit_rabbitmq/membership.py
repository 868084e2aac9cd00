"""Balances the shards of an ordered inlet among its workers. The broker ensures exclusivity."""

import time
from collections.abc import Callable
from secrets import token_hex
from typing import Any

from mqkit.adapter import Inlet, NotFound, join, share_of
from mqkit_rabbitmq.connection import Connection
from mqkit_rabbitmq.errors import Forbidden
from mqkit_rabbitmq.topology import get_membership_exchange

_ACTIVE, _INACTIVE = b"v1 here ", b"v1 gone "
_HEARTBEAT_SECONDS = 1.0
_MEMBER_TIMEOUT = 4.0
_DISCOVERY_SECONDS = 0.1
"""How long a new worker collects announcements before it takes shards."""


class Membership:
    """Each worker announces itself to the others once a second, on a separate connection.

    A worker that receives no announcements, because of an alarm or a missing permission, consumes
    from every shard. The broker makes it a standby on those that have a consumer.
    """

    def __init__(self, connection: Connection, inlet: Inlet, on_change: Callable[[], None]) -> None:
        self.connection = connection
        self.share = range(0)
        """The shards that this worker should consume. Any thread may read it."""
        self._shards = inlet.channel.partitions
        self._exchange = get_membership_exchange(inlet)
        self._on_change = on_change
        self._name = token_hex(8)
        self._last_seen: dict[str, float] = {}
        self._has_discovered = False
        self._is_active = True
        self._channel = connection.open_channel()
        queue = join(self._exchange, self._name)
        classic = {"x-queue-type": "classic"}
        try:
            connection.send_request(
                self._channel, "queue_declare", queue, exclusive=True, arguments=classic
            )
            connection.send_request(self._channel, "queue_bind", queue, self._exchange)
            connection.send_request(
                self._channel, "basic_consume", queue, self._on_announcement, auto_ack=True
            )
        except Forbidden, NotFound:
            self._has_discovered = True
            connection.post_task(self._assign_shards)
        else:
            connection.post_task(self._join_group)

    def set_active(self, is_active: bool) -> None:
        """Set whether this worker takes shards. An inactive one keeps them until another joins."""

        def announce_state() -> None:
            if is_active != self._is_active:
                self._is_active = is_active
                self._publish_state()
                self._assign_shards()

        self.connection.post_task(announce_state)

    def close(self) -> None:
        self.set_active(False)
        self.connection.close()

    def _join_group(self) -> None:
        self._publish_state()
        self.connection.loop.call_later(_DISCOVERY_SECONDS, self._send_heartbeat)

    def _send_heartbeat(self) -> None:
        self._has_discovered = True
        self._publish_state()
        cutoff = time.monotonic() - _MEMBER_TIMEOUT
        self._last_seen = {name: at for name, at in self._last_seen.items() if at > cutoff}
        self._assign_shards()
        self.connection.loop.call_later(_HEARTBEAT_SECONDS, self._send_heartbeat)

    def _publish_state(self) -> None:
        state = _ACTIVE if self._is_active else _INACTIVE
        if self._channel.is_open and self.connection.unblocked.is_set():
            self._channel.basic_publish(self._exchange, "", state + self._name.encode())

    def _on_announcement(self, _channel: Any, _method: Any, _properties: Any, body: bytes) -> None:
        state, name = body[: len(_ACTIVE)], body[len(_ACTIVE) :].decode(errors="replace")
        if state == _INACTIVE:
            self._last_seen.pop(name, None)
        elif state == _ACTIVE and name != self._name:
            if name not in self._last_seen:
                self._publish_state()
            self._last_seen[name] = time.monotonic()
        self._assign_shards()

    def _assign_shards(self) -> None:
        if self._is_active:
            share = share_of(self._name, {self._name, *self._last_seen}, self._shards)
        else:
            # Releasing shards that no worker takes would only raise their delivery counts.
            share = range(0) if self._last_seen or not self._channel.is_open else self.share
        if self._has_discovered and share != self.share:
            self.share = share
            self._on_change()
