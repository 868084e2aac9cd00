"""A pass over a Pub/Sub subscription."""

from collections.abc import Sequence
from time import monotonic

from mqkit.adapter import Delivery, Failures, LeasedBrowser
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.encoding import decode_messages
from mqkit_pubsub.leases import MAX_DEADLINE, ack_deliveries, pull_messages, set_deadlines

_EMPTY_TIMEOUT = 5
"""Seconds of empty pulls that end a pass. Unlike the emulator, Pub/Sub may return none early."""


class PubSubBrowser(LeasedBrowser):
    def __init__(self, connection: Connection, subscription: str) -> None:
        super().__init__(MAX_DEADLINE, fill_batches=False)
        self._connection = connection
        self._subscription = subscription

    def receive_batch(self, limit: int, lease: int) -> list[Delivery]:
        deadline = monotonic() + (0 if self._connection.options.emulator else _EMPTY_TIMEOUT)
        while True:
            timeout = max(0.0, deadline - monotonic())
            received = pull_messages(self._connection, self._subscription, limit, timeout)
            if received or monotonic() + 1 > deadline:
                break
        batch = decode_messages(received, self._subscription)
        for delivery, each in zip(batch, received, strict=True):
            delivery.sent_at = each.message.publish_time.ToMicroseconds() / 1e6
        self.set_leases(batch, lease)
        return batch

    def set_leases(self, deliveries: Sequence[Delivery], lease: int) -> None:
        set_deadlines(self._connection, deliveries, lease)

    def delete_batch(self, deliveries: Sequence[Delivery]) -> Failures:
        return ack_deliveries(self._connection, deliveries)
