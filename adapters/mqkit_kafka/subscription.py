"""The subscription: delivers the records that a group member fetched, and records settlements."""

from collections.abc import Sequence
from time import monotonic

from mqkit.adapter import Delivery, Failures, LeaseLost, Subscription, Terms, Unavailable
from mqkit_kafka.assignment import Assignment
from mqkit_kafka.config import Config, get_heartbeat_interval
from mqkit_kafka.member import Member
from mqkit_kafka.offset_state import DONE
from mqkit_kafka.subscribed_topics import SubscribedTopics

_LEASE_LOST = "the message was released, or its Kafka partition has moved to another consumer"


class KafkaSubscription(Subscription):
    """Implements `mqkit.adapter.Subscription` on a `Member` thread, which does all the I/O."""

    def __init__(self, config: Config, topics: SubscribedTopics, terms: Terms) -> None:
        self._timeout = config.timeout
        self._recall = terms.recall
        self._assignment = Assignment(topics.group, terms.lease - get_heartbeat_interval(terms))
        self._woken = False
        self._round_robin_index = 0
        self._member = Member(config, topics, terms, self._assignment)
        self._member.start()

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        assignment = self._assignment
        deadline = monotonic() + timeout
        self.idle()
        with assignment.changed:
            if limit > assignment.prefetch:
                self.resize(limit)
            while not (deliveries := self._take_deliveries(limit)):
                remaining = deadline - monotonic()
                if remaining <= 0 or self._woken or assignment.pending_recalls:
                    break
                assignment.changed.wait(remaining)
            self._woken = False
            assignment.record_received(len(deliveries))
        if deliveries:
            assignment.wakeup.set()
        else:
            self.idle()
        return deliveries

    def _take_deliveries(self, limit: int) -> list[Delivery]:
        self._assignment.raise_if_failed()
        partitions = [
            partition
            for partition in self._assignment.partitions.values()
            if (partition.released or partition.has_due_records) and not partition.is_revoking
        ]
        deliveries: list[Delivery] = []
        self._round_robin_index += 1
        for index in range(len(partitions)):
            deliveries += partitions[
                (self._round_robin_index + index) % len(partitions)
            ].take_deliveries(limit - len(deliveries))
        return deliveries

    def idle(self) -> None:
        assignment = self._assignment
        assignment.raise_if_failed()
        if assignment.pending_recalls:
            with assignment.changed:
                recalled = [
                    d
                    for partition in assignment.pending_recalls
                    for d in partition.in_flight.values()
                ]
                assignment.pending_recalls = []
            if recalled:
                self._recall(recalled)

    def resize(self, prefetch: int) -> None:
        self._assignment.prefetch = max(prefetch, 1)
        self._assignment.wakeup.set()

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        assignment = self._assignment
        failures: Failures = {}
        with assignment.changed:
            assignment.raise_if_failed()
            for index, delivery in enumerate(deliveries):
                partition, offset = delivery.source, delivery.handle
                if partition.in_flight.get(offset) is delivery:
                    del partition.in_flight[offset]
                    partition.changed = True
                elif offset in partition.in_flight or offset in partition.released:
                    failures[index] = LeaseLost(_LEASE_LOST)
            if confirm:
                failures |= self._wait_for_commit(deliveries, failures)
        return failures

    def _wait_for_commit(self, deliveries: Sequence[Delivery], failures: Failures) -> Failures:
        assignment = self._assignment
        assignment.has_confirmed_acks = True
        assignment.wakeup.set()
        deadline = monotonic() + self._timeout
        waiting = {i: d for i, d in enumerate(deliveries) if i not in failures}
        while waiting := {i: d for i, d in waiting.items() if not _is_committed(d)}:
            assignment.raise_if_failed()
            if not assignment.changed.wait(deadline - monotonic()) or monotonic() > deadline:
                break
        return dict.fromkeys(waiting, Unavailable("Kafka has not confirmed the ack yet"))

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        assignment = self._assignment
        failures: Failures = {}
        with assignment.changed:
            assignment.raise_if_failed()
            for index, delivery in enumerate(deliveries):
                partition, offset = delivery.source, delivery.handle
                if partition.in_flight.get(offset) is delivery:
                    partition.release(offset)
                else:
                    failures[index] = LeaseLost(_LEASE_LOST)
            assignment.changed.notify_all()
        assignment.wakeup.set()
        return failures

    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        self._assignment.raise_if_failed()
        return {}

    def wake(self) -> None:
        with self._assignment.changed:
            self._woken = True
            self._assignment.changed.notify_all()

    def close(self) -> None:
        self._assignment.closing = True
        self._assignment.wakeup.set()
        self._member.join(self._timeout)


def _is_committed(delivery: Delivery) -> bool:
    return bool(delivery.source.committed.get_state(delivery.handle) == DONE)
