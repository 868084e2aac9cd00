"""Commits the offsets of an assignment. Only the polling thread uses this module."""

from collections.abc import Collection
from time import monotonic, time

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from mqkit.adapter import URL, Unavailable
from mqkit_kafka.assignment import Assignment
from mqkit_kafka.errors import translate_error
from mqkit_kafka.offset_state import OffsetState
from mqkit_kafka.partition import Partition

_ACK_DELAY = 0.05
_BACKOFF = 0.05
# Kafka expires the offsets of a topic that is assigned but not subscribed to.
_REFRESH_INTERVAL = 600.0

type _Snapshots = list[tuple[Partition, OffsetState, int]]
"""For each partition in a commit: its state, and the offset below which that reserves records."""


class Committer:
    """Keeps at most one commit in flight, and waits for it only during a rebalance.

    A commit can be queued behind a rebalance for a long time, and polling must continue meanwhile.
    """

    def __init__(self, assignment: Assignment, url: URL) -> None:
        self._assignment = assignment
        self._url = url
        self._is_committing = False
        self._pending_snapshots: _Snapshots = []
        self._sent_at = monotonic()
        self._refreshed_at = monotonic()
        self._failed_at = 0.0

    @property
    def commit_age(self) -> float | None:
        """Seconds since the commit in flight was sent, or None if there is none."""
        return monotonic() - self._sent_at if self._is_committing else None

    def commit_if_due(self, consumer: Consumer) -> None:
        """Send an asynchronous commit through `consumer`, if one is due."""
        now = monotonic()
        if self._is_committing or now - self._failed_at < _BACKOFF:
            return
        assignment = self._assignment
        with assignment.changed:
            partitions = list(assignment.partitions.values())
            reservation_size = assignment.reservation_size
            unreserved = [p for p in partitions if p.plan_reservation(reservation_size, time())]
            if now - self._refreshed_at > _REFRESH_INTERVAL:
                self._refreshed_at = now
            elif unreserved or assignment.has_confirmed_acks or now - self._sent_at > _ACK_DELAY:
                partitions = [p for p in partitions if p.changed or p in unreserved]
            else:
                return
            self._pending_snapshots = _take_snapshots(partitions, final=())
        if self._pending_snapshots:
            self._is_committing, self._sent_at = True, now
            consumer.commit(offsets=_to_offsets(self._pending_snapshots), asynchronous=True)

    def on_commit(self, error: KafkaError | None, results: list[TopicPartition]) -> None:
        """The client's callback for the result of an asynchronous commit."""
        self._is_committing = False
        self._record_result(self._pending_snapshots, error, results)

    def commit_now(self, consumer: Consumer, final: Collection[Partition] = ()) -> bool:
        """Commit all partitions synchronously, and return whether that succeeded.

        Partitions in `final` are about to be revoked, so their unused reservations are cancelled.
        """
        assignment = self._assignment
        with assignment.changed:
            for partition in assignment.partitions.values():
                partition.plan_reservation(assignment.reservation_size, time())
            snapshots = _take_snapshots(assignment.partitions.values(), final)
        if not snapshots:
            return True
        self._pending_snapshots.clear()  # Superseded, so its response must confirm nothing.
        try:
            results = consumer.commit(offsets=_to_offsets(snapshots), asynchronous=False)
        except KafkaException as error:
            return self._record_result(snapshots, error.args[0], [])
        return self._record_result(snapshots, None, results)

    def _record_result(
        self, snapshots: _Snapshots, error: KafkaError | None, results: list[TopicPartition]
    ) -> bool:
        error = error or next((result.error for result in results if result.error), None)
        with self._assignment.changed:
            for partition, state, reserved in snapshots:
                if error:
                    partition.changed = True
                else:
                    partition.committed, partition.reserved = state, reserved
            self._assignment.changed.notify_all()
        if error:
            self._failed_at = monotonic()
            translated = translate_error(error, self._url, "commit offsets")
            if error.code() == KafkaError.UNKNOWN_MEMBER_ID:
                self._assignment.mark_lost("its session timed out")
            elif not isinstance(translated, Unavailable):
                self._assignment.mark_failed(translated)
        return not error


def _take_snapshots(partitions: Collection[Partition], final: Collection[Partition]) -> _Snapshots:
    for partition in partitions:
        partition.changed = False
    return [(p, p.get_offset_state(final=p in final), p.planned) for p in partitions]


def _to_offsets(snapshots: _Snapshots) -> list[TopicPartition]:
    return [
        TopicPartition(partition.topic, partition.number, state.offset, state.metadata)
        for partition, state, _ in snapshots
    ]
