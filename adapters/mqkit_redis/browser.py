"""Reads and removes the entries of a stream that has no consumer group."""

from collections.abc import Sequence

from mqkit.adapter import Browser, Delivery, Failures, Place
from mqkit_redis import scripts
from mqkit_redis.client import Client
from mqkit_redis.entries import StreamSource
from mqkit_redis.keys import InletKeys


class StreamBrowser(Browser):
    """Implements `mqkit.adapter.Browser` for the stream of `place`."""

    def __init__(self, client: Client, keys: InletKeys, place: Place) -> None:
        self._client = client
        self._source = StreamSource(stream := keys.get_place_stream(place))
        self._keys = [stream, keys.due] if place is Place.RETRY else [stream]
        self._start = b"-"
        # Stop at the current last entry, so that a redriven record that fails again is read once.
        newest = client.run_command(stream, ("XREVRANGE", stream, "+", "-", "COUNT", 1))
        self._end = newest[0][0] if newest else None

    def read(self, limit: int) -> list[Delivery]:
        if self._end is None:
            return []
        stream = self._source.key
        command = ("XRANGE", stream, self._start, self._end, "COUNT", limit)
        if entries := self._client.run_command(stream, command):
            self._start = b"(" + entries[-1][0]
        return self._source.decode_entries(entries)

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        ids = [delivery.handle for delivery in deliveries]
        self._client.run_script(scripts.REMOVE, self._keys, ids)
        return {}
