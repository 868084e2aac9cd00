"""The topics that a group reads, and detection of changes to the main topic."""

from collections.abc import Sequence
from concurrent.futures import Future
from enum import Enum
from time import monotonic

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import TopicDescription  # type: ignore[attr-defined]

from mqkit.adapter import ConfigError, Inlet, Place
from mqkit_kafka.cluster import Cluster
from mqkit_kafka.names import RETRY_DELAYS, get_group_id, get_place_topic, get_topic_name

_CHECK_INTERVAL = 2.0
_CHECK_TIMEOUT = 60.0


class TopicChange(Enum):
    """A change to the main topic. The value completes "topic NAME ..."."""

    UNREACHABLE = "cannot be reached"
    DELETED = "was deleted"
    REPLACED = "was deleted and recreated"
    GROWN = "has new partitions, so the retry partitions must be reassigned"


class SubscribedTopics:
    """A group's main topic and, if `has_retry`, its retry topic.

    Only the main topic is subscribed to, so that the assignor balances it. Retry partition n is
    assigned with main partition n, modulo the main partition count.
    """

    def __init__(self, cluster: Cluster, inlet: Inlet, *, has_retry: bool) -> None:
        self.group = get_group_id(inlet)
        self.topic = get_topic_name(inlet.channel)
        self.retry_topic = get_place_topic(inlet, Place.RETRY)
        self.retry_delays = _get_retry_delays(cluster, inlet) if has_retry else ()
        self._cluster = cluster
        self._description = cluster.describe_topic(self.topic)
        self._partition_count = len(self._description.partitions)
        self._pending_check: Future[TopicDescription] | None = None
        self._checked_at = monotonic()

    def add_retry_partitions(self, main: Sequence[TopicPartition]) -> list[TopicPartition]:
        """Return the partitions in `main` and the retry partitions assigned with them."""
        numbers = {name.partition for name in main}
        retries = [n for n in range(len(self.retry_delays)) if n % self._partition_count in numbers]
        return [*main, *(TopicPartition(self.retry_topic, number) for number in retries)]

    def get_delay(self, name: TopicPartition) -> float | None:
        """Return the delay in seconds of the partition `name`, or None in the main topic."""
        return None if name.topic == self.topic else self.retry_delays[name.partition]

    def poll_change(self) -> TopicChange | None:
        """Return a change to the main topic, which the consumer does not report. Never blocks."""
        pending_check, age = self._pending_check, monotonic() - self._checked_at
        if not pending_check:
            if age > _CHECK_INTERVAL:
                self._pending_check = self._cluster.describe_topic_async(self.topic)
                self._checked_at = monotonic()
            return None
        if not pending_check.done() and age < _CHECK_TIMEOUT:
            return None
        self._pending_check = None
        try:
            description = pending_check.result(0)
        except TimeoutError:
            return TopicChange.UNREACHABLE
        except KafkaException as error:
            was_deleted = error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART
            return TopicChange.DELETED if was_deleted else TopicChange.UNREACHABLE
        if str(description.topic_id) != str(self._description.topic_id):
            return TopicChange.REPLACED
        if self._partition_count < min(len(description.partitions), len(self.retry_delays)):
            return TopicChange.GROWN
        return None


def _get_retry_delays(cluster: Cluster, inlet: Inlet) -> Sequence[float]:
    """Return the delay in seconds of each partition of the retry topic."""
    topic = get_place_topic(inlet, Place.RETRY)
    partitions = cluster.get_partition_count(topic)
    if inlet.channel.ordered:
        return (0,) * partitions
    if partitions < len(RETRY_DELAYS):
        raise ConfigError(
            f'topic "{topic}" has {partitions} partitions; '
            f"give it {len(RETRY_DELAYS)}, one for each retry delay"
        )
    return RETRY_DELAYS
