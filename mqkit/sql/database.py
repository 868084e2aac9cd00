"""A database on which mqkit runs its own transactions, and whose errors become `mqkit.Error`s."""

import math
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import sqlalchemy
from sqlalchemy import Connection, Engine, create_engine
from sqlalchemy.exc import ProgrammingError, SQLAlchemyError
lazy from psycopg.pq import Conninfo

from mqkit.errors import ConfigError, Error, NotFound, Unavailable
from mqkit.integration import parse_url
from mqkit.sql.dialects import get_dialect
from mqkit.url import URL

_ERRORS_BY_CODE: dict[object, type[Error]] = {
    "42P01": NotFound,  # undefined_table
    "28000": ConfigError,  # invalid_authorization_specification
    "28P01": ConfigError,  # invalid_password
    "3D000": ConfigError,  # invalid_catalog_name
    "22023": ConfigError,  # invalid_parameter_value
    # mqkit's statements are fixed, so the generic code means that a table or column is missing.
    sqlite3.SQLITE_ERROR: NotFound,
    sqlite3.SQLITE_CANTOPEN: ConfigError,
    sqlite3.SQLITE_NOTADB: ConfigError,
    sqlite3.SQLITE_READONLY: ConfigError,
}
# libpq exposes no SQLSTATE or other code for a failed connection attempt, only its message.
_PERMANENT_CONNECT_ERROR = re.compile(
    "authentication failed|no password supplied|pg_hba|certificate|does not exist|"
    r"does not support SSL|invalid \w+ value"
)


class Database:
    def __init__(self, engine: Engine, url: URL | None = None) -> None:
        """Wrap `engine`. If it was created from `url`, `close` disposes of it."""
        self.dialect = get_dialect(engine)
        self._engine = engine
        self._url = url

    @classmethod
    def from_argument(cls, database: Engine | str) -> Self:
        """Wrap the `database` argument of `Relay` or `Unsent`."""
        if isinstance(database, Engine):
            return cls(database)
        if not isinstance(database, str):
            raise ConfigError(
                f"the database must be a URL or a sync Engine, not {type(database).__name__}; "
                "in an async app, give the URL"
            )
        return cls.from_url(*parse_url(database), {})

    @classmethod
    def from_url(cls, url: URL, timeout: float, client_options: Mapping[str, Any]) -> Self:
        """Use psycopg or sqlite3, whichever driver `url` names. `timeout` is in seconds."""
        match url.scheme.partition("+")[0]:
            case "postgresql":
                return cls(_create_postgresql_engine(url, timeout, client_options), url)
            case "sqlite":
                return cls(_create_sqlite_engine(url, timeout), url)
        raise ConfigError(f"mqkit.sql runs on postgresql:// and sqlite://, not {url.scheme}://")

    @contextmanager
    def open_connection(self, isolation_level: str = "READ COMMITTED") -> Iterator[Connection]:
        """Yield a connection, and roll back whatever the block does not commit."""
        try:
            with self._engine.connect() as connection:
                self.dialect.set_isolation_level(connection, isolation_level)
                yield connection
        except (SQLAlchemyError, sqlite3.Error) as error:
            raise self._translate_error(error) from None

    def close(self) -> None:
        if self._url:
            self._engine.dispose()

    def __str__(self) -> str:
        url = self._engine.url
        engine_text = f"{url.drivername}://{url.host or ''}/{url.database or ''}"
        return str(self._url or self._redact_secrets(engine_text))

    def _redact_secrets(self, text: str) -> str:
        if self._url:
            return self._url.redact(text)
        url = self._engine.url
        # SQLAlchemy parses what follows an unencoded `@` in a password as part of the host.
        passwords = [url.password, (url.host or "").rpartition("@")[0]]
        return URL.parse("engine://", {**url.query, "password": passwords}).redact(text)

    def _translate_error(self, error: Exception) -> Error:
        driver_error = getattr(error, "orig", None) or error
        # Only the first line, because the others may quote the statement's parameters.
        problem = self._redact_secrets(str(driver_error)).partition("\n")[0]
        error_class = _classify_error(error, driver_error)
        hint = "; run mqkit.sql.create_tables(engine), or your migrations"
        return error_class(f"cannot use {self}: {problem}{hint if error_class is NotFound else ''}")


def _classify_error(error: Exception, driver_error: Exception) -> type[Error]:
    code = _get_error_code(driver_error)
    if code in _ERRORS_BY_CODE:
        return _ERRORS_BY_CODE[code]
    if isinstance(error, ProgrammingError):
        return ConfigError
    is_permanent = code is None and _PERMANENT_CONNECT_ERROR.search(str(driver_error))
    return ConfigError if is_permanent else Unavailable


def _get_error_code(error: Exception) -> object:
    """Return SQLite's primary result code, or the SQLSTATE of psycopg, psycopg2 or pg8000."""
    if sqlite_code := getattr(error, "sqlite_errorcode", None):
        return sqlite_code & 0xFF
    if error.args and isinstance(error.args[0], dict):
        return error.args[0].get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _create_postgresql_engine(
    url: URL, timeout: float, client_options: Mapping[str, Any]
) -> Engine:
    try:
        # libpq's own error would quote the name, which may be the rest of a password.
        url.check_option_names([option.keyword.decode() for option in Conninfo.get_defaults()])
    except ImportError:
        raise ConfigError(
            'postgresql:// needs psycopg; install mqkit with its extra: "python-mqkit[postgresql]"'
        ) from None
    options = {
        "host": ",".join(host for host, _ in url.hosts),
        "port": ",".join(str(port or "") for _, port in url.hosts),
        "user": url.username,
        "password": url.password,
        "dbname": url.path,
        "connect_timeout": math.ceil(timeout),
        "keepalives_idle": math.ceil(timeout),
        "keepalives_interval": 1,
        "tcp_user_timeout": round(timeout * 1000),
        **url.query,
    }
    nonempty_options = {name: value for name, value in options.items() if value}
    return create_engine(
        "postgresql+psycopg://",
        # Some connection poolers do not support server-side prepared statements.
        connect_args={**nonempty_options, "prepare_threshold": None, **client_options},
        hide_parameters=True,
        pool_timeout=timeout,
    )


def _create_sqlite_engine(url: URL, timeout: float) -> Engine:
    if url.hosts or url.query or url.path in ("", ":memory:"):
        raise ConfigError("a SQLite database is sqlite:///relative.db or sqlite:////absolute.db")
    # With mode=rw, a mistyped path is an error instead of a new, empty file.
    uri = Path(url.path).absolute().as_uri()
    engine_url = sqlalchemy.URL.create("sqlite", database=uri, query={"uri": "true", "mode": "rw"})
    return create_engine(engine_url, connect_args={"timeout": timeout}, hide_parameters=True)
