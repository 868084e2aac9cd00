"""Handlers whose writes commit in one transaction with the record that their message is done."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, DateTime, Engine, MetaData, Text, bindparam
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker

from mqkit.clock import Duration, to_seconds
from mqkit.errors import ConfigError, Error
from mqkit.sql.dialects import get_dialect
from mqkit.sql.inbox_batch import InboxBatch
from mqkit.sql.inbox_function import (
    Function,
    check_function,
    copy_metadata,
    resolve_async_result,
    resolve_result,
)
from mqkit.sql.rows import encode_json
from mqkit.sql.sweeper import Sweeper
from mqkit.sql.tables import define_inbox_table

# The session joins the inbox's transaction: its commit only flushes, and its rollback ends both.
_SESSION_OPTIONS: dict[str, Any] = {"join_transaction_mode": "rollback_only"}


class Inbox:
    """Commits a handler's database writes once for each idempotency key."""

    def __init__(
        self,
        database: Engine | AsyncEngine | sessionmaker[Any] | async_sessionmaker[Any],
        *,
        schema: str | None = None,
        window: Duration = timedelta(days=30),
    ) -> None:
        """Create an inbox. It does not connect until a handler runs.

        Args:
            database: An engine, or a sessionmaker that is bound to one and whose settings apply.
            schema: The schema of the inbox table. Defaults to the connection's.
            window: The minimum time for which a key is kept, in seconds or as a `timedelta`.
                Defaults to 30 days.
        """
        is_factory = isinstance(database, sessionmaker | async_sessionmaker)
        settings = getattr(database, "kw", {"bind": database})
        engine = settings.get("bind")
        if not isinstance(engine, Engine | AsyncEngine) or settings.get("binds"):
            raise ConfigError("an inbox takes an engine, or a sessionmaker bound to just one")
        self._engine: Any = engine
        self._is_async = isinstance(engine, AsyncEngine)
        self._session_factory: Any = (
            database if is_factory else AsyncSession if self._is_async else Session
        )
        self._window = timedelta(seconds=to_seconds(window, "window", positive=True))
        self._dialect = dialect = get_dialect(engine)
        table = define_inbox_table(MetaData(schema))
        self._sweeper = Sweeper(table)
        rows = dialect.select_json_items("keys", Text()).add_columns(
            bindparam("scope_name", type_=Text), bindparam("expiry", type_=DateTime(timezone=True))
        )
        self._insert_keys = (
            dialect.build_insert(table)
            .from_select(["key", "scope", "expires_at"], rows)
            .on_conflict_do_nothing()
            .returning(table.c.key)
        )

    def handler[M, R](self, function: Callable[[M, Any], R]) -> Callable[[M], R]:
        """Turn `function(message, session)` into a handler that skips keys that have committed.

        Returning commits. Raising, `retry()`, `defer()` and `dead_letter()` roll back. A
        message without a stable key is dead-lettered.

        A batch function gets only the new messages, in one transaction. If it retries or
        dead-letters some, that transaction rolls back and it is called again with the others.
        """
        check_function(function, is_async_engine=self._is_async)
        handler: Any = self._wrap_async(function) if self._is_async else self._wrap_sync(function)
        copy_metadata(handler, function)
        return handler  # type: ignore[no-any-return]

    # Inside `begin()`, SQLAlchemy refuses any statement that follows the function's own rollback.

    def _wrap_sync(self, function: Function) -> Callable[[Any], Any]:
        def run_transaction(connection: Connection, batch: InboxBatch, keys: list[str]) -> None:
            self._delete_expired_keys(connection, len(keys))
            session = self._session_factory(bind=connection, **_SESSION_OPTIONS)
            with connection.begin(), session:
                if (argument := self._record_keys(connection, batch, keys)) is None:
                    return
                result = resolve_result(function, function(argument, session))
                if not batch.has_failures:
                    session.commit()
                self._prepare_commit(connection, batch)
            batch.end_transaction(result)

        def handle_message(message: Any) -> Any:
            with InboxBatch(message) as batch:
                for keys in batch.plan_transactions():
                    with self._engine.connect() as connection:
                        run_transaction(connection, batch, keys)
            return batch.get_result()

        return handle_message

    def _wrap_async(self, function: Function) -> Callable[[Any], Any]:
        async def run_transaction(connection: Any, batch: InboxBatch, keys: list[str]) -> None:
            await connection.run_sync(self._delete_expired_keys, len(keys))
            session = self._session_factory(bind=connection, **_SESSION_OPTIONS)
            async with connection.begin(), session:
                if (argument := await connection.run_sync(self._record_keys, batch, keys)) is None:
                    return
                result = function(argument, session)
                result = await resolve_async_result(function, result, is_settled=batch.is_settled)
                if not batch.has_failures:
                    await session.commit()
                await connection.run_sync(self._prepare_commit, batch)
            batch.end_transaction(result)

        async def handle_message(message: Any) -> Any:
            with InboxBatch(message) as batch:
                for keys in batch.plan_transactions():
                    async with self._engine.connect() as connection:
                        await run_transaction(connection, batch, keys)
            return batch.get_result()

        return handle_message

    def _delete_expired_keys(self, connection: Connection, key_count: int) -> None:
        if self._sweeper.is_due(key_count):
            with connection.begin():
                self._sweeper.delete_expired_rows(connection, datetime.now(UTC))

    def _record_keys(self, connection: Connection, batch: InboxBatch, keys: list[str]) -> Any:
        """Insert `keys` first, so that a concurrent duplicate waits for this transaction to end."""
        self._dialect.begin_transaction(connection)
        parameters = {
            # Sorted, so that overlapping batches lock rows in one order and cannot deadlock.
            "keys": encode_json(sorted(keys)),
            "scope_name": batch.scope,
            "expiry": datetime.now(UTC) + self._window,
        }
        new_keys = set(connection.scalars(self._insert_keys, parameters).all())
        return batch.begin_transaction(keys, new_keys)

    def _prepare_commit(self, connection: Connection, batch: InboxBatch) -> None:
        """Roll back if a message failed. Otherwise raise unless the transaction can commit."""
        if batch.has_failures:
            connection.rollback()
        elif connection.in_transaction():
            self._dialect.check_transaction(connection)
        else:
            raise Error(
                "the handler ended the inbox's transaction; to undo everything, raise, and to "
                "undo a part, use session.begin_nested()"
            )
