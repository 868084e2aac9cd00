"""One connection to the file, shared by all threads, one transaction at a time."""

import os
import random
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from time import monotonic, sleep
from weakref import WeakSet

from mqkit.adapter import ConfigError, Error, NotFound, Unavailable
from mqkit_sqlite import schema

_BUSY_CODES = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}
_CONFIG_ERROR_CODES = {
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}
_WAL_SIZE_LIMIT = 16 << 20


class Database:
    """Opens the file on first use, and translates SQLite's errors.

    Args:
        path: The database file.
        timeout: Default seconds to wait for a lock.
        synchronous: The `PRAGMA synchronous` value for durable writes.
    """

    def __init__(self, path: Path, timeout: float, synchronous: str) -> None:
        self.path = path
        self._timeout = timeout
        self._durable_synchronous = synchronous
        self._lock = threading.Lock()  # Protects the following fields.
        self._connection: Connection | None = None
        self._inode: int | None = None
        self._synchronous = ""
        self._pid = os.getpid()
        with _registry_lock:
            # A fork in C runs no hook. An inherited connection would make SQLite believe that this
            # process holds the file's locks, and the parent's close would then delete the WAL.
            for database in list(_databases):
                if database._pid != self._pid and not database._lock.locked():
                    database._close_connection()
            _databases.add(self)

    def begin_read(self, *, create: bool = False) -> AbstractContextManager[Connection]:
        """Begin a snapshot transaction, which neither waits for writers nor blocks them.

        A missing file or schema is created if `create`, and by default raises `NotFound`.
        """
        return self._run_transaction(None, create, self._timeout)

    def begin_write(
        self, *, durable: bool = True, create: bool = False, timeout: float | None = None
    ) -> AbstractContextManager[Connection]:
        """Begin a write transaction.

        Args:
            durable: Whether the commit must survive a power failure, which is the default. Every
                commit survives a process crash.
            create: Whether to create a missing file or schema, instead of raising `NotFound`.
            timeout: Seconds to wait for the lock. Defaults to the database's timeout.
        """
        synchronous = self._durable_synchronous if durable else "normal"
        return self._run_transaction(synchronous, create, timeout or self._timeout)

    def close(self) -> None:
        """Close the connection. A later transaction reopens it."""
        with self._lock:
            self._close_connection()

    @contextmanager
    def _run_transaction(
        self, synchronous: str | None, create: bool, timeout: float
    ) -> Iterator[Connection]:
        db = self._acquire_and_begin(synchronous, create, timeout)
        try:
            yield db
            db.execute("COMMIT")
        except sqlite3.Error as error:
            self._close_connection()
            raise self._translate_error(error, begun=True) from None
        except Error:
            db.rollback()
            raise
        except BaseException:
            self._close_connection()
            raise
        finally:
            self._lock.release()

    def _acquire_and_begin(
        self, synchronous: str | None, create: bool, timeout: float
    ) -> Connection:
        """Begin a transaction, and return with the lock acquired.

        SQLite's busy handler backs off exponentially, which lets one writer starve the others.
        """
        deadline = monotonic() + timeout
        while self._lock.acquire(timeout=max(deadline - monotonic(), 0)):
            with ExitStack() as unless_begun:
                unless_begun.callback(self._lock.release)
                try:
                    db = self._begin_transaction(synchronous, create)
                except sqlite3.Error as error:
                    if _get_primary_code(error) not in _BUSY_CODES:
                        self._close_connection()
                        raise self._translate_error(error, begun=False) from None
                else:
                    unless_begun.pop_all()
                    return db
            if monotonic() >= deadline:
                break
            sleep(random.uniform(0.0002, 0.003))
        raise Unavailable(
            f"{self.path} was locked for {timeout:.3g} s; look for a long transaction on it"
        )

    def _begin_transaction(self, synchronous: str | None, create: bool) -> Connection:
        if self._inode != _get_inode(self.path):  # A write to a deleted file would be lost.
            self._close_connection()
        db = self._connection or self._open_connection(create)
        if synchronous and synchronous != self._synchronous:
            db.execute(f"PRAGMA synchronous = {synchronous}")
            self._synchronous = synchronous
        try:
            db.execute("BEGIN IMMEDIATE" if synchronous else "BEGIN")
            if not synchronous:  # Take the snapshot now, while SQLITE_BUSY can be retried.
                db.execute("PRAGMA schema_version").fetchall()
        except BaseException:
            db.rollback()
            raise
        return db

    def _open_connection(self, create: bool) -> Connection:
        if not create and _get_inode(self.path) is None:
            raise NotFound(f"the file {self.path} does not exist")
        db = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        with ExitStack() as on_failure:
            on_failure.callback(db.close)
            db.execute(f"PRAGMA journal_size_limit = {_WAL_SIZE_LIMIT}").fetchall()
            db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync does not reach the disk.
            if schema.get_version(db) is None:
                if not create:
                    raise NotFound(f"nothing has been declared in {self.path}")
                schema.create_tables(db)
            if (found := schema.get_version(db)) != schema.VERSION:
                raise ConfigError(
                    f"{self.path} has mqkit's tables in format {found}, and this mqkit reads "
                    f"format {schema.VERSION}; upgrade mqkit"
                )
            on_failure.pop_all()
        self._connection, self._inode, self._synchronous = db, _get_inode(self.path), ""
        return db

    def _close_connection(self) -> None:
        db, self._connection = self._connection, None
        if db:
            with suppress(sqlite3.Error):
                db.close()

    def _translate_error(self, error: sqlite3.Error, *, begun: bool) -> Error:
        if _get_primary_code(error) in _CONFIG_ERROR_CODES:
            return ConfigError(
                f"cannot use {self.path}: {error}; it must be a SQLite database, or a new file, "
                "in a directory that exists and can be written to"
            )
        maybe_sent = begun and _get_primary_code(error) != sqlite3.SQLITE_FULL
        return Unavailable(f"cannot use {self.path}: {error}", maybe_sent=maybe_sent)


def _get_primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _get_inode(path: Path) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


# A child that inherits an open connection assumes that it holds its parent's file locks, even on
# connections that it opens later, and can lose commits. So all are closed before a fork.

_databases: WeakSet[Database] = WeakSet()
_registry_lock = threading.Lock()
_locked_for_fork: list[Database] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for database in list(_databases):
        # The holder of an inherited lock does not exist in this process.
        if database._lock.acquire(blocking=database._pid == os.getpid()):
            _locked_for_fork.append(database)
            database._close_connection()


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
