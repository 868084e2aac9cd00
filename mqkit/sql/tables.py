"""Table definitions. An outbox row has a version column; other tables have a versioned name."""

from collections.abc import Coroutine
from hashlib import sha256
from typing import Any, overload

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    DateTime,
    Engine,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    text,
)
from sqlalchemy.ext.asyncio import AsyncEngine

from mqkit.sql.dialects import get_dialect

_MAX_KEY_LENGTH = 256


def add_tables(metadata: MetaData, *, store: bool = False) -> None:
    """Add the outbox and inbox tables to `metadata`, for `create_all` or Alembic to create.

    With `store` (default False), also add the tables that the PostgreSQL store otherwise creates.
    """
    define_outbox_table(metadata)
    define_inbox_table(metadata)
    if store:
        define_claims_table(metadata)
        define_results_table(metadata)


@overload
def create_tables(engine: Engine, *, schema: str | None = None) -> None: ...
@overload
def create_tables(
    engine: AsyncEngine, *, schema: str | None = None
) -> Coroutine[Any, Any, None]: ...
def create_tables(engine: Engine | AsyncEngine, *, schema: str | None = None) -> Any:
    """Create the outbox and inbox tables if they are missing. Concurrent calls are safe.

    If `engine` is async, await the result. `schema` defaults to the connection's.
    """
    add_tables(metadata := MetaData(schema))

    async def create_async(engine: AsyncEngine) -> None:
        async with engine.connect() as connection:
            await connection.run_sync(create_missing_tables, metadata)

    if isinstance(engine, AsyncEngine):
        return create_async(engine)
    with engine.connect() as connection:
        return create_missing_tables(connection, metadata)


def create_missing_tables(connection: Connection, metadata: MetaData) -> None:
    dialect = get_dialect(connection)
    dialect.set_isolation_level(connection)
    with connection.begin():
        dialect.begin_transaction(connection)
        dialect.acquire_locks(connection, ["tables"])
        metadata.create_all(connection)


def define_outbox_table(metadata: MetaData) -> Table:
    waiting, now = text("error IS NULL"), text("CURRENT_TIMESTAMP")
    return _define_table(
        metadata,
        "mqkit_outbox",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("version", SmallInteger, nullable=False),
        Column("destination", Text, nullable=False),
        Column("options", Text, nullable=False),
        Column("fields", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("added_at", DateTime(timezone=True), nullable=False, server_default=now),
        Column("error", Text),
        Index(
            "mqkit_outbox_waiting",
            "destination",
            "id",
            postgresql_where=waiting,
            sqlite_where=waiting,
        ),
        sqlite_autoincrement=True,
    )


def define_inbox_table(metadata: MetaData) -> Table:
    return _define_expiring_table(metadata, "mqkit_inbox_v1")


def define_claims_table(metadata: MetaData) -> Table:
    """A row whose owner is NULL records a completed key."""
    return _define_expiring_table(metadata, "mqkit_claims_v1", Column("owner", Text))


def define_results_table(metadata: MetaData) -> Table:
    return _define_expiring_table(
        metadata, "mqkit_results_v1", Column("value", LargeBinary, nullable=False)
    )


def to_stored_key(key: str) -> str:
    """Return `key` as ASCII without NUL, short enough to index. Distinct keys stay distinct."""
    escaped = key.encode("unicode_escape")
    # No escape sequence starts with \#, so a hash cannot collide with a short key.
    return (
        escaped.decode() if len(escaped) <= _MAX_KEY_LENGTH else rf"\#{sha256(escaped).hexdigest()}"
    )


def _define_expiring_table(metadata: MetaData, name: str, *columns: Column[Any]) -> Table:
    # The C collation is the fastest to compare, and matches Python's order of these keys.
    ascii_text = Text().with_variant(Text(collation="C"), "postgresql")
    return _define_table(
        metadata,
        name,
        Column("scope", ascii_text, primary_key=True),
        Column("key", ascii_text, primary_key=True),
        Column("expires_at", DateTime(timezone=True), nullable=False),
        *columns,
        Index(f"{name}_expiry", "expires_at"),
    )


def _define_table(metadata: MetaData, name: str, *parts: Any, **options: Any) -> Table:
    existing = metadata.tables.get(f"{metadata.schema}.{name}" if metadata.schema else name)
    return Table(name, metadata, *parts, **options) if existing is None else existing
