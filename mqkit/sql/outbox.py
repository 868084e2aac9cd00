"""The outbox, which adds messages inside the caller's transaction."""

import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Unpack, overload

from sqlalchemy import Connection, MetaData, insert
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, scoped_session

from mqkit.destinations import Destination, as_destination
from mqkit.errors import ConfigError
from mqkit.integration import Observers
from mqkit.observer import Observer
from mqkit.options import SendOptions
from mqkit.outgoing import Encoded, Encoder, Outgoing
from mqkit.sql import rows
from mqkit.sql.dialects import get_dialect
from mqkit.sql.tables import define_outbox_table

_SyncSession = Session | scoped_session[Any] | Connection
_AsyncSession = AsyncSession | async_scoped_session[Any] | AsyncConnection


class _CachedDestination(NamedTuple):
    destination: Destination[Any]
    encoder: Encoder[Any]
    options: str


class Outbox:
    """Stores messages in your database until a `Relay` sends them. It needs no broker.

    One outbox serves any number of threads, sessions and destinations. Database errors propagate
    as SQLAlchemy raises them, because they abort the caller's transaction.
    """

    def __init__(self, *, schema: str | None = None, observers: Sequence[Observer] = ()) -> None:
        """Create an outbox.

        Args:
            schema: The schema of the outbox table. Defaults to the connection's.
            observers: Add their headers, such as a trace context, when a message is added.
                Empty by default.
        """
        self._table = define_outbox_table(MetaData(schema))
        self._insert = insert(self._table).inline()
        self._observers = Observers(observers) if observers else None
        self._destinations: dict[str, _CachedDestination] = {}

    @overload
    def add[T](
        self,
        session: _SyncSession,
        destination: Destination[T] | str,
        payload: T,
        **options: Unpack[SendOptions],
    ) -> str: ...
    @overload
    def add[T](
        self,
        session: _AsyncSession,
        destination: Destination[T] | str,
        payload: T,
        **options: Unpack[SendOptions],
    ) -> Coroutine[Any, Any, str]: ...
    def add[T](
        self,
        session: _SyncSession | _AsyncSession,
        destination: Destination[T] | str,
        payload: T,
        **options: Unpack[SendOptions],
    ) -> Any:
        """Add `payload`, to be sent to `destination` if the transaction commits, and return its id.

        `session` is a session or a connection; if it is async, await the result. `options` are
        those of `Producer.send`.
        """
        item = Outgoing(payload, **options)
        return _run_in_session(session, lambda s: self._insert_rows(s, destination, [item])[0])

    @overload
    def add_batch[T](
        self,
        session: _SyncSession,
        destination: Destination[T] | str,
        payloads: Iterable[T | Outgoing[T]],
    ) -> list[str]: ...
    @overload
    def add_batch[T](
        self,
        session: _AsyncSession,
        destination: Destination[T] | str,
        payloads: Iterable[T | Outgoing[T]],
    ) -> Coroutine[Any, Any, list[str]]: ...
    def add_batch[T](
        self,
        session: _SyncSession | _AsyncSession,
        destination: Destination[T] | str,
        payloads: Iterable[T | Outgoing[T]],
    ) -> Any:
        """Like `add`, for many `payloads` or `Outgoing`s. Returns their ids in order.

        If one cannot be encoded, none is added.
        """
        if isinstance(payloads, str | bytes | Mapping) or not isinstance(payloads, Iterable):
            raise ConfigError("add_batch takes an iterable of payloads; for one payload, use add")
        return _run_in_session(session, lambda s: self._insert_rows(s, destination, payloads))

    def _insert_rows(
        self, session: _SyncSession, destination: Destination[Any] | str, items: Iterable[Any]
    ) -> list[str]:
        cached, now = self._get_cached_destination(as_destination(destination)), time.time()
        if not (messages := [self._encode_item(cached, item, now) for item in items]):
            return []
        name, connection = cached.destination.name, self._get_connection(session)
        dialect = get_dialect(connection)
        if cached.destination.ordered:
            # Row ids are assigned at insert. Locking each key makes them follow commit order.
            dialect.acquire_locks(connection, {f"key {name} {m.record.key}" for m in messages})
        shared = {"version": rows.VERSION, "destination": name, "options": cached.options}
        connection.execute(
            self._insert,
            [
                {**shared, "fields": rows.dump_fields(m, now), "body": m.record.body}
                for m in messages
            ],
        )
        return [message.id for message in messages]

    def _get_connection(self, session: _SyncSession) -> Connection:
        if isinstance(session, Connection):
            connection = session
        else:
            connection = session.connection(bind_arguments={"clause": self._insert})
        if not connection.in_transaction():
            connection.begin()
        get_dialect(connection).begin_transaction(connection)
        return connection

    def _get_cached_destination(self, destination: Destination[Any]) -> _CachedDestination:
        cached = self._destinations.get(destination.name)
        if cached is None or cached.destination != destination:
            cached = _CachedDestination(
                destination, Encoder(destination), rows.dump_options(destination)
            )
            self._destinations[destination.name] = cached
        return cached

    def _encode_item(self, cached: _CachedDestination, item: Any, now: float) -> Encoded:
        payload, options = (item.payload, item.options) if type(item) is Outgoing else (item, {})
        if self._observers and (added := self._observers.sending(cached.destination.name)):
            headers = options.get("headers") or {}
            if isinstance(headers, Mapping):  # Otherwise the encoder refuses it.
                options = {**options, "headers": {**added, **headers}}
        return cached.encoder.encode_message(payload, options, now)


def _run_in_session(
    session: _SyncSession | _AsyncSession, write: Callable[[_SyncSession], Any]
) -> Any:
    if isinstance(session, async_scoped_session):
        session = session()
    if isinstance(session, AsyncSession | AsyncConnection):
        return session.run_sync(write)
    if not isinstance(session, Session | scoped_session | Connection):
        raise ConfigError(
            "the outbox writes in your transaction, so it takes a Session or a Connection first, "
            f"not {type(session).__name__}"
        )
    return write(session)
