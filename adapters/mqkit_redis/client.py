"""Runs one command at most once, within a deadline.

Only redis-py's connections are used. Its clients retry commands, have no deadline per call, and do
not distinguish a command that was never written from one whose reply was lost.
"""

from collections.abc import Sequence
from math import ceil
from threading import Event
from time import monotonic
from typing import Any

from redis import Connection, exceptions

from mqkit.adapter import Unavailable
from mqkit_redis.errors import translate_error
from mqkit_redis.nodes import (
    Nodes,
    close_connection,
    execute_command,
    get_remaining_time,
    read_reply,
    write_command,
)
from mqkit_redis.scripts import Script
from mqkit_redis.settings import Settings

_MAX_REDIRECTS = 5
_WAKE_CHECK_INTERVAL = 0.05
_STALE_ROUTE_ERRORS = (exceptions.ReadOnlyError, exceptions.ClusterDownError)


def to_milliseconds(seconds: float) -> int:
    """Convert `seconds` to milliseconds, rounding up."""
    return ceil(seconds * 1000)


class ReadInterrupted(Exception):
    """The wait for a blocking command's reply was interrupted. It may still have taken effect."""


class Client:
    """A thread-safe client whose calls take at most `timeout` seconds by default."""

    def __init__(self, settings: Settings, timeout: float) -> None:
        self.timeout = timeout
        self._url = settings.url
        self._replicas = settings.options.replicas
        self._nodes = Nodes(settings)

    def run_script(
        self,
        script: Script,
        keys: Sequence[bytes],
        args: Sequence[Any] = (),
        timeout: float | None = None,
        *,
        durable: bool = False,
    ) -> Any:
        """Run `script` with `keys` and `args`. `timeout` and `durable` are as for `run_command`."""
        command = ("EVALSHA", script.sha, len(keys), *keys, *args)
        return self.run_command(keys[0], command, timeout, script=script, durable=durable)

    def run_command(
        self,
        key: bytes,
        command: tuple[Any, ...],
        timeout: float | None = None,
        *,
        script: Script | None = None,
        durable: bool = False,
        wake_event: Event | None = None,
    ) -> Any:
        """Send a command and return the reply. Raises only mqkit's errors and `ReadInterrupted`.

        Args:
            key: Selects the server in a cluster.
            command: The command and its arguments.
            timeout: Seconds for the whole call. Defaults to the client's timeout.
            script: For EVALSHA, the script to send if the server has not cached it.
            durable: Whether to wait for the URL's `replicas`. Defaults to False.
            wake_event: If given, setting it raises `ReadInterrupted`.
        """
        deadline = monotonic() + (self.timeout if timeout is None else timeout)
        connection = None
        redirects = 0
        try:
            connection = self._nodes.acquire_connection(key, deadline)
            asking = False
            while True:
                try:
                    if asking:
                        execute_command(connection, ("ASKING",), deadline)
                    write_command(connection, command, deadline)
                    if wake_event:
                        _await_reply(connection, wake_event, deadline)
                    reply = read_reply(connection, deadline)
                    break
                # Only these two errors are retried, because both guarantee that nothing ran.
                except exceptions.NoScriptError:
                    assert script
                    command = ("EVAL", script.source, *command[2:])
                except exceptions.AskError as redirect:
                    if (redirects := redirects + 1) > _MAX_REDIRECTS:
                        raise exceptions.TryAgainError("the cluster is moving a slot") from None
                    address = (redirect.host or connection.host, redirect.port)
                    asking = not isinstance(redirect, exceptions.MovedError)
                    self._nodes.release_connection(connection)
                    connection = None
                    connection = self._nodes.acquire_connection_to(address, deadline)
                    if not asking:
                        self._nodes.record_slot_owner(redirect.slot_id, address)
            if durable and self._replicas:
                self._await_replicas(connection, deadline)
        except (exceptions.RedisError, OSError) as error:
            failure = translate_error(error, self._url, written=connection is not None)
            if connection:
                self._release_after_error(connection, error)
        except BaseException:
            if connection:
                close_connection(connection)
            raise
        else:
            self._nodes.release_connection(connection)
            return reply
        raise failure

    def close(self) -> None:
        """Close the connections."""
        self._nodes.close()

    def _release_after_error(self, connection: Connection, error: Exception) -> None:
        if isinstance(error, exceptions.ResponseError) and not isinstance(
            error, _STALE_ROUTE_ERRORS
        ):
            self._nodes.release_connection(connection)
        else:
            close_connection(connection)
            self._nodes.invalidate_node((connection.host, connection.port))

    def _await_replicas(self, connection: Connection, deadline: float) -> None:
        command = ("WAIT", self._replicas, to_milliseconds(get_remaining_time(deadline) * 0.8))
        try:
            replica_count = execute_command(connection, command, deadline)
            reason = f"only {replica_count} of {self._replicas} replicas confirmed it"
        except exceptions.ResponseError as error:
            replica_count, reason = 0, f"WAIT failed: {self._url.redact(str(error))}"
        if replica_count < self._replicas:
            self._nodes.invalidate_node((connection.host, connection.port))
            raise Unavailable(f"{self._url} accepted the write, but {reason}", maybe_sent=True)


def _await_reply(connection: Connection, wake_event: Event, deadline: float) -> None:
    while not connection.can_read(_WAKE_CHECK_INTERVAL) and monotonic() < deadline:
        if wake_event.is_set():
            raise ReadInterrupted
