"""Readers of an inlet's dead letters and crash records."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from time import monotonic

from mqkit._adapter.model import Delivery, Failures

_FIRST_LEASE = 30


class Browser(ABC):
    """One pass over the records of a `Place`, which does not consume them. Used by one thread."""

    @abstractmethod
    def read(self, limit: int) -> list[Delivery]:
        """Return up to `limit` records that this pass has not returned, oldest first.

        An empty list ends the pass.
        """

    @abstractmethod
    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        """Delete records that this pass returned."""

    def close(self) -> None:  # noqa: B027
        """Make every record that was not removed available to the next pass. Never raises."""


class EmptyBrowser(Browser):
    """The browser of a `Place.RETRY` whose delayed records the broker cannot list."""

    def read(self, limit: int) -> list[Delivery]:
        return []

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        return {}


class LeasedBrowser(Browser):
    """A browser for a broker that cannot peek. It leases what it reads, until `close`.

    Args:
        max_lease: The longest lease that the broker grants, in seconds.
        fill_batches: Whether `read` continues until it has `limit` records or none is left. If
            False, it returns as soon as it has one.
    """

    def __init__(self, max_lease: int, *, fill_batches: bool) -> None:
        self._max_lease = max_lease
        self._fill_batches = fill_batches
        self._lease = min(_FIRST_LEASE, max_lease)
        self._extended_at = monotonic()
        self._leased: dict[Hashable, Delivery] = {}
        self._removed_ids: set[Hashable] = set()

    @abstractmethod
    def receive_batch(self, limit: int, lease: int) -> list[Delivery]:
        """Lease up to `limit` records for `lease` seconds. Return [] only if none is left."""

    @abstractmethod
    def set_leases(self, deliveries: Sequence[Delivery], lease: int) -> None:
        """End the leases `lease` seconds from now. Zero releases them. Never raises."""

    @abstractmethod
    def delete_batch(self, deliveries: Sequence[Delivery]) -> Failures:
        """Delete leased records from the broker."""

    def get_message_id(self, delivery: Delivery) -> Hashable:
        """Return a value that identifies the stored record. The default is `delivery.id`."""
        return delivery.id

    def read(self, limit: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        while len(deliveries) < (limit if self._fill_batches else 1):
            self._extend_leases()
            if not (batch := self.receive_batch(limit - len(deliveries), self._lease)):
                break
            for delivery in batch:
                message_id = self.get_message_id(delivery)
                if earlier := self._leased.get(message_id):
                    earlier.handle = delivery.handle  # A redelivery invalidates the old handle.
                elif message_id not in self._removed_ids:
                    self._leased[message_id] = delivery
                    deliveries.append(delivery)
        return sorted(deliveries, key=lambda delivery: delivery.sent_at or 0.0)

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        failures = self.delete_batch(deliveries)
        for index, message_id in enumerate(map(self.get_message_id, deliveries)):
            if index not in failures:
                self._leased.pop(message_id, None)
                self._removed_ids.add(message_id)
        return failures

    def close(self) -> None:
        self.set_leases(list(self._leased.values()), 0)
        self._leased.clear()

    def _extend_leases(self) -> None:
        """Double the lease once half of it has passed, so that a long pass makes few requests."""
        if monotonic() - self._extended_at > self._lease / 2:
            self._lease = min(2 * self._lease, self._max_lease)
            self._extended_at = monotonic()
            self.set_leases(list(self._leased.values()), self._lease)
