"""Creation, inspection and deletion of a channel's topics and consumer groups."""

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewTopic  # type: ignore[attr-defined]

from mqkit.adapter import (
    PARTITIONS,
    Channel,
    ConfigError,
    DefinitionMismatch,
    Error,
    Facilities,
    Inlet,
    NotFound,
    Place,
    Plan,
    create_mismatch_error,
)
from mqkit_kafka.cluster import Cluster
from mqkit_kafka.config import HEADROOM, Options
from mqkit_kafka.names import (
    RETRY_DELAYS,
    find_groups,
    get_definition_group,
    get_flags_group,
    get_group_id,
    get_place_topic,
    get_topic_name,
    list_owned_places,
)

_DELETE_POLICY = {"cleanup.policy": "delete"}
# Compaction skips the active segment, so segments must roll for tombstones to take effect.
_COMPACT_POLICY = {"cleanup.policy": "compact", "segment.ms": str(4 * 3600 * 1000)}
_TIMESTAMP_AGE_LIMITS = ("message.timestamp.before.max.ms", "message.timestamp.difference.max.ms")
_UNLIMITED = str(2**63 - 1)
_TOPIC_CONFIG_TTL = 60.0


def create_plan(channel: Channel, inlets: Sequence[Inlet]) -> Plan:
    """Return the resources and permissions for `channel` and `inlets`. Does no I/O."""
    resources = [] if channel.address else [("topic", get_topic_name(channel))]
    permissions = [f"Write, Read and Describe on topic {get_topic_name(channel)}"]
    for inlet in inlets:
        if not inlet.address:
            resources.append(("consumer group", get_group_id(inlet)))
        resources += [
            ("topic", get_place_topic(inlet, place)) for place in list_owned_places(inlet)
        ]
        permissions.append(f"Read and Describe on group {get_group_id(inlet)}")
        permissions += [
            f"Write, Read and Describe on topic {get_place_topic(inlet, p)}" for p in Place
        ]
    permissions.append(f"Read and Describe on group {get_flags_group(channel)} (optional)")
    return Plan(resources, permissions)


