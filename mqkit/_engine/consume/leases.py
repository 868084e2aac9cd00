"""The leases of one subscription. No other module modifies them."""

from collections.abc import Iterable, Sequence
from time import monotonic

from msgspec.structs import replace

from mqkit._engine.runtime.threads import AutoResetEvent
from mqkit.adapter import Delivery, Facilities, Inlet, Place, Subscription

USABLE_LEASE_FRACTION = 0.85
"""The part of a lease or claim that is trusted. The rest covers requests in transit."""


class LeaseSet:
    """Lasts from the opening of a subscription until it is lost or closed.

    Needs no lock: each method makes single set operations, which are atomic. Only the receiver
    thread writes the received totals, and only the settler thread the settled totals.
    """

    def __init__(
        self,
        subscription: Subscription,
        inlet: Inlet,
        priority: int,
        facilities: Facilities,
        lease: float,
        changed: AutoResetEvent,
    ) -> None:
        """`lease` is in seconds. `changed` is set when slots become free or the leases are lost."""
        self.subscription = subscription
        self.inlet = inlet
        self.priority = priority
        self.facilities = facilities
        self._lease = lease
        self._changed = changed
        self._held: set[Delivery] = set()
        self._recalled: set[Delivery] = set()
        self._is_lost = self._has_refusals = False
        self.all_held_until = 0.0
        """Before this monotonic time, `is_held` is true of every delivery that is not settled."""
        self._received_count = self._received_bytes = 0
        self._settled_count = self._settled_bytes = 0
        self.record_extension(monotonic())

    @property
    def is_valid(self) -> bool:
        """Once False, always False: a late extension does not restore expired leases."""
        if monotonic() >= self._valid_until and not self._is_lost:
            self.invalidate_all()
        return not self._is_lost

    @property
    def has_revocations(self) -> bool:
        return self._is_lost or bool(self._recalled)

    @property
    def unsettled_count(self) -> int:
        return self._received_count - self._settled_count

    @property
    def unsettled_bytes(self) -> int:
        return self._received_bytes - self._settled_bytes

    def is_held(self, delivery: Delivery, now: float) -> bool:
        """Whether the lease on `delivery` is valid at the monotonic time `now`."""
        if now >= self._valid_until:
            self.invalidate_all()
        return delivery in self._held and not self._is_lost

    def is_recalled(self, delivery: Delivery) -> bool:
        return delivery in self._recalled

    def list_held(self) -> list[Delivery]:
        return list(self._held)

    def add_received(self, deliveries: Sequence[Delivery]) -> int:
        """Start extending the leases on `deliveries`. Returns their total size in bytes."""
        size = sum([len(delivery.body) for delivery in deliveries])
        self._held.update(deliveries)
        self._received_count += len(deliveries)
        self._received_bytes += size
        return size

    def record_extension(self, requested_at: float) -> None:
        """Record an extension that was requested at the monotonic time `requested_at`."""
        self._valid_until = requested_at + self._lease * USABLE_LEASE_FRACTION
        self.all_held_until = self._valid_until
        if self._is_lost or self._has_refusals:  # Checked last, since another thread may set them.
            self.all_held_until = 0

    def untrack_leases(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        """Stop extending the leases on `deliveries`. Returns those that were still held."""
        held = [each for each in deliveries if each in self._held] if self.is_valid else []
        self._held.difference_update(held)
        return held

    def drop_refused(self, deliveries: Iterable[Delivery]) -> list[Delivery]:
        """`untrack_leases` for those that the broker would not extend."""
        if held := list(filter(self._held.__contains__, deliveries)):
            self._has_refusals, self.all_held_until = True, 0
        return self.untrack_leases(held)

    def restore_lease(self, delivery: Delivery) -> None:
        """Undo `untrack_leases` after an ack that failed."""
        self._held.add(delivery)

    def mark_recalled(self, deliveries: Iterable[Delivery]) -> None:
        self._recalled.update(self._held.intersection(deliveries))

    def mark_settled(self, deliveries: Sequence[Delivery]) -> None:
        if self._recalled:
            self._recalled.difference_update(deliveries)
        self._settled_bytes += sum([len(delivery.body) for delivery in deliveries])
        self._settled_count += len(deliveries)
        self._changed.set()

    def invalidate_all(self) -> None:
        self._is_lost, self.all_held_until = True, 0
        self._held.clear()
        self._changed.set()

    def disable_place(self, place: Place) -> None:
        self.facilities = replace(self.facilities, places=self.facilities.places - {place})
