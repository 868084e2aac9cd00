"""Lookup, creation and deletion of topics and subscriptions."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mqkit.adapter import (
    Channel,
    ConfigError,
    DefinitionMismatch,
    Inlet,
    NotFound,
    Place,
    create_mismatch_error,
)
from mqkit_pubsub import api
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.errors import AlreadyExists, PermissionDenied
from mqkit_pubsub.grants import Grants
from mqkit_pubsub.names import Names, get_existing_subscription, is_subscription
from mqkit_pubsub.subscribers import PubSubSubscriberCheck

MAX_DELIVERIES = 100
"""Pub/Sub's maximum delivery limit. It is a fallback: the core dead-letters much earlier."""

_DEFINITION_LABEL = "mqkit-v1"


class Resources:
    def __init__(self, connection: Connection, names: Names) -> None:
        self._call_method = connection.call_method
        self._connection = connection
        self._names = names
        self._grants = Grants(connection)
        self._retention = {"seconds": (7 if connection.options.emulator else 31) * 86400}
        self._topics_by_subscription: dict[str, str] = {}
        self._dead_letter_addresses: dict[Inlet, str] = {}
        self._subscriber_checks: dict[str, PubSubSubscriberCheck] = {}

    def get_subscriber_check(self, topic: str) -> PubSubSubscriberCheck:
        if check := self._subscriber_checks.get(topic):
            return check
        check = PubSubSubscriberCheck(self._connection, topic)
        return self._subscriber_checks.setdefault(topic, check)

    def list_subscriptions(self, channel: Channel) -> list[str]:
        """Return the paths of the channel's subscriptions, or raise `NotFound`."""
        topic = self.get_topic(channel)
        paths = self.get_subscriber_check(topic).list_subscriptions(self._connection.timeout)
        if not paths:  # The emulator returns an empty list for a topic that does not exist.
            self._call_method(api.GET_TOPIC, topic=topic)
        return paths

    def get_topic(self, channel: Channel) -> str:
        return self._resolve_topic(self._names.get_topic(channel))

    def get_place_topic(self, inlet: Inlet, place: Place) -> str:
        if place is Place.DEAD:
            return self._resolve_topic(self._get_dead_letter_address(inlet))
        return self._names.get_place_topic(inlet, place)

    def get_place_subscription(self, inlet: Inlet, place: Place) -> str:
        if place is Place.DEAD and is_subscription(inlet.dead_letter):
            return self._get_dead_letter_address(inlet)
        return self._names.get_place_subscription(inlet, place)

    def describe_subscription(self, subscription: str) -> Any:
        """Return the settings of `subscription`, or None if this login may only consume from it."""
        with suppress(PermissionDenied):
            return self._call_method(api.GET_SUBSCRIPTION, subscription=subscription)
        if self._has_permission(subscription, "pubsub.subscriptions.consume"):
            return None
        raise PermissionDenied(
            f'subscription "{subscription}" does not exist or may not be read; create it, and '
            "grant roles/pubsub.subscriber on it"
        )

    def has_place(self, inlet: Inlet, place: Place) -> bool:
        with suppress(NotFound, PermissionDenied):
            topic = self.get_place_topic(inlet, place)
            if place is Place.DEAD:  # Another service may read the dead letters.
                self.get_subscriber_check(topic).verify_subscribers(self._connection.timeout)
            else:
                self.describe_subscription(self.get_place_subscription(inlet, place))
            return self._has_permission(topic, "pubsub.topics.publish")
        return False

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        if not channel.address:
            self._declare_topic(channel)
        for inlet in inlets if channel.fanout else inlets or [Inlet(channel)]:
            self._declare_inlet(inlet)

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        names = self._names
        by_group = {inlet.group: inlet for inlet in inlets}
        if not channel.fanout:
            by_group.setdefault("", Inlet(channel))
        with suppress(NotFound):
            for path in self.list_subscriptions(channel) if channel.fanout else ():
                if group := names.get_group_name(channel, path):
                    by_group.setdefault(group, Inlet(channel, group))
        subscriptions = [names.get_subscription(inlet) for inlet in by_group.values()]
        topics = [names.get_topic(channel)]
        if not channel.address:
            self._delete_flags(channel)
        external_paths: set[str | None] = {names.get_topic(channel) if channel.address else None}
        for inlet in by_group.values():
            subscriptions += [names.get_place_subscription(inlet, place) for place in Place]
            topics += [names.get_place_topic(inlet, place) for place in Place]
            external_paths.add(names.get_dead_letter(inlet))
            external_paths.add(
                names.get_subscription(inlet) if get_existing_subscription(inlet) else None
            )
        for method, paths in (api.DELETE_SUBSCRIPTION, subscriptions), (api.DELETE_TOPIC, topics):
            for path in paths:
                if path not in external_paths:
                    with suppress(NotFound):
                        self._call_method(method, **{method.subject: path})
        for topic in topics:
            self._subscriber_checks.pop(topic, None)

    def get_flags(self, channel: Channel) -> set[str]:
        """Return the flags that are set, which are the labels of a topic of their own.

        They are not labels of the channel's topic, because the emulator cannot update those.
        """
        with suppress(NotFound, PermissionDenied):
            return set(
                self._call_method(api.GET_TOPIC, topic=self._names.get_flags_topic(channel)).labels
            )
        return set()

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        flags = self.get_flags(channel)
        if (flag in flags) == value:
            return
        if flags:
            self._delete_flags(channel)
        if labels := dict.fromkeys(flags ^ {flag}, "true"):
            with suppress(AlreadyExists, PermissionDenied):
                path = self._names.get_flags_topic(channel)
                self._call_method(api.CREATE_TOPIC, name=path, labels=labels)

    def _delete_flags(self, channel: Channel) -> None:
        with suppress(NotFound, PermissionDenied):
            self._call_method(api.DELETE_TOPIC, topic=self._names.get_flags_topic(channel))

    def _declare_topic(self, channel: Channel) -> None:
        path = self._names.get_topic(channel)
        definition = ("ordered-" if channel.ordered else "") + (
            "topic" if channel.fanout else "queue"
        )
        with suppress(AlreadyExists):
            self._call_method(api.CREATE_TOPIC, name=path, labels={_DEFINITION_LABEL: definition})
            self._delete_flags(channel)  # Left over if another tool deleted the topic.
            return
        existing = self._call_method(api.GET_TOPIC, topic=path).labels.get(
            _DEFINITION_LABEL, definition
        )
        if existing != definition:
            article = "an" if existing.startswith("ordered") else "a"
            raise create_mismatch_error(channel, f"{article} {existing.replace('-', ' ')}")

    def _declare_inlet(self, inlet: Inlet) -> None:
        """Declare the places first, so that an inlet never has messages that it cannot retry."""
        ordered, existing_address = inlet.channel.ordered, get_existing_subscription(inlet)
        self._require_history(inlet)
        for place in (Place.DEAD, Place.TRIALS, Place.RETRY):
            topic = self.get_place_topic(inlet, place)
            if topic == self._names.get_place_topic(inlet, place):
                with suppress(AlreadyExists):
                    self._call_method(api.CREATE_TOPIC, name=topic)
            if place is Place.RETRY:
                self._declare_source(inlet, self.get_place_subscription(inlet, place), topic)
            elif place is Place.TRIALS or not is_subscription(inlet.dead_letter):
                self._declare_subscription(self.get_place_subscription(inlet, place), topic)
        self._grants.grant_role(self.get_place_topic(inlet, Place.DEAD), "roles/pubsub.publisher")
        path = self._names.get_subscription(inlet)
        if existing_address:
            require_order(self.describe_subscription(path), ordered)
        elif self._declare_source(
            inlet, path, self.get_topic(inlet.channel)
        ) and _starts_at_earliest(inlet):
            self._call_method(api.SEEK, subscription=path, time={"seconds": 1})

    def _declare_source(self, inlet: Inlet, path: str, topic: str) -> bool:
        """Declare a consumers' subscription, and return whether it is new.

        Pub/Sub counts deliveries only under a dead-letter policy.
        """
        policy = {
            "dead_letter_topic": self.get_place_topic(inlet, Place.DEAD),
            "max_delivery_attempts": MAX_DELIVERIES,
        }
        created = self._declare_subscription(path, topic, inlet.channel.ordered, policy)
        self._grants.grant_role(path, "roles/pubsub.subscriber")
        return created

    def _declare_subscription(
        self, path: str, topic: str, ordered: bool = False, policy: Any = None
    ) -> bool:
        with suppress(AlreadyExists):
            self._call_method(
                api.CREATE_SUBSCRIPTION,
                name=path,
                topic=topic,
                ack_deadline_seconds=10,
                message_retention_duration=self._retention,
                expiration_policy={},  # The default policy deletes it after 31 idle days.
                enable_message_ordering=ordered,
                dead_letter_policy=policy,
            )
            self.get_subscriber_check(topic).add_expected(path)
            return True
        existing = self._call_method(api.GET_SUBSCRIPTION, subscription=path)
        # Compare only the names: a path may have the project's id or its number.
        if existing.topic.rpartition("/")[2] != topic.rpartition("/")[2]:
            raise DefinitionMismatch(
                f'subscription "{path}" exists on "{existing.topic}", not on "{topic}"; '
                "drain and delete it, or use another name"
            )
        require_order(existing, ordered)
        self.get_subscriber_check(topic).add_expected(path)
        return False

    def _require_history(self, inlet: Inlet) -> None:
        if inlet.start == "latest" and not inlet.channel.fanout:
            raise ConfigError(f'Pub/Sub cannot skip the backlog of queue "{inlet.name}"')
        if _starts_at_earliest(inlet):
            topic = self._call_method(api.GET_TOPIC, topic=self.get_topic(inlet.channel))
            if not topic.HasField("message_retention_duration"):
                raise ConfigError(
                    f'topic "{topic.name}" keeps no messages, so "{inlet.name}" cannot start at '
                    "the earliest; give the topic a message retention, or omit start="
                )

    def _get_dead_letter_address(self, inlet: Inlet) -> str:
        """Return `dead_letter`, or an existing subscription's dead-letter topic, or the default."""
        if inlet not in self._dead_letter_addresses:
            address = self._names.get_dead_letter(inlet)
            if not address and get_existing_subscription(inlet):
                existing = self.describe_subscription(self._names.get_subscription(inlet))
                address = existing.dead_letter_policy.dead_letter_topic if existing else None
            self._dead_letter_addresses[inlet] = address or self._names.get_place_topic(
                inlet, Place.DEAD
            )
        return self._dead_letter_addresses[inlet]

    def _resolve_topic(self, path: str) -> str:
        if is_subscription(path) and path not in self._topics_by_subscription:
            topic = self._call_method(api.GET_SUBSCRIPTION, subscription=path).topic
            if not topic.startswith("projects/"):
                raise NotFound(f'the topic of subscription "{path}" was deleted')
            self._topics_by_subscription[path] = topic
        return self._topics_by_subscription.get(path, path)

    def _has_permission(self, resource: str, permission: str) -> bool:
        if self._connection.options.emulator:
            return True
        response = self._call_method(
            api.TEST_PERMISSIONS, resource=resource, permissions=[permission]
        )
        return permission in response.permissions


def require_order(subscription: Any, ordered: bool) -> None:
    if ordered and subscription and not subscription.enable_message_ordering:
        raise ConfigError(
            f'subscription "{subscription.name}" was created without message ordering, which '
            "cannot be added; use another, or ordered=False"
        )


def _starts_at_earliest(inlet: Inlet) -> bool:
    return inlet.start == "earliest" and inlet.channel.fanout
