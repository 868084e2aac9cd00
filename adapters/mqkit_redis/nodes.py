"""Finds the server that has a key, and pools the connections to it.

Every `deadline` is a `time.monotonic` value, in seconds.
"""

from collections import defaultdict, deque
from contextlib import suppress
from time import monotonic
from typing import Any

import hiredis
from redis import Connection, exceptions
from redis.crc import key_slot

from mqkit.adapter import ConfigError
from mqkit_redis.settings import Address, Settings

_MAX_IDLE = 64


def get_remaining_time(deadline: float) -> float:
    """Return the seconds until `deadline`, and at least a millisecond."""
    # Zero would mean a non-blocking socket, or a WAIT with no timeout.
    return max(deadline - monotonic(), 0.001)


def write_command(connection: Any, command: tuple[Any, ...], deadline: float) -> None:
    """Write `command` to `connection` before `deadline`."""
    connection.update_current_socket_timeout(get_remaining_time(deadline))
    # `send_command` encodes each argument in Python, which halves the throughput of a batch.
    connection.send_packed_command([hiredis.pack_command(command)], check_health=False)


def read_reply(connection: Any, deadline: float) -> Any:
    """Read one reply from `connection` before `deadline`."""
    connection.update_current_socket_timeout(get_remaining_time(deadline))
    return connection.read_response()


def execute_command(connection: Connection, command: tuple[Any, ...], deadline: float) -> Any:
    """Write `command` and return its reply before `deadline`."""
    write_command(connection, command, deadline)
    return read_reply(connection, deadline)


def close_connection(connection: Any) -> None:
    """Close `connection`."""
    connection.disconnect()


class Nodes:
    """A connection pool and slot map. Thread-safe, because each state change is one atomic step."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cluster = settings.options.cluster
        self._service = settings.options.sentinel
        self._seeds = deque(settings.hosts)
        self._primary: Address | None = None
        """In a cluster, the node to try for a slot whose owner is not known."""
        self._slots: dict[int, Address] = {}
        self._idle: defaultdict[Address, deque[Connection]] = defaultdict(deque)
        self._closed = False

    def acquire_connection(self, key: bytes, deadline: float) -> Connection:
        """Return an open connection to the server that should have `key`."""
        owner = self._slots.get(key_slot(key)) if self._cluster else None
        if address := owner or self._primary:
            try:
                return self.acquire_connection_to(address, deadline)
            except exceptions.RedisError:
                self.invalidate_node(address)
                raise
        return self._discover_primary(deadline)

    def acquire_connection_to(self, address: Address, deadline: float) -> Connection:
        """Return a pooled or new connection to `address`."""
        idle = self._idle[address]
        with suppress(IndexError):
            while True:
                connection = idle.pop()
                # A write to a connection that the server has closed has an unknown outcome.
                with suppress(exceptions.ConnectionError):
                    if not connection.can_read():
                        return connection
                close_connection(connection)
        return self._open_connection(address, deadline)

    def release_connection(self, connection: Connection) -> None:
        """Return a usable `connection` to the pool."""
        idle = self._idle[connection.host, connection.port]
        if self._closed or len(idle) >= _MAX_IDLE:
            close_connection(connection)
        else:
            idle.append(connection)

    def record_slot_owner(self, slot: int, address: Address) -> None:
        """Record that the node at `address` owns `slot`."""
        self._slots[slot] = address
        if address not in self._seeds.copy():
            self._seeds.append(address)

    def invalidate_node(self, address: Address) -> None:
        """Discard the cached role, slots and idle connections of `address` after a failure."""
        self._primary = None
        self._slots = {
            slot: owner for slot, owner in self._slots.copy().items() if owner != address
        }
        if self._seeds[0] == address:
            self._seeds.rotate(-1)
        idle = self._idle[address]
        with suppress(IndexError):
            while True:
                close_connection(idle.pop())

    def close(self) -> None:
        """Close the idle connections, and the others when they are released."""
        self._closed = True
        for address in list(self._idle):
            self.invalidate_node(address)

    def _discover_primary(self, deadline: float) -> Connection:
        seeds = self._seeds.copy()
        while True:
            # Divide the time among the seeds, so that an unresponsive one cannot use all of it.
            seed_deadline = monotonic() + get_remaining_time(deadline) / len(seeds)
            seed = seeds.popleft()
            try:
                address = self._query_sentinel(seed, seed_deadline) if self._service else seed
                connection = self.acquire_connection_to(address, seed_deadline)
            except exceptions.RedisError:
                self.invalidate_node(seed)
                if not seeds:
                    raise
            else:
                self._primary = address
                return connection

    def _query_sentinel(self, sentinel: Address, deadline: float) -> Address:
        connection = self._settings.create_connection(sentinel, sentinel=True)
        try:
            server = _connect_and_handshake(connection, deadline)
            if server.get(b"mode", b"sentinel") != b"sentinel":
                raise ConfigError("with sentinel=NAME, the URL's hosts must be the sentinels")
            command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
            found = execute_command(connection, command, deadline)
        finally:
            close_connection(connection)
        if not found:
            raise ConfigError(f"the sentinels monitor no service {self._service!r}; check its name")
        return found[0].decode(), int(found[1])

    def _open_connection(self, address: Address, deadline: float) -> Connection:
        connection = self._settings.create_connection(address)
        try:
            server = _connect_and_handshake(connection, deadline)
            if server.get(b"mode") == b"sentinel":
                raise ConfigError(f"{self._settings.url} is a sentinel; add sentinel=NAME to it")
            if server.get(b"mode") == b"cluster" and not self._cluster:
                raise ConfigError(f"{self._settings.url} is a cluster; add cluster=true to it")
            if server.get(b"role", b"master") != b"master" and not self._cluster:
                raise exceptions.ReadOnlyError(f"{address[0]}:{address[1]} is a replica")
        except BaseException:
            close_connection(connection)
            raise
        return connection


def _connect_and_handshake(connection: Any, deadline: float) -> dict[bytes, Any]:
    """Connect, and return the server's HELLO reply. HELLO needs no permission."""
    connection.socket_timeout = connection.socket_connect_timeout = get_remaining_time(deadline)
    connection.connect()
    try:
        reply = execute_command(connection, ("HELLO", 2), deadline)
    except exceptions.ResponseError:
        # Some proxies lack HELLO. A replica then rejects the first write.
        reply = []
    return dict(zip(reply[::2], reply[1::2], strict=True))
