"""Channel flags, in an optional table that the first `set_flag` creates.

Releases that predate the table ignore it, so the format version stays 1. A trigger deletes a
channel's flags, so that they are also deleted when such a release deletes the channel.
"""

from sqlite3 import Connection

from mqkit_sqlite.schema import has_table

_CREATE_TABLE = """CREATE TABLE IF NOT EXISTS mqkit_flags (
    channel TEXT NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (channel, name)
)"""
_CREATE_TRIGGER = """CREATE TRIGGER IF NOT EXISTS mqkit_flags_delete AFTER DELETE ON mqkit_channels
BEGIN DELETE FROM mqkit_flags WHERE channel = old.name; END"""
_INSERT = "INSERT OR IGNORE INTO mqkit_flags SELECT name, ?2 FROM mqkit_channels WHERE name = ?1"
_MATCHING_ROW = "FROM mqkit_flags WHERE channel = ? AND name = ?"


def has_flag(db: Connection, channel_name: str, flag: str) -> bool:
    """Return whether `flag` is set on the channel."""
    return has_table(db, "mqkit_flags") and bool(
        db.execute(f"SELECT 1 {_MATCHING_ROW}", (channel_name, flag)).fetchall()
    )


def set_flag(db: Connection, channel_name: str, flag: str, value: bool) -> None:
    """Set or clear `flag`. Does nothing if the channel does not exist."""
    db.execute(_CREATE_TABLE)
    db.execute(_CREATE_TRIGGER)
    db.execute(_INSERT if value else f"DELETE {_MATCHING_ROW}", (channel_name, flag))