class Resources:
    """Implements the administrative methods of `mqkit.adapter.Adapter`."""

    def __init__(self, cluster: Cluster, options: Options) -> None:
        self._cluster = cluster
        self._options = options
        self._verified_counts: dict[str, int] = {}
        """By topic: the last `partitions` that matched, so that running clients survive a raise."""
        self._timestamp_checks: dict[str, tuple[float, bool]] = {}
        """By topic: when the result of `keeps_timestamps` expires, and that result."""

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        """Create what is missing of `channel` and `inlets`, and apply a higher partition count."""
        cluster, topic = self._cluster, get_topic_name(channel)
        if not channel.address:
            if not cluster.has_topic(topic):
                cluster.create_topics(
                    [self._create_topic_spec(topic, channel.partitions, _DELETE_POLICY)]
                )
            self._check_definition(channel)
            if (
                _has_explicit_partitions(channel)
                and cluster.get_partition_count(topic) < channel.partitions
            ):
                cluster.increase_partitions(topic, channel.partitions)
        partition_count = self._check_topic(channel)
        retry_partitions = partition_count if channel.ordered else len(RETRY_DELAYS)
        new_topics = []
        for inlet in inlets:
            if inlet.dead_letter:
                cluster.get_partition_count(inlet.dead_letter)
            # Read the end offsets before checking the topics, so that they precede any send that
            # follows a concurrent declare.
            offset_ranges = cluster.get_offset_ranges(topic)
            missing = [
                p
                for p in list_owned_places(inlet)
                if not cluster.has_topic(get_place_topic(inlet, p))
            ]
            # Offsets are committed before the retry topic is created. If that topic exists, missing
            # offsets have expired, and the group must not skip what was sent since.
            is_new = Place.RETRY in missing
            self.initialize_offsets(inlet, offset_ranges, at_end=is_new and starts_at_end(inlet))
            new_topics += [
                self._create_topic_spec(
                    get_place_topic(inlet, place), retry_partitions, _DELETE_POLICY
                )
                if place is Place.RETRY
                else self._create_topic_spec(get_place_topic(inlet, place), 1, _COMPACT_POLICY)
                for place in missing
            ]
        cluster.create_topics(new_topics)

    def initialize_offsets(
        self, inlet: Inlet, offset_ranges: dict[int, range], *, at_end: bool
    ) -> None:
        """If the group has no offsets, commit the end of `offset_ranges` or their start."""
        group, topic = get_group_id(inlet), get_topic_name(inlet.channel)
        if all(
            committed.offset < 0
            for committed in self._cluster.get_committed_offsets(group, topic, offset_ranges)
        ):
            offsets = [
                TopicPartition(topic, number, offset_range.stop if at_end else offset_range.start)
                for number, offset_range in offset_ranges.items()
            ]
            self._cluster.commit_offsets(group, offsets)

    def list_groups(self, channel: Channel) -> list[str] | None:
        """Return the groups of `channel`, or None if they cannot be determined."""
        self._check_topic(channel)
        if channel.address:
            return None
        if found := find_groups(self._cluster.list_topics(), channel):
            return found
        # Kafka hides topics that the ACLs deny, so an empty list is reliable only if this client
        # can read the channel's definition.
        try:
            return [] if self._read_definition(channel) else None
        except ConfigError:
            return None

    def inspect(self, inlet: Inlet) -> Facilities:
        """Return the places whose topics exist for `inlet`."""
        self._check_topic(inlet.channel)
        places = set()
        for place in Place:
            try:
                if self._cluster.has_topic(get_place_topic(inlet, place)):
                    places.add(place)
            except ConfigError:
                continue  # A topic that the ACLs deny is treated as missing.
        return Facilities(frozenset(places))

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        """Delete the topics and groups that mqkit created for `channel` and any of its inlets."""
        self._timestamp_checks.clear()
        self._verified_counts.pop(get_topic_name(channel), None)
        existing = self._cluster.list_topics()
        found = {group: Inlet(channel, group) for group in find_groups(existing, channel)}
        all_inlets = (found | {inlet.group: inlet for inlet in inlets}).values()
        topics = [
            get_place_topic(inlet, place)
            for inlet in all_inlets
            for place in list_owned_places(inlet)
        ]
        groups = [get_group_id(inlet) for inlet in all_inlets if not inlet.address]
        if not channel.address:
            topics.append(get_topic_name(channel))
            groups.append(get_definition_group(channel))
        self._cluster.delete_resources([topic for topic in topics if topic in existing], groups)
        with suppress(ConfigError):  # The permission for this group is optional.
            self._cluster.delete_resources([], [get_flags_group(channel)])

    def has_flag(self, channel: Channel, flag: str) -> bool:
        """Return whether `flag` is set. False if the ACLs deny access to the flags group."""
        with suppress(ConfigError, NotFound):
            return flag in self._read_flags(channel)
        return False

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        """Set or clear `flag`. Does nothing if the topic is missing or the ACLs deny the commit."""
        with suppress(ConfigError, NotFound):
            flags = self._read_flags(channel)
            if value or flag in flags:  # Setting it again restarts the offset's retention period.
                flags = flags | {flag} if value else flags - {flag}
                metadata = " ".join(["mqkit/1", *sorted(flags)])
                offset = TopicPartition(get_topic_name(channel), 0, 0, metadata)
                # A commit to a missing topic would be retried until the timeout.
                if self._cluster.has_topic(offset.topic):
                    self._cluster.commit_offsets(get_flags_group(channel), [offset])

    def keeps_timestamps(self, topic: str) -> bool:
        """Return whether `topic` stores an old timestamp and neither rejects nor expires it.

        False if the topic's settings cannot be read.
        """
        expires_at, result = self._timestamp_checks.get(topic, (0.0, False))
        if monotonic() >= expires_at:
            try:
                config = self._cluster.get_topic_config(topic)
            except Error:
                config = {}
            result = (
                config.get("cleanup.policy") == "compact"
                and config.get("message.timestamp.type") == "CreateTime"
                and all(config.get(n, _UNLIMITED) == _UNLIMITED for n in _TIMESTAMP_AGE_LIMITS)
            )
            self._timestamp_checks[topic] = monotonic() + _TOPIC_CONFIG_TTL, result
        return result

    def _check_topic(self, channel: Channel) -> int:
        """Return the topic's partition count. Raises `NotFound` or `DefinitionMismatch`."""
        topic = get_topic_name(channel)
        count = self._cluster.get_partition_count(topic)
        if not _has_explicit_partitions(channel):
            return count
        if count == channel.partitions:
            self._verified_counts[topic] = count
            return count
        if count > channel.partitions:
            if self._verified_counts.get(topic) == channel.partitions:
                return count
            reason = "Kafka cannot remove partitions"
        elif channel.address or channel.ordered:
            reason = "mqkit does not add partitions to an ordered topic or one with an address"
        else:
            reason = '"mqkit declare" has not added the others yet'
        raise DefinitionMismatch(
            f'Kafka topic "{topic}" has {count} partitions, not partitions={channel.partitions}, '
            f"and {reason}; to use the topic as it is, set partitions={count}"
        )

    def _read_flags(self, channel: Channel) -> set[str]:
        [offset] = self._cluster.get_committed_offsets(
            get_flags_group(channel), get_topic_name(channel), [0]
        )
        return set((offset.metadata or "").split()[1:])

    def _check_definition(self, channel: Channel) -> None:
        """Raise if `channel` differs from the stored definition, or else store it.

        Topics have no labels, so it is stored as offset metadata. Each commit restarts its
        retention.
        """
        kind = "topic" if channel.fanout else "queue"
        expected = f"ordered {kind}" if channel.ordered else f"unordered {kind}"
        found = self._read_definition(channel) or expected
        if found != expected:
            raise create_mismatch_error(channel, f"an {found}")
        partitions = self._cluster.get_partition_count(channel.name)
        if channel.ordered and partitions != channel.partitions:
            raise create_mismatch_error(channel, f"an {found} with {partitions} partitions")
        offset = TopicPartition(channel.name, 0, 0, f"mqkit/1 {expected}")
        self._cluster.commit_offsets(get_definition_group(channel), [offset])

    def _read_definition(self, channel: Channel) -> str:
        [offset] = self._cluster.get_committed_offsets(
            get_definition_group(channel), channel.name, [0]
        )
        return (offset.metadata or "").removeprefix("mqkit/1 ")

    def _create_topic_spec(self, name: str, partitions: int, settings: dict[str, str]) -> NewTopic:
        size = {"max.message.bytes": str(self._options.max_bytes + HEADROOM)}
        return NewTopic(name, partitions, self._options.replicas or -1, config=settings | size)


def _has_explicit_partitions(channel: Channel) -> bool:
    """Whether the definition sets `partitions`. The default accepts any existing count."""
    return channel.explicit_partitions or channel.partitions != PARTITIONS


def starts_at_end(inlet: Inlet) -> bool:
    """Return whether a new group for `inlet` skips the existing records."""
    return inlet.start == "latest" if inlet.start else inlet.channel.fanout
