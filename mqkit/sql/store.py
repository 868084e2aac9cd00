"""The PostgreSQL store for dedupe records and results. Each call runs one statement.

Rows are always locked in key order, so that overlapping batches cannot deadlock.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import MetaData, Row, func, text

from mqkit.errors import NotFound
from mqkit.sql.database import Database
from mqkit.sql.sweeper import Sweeper
from mqkit.sql.tables import (
    create_missing_tables,
    define_claims_table,
    define_results_table,
    to_stored_key,
)
from mqkit.store import Claim, Store
from mqkit.url import URL

_WRITE_CLAIMS = """
    INSERT INTO mqkit_claims_v1 AS old (scope, key, owner, expires_at)
    SELECT :scope, key, :owner, now() + :ttl FROM unnest(CAST(:keys AS text[])) AS key
    ON CONFLICT (scope, key) DO UPDATE"""
_IS_CLAIMABLE = "old.owner = excluded.owner OR old.expires_at <= now()"
# With a WHERE, a refused key would return no row, and a second query could race with its owner.
_CLAIM = f"""{_WRITE_CLAIMS} SET
        owner = CASE WHEN {_IS_CLAIMABLE} THEN excluded.owner ELSE old.owner END,
        expires_at = CASE WHEN {_IS_CLAIMABLE} THEN excluded.expires_at ELSE old.expires_at END
    RETURNING key, owner"""
_COMPLETE = f"{_WRITE_CLAIMS} SET owner = NULL, expires_at = excluded.expires_at"
_RELEASE = """
    DELETE FROM mqkit_claims_v1 WHERE scope = :scope AND key IN (
        SELECT key FROM mqkit_claims_v1
        WHERE scope = :scope AND key = ANY(:keys) AND owner = :owner ORDER BY key FOR UPDATE)"""
_PUT_RESULTS = """
    INSERT INTO mqkit_results_v1 (scope, key, value, expires_at)
    SELECT :scope, key, value, now() + :ttl
    FROM unnest(CAST(:keys AS text[]), CAST(:values AS bytea[])) AS given (key, value)
    ON CONFLICT (scope, key)
    DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at"""
_GET_RESULT = """
    SELECT value FROM mqkit_results_v1 WHERE scope = :scope AND key = :key AND expires_at > now()"""


class PostgreSQLStore(Store):
    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        self._database = Database.from_url(url, timeout, client_options)
        self._metadata = MetaData()
        self._claim_sweeper = Sweeper(define_claims_table(self._metadata))
        self._result_sweeper = Sweeper(define_results_table(self._metadata))

    def claim(self, scope: str, keys: Sequence[str], owner: str, ttl: float) -> list[Claim]:
        stored_keys = [*map(to_stored_key, keys)]
        parameters = {"keys": sorted(stored_keys), "owner": owner, "ttl": timedelta(seconds=ttl)}
        rows = self._execute_statement(_CLAIM, self._claim_sweeper, scope, **parameters)
        owners = {row.key: row.owner for row in rows}
        states = {owner: Claim.ACQUIRED, None: Claim.DONE}
        return [states.get(owners[key], Claim.BUSY) for key in stored_keys]

    def complete(self, scope: str, keys: Sequence[str], window: float) -> None:
        stored_keys, ttl = sorted(map(to_stored_key, keys)), timedelta(seconds=window)
        self._execute_statement(
            _COMPLETE, self._claim_sweeper, scope, keys=stored_keys, owner=None, ttl=ttl
        )

    def release(self, scope: str, keys: Sequence[str], owner: str) -> None:
        self._execute_statement(
            _RELEASE, None, scope, keys=[*map(to_stored_key, keys)], owner=owner
        )

    def put_results(self, scope: str, results: Mapping[str, bytes], ttl: float) -> None:
        values = dict(sorted((to_stored_key(id), data) for id, data in results.items()))
        parameters = {
            "keys": [*values],
            "values": [*values.values()],
            "ttl": timedelta(seconds=ttl),
        }
        self._execute_statement(_PUT_RESULTS, self._result_sweeper, scope, **parameters)

    def get_result(self, scope: str, id: str) -> bytes | None:
        rows = self._execute_statement(_GET_RESULT, None, scope, key=to_stored_key(id))
        return rows[0].value if rows else None

    def close(self) -> None:
        self._database.close()

    def _execute_statement(
        self, statement: str, sweeper: Sweeper | None, scope: str, **parameters: Any
    ) -> Sequence[Row[Any]]:
        def execute_once() -> Sequence[Row[Any]]:
            with self._database.open_connection("AUTOCOMMIT") as connection:
                if sweeper and sweeper.is_due(len(parameters["keys"])):
                    sweeper.delete_expired_rows(connection, func.now())
                result = connection.execute(text(statement), {"scope": scope, **parameters})
                return result.all() if result.returns_rows else []

        try:
            return execute_once()
        except NotFound:
            with self._database.open_connection() as connection:
                create_missing_tables(connection, self._metadata)
        return execute_once()
