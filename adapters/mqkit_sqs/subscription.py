"""Long polls on one queue: one while idle, and several under load."""

import math
from collections.abc import Sequence
from functools import partial

from mqkit.adapter import Delivery, Failures, Polls, Subscription, Terms
from mqkit_sqs.queue import MAX_CONCURRENT_REQUESTS, Queue
from mqkit_sqs.sending import BATCH_COUNT

_RESPONSE_SECONDS = 0.25
"""The usual upper bound for the response to a poll of a queue that is not empty."""
_ACK_BACKLOG = MAX_CONCURRENT_REQUESTS * BATCH_COUNT
"""The number of acks that fit one round trip."""


class SQSSubscription(Subscription):
    """Each poll is a message count. Their sum never exceeds the last `limit` of `receive`."""

    def __init__(self, queue: Queue, terms: Terms, poll_seconds: int) -> None:
        self._queue = queue
        self._lease = math.ceil(terms.lease)
        # A dead worker's poll must end before its leases expire, or it would receive the same
        # messages again and raise their delivery counts.
        self._poll_seconds = max(1, min(poll_seconds, self._lease * 2 // 3))
        self._max_poll_count = 1
        self._has_ack_backlog = False
        self._polls: Polls[int, Delivery] = Polls(
            "mqkit-sqs-poll",
            terms.lease,
            self._run_poll,
            lambda _, deliveries: queue.release(deliveries),
        )

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        return self._polls.take(limit, timeout, partial(self._get_next_poll, limit))

    def resize(self, prefetch: int) -> None:
        self._polls.want(prefetch > 0)

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        self._has_ack_backlog = len(deliveries) > _ACK_BACKLOG
        try:
            return self._queue.remove(deliveries)
        finally:
            self._has_ack_backlog = False

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        return self._queue.release(deliveries)

    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        return self._queue.set_leases(deliveries, self._lease)

    def wake(self) -> None:
        self._polls.wake()

    def close(self) -> None:
        self._polls.close(_RESPONSE_SECONDS)

    def _get_next_poll(self, limit: int, in_flight: list[int]) -> int | None:
        free_slots = limit - sum(in_flight)
        # Acks have priority, because a crash reruns every handled message that is not yet deleted.
        max_poll_count = (
            min(self._max_poll_count, MAX_CONCURRENT_REQUESTS // 4)
            if self._has_ack_backlog
            else self._max_poll_count
        )
        return (
            min(free_slots, BATCH_COUNT)
            if free_slots > 0 and len(in_flight) < max_poll_count
            else None
        )

    def _run_poll(self, count: int) -> list[Delivery]:
        deliveries = []
        try:
            deliveries = self._queue.receive(count, timeout=self._poll_seconds, lease=self._lease)
        finally:
            step = 1 if 2 * len(deliveries) >= BATCH_COUNT else -1
            self._max_poll_count = max(1, min(self._max_poll_count + step, MAX_CONCURRENT_REQUESTS))
        return deliveries
