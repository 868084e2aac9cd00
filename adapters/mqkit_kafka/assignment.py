"""State shared by a subscription and the thread that polls its Kafka consumer."""

from math import exp
from threading import Condition, Event
from time import monotonic

from mqkit.adapter import Error, SubscriptionLost
from mqkit_kafka.partition import Partition

_RATE_PERIOD = 0.05
_MAX_RESERVATION = 8192


class Assignment:
    """The partitions that this group member owns. The `changed` lock protects every field.

    Args:
        group: The consumer group id, for error messages.
        session_timeout: Seconds without `record_heartbeat` after which the session is assumed lost.
    """

    def __init__(self, group: str, session_timeout: float) -> None:
        self.changed = Condition()
        self.wakeup = Event()
        """Set when the polling thread may have offsets to commit or capacity to fetch."""
        self.partitions: dict[tuple[str, int], Partition] = {}
        self.pending_recalls: list[Partition] = []
        self.prefetch = 1
        self.has_confirmed_acks = False
        """Whether a caller has waited for an ack. If so, acks are committed without delay."""
        self.closing = False
        self.failure: Error | None = None
        self._group = group
        self._session_timeout = session_timeout
        self._heartbeat_at = monotonic()
        self._recent_count = 0.0
        self._counted_at = 0.0

    @property
    def reservation_size(self) -> int:
        """How many records to reserve: the prefetch or the recent receive count, if higher.

        A commit takes milliseconds, and a fast consumer must not run out of records meanwhile.
        """
        return max(self.prefetch, min(int(self._get_recent_count(monotonic())), _MAX_RESERVATION))

    def record_received(self, count: int) -> None:
        """Add `count` to the exponentially decaying count of received records."""
        now = monotonic()
        self._recent_count, self._counted_at = self._get_recent_count(now) + count, now

    def _get_recent_count(self, now: float) -> float:
        return self._recent_count * exp((self._counted_at - now) / _RATE_PERIOD)

    def raise_if_failed(self) -> None:
        """Raise if the session has ended, or may have because the polling thread stalled."""
        elapsed = monotonic() - self._heartbeat_at
        if elapsed > self._session_timeout:
            self.mark_lost(f"its polling thread did not run for {elapsed:.1f} s")
        if self.failure:
            raise type(self.failure)(*self.failure.args)

    def record_heartbeat(self) -> None:
        """Record that the polling thread is running. Raises if the session has ended."""
        self.raise_if_failed()
        self._heartbeat_at = monotonic()

    def remove_partition(self, partition: Partition) -> None:
        """Remove `partition` from the assignment and discard its deliveries."""
        with self.changed:
            del self.partitions[partition.topic, partition.number]
            partition.clear_deliveries()

    def mark_lost(self, reason: str) -> None:
        """End the session with a `SubscriptionLost` that gives `reason`."""
        self.mark_failed(
            SubscriptionLost(f'this consumer left Kafka group "{self._group}": {reason}')
        )

    def mark_failed(self, error: Error) -> None:
        """End the session with `error`, unless it has already ended, and wake all threads."""
        with self.changed:
            self.failure = self.failure or error
            self.changed.notify_all()
        self.wakeup.set()
