"""The `sqlite:///path` adapter: a durable broker and store in one file."""

from mqkit_sqlite.adapter import SQLiteAdapter

__all__ = ["SQLiteAdapter"]
