"""A consumer's membership of a backlog."""

import os
from collections.abc import Sequence
from copy import copy
from itertools import repeat, starmap
from threading import Condition
from time import monotonic

from mqkit.adapter import (
    Clock,
    Delivery,
    Failures,
    NotFound,
    Subscription,
    SubscriptionLost,
    Terms,
    share_of,
)
from mqkit_memory.backlog import Backlog, Member


class MemorySubscription(Subscription):
    """Implements `mqkit.adapter.Subscription`. `changed` is the server's lock."""

    def __init__(self, backlog: Backlog, terms: Terms, changed: Condition, clock: Clock) -> None:
        self._backlog = backlog
        self._terms = terms
        self._changed = changed
        self._clock = clock
        self._member = Member(os.urandom(8).hex(), monotonic() + terms.lease)
        self._revoking: set[int] = set()
        self._woken = False
        with changed:
            backlog.members[self._member.name] = self._member
            changed.notify_all()

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        deadline = monotonic() + timeout
        with self._changed:
            while True:
                next_due = self._require_membership()
                deliveries = self._lease_entries(limit)
                remaining = deadline - monotonic()
                if deliveries or remaining <= 0 or self._woken:
                    self._woken = False
                    return deliveries
                self._changed.wait(min(remaining, next_due))

    def idle(self) -> None:
        with self._changed:
            self._require_membership()
            self._rebalance_partitions()

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        with self._changed:
            self._require_membership()
            self._member.in_flight.difference_update(deliveries)
            if self._revoking:
                self._changed.notify_all()
        return {}

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        with self._changed:
            self._require_membership()
            released = self._member.in_flight.intersection(deliveries)
            self._member.in_flight -= released
            self._backlog.requeue_entries(map(copy, released))  # Each delivery is a new object.
            self._changed.notify_all()
        return {}

    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        with self._changed:
            self._require_membership()
            self._member.expires = monotonic() + self._terms.lease
        return {}

    def wake(self) -> None:
        with self._changed:
            self._woken = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._backlog.evict_member(self._member)
            self._changed.notify_all()

    def _require_membership(self) -> float:
        """Raise if this member was removed, or else return seconds until the next entry is due."""
        backlog = self._backlog
        if backlog.deleted:
            raise NotFound("the destination was deleted")
        next_due = backlog.process_deadlines(self._clock.time())
        if self._member.name not in backlog.members:
            raise SubscriptionLost("the consumer's lease expired")
        return next_due

    def _lease_entries(self, limit: int) -> list[Delivery]:
        waiting = [self._backlog.partitions[index] for index in self._rebalance_partitions()]
        # Oldest first, with a limit per partition so that none starves.
        waiting = sorted(filter(None, waiting), key=lambda partition: partition[0].handle)
        entries: list[Delivery] = []
        for index, partition in enumerate(waiting):
            count = -((len(entries) - limit) // (len(waiting) - index))
            entries += starmap(partition.popleft, repeat((), min(count, len(partition))))
        self._member.in_flight.update(entries)
        return entries

    def _rebalance_partitions(self) -> list[int]:
        """Acquire the assigned partitions, recall the others, and return those to read."""
        backlog, member = self._backlog, self._member
        if not backlog.ordered:
            return [0]
        assigned = share_of(member.name, backlog.members, len(backlog.partitions))
        for index in assigned:
            backlog.owners.setdefault(index, member)
        owned = {index for index, owner in backlog.owners.items() if owner is member}
        for index in owned.difference(assigned) | self._revoking:
            in_flight = [each for each in member.in_flight if backlog.get_partition(each) == index]
            if not in_flight:
                del backlog.owners[index]
                self._revoking.discard(index)
                owned.remove(index)
                self._changed.notify_all()
            elif index not in self._revoking:
                self._revoking.add(index)
                self._terms.recall(in_flight)
        return list(owned - self._revoking)
