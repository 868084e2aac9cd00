"""The Redis adapter, which delegates each operation to another module of this package."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf
from typing import Any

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
    Place,
    Plan,
    Record,
    Stats,
    Store,
    Subscription,
    Terms,
)
from mqkit_redis import resources
from mqkit_redis.browser import StreamBrowser
from mqkit_redis.client import Client
from mqkit_redis.entries import BODY, SPREAD
from mqkit_redis.keys import InletKeys, encode_text
from mqkit_redis.ordered import OrderedSubscription
from mqkit_redis.sender import Sender, can_delay_sends, put_records
from mqkit_redis.settings import Settings
from mqkit_redis.store import RedisStore
from mqkit_redis.unordered import UnorderedSubscription

# Redis accepts 512 MB, but serves no other client while it copies a value or runs a script. Batches
# of several megabytes halve the throughput.
_LIMITS = Limits(max_bytes=16 << 20, batch_bytes=256 << 10, parallel_sends=2)


class RedisAdapter(Adapter):
    """The `redis://` and `rediss://` adapter. `mqkit.adapter.Adapter` documents its methods."""

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        super().__init__(url, timeout, client_options)
        settings = Settings(url, client_options)
        self._external_body_field = encode_text(settings.options.field)
        self._client = Client(settings, timeout)
        self._get_sender = lru_cache(maxsize=1024)(self._create_sender)

    def limits(self, channel: Channel) -> Limits:
        if self._get_body_field(channel) == SPREAD and channel.envelope:
            raise ConfigError(
                f'field=* makes a payload\'s members the fields of "{channel.address}", '
                "so an envelope cannot be stored; add envelope=False"
            )
        return replace(_LIMITS, max_send_delay=inf) if can_delay_sends(channel) else _LIMITS

    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        return resources.create_plan(channel, inlets)

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        resources.declare_channel(self._client, channel, inlets)

    def groups(self, channel: Channel) -> list[str] | None:
        return resources.list_groups(self._client, channel)

    def inspect(self, inlet: Inlet) -> Facilities:
        return resources.inspect_inlet(self._client, inlet)

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        resources.delete_channel(self._client, channel, inlets)

    def stats(self, inlet: Inlet) -> Stats:
        return resources.get_stats(self._client, inlet)

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        return self._get_sender(channel).send(records, timeout)

    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        return put_records(self._client, inlet, place, records)

    def browse(self, inlet: Inlet, place: Place) -> Browser:
        return StreamBrowser(self._client, InletKeys(inlet), place)

    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        subscription_type = OrderedSubscription if inlet.channel.ordered else UnorderedSubscription
        return subscription_type(self._client, inlet, terms, self._get_body_field(inlet.channel))

    def has_flag(self, channel: Channel, flag: str) -> bool:
        return resources.has_flag(self._client, channel, flag)

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        resources.set_flag(self._client, channel, flag, value)

    def store(self) -> Store:
        return RedisStore(self._client)

    def close(self) -> None:
        self._client.close()

    def _get_body_field(self, channel: Channel) -> bytes:
        return self._external_body_field if channel.address else BODY

    def _create_sender(self, channel: Channel) -> Sender:
        return Sender(self._client, channel, self._get_body_field(channel))
