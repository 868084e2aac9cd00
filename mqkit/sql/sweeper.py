"""Deletes a table's expired rows as new ones are added, so that no background job is needed."""

from datetime import datetime
from time import monotonic

from sqlalchemy import ColumnElement, Connection, Table, delete, select, tuple_

_INTERVAL_ROWS = 1000
_INTERVAL_SECONDS = 60


class Sweeper:
    """Threads share an instance without a lock, since a lost count only delays a deletion."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._added_count = 0
        self._due_at = 0.0

    def is_due(self, new_row_count: int) -> bool:
        """Count `new_row_count` more rows, and return whether it is time to delete expired ones."""
        self._added_count += new_row_count
        return self._added_count >= _INTERVAL_ROWS or monotonic() >= self._due_at

    def delete_expired_rows(
        self, connection: Connection, now: datetime | ColumnElement[datetime]
    ) -> None:
        """Delete up to twice as many rows as were added since the last call. Skips locked rows."""
        limit = 2 * self._added_count + _INTERVAL_ROWS
        self._added_count, self._due_at = 0, monotonic() + _INTERVAL_SECONDS
        table = self._table
        expired = (
            select(table.c.scope, table.c.key)
            .where(table.c.expires_at <= now)
            .order_by(table.c.expires_at)
            .limit(limit)
            .with_for_update(skip_locked=True)
        )
        connection.execute(delete(table).where(tuple_(table.c.scope, table.c.key).in_(expired)))
