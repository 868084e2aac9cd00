"""The Pub/Sub adapter. A channel is a topic, an inlet is a subscription, and a place has both."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from mqkit.adapter import (
    URL,
    Adapter,
    Browser,
    Channel,
    ConfigError,
    EmptyBrowser,
    Facilities,
    Failures,
    Inlet,
    Limits,
    Place,
    Plan,
    Record,
    Stats,
    Subscription,
    Terms,
    Unavailable,
)
from mqkit_pubsub.browser import PubSubBrowser
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.errors import PermissionDenied
from mqkit_pubsub.leases import MAX_DEADLINE
from mqkit_pubsub.names import Names, get_existing_subscription, is_subscription
from mqkit_pubsub.publisher import REQUEST_BYTES, REQUEST_COUNT, publish_records
from mqkit_pubsub.resources import MAX_DELIVERIES, Resources, require_order
from mqkit_pubsub.subscription import PubSubSubscription

_PERMISSIONS = (
    "pubsub.subscriptions.consume",
    "pubsub.subscriptions.get",
    "pubsub.topics.get",
    "pubsub.topics.publish",
)


class PubSubAdapter(Adapter):
    blocks_in_c = True

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        super().__init__(url, timeout, client_options)
        self._connection = Connection(url, timeout, client_options)
        self._names = Names(self._connection.project)
        self._resources = Resources(self._connection, self._names)

    def limits(self, channel: Channel) -> Limits:
        if channel.fanout and is_subscription(channel.address):
            raise ConfigError(
                f'"{channel.address}" is a subscription; give it as the address of a Queue or Group'
            )
        return Limits(
            max_bytes=REQUEST_BYTES - 500_000,  # Escaping may make headers several times longer.
            batch_count=REQUEST_COUNT,
            batch_bytes=1 << 20,
            parallel_sends=8,
            delay_steps=range(1, MAX_DEADLINE + 1),
            max_lease=MAX_DEADLINE,
            counts_ready=False,
            duplicates=True,
        )

    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        names = self._names
        resources = [] if channel.address else [("topic", names.get_topic(channel))]
        for inlet in inlets:
            if not get_existing_subscription(inlet):
                resources.append(("subscription", names.get_subscription(inlet)))
            for place in Place:
                address = inlet.dead_letter if place is Place.DEAD else None
                if not address:
                    resources.append(("topic", names.get_place_topic(inlet, place)))
                if not is_subscription(address):
                    resources.append(("subscription", names.get_place_subscription(inlet, place)))
        return Plan(resources, _PERMISSIONS)

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        self._resources.declare(channel, inlets)

    def groups(self, channel: Channel) -> list[str] | None:
        try:
            paths = self._resources.list_subscriptions(channel)
        except PermissionDenied:
            return None
        groups = [self._names.get_group_name(channel, path) for path in paths]
        own_groups = sorted(group for group in groups if group is not None)
        return None if paths and not own_groups else own_groups

    def inspect(self, inlet: Inlet) -> Facilities:
        subscription = self._resources.describe_subscription(self._names.get_subscription(inlet))
        require_order(subscription, inlet.channel.ordered)
        places = frozenset(place for place in Place if self._resources.has_place(inlet, place))
        limit = subscription.dead_letter_policy.max_delivery_attempts if subscription else 0
        # A retry is a new message, so mqkit's own dead-letter policy does not limit attempts.
        return Facilities(places, limit if 0 < limit < MAX_DELIVERIES else None)

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        self._resources.delete(channel, inlets)

    def stats(self, inlet: Inlet) -> Stats:
        self._resources.describe_subscription(self._names.get_subscription(inlet))
        return Stats(None, None, None, None)  # Only Cloud Monitoring has counts, minutes late.

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        deadline = monotonic() + timeout
        try:
            topic = self._resources.get_topic(channel)
            self._resources.get_subscriber_check(topic).verify_subscribers(timeout)
        except Unavailable as error:
            error.maybe_sent = False
            raise
        remaining = deadline - monotonic()
        return publish_records(
            self._connection, topic, records, remaining, ordered=channel.ordered, is_place=False
        )

    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        topic, ordered = self._resources.get_place_topic(inlet, place), inlet.channel.ordered
        self._resources.get_subscriber_check(topic).verify_subscribers(self.timeout)
        return publish_records(
            self._connection, topic, records, self.timeout, ordered=ordered, is_place=True
        )

    def browse(self, inlet: Inlet, place: Place) -> Browser:
        if place is Place.RETRY:
            return EmptyBrowser()
        return PubSubBrowser(self._connection, self._resources.get_place_subscription(inlet, place))

    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        retry = None
        if Place.RETRY in terms.facilities.places:
            retry = self._names.get_place_subscription(inlet, Place.RETRY)
        return PubSubSubscription(
            self._connection, self._names.get_subscription(inlet), retry, terms
        )

    def has_flag(self, channel: Channel, flag: str) -> bool:
        # Administrator operations have a quota, whose exhaustion must not stop a consumer or send.
        with suppress(Unavailable):
            return not channel.address and flag in self._resources.get_flags(channel)
        return False

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        if not channel.address:
            with suppress(Unavailable):
                self._resources.set_flag(channel, flag, value)

    def close(self) -> None:
        self._connection.close()
