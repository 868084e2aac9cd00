"""Inspect the outbox, and retry or discard the rows that the relay set aside."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

import msgspec
from sqlalchemy import Delete, Engine, MetaData, Row, Update, func, select

from mqkit.errors import ConfigError
from mqkit.integration import check_count
from mqkit.sql.database import Database
from mqkit.sql.rows import encode_json, load_fields
from mqkit.sql.tables import define_outbox_table


@dataclass(frozen=True)
class OutboxStats:
    """The row counts of an outbox."""

    waiting: int
    set_aside: int
    oldest: datetime | None
    """The time at which the oldest waiting message was added."""


@dataclass(frozen=True)
class SetAside:
    """A row that the relay cannot send, and no longer tries."""

    row: int
    id: str | None
    """The message's id, if the row can be read."""
    destination: str
    reason: str
    added_at: datetime
    body: bytes = field(repr=False)


class Unsent:
    """The messages still in an outbox. It needs no broker."""

    def __init__(self, database: Engine | str, *, schema: str | None = None) -> None:
        """`database` is a sync `Engine` or a URL. `schema` defaults to the connection's."""
        self._database = Database.from_argument(database)
        self._table = define_outbox_table(MetaData(schema))

    def stats(self) -> OutboxStats:
        """Count the waiting rows and those that were set aside."""
        c = self._table.c
        query = select(
            func.count().filter(c.error.is_(None)),
            func.count(c.error),
            func.min(c.added_at).filter(c.error.is_(None)),
        )
        with self._database.open_connection() as connection:
            waiting, set_aside, oldest = connection.execute(query).one()
        return OutboxStats(waiting, set_aside, oldest and _to_utc(oldest))

    def set_aside(self, limit: int = 100) -> list[SetAside]:
        """Return up to `limit` (default 100) rows that were set aside, oldest first."""
        check_count(limit, "limit", optional=False)
        table = self._table
        query = select(table).where(table.c.error.is_not(None)).order_by(table.c.id).limit(limit)
        with self._database.open_connection() as connection:
            return [_build_entry(row) for row in connection.execute(query)]

    def retry(self, rows: Iterable[int]) -> int:
        """Requeue the set-aside rows whose `row` numbers are in `rows`, and return their count."""
        return self._modify_rows(self._table.update().values(error=None), rows)

    def discard(self, rows: Iterable[int]) -> int:
        """Delete the set-aside rows whose `row` numbers are in `rows`, and return their count."""
        return self._modify_rows(self._table.delete(), rows)

    def close(self) -> None:
        """Disconnect, if the database was given as a URL."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _modify_rows(self, statement: Update | Delete, rows: Iterable[int]) -> int:
        numbers = list(rows) if isinstance(rows, Iterable) else [None]
        if not all(type(number) is int and 0 < number < 1 << 63 for number in numbers):
            raise ConfigError("rows must be row numbers: [entry.row for entry in set_aside()]")
        c, dialect = self._table.c, self._database.dialect
        statement = statement.where(c.error.is_not(None), dialect.build_in_filter(c.id, "ids"))
        with self._database.open_connection() as connection, connection.begin():
            return connection.execute(statement, {"ids": encode_json(numbers)}).rowcount


def _build_entry(row: Row[Any]) -> SetAside:
    try:
        id = load_fields(row.fields).id
    except msgspec.MsgspecError:
        id = None
    return SetAside(row.id, id, row.destination, row.error, _to_utc(row.added_at), row.body)


def _to_utc(timestamp: datetime) -> datetime:
    # SQLite stores UTC without a time zone.
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
