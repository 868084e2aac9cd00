"""The Kafka adapter. A channel is a topic. An inlet is a consumer group and a topic per place."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from time import time
from typing import Any

from mqkit.adapter import (
    DELAY_LADDER,
    URL,
    Adapter,
    Browser,
    Channel,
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
)
from mqkit_kafka.browser import KafkaBrowser, encode_entries
from mqkit_kafka.cluster import Cluster
from mqkit_kafka.config import BATCH_COUNT, Config
from mqkit_kafka.names import RETRY_DELAYS, get_group_id, get_place_topic, get_topic_name
from mqkit_kafka.offset_state import OffsetState
from mqkit_kafka.records import encode_copies, encode_records
from mqkit_kafka.resources import Resources, create_plan, starts_at_end
from mqkit_kafka.subscribed_topics import SubscribedTopics
from mqkit_kafka.subscription import KafkaSubscription
from mqkit_kafka.writer import Writer

_RECORD_OVERHEAD = 256  # Bytes of batch and record framing, and of mqkit's own headers.


class KafkaAdapter(Adapter):
    """The `kafka://` adapter. `mqkit.adapter.Adapter` documents its methods."""

    blocks_in_c = True

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        super().__init__(url, timeout, client_options)
        self._config = Config(url, timeout, client_options)
        self._cluster = Cluster(self._config)
        self._resources = Resources(self._cluster, self._config.options)
        self._writer = Writer(self._config)
        self._dead_counts: dict[str, tuple[dict[int, range], int]] = {}

    def limits(self, channel: Channel) -> Limits:
        get_topic_name(channel)
        size = self._config.options.max_bytes
        limits = Limits(
            max_bytes=size - _RECORD_OVERHEAD,
            batch_count=BATCH_COUNT,
            batch_bytes=8 << 20,
            delay_steps=DELAY_LADDER,
            max_hold=23 * 3600,
            max_lease=1800,
        )
        if not channel.ordered:
            return limits
        # An ordered batch must fit in one request per partition, which Kafka stores or rejects
        # atomically. Given two requests from a new producer, it can reject the first and store the
        # second.
        count = min(BATCH_COUNT, size // _RECORD_OVERHEAD)
        return replace(limits, batch_bytes=size // 2, batch_count=count)

    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        return create_plan(channel, inlets)

    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        self._resources.declare(channel, inlets)

    def groups(self, channel: Channel) -> list[str] | None:
        return self._resources.list_groups(channel)

    def inspect(self, inlet: Inlet) -> Facilities:
        return self._resources.inspect(inlet)

    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        self._resources.delete(channel, inlets)
        self._writer.close()
        self._dead_counts.clear()

    def stats(self, inlet: Inlet) -> Stats:
        places = self.inspect(inlet).places
        ready = sum(self._count_backlog(inlet, get_topic_name(inlet.channel)).values())
        delayed = 0
        if Place.RETRY in places:
            retries = self._count_backlog(inlet, get_place_topic(inlet, Place.RETRY))
            ready += sum(retries.values()) if inlet.channel.ordered else retries[0]
            delayed = 0 if inlet.channel.ordered else sum(retries.values()) - retries[0]
        return Stats(
            ready, None, delayed, self._count_dead_letters(inlet) if Place.DEAD in places else None
        )

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        topic = channel.address or channel.name
        is_moved = any(map(attrgetter("native"), records))
        columns = encode_copies(records, compacted=False) if is_moved else encode_records(records)
        return self._writer.write_records(topic, columns, timeout)

    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        topic = get_place_topic(inlet, place)
        if place is Place.RETRY:  # A retry's own timestamp is the start of its delay.
            columns = encode_copies(records, compacted=False)
        else:
            has_originals = any(record.native for record in records)
            keeps_timestamps = has_originals and self._resources.keeps_timestamps(topic)
            columns = encode_entries(records, int(time() * 1000) if keeps_timestamps else 0)
        # An ordered retry topic is partitioned by key, so that a key stays with one member.
        if place is Place.RETRY and not inlet.channel.ordered:
            columns.partitions = [RETRY_DELAYS.index(record.delay) for record in records]
        return self._writer.write_records(topic, columns, self.timeout)

    def browse(self, inlet: Inlet, place: Place) -> Browser:
        group, topic = get_group_id(inlet), get_place_topic(inlet, place)
        offset_ranges = self._cluster.get_offset_ranges(topic)
        if place is not Place.RETRY:
            return KafkaBrowser(self._config, group, topic, offset_ranges, self._writer)
        for committed in self._cluster.get_committed_offsets(group, topic, offset_ranges):
            offset_range = offset_ranges[committed.partition]
            offset_ranges[committed.partition] = range(
                max(offset_range.start, committed.offset), offset_range.stop
            )
        return KafkaBrowser(self._config, group, topic, offset_ranges, None)

    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        has_retry = Place.RETRY in terms.facilities.places
        topics = SubscribedTopics(self._cluster, inlet, has_retry=has_retry)
        # If the retry topic exists, the group was declared: missing offsets have expired, and
        # starting at the end would skip messages.
        if starts_at_end(inlet) and (inlet.start or not has_retry):
            self._resources.initialize_offsets(
                inlet, self._cluster.get_offset_ranges(topics.topic), at_end=True
            )
        return KafkaSubscription(self._config, topics, terms)

    def has_flag(self, channel: Channel, flag: str) -> bool:
        return self._resources.has_flag(channel, flag)

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:
        self._resources.set_flag(channel, flag, value)

    def close(self) -> None:
        self._writer.close()
        self._cluster.close()

    def _count_backlog(self, inlet: Inlet, topic: str) -> dict[int, int]:
        """Return the number of records that the group has not acked, by partition of `topic`."""
        offset_ranges = self._cluster.get_offset_ranges(topic)
        backlog = {}
        for committed in self._cluster.get_committed_offsets(
            get_group_id(inlet), topic, offset_ranges
        ):
            offset_range = offset_ranges[committed.partition]
            state = OffsetState.from_commit(committed.offset, committed.metadata)
            backlog[committed.partition] = state.count_remaining(
                offset_range.start, offset_range.stop
            )
        return backlog

    def _count_dead_letters(self, inlet: Inlet) -> int:
        """Count the dead letters. This scans their topic, so the result is cached."""
        topic = get_place_topic(inlet, Place.DEAD)
        offset_ranges = self._cluster.get_offset_ranges(topic)
        counted_ranges, count = self._dead_counts.get(topic, ({}, 0))
        if offset_ranges != counted_ranges:
            with closing(
                KafkaBrowser(self._config, get_group_id(inlet), topic, offset_ranges, None)
            ) as entries:
                count = entries.count_entries()
            self._dead_counts[topic] = offset_ranges, count
        return count
