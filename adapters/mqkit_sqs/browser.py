"""A pass over an SQS queue."""

from collections.abc import Hashable, Sequence

from mqkit.adapter import Delivery, Failures, LeasedBrowser
from mqkit_sqs.queue import Queue
from mqkit_sqs.sending import BATCH_COUNT

_MAX_LEASE = 3600


class SQSBrowser(LeasedBrowser):
    def __init__(self, queue: Queue) -> None:
        super().__init__(_MAX_LEASE, fill_batches=True)
        self._queue = queue
        self._is_exhausted = False

    def receive_batch(self, limit: int, lease: int) -> list[Delivery]:
        if self._is_exhausted:
            return []
        # Only a long poll queries every server, so only its empty response means an empty queue.
        batch = self._queue.receive(min(limit, BATCH_COUNT), timeout=1, lease=lease)
        self._is_exhausted = not batch
        return batch

    def set_leases(self, deliveries: Sequence[Delivery], lease: int) -> None:
        self._queue.set_leases(deliveries, lease)

    def delete_batch(self, deliveries: Sequence[Delivery]) -> Failures:
        if self._queue.fifo:
            self._is_exhausted = False  # Deleting unblocks the rest of their message groups.
        return self._queue.remove(deliveries)

    def get_message_id(self, delivery: Delivery) -> Hashable:
        # `delivery.id` may be an SNS message id, which several SQS messages can share.
        return str(delivery.source)
