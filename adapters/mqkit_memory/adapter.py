"""The memory adapter. It finds a server by name, and makes each call under that server's lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from threading import Condition
from typing import Any

from msgspec import Struct

from mqkit.adapter import (
    URL,
    Adapter,
    Browser,
    Channel,
    Clock,
    ConfigError,
    Delivery,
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
from mqkit_memory.backlog import Backlog, create_entries
from mqkit_memory.store import MemoryStore
from mqkit_memory.subscription import MemorySubscription

# Every broker accepts an envelope of this size, so a message that fits here fits in production.
_LIMITS = Limits(max_bytes=250 * 1024, min_lease=0.1, shared=False, max_send_delay=inf)


class _Options(Struct):
    pass


@dataclass
class _Server:
    clock: Clock
    store: MemoryStore
    changed: Condition = field(default_factory=Condition)
    channels: dict[str, tuple[Channel, dict[str, Backlog]]] = field(default_factory=dict)
    flags: dict[str, set[str]] = field(default_factory=dict)

    def notify_waiters(self) -> None:
        with self.changed:
            self.changed.notify_all()


_servers: dict[str, _Server] = {}


class MemoryAdapter(Adapter):
    """The `memory://` adapter. `mqkit.adapter.Adapter` documents its methods.

    `client_options={"clock": clock}` replaces the named broker with an empty one on that clock.
    """

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        super().__init__(url, timeout, client_options)
        url.options(_Options)
        clock = client_options.get("clock", self.clock)
        if client_options.keys() - {"clock"} or not isinstance(clock, Clock):
            raise ConfigError('the only client option of memory:// is "clock", a mqkit Clock')
        new_server = _Server(clock, MemoryStore(clock))
        self._server = _servers.setdefault(str(url), new_server)
        if "clock" in client_options and self._server.clock is not clock:
            self._server = _servers[str(url)] = new_server
        self.clock = self._server.clock
        self._unwatch = self.clock.watch(self._server.notify_waiters)

    def limits(self, channel: Channel) -> Limits:
        return _LIMITS

    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        groups = [("group", inlet.name) for inlet in inlets if inlet.group]
        return Plan([("topic" if channel.fanout else "queue", _get_channel_name(channel)), *groups])

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        with self._server.changed:
            self._server.channels.setdefault(_get_channel_name(channel), (channel, {}))
            backlogs = self._get_backlogs(channel)
            for inlet in inlets:
                backlogs.setdefault(inlet.group, Backlog(channel))

    def groups(self, channel: Channel) -> list[str]:
        with self._server.changed:
            return list(self._get_backlogs(channel))

    def inspect(self, inlet: Inlet) -> Facilities:
        self._get_backlog(inlet)
        return Facilities()

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        with self._server.changed:
            _, backlogs = self._server.channels.pop(_get_channel_name(channel), (None, {}))
            self._server.flags.pop(_get_channel_name(channel), None)
            for backlog in backlogs.values():
                backlog.deleted = True
            self._server.changed.notify_all()

    def stats(self, inlet: Inlet) -> Stats:
        with self._server.changed:
            backlog = self._get_backlog(inlet)
            backlog.process_deadlines(self.clock.time())
            return backlog.get_stats()

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        with self._server.changed:
            backlogs = self._get_backlogs(channel)
            if not backlogs:
                raise NotFound(f'topic "{channel.name}" has no group')
            for backlog in backlogs.values():
                backlog.add_records(records, self.clock.time())
            self._server.changed.notify_all()
        return {}

    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        with self._server.changed:
            backlog = self._get_backlog(inlet)
            if place is Place.RETRY:
                backlog.add_records(records, self.clock.time())
                self._server.changed.notify_all()
            else:
                backlog.places[place].update(dict.fromkeys(create_entries(records), 0.0))
        return {}

    def browse(self, inlet: Inlet, place: Place) -> Browser:
        with self._server.changed:
            return _Browser(self._server.changed, self._get_backlog(inlet).places[place])

    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        return MemorySubscription(self._get_backlog(inlet), terms, self._server.changed, self.clock)

    def has_flag(self, channel: Channel, flag: str) -> bool:
        return flag in self._server.flags.get(_get_channel_name(channel), ())

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        with self._server.changed:
            if _get_channel_name(channel) in self._server.channels:
                flags = self._server.flags.setdefault(_get_channel_name(channel), set())
                (flags.add if value else flags.discard)(flag)

    def store(self) -> Store:
        return self._server.store

    def close(self) -> None:
        self._unwatch()

    def _get_backlogs(self, channel: Channel) -> dict[str, Backlog]:
        if (found := self._server.channels.get(_get_channel_name(channel))) is None:
            raise NotFound(f'"{_get_channel_name(channel)}" does not exist on {self.url}')
        declared, backlogs = found
        if _describe_channel(declared) != _describe_channel(channel):
            raise create_mismatch_error(channel, _describe_channel(declared))
        return backlogs

    def _get_backlog(self, inlet: Inlet) -> Backlog:
        if (backlog := self._get_backlogs(inlet.channel).get(inlet.group)) is None:
            raise NotFound(f'"{inlet.channel.name}" has no group "{inlet.group}" on {self.url}')
        return backlog


class _Browser(Browser):
    def __init__(self, lock: Condition, entries: dict[Delivery, float]) -> None:
        self._lock = lock
        self._entries = entries
        self._unread = iter(list(entries))

    def read(self, limit: int) -> list[Delivery]:
        with self._lock:
            present = filter(self._entries.__contains__, self._unread)
            return list(islice(present, limit))

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        with self._lock:
            for delivery in deliveries:
                self._entries.pop(delivery, None)
        return {}


def _get_channel_name(channel: Channel) -> str:
    return channel.address or channel.name


def _describe_channel(channel: Channel) -> str:
    kind = "topic" if channel.fanout else "queue"
    return (
        f"an ordered {kind} of {channel.partitions} partitions" if channel.ordered else f"a {kind}"
    )
