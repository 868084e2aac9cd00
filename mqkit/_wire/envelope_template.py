"""Message ids, and the fast path that builds envelopes from a template."""

import os
from collections.abc import Callable
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from mqkit._engine.runtime.fork import after_fork, check_fork
from mqkit._wire.envelope import Event, encode_event
from mqkit.adapter import ENVELOPE_TYPE, Record

_ID_BATCH_SIZE = 256

_spare_ids: list[str] = []
after_fork(_spare_ids.clear)


def new_id() -> str:
    """Return 128 random bits in hex. Generated in bulk, they cost a tenth of a UUID."""
    check_fork()
    while True:
        try:
            return _spare_ids.pop()
        except IndexError:
            _spare_ids.extend(_generate_ids(_ID_BATCH_SIZE))


def _generate_ids(count: int) -> list[str]:
    return os.urandom(16 * count).hex(" ", 16).split(" ")


class EnvelopeTemplate:
    """An encoded event with placeholders for its id, time, data and key."""

    def __init__(self, event: Event, write: Callable[[Any], bytes]) -> None:
        """`event` gives the other attributes. `write` encodes a payload as JSON."""
        self.write = write
        placeholder = new_id()
        encoded = encode_event(
            replace(
                event,
                id=placeholder,
                time=placeholder,
                data=Raw(placeholder),
                partitionkey=Raw(placeholder),
            )
        )
        self._parts = encoded.split(placeholder.encode())
        self._frame_size = len(self.create_record(placeholder, "", b"", None).body)

    def get_overhead(self, time: str) -> int:
        """Return the bytes that an envelope without a key adds to its data."""
        return self._frame_size + len(time)

    def create_record(self, id: str, time: str, data: bytes, key: str | None) -> Record:
        before_id, before_time, before_data, before_key, end = self._parts
        if key is not None:
            end = before_key + encode_event(key) + end
        body = b"".join(
            (before_id, id.encode(), before_time, time.encode(), before_data, data, end)
        )
        return Record(body, key, ENVELOPE_TYPE)

    def create_records(
        self, time: str, encoded_payloads: list[bytes]
    ) -> tuple[list[str], list[Record]]:
        """Return a new id and a record without a key for each JSON document."""
        ids = (
            _generate_ids(len(encoded_payloads))
            if len(encoded_payloads) > _ID_BATCH_SIZE // 4
            else [new_id() for _ in encoded_payloads]
        )
        before_id, before_time, before_data, _, end = self._parts
        middle, join = before_time + time.encode() + before_data, b"".join
        return ids, [
            Record(join((before_id, id, middle, data, end)), None, ENVELOPE_TYPE)
            for id, data in zip(map(str.encode, ids), encoded_payloads, strict=True)
        ]
