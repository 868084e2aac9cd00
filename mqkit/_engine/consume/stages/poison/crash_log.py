"""The crash log, format version 1: which suspects were running when a worker process ended.

Before suspects run, a record that names them is written to the inlet's `Place.TRIALS`. A session
that ends normally deletes its records, so the last record of any other session names the messages
that were running during a crash.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from operator import attrgetter

import msgspec
from msgspec import Struct, field

from mqkit._engine.records import put_records
from mqkit._wire.envelope import DECODE_ERRORS, JSON
from mqkit._wire.names import compute_sha256
from mqkit.adapter import Adapter, Browser, Delivery, Inlet, Place, Record

VERSION = 1

_RETENTION = 7 * 86400


class _CrashRecord(Struct, frozen=True):
    version: int = field(name="v")
    session_id: str = field(name="sitting")
    number: int
    suspects: tuple[str, ...]
    next_attempt: int
    """A single suspect's attempt number after a crash in this run. 0 for a group."""
    time: float


class CrashLog:
    """One session: consecutive runs of suspects by one consumer. Raises the adapter's errors."""

    def __init__(self, adapter: Adapter, inlet: Inlet) -> None:
        self._adapter = adapter
        self._inlet = inlet
        self._session_id = os.urandom(12).hex()
        self._settled: set[str] = set()
        self._next_attempts: dict[str, int] = {}
        self.record_count = 0
        with closing(adapter.browse(inlet, Place.TRIALS)) as browser:
            records = [record for _, record in _read_records(browser)]
        for record in sorted(_get_last_of_each_session(records), key=attrgetter("next_attempt")):
            self._next_attempts.update(dict.fromkeys(record.suspects, record.next_attempt))

    def get_attempt_after_crashes(self, delivery: Delivery) -> int | None:
        """Return the attempt if it has crashed alone, 0 if only in a group, or else None."""
        return self._next_attempts.get(_compute_fingerprint(delivery))

    def write_record(self, deliveries: Iterable[Delivery], next_attempt: int = 0) -> None:
        self.record_count += 1
        now, suspects = self._adapter.clock.time(), tuple(map(_compute_fingerprint, deliveries))
        body = msgspec.json.encode(
            _CrashRecord(VERSION, self._session_id, self.record_count, suspects, next_attempt, now)
        )
        records = [Record(body, content_type=JSON)]
        for error in put_records(self._adapter, self._inlet, Place.TRIALS, records).values():
            raise error

    def mark_settled(self, delivery: Delivery) -> None:
        """The suspect has left the inlet, so `prune_log` may delete the records of its crashes."""
        self._settled.add(_compute_fingerprint(delivery))

    def prune_log(self, *, has_crashed: bool) -> None:
        """Delete the obsolete records. With `has_crashed`, this session's last one is kept."""
        oldest = self._adapter.clock.time() - _RETENTION
        with closing(self._adapter.browse(self._inlet, Place.TRIALS)) as browser:
            entries = list(_read_records(browser))
            kept = {
                record
                for record in _get_last_of_each_session([record for _, record in entries])
                if (has_crashed or record.session_id != self._session_id)
                and not self._settled.issuperset(record.suspects)
                and record.time > oldest
            }
            if obsolete := [delivery for delivery, record in entries if record not in kept]:
                browser.remove(obsolete)


def _compute_fingerprint(delivery: Delivery) -> str:
    suffix = f"\0{delivery.note}\0{delivery.id}".encode(errors="replace")
    return compute_sha256(delivery.body + suffix)[:32]


def _read_records(browser: Browser) -> Iterator[tuple[Delivery, _CrashRecord]]:
    while batch := browser.read(1000):
        for delivery in batch:
            try:
                record = msgspec.json.decode(delivery.body, type=_CrashRecord)
            except DECODE_ERRORS:
                continue
            if record.version == VERSION:
                yield delivery, record


def _get_last_of_each_session(records: list[_CrashRecord]) -> list[_CrashRecord]:
    in_order = sorted(records, key=attrgetter("number"))
    return list({record.session_id: record for record in in_order}.values())
