"""Subscriptions. A lease lasts as long as the connection, whose thread sends the heartbeats."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NoReturn

from mqkit.adapter import (
    ConfigError,
    Delivery,
    Error,
    Failures,
    Inlet,
    LeaseLost,
    Subscription,
    SubscriptionLost,
    Terms,
)
from mqkit_rabbitmq.connection import Connection, Reply
from mqkit_rabbitmq.consumers import DeliveryBuffer, QueueConsumer, ShardConsumer, SharedConsumer
from mqkit_rabbitmq.membership import Membership
from mqkit_rabbitmq.topology import MAX_HOLD, get_queues

_MAX_PREFETCH = 0xFFFF


class _BaseSubscription(Subscription):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._buffer = DeliveryBuffer()
        self._consumers: list[QueueConsumer] = []
        self._probe_channel = connection.open_channel()
        connection.on_failure = self._buffer.wake

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        self._raise_if_failed()
        deliveries = self._buffer.take_deliveries(limit, timeout)
        self._raise_if_failed()
        return deliveries

    def idle(self) -> None:
        self._raise_if_failed()

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        failures, groups = self._group_by_consumer(deliveries)
        for consumer, tags in groups.items():
            self._ack_tags(consumer, tags, confirm)
        return failures

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        failures, groups = self._group_by_consumer(deliveries)

        def release() -> None:
            for consumer, tags in groups.items():
                if not consumer.closed:
                    consumer.release(tags)

        self._connection.post_task(release)
        return failures

    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        try:
            self._connection.send_request(self._probe_channel, "basic_qos")
        except Error as error:
            self._raise_error(error)
        return {}

    def wake(self) -> None:
        self._buffer.wake()

    def close(self) -> None:
        def close_consumers() -> None:
            for consumer in self._consumers:
                consumer.close()

        self._connection.post_task(close_consumers)
        self._connection.close(self._connection.timeout)

    def _ack_tags(self, consumer: QueueConsumer, tags: list[int], confirm: bool) -> None:
        def ack(confirmed: Reply | None = None) -> None:
            if not consumer.closed:
                consumer.ack(tags, confirmed)

        if not confirm:
            self._connection.post_task(ack)
            return
        try:
            self._connection.call_and_wait(ack, consumer.channel)
        except Error as error:
            self._raise_error(error)

    def _group_by_consumer(
        self, deliveries: Sequence[Delivery]
    ) -> tuple[Failures, dict[QueueConsumer, list[int]]]:
        self._raise_if_failed()
        failures: Failures = {}
        groups: dict[QueueConsumer, list[int]] = defaultdict(list)
        for index, delivery in enumerate(deliveries):
            consumer = delivery.source
            if consumer.closed:
                failures[index] = LeaseLost(f"the message went back to queue {consumer.queue!r}")
            else:
                groups[consumer].append(delivery.handle)
        return failures, groups

    def _raise_if_failed(self) -> None:
        if failure := self._connection.failure:
            kind = ConfigError if isinstance(failure, ConfigError) else SubscriptionLost
            raise kind(str(failure)) from None

    def _raise_error(self, error: Error) -> NoReturn:
        self._raise_if_failed()
        raise error


class QueueSubscription(_BaseSubscription):
    def __init__(self, connection: Connection, inlet: Inlet, terms: Terms) -> None:
        super().__init__(connection)
        self._prefetch = 1
        self._consumer = SharedConsumer(
            connection,
            get_queues(inlet)[0],
            self._buffer,
            # The broker's timeout starts at prefetch, earlier than the core's.
            ack_timeout=min(2 * terms.max_hold + 60, MAX_HOLD),
            add_routing_key=inlet.channel.fanout and bool(inlet.channel.address),
        )
        self._consumers.append(self._consumer)

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        # Wait for an empty buffer, or each resize would add another prefetch window to it.
        if (prefetch := self._prefetch) and not self._consumer.prefetch and not self._buffer:
            self._connection.post_task(lambda: self._consumer.start(prefetch))
        return super().receive(limit, timeout)

    def resize(self, prefetch: int) -> None:
        prefetch = min(prefetch, _MAX_PREFETCH)
        if prefetch != self._prefetch:
            self._prefetch = prefetch
            self._connection.post_task(self._consumer.stop if prefetch else self._consumer.pause)


class ShardedSubscription(_BaseSubscription):
    def __init__(
        self, connection: Connection, membership_connection: Connection, inlet: Inlet, terms: Terms
    ) -> None:
        super().__init__(connection)
        self._shards = get_queues(inlet)
        self._recall = terms.recall
        self._owned: dict[int, ShardConsumer] = {}
        self._membership = Membership(membership_connection, inlet, self._buffer.wake)

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        self.idle()
        return super().receive(limit, timeout)

    def idle(self) -> None:
        if failure := self._membership.connection.failure:
            self._connection.abort_connection(failure)
        self._raise_if_failed()
        try:
            self._rebalance_shards(self._membership.share)
        except Error as error:
            self._raise_error(error)

    def resize(self, prefetch: int) -> None:
        self._membership.set_active(prefetch > 0)

    def close(self) -> None:
        super().close()
        self._membership.close()

    def _rebalance_shards(self, share: range) -> None:
        for shard, consumer in list(self._owned.items()):
            if consumer.closed:
                del self._owned[shard]
            elif shard not in share and not consumer.is_releasing:
                self._release_shard(consumer)
        for shard in share:
            if shard not in self._owned:
                self._owned[shard] = ShardConsumer(
                    self._connection, self._shards[shard], self._buffer
                )
                self._consumers = list(self._owned.values())

    def _release_shard(self, consumer: ShardConsumer) -> None:
        if held := self._connection.call_and_wait(lambda reply: reply(consumer.release_shard())):
            self._recall(held)
