"""One group's messages. The caller holds the server's lock."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from msgspec.structs import replace

from mqkit.adapter import Channel, Delivery, Place, Record, Stats, partition_of

_sequence_numbers = itertools.count()


def create_entries(records: Iterable[Record]) -> list[Delivery]:
    """Return the stored form of `records`: deliveries whose handles are sequence numbers."""
    return [
        Delivery(record.body, number, record.key, record.content_type, record.note, record.headers)
        for record, number in zip(records, _sequence_numbers, strict=False)
    ]


@dataclass(eq=False)
class Member:
    """A subscription, with one lease for all its deliveries."""

    name: str
    expires: float
    in_flight: set[Delivery] = field(default_factory=set)


class Backlog:
    """The ready, in-flight, delayed and dead messages of one group of `channel`."""

    def __init__(self, channel: Channel) -> None:
        self.ordered = channel.ordered
        self.partitions: list[deque[Delivery]] = [
            deque() for _ in range(channel.partitions if channel.ordered else 1)
        ]
        self.members: dict[str, Member] = {}
        self.owners: dict[int, Member] = {}
        self.places: dict[Place, dict[Delivery, float]] = {place: {} for place in Place}
        """The entries of each place. Under `Place.RETRY`, the values are due times."""
        self._due_heap: list[tuple[float, int, Delivery]] = []
        self.deleted = False

    def add_records(self, records: Sequence[Record], now: float) -> None:
        """Append `records`. Their delays start at `now`, in seconds on the broker's clock."""
        entries = create_entries(records)
        if not self.ordered and not [record for record in records if record.delay]:
            self.partitions[0].extend(entries)
            return
        for record, entry in zip(records, entries, strict=True):
            if record.delay:
                self.places[Place.RETRY][entry] = due = now + record.delay
                heapq.heappush(self._due_heap, (due, entry.handle, entry))
            else:
                self.partitions[self.get_partition(entry) if self.ordered else 0].append(entry)

    def get_partition(self, entry: Delivery) -> int:
        """Return the index of the partition that `entry` belongs to."""
        return partition_of(entry.key, len(self.partitions))

    def requeue_entries(self, entries: Iterable[Delivery]) -> None:
        """Return `entries` to the front of their partitions, in their original order."""
        by_partition: dict[int, list[Delivery]] = {}
        for entry in entries:
            by_partition.setdefault(self.get_partition(entry), []).append(entry)
        for index, requeued in by_partition.items():
            partition = self.partitions[index]
            last = max(entry.handle for entry in requeued)
            while self.ordered and partition and partition[0].handle < last:
                requeued.append(partition.popleft())
            partition.extendleft(sorted(requeued, key=lambda entry: -entry.handle))

    def evict_member(self, member: Member) -> None:
        """Remove `member`, and requeue its in-flight entries as redeliveries."""
        self.requeue_entries(replace(e, redeliveries=e.redeliveries + 1) for e in member.in_flight)
        member.in_flight = set()
        self.members.pop(member.name, None)
        self.owners = {index: owner for index, owner in self.owners.items() if owner is not member}

    def process_deadlines(self, now: float) -> float:
        """Expire leases and enqueue entries due at `now`. Return seconds until the next is due."""
        for member in [m for m in self.members.values() if m.expires < monotonic()]:
            self.evict_member(member)
        while self._due_heap and self._due_heap[0][0] <= now:
            entry = heapq.heappop(self._due_heap)[2]
            if self.places[Place.RETRY].pop(entry, None) is not None:
                self.partitions[self.get_partition(entry)].append(entry)
        return self._due_heap[0][0] - now if self._due_heap else float("inf")

    def get_stats(self) -> Stats:
        """Count the messages by state."""
        return Stats(
            ready=sum(map(len, self.partitions)),
            in_flight=sum(len(member.in_flight) for member in self.members.values()),
            delayed=len(self.places[Place.RETRY]),
            dead=len(self.places[Place.DEAD]),
        )
