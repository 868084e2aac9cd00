"""The tables, format version 1.

The file may also hold the user's tables, so every name starts with `mqkit_`, and the version is in
a table rather than in `PRAGMA user_version`.
"""

from sqlite3 import Connection

VERSION = 1

# AUTOINCREMENT never reuses an id, so a late ack cannot delete a newer message.
_TABLES = f"""
CREATE TABLE mqkit_schema (version INTEGER NOT NULL);
INSERT INTO mqkit_schema VALUES ({VERSION});
CREATE TABLE mqkit_channels (name TEXT PRIMARY KEY, shape TEXT NOT NULL);
CREATE TABLE mqkit_inlets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    channel TEXT NOT NULL,
    name TEXT NOT NULL,
    UNIQUE (channel, name)
);
CREATE TABLE mqkit_members (id INTEGER PRIMARY KEY, inlet INTEGER NOT NULL, expires REAL NOT NULL);
CREATE TABLE mqkit_messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    inlet INTEGER NOT NULL,
    holder INTEGER NOT NULL DEFAULT 0,
    shelf INTEGER NOT NULL,
    due REAL NOT NULL,
    redeliveries INTEGER NOT NULL DEFAULT 0,
    fields TEXT NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX mqkit_messages_place ON mqkit_messages (inlet, holder, shelf, due);
CREATE TABLE mqkit_claims (
    scope TEXT NOT NULL,
    key TEXT NOT NULL,
    owner TEXT,
    expires REAL NOT NULL,
    UNIQUE (scope, key)
);
CREATE INDEX mqkit_claims_expiry ON mqkit_claims (expires);
CREATE TABLE mqkit_results (
    scope TEXT NOT NULL,
    key TEXT NOT NULL,
    expires REAL NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (scope, key)
);
CREATE INDEX mqkit_results_expiry ON mqkit_results (expires)
"""


def has_table(db: Connection, name: str) -> bool:
    """Return whether the file has a table called `name`."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())


def get_version(db: Connection) -> int | None:
    """Return the format version of the file, or None if it has no mqkit tables."""
    if not has_table(db, "mqkit_schema"):
        return None
    found: int = db.execute("SELECT max(version) FROM mqkit_schema").fetchone()[0]
    return found


def create_tables(db: Connection) -> None:
    """Switch the file to WAL mode, and create the tables if they are missing."""
    db.execute("PRAGMA journal_mode = WAL").fetchall()
    db.execute("BEGIN IMMEDIATE")
    if get_version(db) is None:  # Another process may have created them first.
        for statement in _TABLES.split(";"):
            db.execute(statement)
    db.execute("COMMIT")
