"""Dedupe records and results, in the broker's file. A claim with no owner marks a completed key."""

import time
from collections.abc import Mapping, Sequence
from sqlite3 import Connection

import msgspec

from mqkit.adapter import Claim, Store
from mqkit_sqlite.database import Database
from mqkit_sqlite.messages import encode_json, query_value

_KEYS = "scope = :scope AND key IN (SELECT value FROM json_each(:keys))"
_UPSERT_CLAIMS = """
    INSERT INTO mqkit_claims (scope, key, owner, expires)
    SELECT :scope, value, :owner, :now + :ttl FROM json_each(:keys) WHERE true
    ON CONFLICT (scope, key) DO UPDATE SET owner = :owner, expires = :now + :ttl
    WHERE :owner IS NULL OR owner = :owner OR expires <= :now"""
_SELECT_UNCLAIMED = f"""
    SELECT json_group_object(key, iif(owner IS NULL, {Claim.DONE:d}, {Claim.BUSY:d}))
    FROM mqkit_claims WHERE {_KEYS} AND owner IS NOT :owner"""


class SQLiteStore(Store):
    """Implements `mqkit.adapter.Store`."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def claim(self, scope: str, keys: Sequence[str], owner: str, ttl: float) -> list[Claim]:
        stored = [*map(_escape_key, keys)]
        parameters = {"scope": scope, "keys": encode_json(stored), "owner": owner, "ttl": ttl}
        with self._database.begin_write(durable=False, create=True) as db:
            db.execute(_UPSERT_CLAIMS, {**parameters, "now": time.time()})
            unclaimed = msgspec.json.decode(
                query_value(db, _SELECT_UNCLAIMED, parameters), type=dict[str, Claim]
            )
            _delete_expired(db, "mqkit_claims", len(keys))
        return [unclaimed.get(key, Claim.ACQUIRED) for key in stored]

    def complete(self, scope: str, keys: Sequence[str], window: float) -> None:
        parameters = {"scope": scope, "keys": encode_json([*map(_escape_key, keys)]), "owner": None}
        with self._database.begin_write(create=True) as db:
            db.execute(_UPSERT_CLAIMS, {**parameters, "now": time.time(), "ttl": window})
            _delete_expired(db, "mqkit_claims", len(keys))

    def release(self, scope: str, keys: Sequence[str], owner: str) -> None:
        parameters = {
            "scope": scope,
            "keys": encode_json([*map(_escape_key, keys)]),
            "owner": owner,
        }
        with self._database.begin_write(durable=False, create=True) as db:
            db.execute(f"DELETE FROM mqkit_claims WHERE {_KEYS} AND owner = :owner", parameters)

    def put_results(self, scope: str, results: Mapping[str, bytes], ttl: float) -> None:
        with self._database.begin_write(create=True) as db:
            expires = time.time() + ttl
            db.executemany(
                "REPLACE INTO mqkit_results (scope, key, expires, value) VALUES (?, ?, ?, ?)",
                [(scope, _escape_key(id), expires, data) for id, data in results.items()],
            )
            _delete_expired(db, "mqkit_results", len(results))

    def get_result(self, scope: str, id: str) -> bytes | None:
        query = "SELECT value FROM mqkit_results WHERE scope = ? AND key = ? AND expires > ?"
        with self._database.begin_read(create=True) as db:
            rows = db.execute(query, (scope, _escape_key(id), time.time())).fetchall()
        return rows[0][0] if rows else None


def _escape_key(key: str) -> str:
    """Escape `key`, because SQLite's JSON functions truncate text at NUL."""
    return key.encode("unicode_escape").decode()


def _delete_expired(db: Connection, table: str, written: int) -> None:
    """Delete more expired rows than were `written`, so that they cannot accumulate."""
    expired = f"SELECT rowid FROM {table} WHERE expires <= ? LIMIT ?"
    db.execute(f"DELETE FROM {table} WHERE rowid IN ({expired})", (time.time(), 2 * written + 100))
