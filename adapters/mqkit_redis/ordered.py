"""Receives from an ordered channel, whose shard streams each have one consumer at a time."""

from collections.abc import Sequence
from time import monotonic

from mqkit.adapter import Delivery, Failures, Inlet, Terms, share_of
from mqkit_redis import scripts
from mqkit_redis.client import Client, ReadInterrupted, to_milliseconds
from mqkit_redis.entries import StreamSource
from mqkit_redis.session import Session

_REBALANCE_INTERVAL = 0.5
_HANDOVER_INTERVAL = 0.1


class OrderedSubscription(Session):
    """A shard is a stream and its retry stream. It is acquired, read, recalled and released.

    Entries are read only by a script that checks the lease. A blocking XREADGROUP from a consumer
    that was suspended could take them from the shard's new owner.
    """

    def __init__(self, client: Client, inlet: Inlet, terms: Terms, body_field: bytes) -> None:
        super().__init__(client, inlet, terms, body_field)
        self._shards = [
            [*self._retries[shard : shard + 1], stream]
            for shard, stream in enumerate(self._streams)
        ]
        self._shard_by_source = {
            source: shard for shard, sources in enumerate(self._shards) for source in sources
        }
        self._assigned: set[int] = set()
        self._owned: set[int] = set()
        """The shards that Redis last reported as owned by this consumer."""
        self._reading: set[int] = set()
        self._revoking: set[int] = set()
        """Shards that are not read until their deliveries are settled. `release` also adds some."""
        self._cursors: dict[StreamSource, bytes] = {}
        """The last id delivered from each stream. Reading from it recovers from a lost reply."""
        self._rebalance_at = 0.0
        self._round_robin_index = 0

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        deadline = monotonic() + timeout
        try:
            while True:
                self.idle()
                deliveries = self._read_shards(limit)
                if deliveries or monotonic() >= deadline or self._wake_event.is_set():
                    return deliveries
                self._wait_for_entries(min(deadline, self._rebalance_at) - monotonic())
        except ReadInterrupted:
            return []
        finally:
            self._wake_event.clear()

    def idle(self) -> None:
        if monotonic() < self._rebalance_at:
            return
        assigned = self._rebalance_shards()
        if assigned != self._assigned:
            self._assigned = assigned
            self._recall_shards(self._reading - assigned - self._revoking)
            self._rebalance_shards()
        is_stable = self._owned == self._assigned and not self._revoking
        self._rebalance_at = monotonic() + (
            _REBALANCE_INTERVAL if is_stable else _HANDOVER_INTERVAL
        )

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        # A released entry must be redelivered before any later entry of its shard.
        in_flight = self._in_flight.intersection(deliveries)
        self._revoking.update({self._shard_by_source[delivery.source] for delivery in in_flight})
        return super().release(deliveries)

    def _recall_shards(self, shards: set[int]) -> None:
        self._revoking.update(shards)
        in_flight = [
            delivery
            for delivery in self._in_flight.copy()
            if self._shard_by_source[delivery.source] in shards
        ]
        if in_flight:
            self._terms.recall(in_flight)

    def _rebalance_shards(self) -> set[int]:
        """Release and acquire shards where possible, and return those assigned to this consumer."""
        if revoking := self._revoking.copy():
            drained = revoking - {
                self._shard_by_source[delivery.source] for delivery in self._in_flight.copy()
            }
            self._reading -= drained
            self._revoking.difference_update(drained)
        to_acquire = self._assigned - self._reading
        to_release = self._owned - self._assigned - self._reading
        args: list[str | int] = [len(self._shards[0])]
        args += [
            "acquire" if index in to_acquire else "release" if index in to_release else ""
            for index in range(self._shard_count)
        ]
        keys = [source.key for sources in self._shards for source in sources]
        members, owned = self._run_script(scripts.REBALANCE, [self._keys.owners, *keys], args)
        self._owned = set(owned)
        for shard in to_acquire & self._owned:
            self._cursors |= dict.fromkeys(self._shards[shard], b"0-0")
            self._reading.add(shard)
        names = [member.decode() for member in members]
        return set(share_of(self._name.decode(), names, self._shard_count))

    @property
    def _shard_count(self) -> int:
        return len(self._shards)

    def _get_readable_shards(self) -> list[int]:
        """Return the shards to read, rotated so that each is first in turn."""
        shards = sorted(self._reading - self._revoking)
        first = self._round_robin_index % len(shards) if shards else 0
        return shards[first:] + shards[:first]

    def _read_shards(self, limit: int) -> list[Delivery]:
        self._round_robin_index += 1
        sources = [
            source for shard in self._get_readable_shards() for source in self._shards[shard]
        ]
        if not sources:
            return []
        args: list[bytes | int] = [limit]
        for source in sources:
            args += self._shard_by_source[source], self._cursors[source]
        keys = [self._keys.owners, *(source.key for source in sources)]
        batches = self._run_script(scripts.READ_SHARDS, keys, args)
        deliveries: list[Delivery] = []
        for source, (entries, counts, _) in zip(sources, batches, strict=True):
            if entries:
                deliveries += source.decode_entries(entries, counts)
        self._track_deliveries(deliveries)
        self._cursors.update(zip(sources, [cursor for *_, cursor in batches], strict=True))
        return deliveries

    def _wait_for_entries(self, timeout: float) -> None:
        """Block for up to `timeout` seconds until a shard has a new entry. Claims nothing."""
        if timeout <= 0:
            return
        sources = [
            source for shard in self._get_readable_shards() for source in self._shards[shard]
        ]
        if not sources:
            self._wake_event.wait(timeout)
            return
        streams = [
            *(source.key for source in sources),
            *(self._cursors[source] for source in sources),
        ]
        self._run_blocking_read(
            ("XREAD", "COUNT", 1, "BLOCK", to_milliseconds(timeout), "STREAMS", *streams), timeout
        )
