"""One pass over dead letters, crash records or delayed retries. It locks no rows."""

import time
from collections import deque
from collections.abc import Sequence

import msgspec

from mqkit.adapter import Browser, Delivery, Failures, Place
from mqkit_sqlite import messages
from mqkit_sqlite.database import Database
from mqkit_sqlite.messages import IDS, SHELF_BY_PLACE, encode_ids, encode_json

_SELECT_IDS = """
    SELECT json_group_array(id) FROM mqkit_messages
    WHERE inlet = :inlet AND holder = 0 AND shelf = :shelf AND (due = 0 OR due > :now)"""
# A retry may have become due since the pass began. The unary plus makes the query planner use the
# primary key.
_STILL_ON_SHELF = f"id IN {IDS} AND +shelf = :shelf"


class SQLiteBrowser(Browser):
    """Implements `mqkit.adapter.Browser` for the rows that are in `place` when it is created."""

    def __init__(self, database: Database, inlet_id: int, place: Place) -> None:
        self._database = database
        self._shelf = SHELF_BY_PLACE[place]
        with database.begin_read() as db:
            parameters = {"inlet": inlet_id, "shelf": self._shelf, "now": time.time()}
            ids = messages.query_value(db, _SELECT_IDS, parameters)
        self._unread = deque(sorted(msgspec.json.decode(ids, type=list[int])))

    def read(self, limit: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        while self._unread and not deliveries:
            with self._database.begin_read() as db:
                ids = [self._unread.popleft() for _ in range(min(limit, len(self._unread)))]
                query = f"SELECT id FROM mqkit_messages WHERE {_STILL_ON_SHELF}"
                deliveries = messages.select_deliveries(
                    db, query, {"ids": encode_json(ids), "shelf": self._shelf}
                )
        return deliveries

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        with self._database.begin_write() as db:
            parameters = {"ids": encode_ids(deliveries), "shelf": self._shelf}
            db.execute(f"DELETE FROM mqkit_messages WHERE {_STILL_ON_SHELF}", parameters)
        return {}
