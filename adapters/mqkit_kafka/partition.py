"""The state of one assigned partition. It does no I/O, and `Assignment.changed` protects it."""

from collections import deque
from collections.abc import Collection, Iterator
from copy import copy
from itertools import pairwise

from mqkit.adapter import Delivery
from mqkit_kafka.offset_state import DONE, OffsetState

_MAX_UNFETCHED = 128
"""The most offsets reserved before they are fetched, so that new records await no commit."""


class Partition:
    """Tracks only unsettled records: any other offset below `cursor` is done.

    That covers the gaps left by compaction and transactions, and uses no memory for records acked
    while an earlier one is in flight. A delivery's handle is its offset.

    A record is delivered only after a commit has reserved it, by incrementing its delivery count.
    If this process crashes, that count is the next owner's `redeliveries`. A clean revocation
    cancels the unused reservations.

    Args:
        topic: The topic's name.
        number: The partition's number.
        initial_state: What the previous owner committed.
        delay: In a retry topic, the seconds before a record is due. None in the main topic.
    """

    def __init__(
        self, topic: str, number: int, initial_state: OffsetState, delay: float | None = None
    ) -> None:
        self.topic = topic
        self.number = number
        self.delay = delay
        self.committed = initial_state
        self.reserved = initial_state.offset
        """Offsets below this are reserved by a confirmed commit."""
        self.planned = initial_state.offset
        """Offsets below this are reserved by every future commit."""
        self.fetched = initial_state.offset
        self.ready: deque[Delivery] = deque()
        self.ready_bytes = 0
        self.in_flight: dict[int, Delivery] = {}
        self.released: dict[int, Delivery] = {}
        self.changed = False
        self.paused = False
        self.is_revoking = False
        self._initial_state = initial_state
        self._due_times: deque[tuple[float, int]] = deque()
        self._due_below = initial_state.offset

    @property
    def cursor(self) -> int:
        """The first offset that has not been delivered."""
        return self.ready[0].handle if self.ready else self.fetched

    @property
    def has_due_records(self) -> bool:
        """Whether a fetched record is due, and needs at most a reservation to be delivered."""
        return bool(self.ready) and (self.delay is None or self.cursor < self._due_below)

    def add_fetched(self, deliveries: list[Delivery], now: float) -> None:
        """Buffer `deliveries`, which are in offset order. `now` is the Unix time in seconds."""
        first = deliveries[0].handle
        if first < self.fetched:  # The client refetches some records after a rebalance.
            deliveries = [d for d in deliveries if d.handle >= self.fetched]
        if deliveries:
            self.fetched = deliveries[-1].handle + 1
        if first < self._initial_state.end_offset:
            for delivery in deliveries:
                delivery.redeliveries = self._initial_state.get_state(delivery.handle)
            deliveries = [delivery for delivery in deliveries if delivery.redeliveries != DONE]
            self.changed = True
        if self.delay is not None:
            delay = self.delay
            self._due_times += [(min(d.sent_at or 0, now) + delay, d.handle) for d in deliveries]
        self.ready += deliveries
        self.ready_bytes += sum([len(delivery.body) for delivery in deliveries])

    def plan_reservation(self, reservation_size: int, now: float) -> bool:
        """Plan to reserve about `reservation_size` records that are due at Unix time `now`.

        Returns whether that needs a commit.
        """
        if self.is_revoking:
            return False
        cursor = self.cursor
        if reservation_size < len(self.ready):
            target = self.ready[reservation_size].handle
        else:
            target = self.fetched + min(reservation_size - len(self.ready), _MAX_UNFETCHED)
        if self.delay is not None:
            while self._due_times and self._due_times[0][0] <= now:
                self._due_below = self._due_times.popleft()[1] + 1
            target = min(target, self._due_below)
        if self.planned - cursor <= (target - cursor) // 2:
            self.planned = max(self.planned, target)
        return self.planned > self.reserved

    def take_deliveries(self, limit: int) -> list[Delivery]:
        """Mark up to `limit` released or reserved records as in flight, and return them."""
        if self.released:
            deliveries = [self.released.pop(offset) for offset in sorted(self.released)[:limit]]
        else:
            ready = self.ready
            count = min(limit, len(ready), self.reserved - self.cursor)
            deliveries = [ready.popleft() for _ in range(count)]
            while deliveries and deliveries[-1].handle >= self.reserved:
                ready.appendleft(deliveries.pop())
            self.ready_bytes -= sum([len(delivery.body) for delivery in deliveries])
        in_flight = self.in_flight
        for delivery in deliveries:
            in_flight[delivery.handle] = delivery
        return deliveries

    def release(self, offset: int) -> None:
        """Make the in-flight record at `offset` available again."""
        # A copy, so that the old delivery cannot settle the new one.
        self.released[offset] = copy(self.in_flight.pop(offset))

    def clear_deliveries(self) -> None:
        """Discard all deliveries. Their `source` forms a cycle that the collector cannot detect."""
        self.ready.clear()
        self.in_flight.clear()
        self.released.clear()

    def get_offset_state(self, *, final: bool) -> OffsetState:
        """Return the state to commit. If `final`, only records in flight count as delivered."""
        cursor = self.cursor
        reserved_end = cursor if final else max(cursor, self.planned)
        ranges = [
            *((start, stop, 1) for start, stop in _find_ranges(self.in_flight)),
            *((start, stop, 0 if final else 1) for start, stop in _find_ranges(self.released)),
            (cursor, reserved_end, 1),
            (reserved_end, max(reserved_end, self._initial_state.end_offset), 0),
        ]
        steps = {}
        for start, stop, increment in sorted(ranges):
            for offset, state in self._initial_state.get_steps(start, stop):
                steps[offset] = DONE if state == DONE else state + increment
            steps[stop] = DONE
        steps[stop] = 0
        return OffsetState(steps)


def _find_ranges(offsets: Collection[int]) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) of each range of consecutive `offsets`."""
    ordered = sorted(offsets)
    if not ordered:
        return
    start = ordered[0]
    if ordered[-1] - start >= len(ordered):
        for previous, offset in pairwise(ordered):
            if offset > previous + 1:
                yield start, previous + 1
                start = offset
    yield start, ordered[-1] + 1
