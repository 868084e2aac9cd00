"""The SQLite adapter. Channels and inlets are rows, and each call is one transaction."""

import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal
from weakref import WeakKeyDictionary

from msgspec import Struct

from mqkit.adapter import (
    URL,
    Adapter,
    Browser,
    Channel,
    ConfigError,
    Facilities,
    Failures,
    Inlet,
    Limits,
    NotFound,
    Place,
    Plan,
    Record,
    Stats,
    Store,
    Subscription,
    Terms,
    create_mismatch_error,
)
from mqkit_sqlite import flags, messages
from mqkit_sqlite.browser import SQLiteBrowser
from mqkit_sqlite.database import Database
from mqkit_sqlite.store import SQLiteStore
from mqkit_sqlite.subscription import SQLiteSubscription

_LIMITS = Limits(max_bytes=4 << 20, max_send_delay=inf)
_MIN_SQLITE_VERSION = (3, 32)


class _Options(Struct):
    synchronous: Literal["full", "normal"] = "full"


class SQLiteAdapter(Adapter):
    """The `sqlite://` adapter. `mqkit.adapter.Adapter` documents its methods."""

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        super().__init__(url, timeout, client_options)
        options = url.options(_Options)
        if client_options:
            raise ConfigError("sqlite:// takes no client_options")
        if url.hosts or url.path in ("", ":memory:") or "\0" in url.path:
            raise ConfigError(
                "sqlite:// needs a file: sqlite:///relative.db or sqlite:////absolute/path.db; "
                "for a broker with no file, use memory://"
            )
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise ConfigError(f"sqlite:// needs SQLite 3.32, not {sqlite3.sqlite_version}")
        self._database = Database(Path(url.path).absolute(), timeout, options.synchronous)
        self._store = SQLiteStore(self._database)
        self._subscriptions: WeakKeyDictionary[SQLiteSubscription, int] = WeakKeyDictionary()

    def limits(self, channel: Channel) -> Limits:
        return _LIMITS

    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        groups = [("group", inlet.name) for inlet in inlets if inlet.group]
        return Plan(
            [("topic" if channel.fanout else "queue", _get_channel_name(channel)), *groups],
            [f"read and write {self._database.path} and its directory"],
        )

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        for inlet in inlets:
            _check_inlet(inlet)
        with suppress(NotFound):  # Usually everything exists, so skip the write lock.
            if {inlet.group for inlet in inlets} <= {*self.groups(channel)}:
                return
        with self._database.begin_write(create=True) as db:
            if not channel.address:
                row = (channel.name, _describe_channel(channel))
                db.execute("INSERT OR IGNORE INTO mqkit_channels (name, shape) VALUES (?, ?)", row)
            existing = self._get_inlet_ids(db, channel)
            db.executemany(
                "INSERT INTO mqkit_inlets (channel, name) VALUES (?, ?)",
                [(_get_channel_name(channel), i.group) for i in inlets if i.group not in existing],
            )

    def groups(self, channel: Channel) -> list[str]:
        with self._database.begin_read() as db:
            return list(self._get_inlet_ids(db, channel))

    def inspect(self, inlet: Inlet) -> Facilities:
        with self._database.begin_read() as db:
            self._get_inlet_id(db, inlet)
        return Facilities()

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        if channel.address:
            return
        inlet_ids_query = "SELECT id FROM mqkit_inlets WHERE channel = ?"
        with suppress(NotFound), self._database.begin_write() as db:
            for statement in (
                f"DELETE FROM mqkit_messages WHERE inlet IN ({inlet_ids_query})",
                f"DELETE FROM mqkit_members WHERE inlet IN ({inlet_ids_query})",
                "DELETE FROM mqkit_inlets WHERE channel = ?",
                "DELETE FROM mqkit_channels WHERE name = ?",
            ):
                db.execute(statement, (channel.name,))

    def stats(self, inlet: Inlet) -> Stats:
        with self._database.begin_read() as db:
            return messages.count_messages(db, self._get_inlet_id(db, inlet))

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        rows = messages.to_rows(channel, records)
        with self._database.begin_write(timeout=timeout) as db:
            if not (inlets := [*self._get_inlet_ids(db, channel).values()]):
                raise NotFound(f'topic "{_get_channel_name(channel)}" has no group')
            for inlet in inlets:
                messages.insert_rows(db, inlet, rows)
            self._notify_subscriptions(inlets)
        return {}

    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        rows = messages.to_rows(inlet.channel, records, place)
        with self._database.begin_write() as db:
            messages.insert_rows(db, inlet_id := self._get_inlet_id(db, inlet), rows)
            self._notify_subscriptions([inlet_id])
        return {}

    def browse(self, inlet: Inlet, place: Place) -> Browser:
        with self._database.begin_read() as db:
            inlet_id = self._get_inlet_id(db, inlet)
        return SQLiteBrowser(self._database, inlet_id, place)

    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        with self._database.begin_write(durable=False) as db:
            inlet_id = self._get_inlet_id(db, inlet)
            subscription = SQLiteSubscription(self._database, inlet.channel, inlet_id, terms)
            subscription.insert_member(db)
            self._subscriptions[subscription] = inlet_id
        return subscription

    def has_flag(self, channel: Channel, flag: str) -> bool:
        with suppress(NotFound), self._database.begin_read() as db:
            return flags.has_flag(db, _get_channel_name(channel), flag)
        return False

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        if self.has_flag(channel, flag) != value:  # Usually unchanged: skip the write lock.
            with suppress(NotFound, ConfigError), self._database.begin_write() as db:
                flags.set_flag(db, _get_channel_name(channel), flag, value)

    def store(self) -> Store:
        return self._store

    def close(self) -> None:
        self._database.close()

    def _notify_subscriptions(self, inlets: Sequence[int]) -> None:
        """Wake the subscriptions of `inlets`. The caller must be in a transaction."""
        for subscription, inlet in self._subscriptions.items():
            if inlet in inlets:
                subscription.notify_added()

    def _get_inlet_ids(self, db: Connection, channel: Channel) -> dict[str, int]:
        """Map each group of `channel` to its inlet id, after checking the stored definition."""
        name = _get_channel_name(channel)
        rows = db.execute(
            "SELECT shape, i.name, i.id FROM mqkit_channels AS c "
            "LEFT JOIN mqkit_inlets AS i ON i.channel = c.name WHERE c.name = ?",
            (name,),
        ).fetchall()
        if not rows:
            raise NotFound(f'"{name}" does not exist in {self._database.path}')
        if (definition := rows[0][0]) != _describe_channel(channel):
            raise create_mismatch_error(channel, definition)
        return {group: inlet_id for _, group, inlet_id in rows if inlet_id}

    def _get_inlet_id(self, db: Connection, inlet: Inlet) -> int:
        _check_inlet(inlet)
        if (inlet_id := self._get_inlet_ids(db, inlet.channel).get(inlet.group)) is None:
            raise NotFound(f'"{_get_channel_name(inlet.channel)}" has no group "{inlet.group}"')
        return inlet_id


def _check_inlet(inlet: Inlet) -> None:
    if inlet.address or inlet.dead_letter:
        raise ConfigError(
            f'on sqlite://, "{inlet.name}" has no native resources to address; '
            "remove the group's address= and dead_letter="
        )


def _get_channel_name(channel: Channel) -> str:
    return channel.address or channel.name


def _describe_channel(channel: Channel) -> str:
    """Return the definition of `channel`. This text is stored, so it is part of the file format."""
    kind = "topic" if channel.fanout else "queue"
    return (
        f"an ordered {kind} of {channel.partitions} partitions" if channel.ordered else f"a {kind}"
    )
