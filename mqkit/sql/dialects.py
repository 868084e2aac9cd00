"""The statements and locks that differ between PostgreSQL and SQLite."""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from hashlib import sha256
from typing import Any

from sqlalchemy import (
    ARRAY,
    JSON,
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Engine,
    Select,
    Table,
    Text,
    any_,
    bindparam,
    cast,
    func,
    select,
    text,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.types import TypeEngine

from mqkit.errors import ConfigError, Unavailable
from mqkit.integration import start_thread

_AUTOCOMMIT_MESSAGE = "mqkit.sql needs transactions, and this connection is in autocommit mode"


class Dialect(ABC):
    @abstractmethod
    def build_insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """Return an INSERT that supports `ON CONFLICT`."""

    @abstractmethod
    def select_json_items(self, name: str, item_type: TypeEngine[Any]) -> Select[Any]:
        """Return a SELECT of the items of the JSON array in the bind parameter `name`."""

    def build_in_filter(self, column: Column[Any], name: str) -> ColumnElement[bool]:
        """Return a condition that `column` is in the JSON array in the bind parameter `name`."""
        return column.in_(self.select_json_items(name, column.type))

    @abstractmethod
    def set_isolation_level(self, connection: Connection, level: str = "READ COMMITTED") -> None:
        """Override the engine's isolation level for one of mqkit's own transactions."""

    @abstractmethod
    def begin_transaction(self, connection: Connection) -> None:
        """Ensure that later writes are in a transaction. Raises in autocommit mode."""

    @abstractmethod
    def check_transaction(self, connection: Connection) -> None:
        """Raise if a suppressed error has aborted the transaction, so it cannot commit."""

    @abstractmethod
    def acquire_locks(self, connection: Connection, names: Iterable[str]) -> None:
        """Lock `names` until the transaction ends, waiting for their current holders."""

    @abstractmethod
    def try_relay_lock(
        self, connection: Connection, name: str, lease: float
    ) -> AbstractContextManager[bool]:
        """Yield whether the lock `name` was acquired, and commit at the end of the block.

        The lock is released if the process dies or, on PostgreSQL, is idle for `lease` seconds.
        """

    @abstractmethod
    def keep_relay_lock(self, connection: Connection, lease: float) -> AbstractContextManager[None]:
        """Keep the relay lock while the block waits for the broker. `lease` is in seconds."""


class PostgreSQL(Dialect):
    _ACQUIRE_LOCKS = text(
        "SELECT count(pg_advisory_xact_lock(id)) FROM unnest(:ids) AS id"
    ).bindparams(bindparam("ids", type_=ARRAY(BigInteger)))
    # The statistics of a queue table are always stale, so force the planner to use the index.
    _TRY_RELAY_LOCK = text(
        """SELECT pg_try_advisory_xact_lock(:id),
            set_config('idle_in_transaction_session_timeout', :lease, true),
            set_config('enable_seqscan', 'off', true),
            set_config('enable_sort', 'off', true),
            set_config('jit', 'off', true)"""
    )

    def build_insert(self, table: Table) -> postgresql.Insert:
        return postgresql.insert(table)

    def select_json_items(self, name: str, item_type: TypeEngine[Any]) -> Select[Any]:
        # msgspec encodes JSON several times faster than the drivers encode an array.
        array = cast(bindparam(name, type_=Text), JSON)
        return select(
            cast(func.json_array_elements_text(array).table_valued("value").c.value, item_type)
        )

    def build_in_filter(self, column: Column[Any], name: str) -> ColumnElement[bool]:
        # `= ANY` scans the index once, whereas IN descends it for each item.
        return column == any_(
            func.array(self.select_json_items(name, column.type).scalar_subquery())
        )

    def set_isolation_level(self, connection: Connection, level: str = "READ COMMITTED") -> None:
        connection.execution_options(isolation_level=level)

    def begin_transaction(self, connection: Connection) -> None:
        _refuse_autocommit(connection)

    def check_transaction(self, connection: Connection) -> None:
        connection.exec_driver_sql("SELECT 1")

    def acquire_locks(self, connection: Connection, names: Iterable[str]) -> None:
        connection.execute(self._ACQUIRE_LOCKS, {"ids": sorted(map(_compute_lock_id, names))})

    @contextmanager
    def try_relay_lock(self, connection: Connection, name: str, lease: float) -> Iterator[bool]:
        parameters = {"id": _compute_lock_id(name), "lease": str(round(lease * 1000))}
        yield bool(connection.scalar(self._TRY_RELAY_LOCK, parameters))
        connection.commit()

    @contextmanager
    def keep_relay_lock(self, connection: Connection, lease: float) -> Iterator[None]:
        # The server ends a transaction that is idle for `lease` seconds, so send heartbeats.
        finished = threading.Event()

        def send_heartbeats() -> None:
            with suppress(SQLAlchemyError):  # The relay's next statement reports the error.
                while not finished.wait(lease / 3):
                    self.check_transaction(connection)

        thread = start_thread("relay-lease", send_heartbeats)
        try:
            yield
        finally:
            finished.set()
            thread.join()


class SQLite(Dialect):
    """SQLite allows one writer at a time, so transactions need no other lock."""

    def build_insert(self, table: Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def select_json_items(self, name: str, item_type: TypeEngine[Any]) -> Select[Any]:
        # Without a WHERE, SQLite parses a following ON CONFLICT as the ON of a join.
        return select(func.json_each(bindparam(name)).table_valued("value").c.value).where(true())

    def set_isolation_level(self, connection: Connection, level: str = "READ COMMITTED") -> None:
        pass

    def begin_transaction(self, connection: Connection) -> None:
        _refuse_autocommit(connection)
        driver: Any = connection.connection.driver_connection
        if not driver.in_transaction:  # By default the driver begins only at the first write.
            if driver.isolation_level is None:
                raise ConfigError(_AUTOCOMMIT_MESSAGE)
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def check_transaction(self, connection: Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if not driver.in_transaction:
            raise Unavailable("SQLite ended the transaction early, after an error")

    def acquire_locks(self, connection: Connection, names: Iterable[str]) -> None:
        pass

    @contextmanager
    def try_relay_lock(self, connection: Connection, name: str, lease: float) -> Iterator[bool]:
        # Lock a separate, empty file, since the application and a broker need the database's lock.
        path = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
        if not path:
            raise ConfigError("a relay needs a SQLite database in a file, not in memory")
        with closing(sqlite3.connect(f"{path}-relay", timeout=0, isolation_level=None)) as lock:
            yield _try_lock_file(lock)
            connection.commit()

    @contextmanager
    def keep_relay_lock(self, connection: Connection, lease: float) -> Iterator[None]:
        connection.commit()  # Even a read transaction can block writers.
        yield


_DIALECTS = {"postgresql": PostgreSQL(), "sqlite": SQLite()}


def get_dialect(database: Engine | AsyncEngine | Connection) -> Dialect:
    if (dialect := _DIALECTS.get(database.dialect.name)) is None:
        raise ConfigError(f"mqkit.sql runs on PostgreSQL and SQLite, not {database.dialect.name}")
    return dialect


def _refuse_autocommit(connection: Connection) -> None:
    if getattr(connection.connection.dbapi_connection, "autocommit", None) is True:
        raise ConfigError(_AUTOCOMMIT_MESSAGE)


def _compute_lock_id(name: str) -> int:
    return int.from_bytes(sha256(f"mqkit {name}".encode()).digest()[:8], signed=True)


def _try_lock_file(file: sqlite3.Connection) -> bool:
    try:
        file.execute("PRAGMA journal_mode = OFF")
        file.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
