"""Statements on `mqkit_messages`, one per batch.

`sqlite3` releases the GIL for each row, and waits 5 ms to reacquire it from a busy thread. So a
batch is inserted by one statement, and selected as one JSON value.
"""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from sqlite3 import Connection
from typing import Any

import msgspec

from mqkit.adapter import Channel, Delivery, Place, Record, Stats, partition_of

# The `shelf` column holds the partition of a ready or in-flight message, or else one of these.
DELAYED, DEAD, TRIALS = -1, -2, -3
SHELF_BY_PLACE = {Place.RETRY: DELAYED, Place.DEAD: DEAD, Place.TRIALS: TRIALS}

IDS = "(SELECT value FROM json_each(:ids))"

_MAX_INSERT_ROWS = 256
_LARGE_BODY_BYTES = 8192

type _Fields = tuple[str | None, str | None, str | None, dict[str, str] | None]
_decode_rows = msgspec.json.Decoder(list[tuple[int, int, _Fields, str]]).decode


def encode_json(value: object) -> str:
    """Return `value` as JSON text."""
    try:
        return msgspec.json.encode(value).decode()
    except UnicodeEncodeError:  # A surrogate escape, which stands for a byte that is not UTF-8.
        return json.dumps(value)


def encode_ids(deliveries: Iterable[Delivery]) -> str:
    """Return the row ids of `deliveries` as a JSON array, for `IDS`."""
    return encode_json([delivery.handle for delivery in deliveries])


def query_value(db: Connection, query: str, parameters: Mapping[str, Any]) -> Any:
    """Run `query` with `parameters`, and return the first column of its first row."""
    return db.execute(query, parameters).fetchone()[0]


def to_rows(
    channel: Channel, records: Sequence[Record], place: Place = Place.RETRY
) -> list[tuple[int, float, str, bytes]]:
    """Return (shelf, due, fields, body) per record. `Place.RETRY` is also for sends."""
    now = time.time()

    def get_shelf_and_due(record: Record) -> tuple[int, float]:
        if place is not Place.RETRY:
            return SHELF_BY_PLACE[place], 0
        if channel.ordered:
            return partition_of(record.key, channel.partitions), 0
        return (DELAYED, now + record.delay) if record.delay else (0, 0)

    return [
        (*get_shelf_and_due(r), encode_json((r.key, r.content_type, r.note, r.headers)), r.body)
        for r in records
    ]


def insert_rows(
    db: Connection, inlet_id: int, rows: Sequence[tuple[int, float, str, bytes]]
) -> None:
    """Insert `rows`, as `to_rows` returns them, for the inlet `inlet_id`."""
    while rows:
        # Powers of two, so that a few prepared statements serve every batch size.
        count = min(1 << (len(rows).bit_length() - 1), _MAX_INSERT_ROWS)
        db.execute(
            "INSERT INTO mqkit_messages (inlet, shelf, due, fields, body) "
            f"SELECT ?, * FROM (VALUES {'(?,?,?,?),' * (count - 1)}(?,?,?,?))",
            [inlet_id, *chain.from_iterable(rows[:count])],
        )
        rows = rows[count:]


def select_deliveries(db: Connection, ids: str, parameters: Mapping[str, Any]) -> list[Delivery]:
    """Return the messages whose ids the subquery `ids` selects, oldest first."""
    found = query_value(
        db,
        f"""SELECT group_concat(
            '[' || id || ',' || redeliveries || ',' || fields || ',"'
            || CASE WHEN length(body) < {_LARGE_BODY_BYTES} THEN hex(body) ELSE 'large' END || '"]'
        ) FROM mqkit_messages WHERE id IN ({ids})""",
        parameters,
    )
    text = f"[{found or ''}]"
    try:
        rows = _decode_rows(text)
    except msgspec.DecodeError:  # msgspec rejects surrogate escapes.
        rows = json.loads(text)
    return [
        Delivery(
            _select_body(db, id) if body == "large" else bytes.fromhex(body), id, *fields, count
        )
        for id, count, fields, body in sorted(rows)
    ]


def _select_body(db: Connection, id: int) -> bytes:
    body: bytes = query_value(db, "SELECT body FROM mqkit_messages WHERE id = :id", {"id": id})
    return body


def evict_member(db: Connection, inlet_id: int, member_id: int) -> None:
    """Delete a member, and make its in-flight messages ready in their original order."""
    db.execute(
        "UPDATE mqkit_messages SET holder = 0, redeliveries = redeliveries + 1 "
        "WHERE inlet = ? AND holder = ?",
        (inlet_id, member_id),
    )
    db.execute("DELETE FROM mqkit_members WHERE id = ?", (member_id,))


def process_deadlines(db: Connection, inlet_id: int) -> None:
    """Evict the members whose leases have expired, and make due messages ready."""
    now = time.time()
    expired = "SELECT id FROM mqkit_members WHERE inlet = ? AND expires < ?"
    for (member_id,) in db.execute(expired, (inlet_id, now)).fetchall():
        evict_member(db, inlet_id, member_id)
    db.execute(
        "UPDATE mqkit_messages SET shelf = 0, due = 0 "
        f"WHERE inlet = ? AND holder = 0 AND shelf = {DELAYED} AND due <= ?",
        (inlet_id, now),
    )


def count_messages(db: Connection, inlet_id: int) -> Stats:
    """Count messages by state, as if `process_deadlines` had just run. Does not write."""
    unleased = "SELECT count(*) FROM mqkit_messages WHERE inlet = :inlet AND holder = 0"
    in_flight = (
        "SELECT count(*) FROM mqkit_messages WHERE inlet = :inlet "
        "AND holder IN (SELECT id FROM mqkit_members WHERE inlet = :inlet AND expires {} :now)"
    )
    query = f"""SELECT
        ({unleased} AND shelf >= 0) + ({unleased} AND shelf = {DELAYED} AND due <= :now)
            + ({in_flight.format("<")}),
        ({in_flight.format(">=")}),
        ({unleased} AND shelf = {DELAYED} AND due > :now),
        ({unleased} AND shelf = {DEAD})"""
    return Stats(*db.execute(query, {"inlet": inlet_id, "now": time.time()}).fetchone())
