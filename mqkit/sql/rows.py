"""An outbox row, format version 1: an encoded message, and the destination options to send it.

`options` and `fields` are JSON, and `body` is the record's body.
"""

from functools import lru_cache
from typing import Any, Literal

import msgspec
from msgspec import Struct

from mqkit.adapter import Record
from mqkit.destinations import Destination, Group, Queue, Topic
from mqkit.outgoing import Encoded

VERSION = 1


class _Group(Struct, omit_defaults=True):
    name: str
    address: str | None = None
    dead_letter: str | None = None
    start: Literal["earliest", "latest"] | None = None


class _Options(Struct, omit_defaults=True):
    """The destination options that a producer needs. `groups` is None for a queue."""

    groups: list[_Group] | None = None
    dead_letter: str | None = None
    ordered: bool = False
    partitions: int | None = None
    max_depth: int | None = None
    priorities: int = 1
    envelope: bool = True
    address: str | None = None


class Fields(Struct, omit_defaults=True, gc=False):
    id: str
    key: str | None = None
    content_type: str | None = None
    note: str | None = None
    headers: dict[str, str] | None = None
    due: float | None = None
    priority: int = 0


_COMMON_OPTIONS = ("ordered", "partitions", "max_depth", "priorities", "envelope", "address")

load_fields = msgspec.json.Decoder(Fields).decode


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def dump_options(destination: Destination[Any]) -> str:
    options = _Options(**{name: getattr(destination, name) for name in _COMMON_OPTIONS})
    if isinstance(destination, Topic):
        options.groups = [_Group(**vars(group)) for group in destination.listed_groups]
    elif isinstance(destination, Queue):
        options.dead_letter = destination.dead_letter
    return encode_json(options)


@lru_cache(maxsize=1024)
def load_destination(name: str, text: str) -> Destination[Any]:
    options = msgspec.json.decode(text, type=_Options)
    common = {option: getattr(options, option) for option in _COMMON_OPTIONS}
    # Earlier releases accepted "" for a native name, and stored it.
    common["address"] = options.address or None
    if options.groups is None:
        return Queue(name, dead_letter=options.dead_letter or None, **common)
    groups = [
        Group(g.name, address=g.address or None, dead_letter=g.dead_letter or None, start=g.start)
        for g in options.groups
    ]
    return Topic(name, groups=groups, **common)


def dump_fields(encoded: Encoded, now: float) -> str:
    record = encoded.record
    due = now + record.delay if record.delay else None
    fields = Fields(
        encoded.id,
        record.key,
        record.content_type,
        record.note,
        record.headers,
        due,
        encoded.priority,
    )
    return encode_json(fields)


def load_message(fields_json: str, body: bytes | memoryview, now: float) -> Encoded:
    """Return a row's message, whose delay is reduced by the time that it spent in the outbox."""
    fields = load_fields(fields_json)
    delay = max(fields.due - now, 0) if fields.due else 0
    record = Record(
        bytes(body), fields.key, fields.content_type, fields.note, fields.headers, delay
    )
    return Encoded(fields.id, record, fields.priority)
