"""Administrative requests: topics, their offset ranges and the offsets of groups."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from threading import Lock
from time import monotonic, sleep
from typing import Any

from confluent_kafka import (
    Consumer,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ResourceType,
    TopicDescription,
)

from mqkit.adapter import Error, NotFound, Unavailable
from mqkit_kafka.client_handle import ClientHandle, describe_partitions, fetch_metadata
from mqkit_kafka.config import Config

# Returned while a new topic or the group coordinator is still starting.
_TRANSIENT_CODES = {
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.REPLICA_NOT_AVAILABLE,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
}
_TIMEOUTS = {KafkaError._TIMED_OUT, KafkaError._TIMED_OUT_QUEUE, KafkaError._WAIT_COORD}
_RETRY_DELAY = 0.02


class Cluster:
    """Thread-safe. Each request waits up to `config.timeout` seconds and raises mqkit's errors."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._timeout = config.timeout
        self._lock = Lock()
        self._handle: ClientHandle[AdminClient] | None = None

    def list_topics(self) -> Collection[str]:
        """Return the names of the topics that the ACLs let this client describe."""
        metadata = self._run_with_admin(lambda admin: fetch_metadata(admin, None, self._timeout))
        return metadata.topics

    def get_partition_count(self, topic: str) -> int:
        """Return the partition count of `topic`, or raise `NotFound`."""
        timeout = self._timeout
        metadata = self._run_with_admin(lambda admin: describe_partitions(admin, topic, timeout))
        return len(metadata.partitions)

    def describe_topic(self, topic: str) -> TopicDescription:
        """Return the id and partitions of `topic`, or raise `NotFound`."""
        self.get_partition_count(topic)
        results = self._send_admin_request(
            f'describe topic "{topic}"', lambda _: {topic: self.describe_topic_async(topic)}
        )
        description: TopicDescription = results[topic]
        return description

    def describe_topic_async(self, topic: str) -> Future[TopicDescription]:
        """Request the id and partitions of `topic` without blocking."""
        topics = TopicCollection([topic])
        futures = self._run_with_admin(
            lambda handle: handle.client.describe_topics(topics, request_timeout=self._timeout)
        )
        return futures[topic]

    def has_topic(self, topic: str) -> bool:
        """Return whether `topic` exists."""
        try:
            return bool(self.get_partition_count(topic))
        except NotFound:
            return False

    def create_topics(self, topics: Sequence[NewTopic]) -> None:
        """Create those of `topics` that do not exist, and wait until all are usable."""
        if not topics:
            return
        self._send_admin_request(
            f'create topic "{topics[0].topic}"',
            lambda admin: admin.create_topics(list(topics), request_timeout=self._timeout),
            ignored_codes={KafkaError.TOPIC_ALREADY_EXISTS},
        )
        self._wait_until(lambda: all(self.has_topic(topic.topic) for topic in topics))
        for topic in topics:
            self.get_offset_ranges(topic.topic)  # Waits for each leader, whose metadata may lag.

    def increase_partitions(self, topic: str, count: int) -> None:
        """Raise the partition count of `topic` to at least `count`, and wait until it applies."""
        self._send_admin_request(
            f'add partitions to topic "{topic}"',
            lambda admin: admin.create_partitions(
                [NewPartitions(topic, count)], request_timeout=self._timeout
            ),
            ignored_codes={KafkaError.INVALID_PARTITIONS},  # Another process has added them.
        )
        self._wait_until(lambda: self.get_partition_count(topic) >= count)
        self.get_offset_ranges(topic)

    def get_topic_config(self, topic: str) -> dict[str, str]:
        """Return the effective settings of `topic`. Needs the DescribeConfigs permission."""
        resource = ConfigResource(ResourceType.TOPIC, topic)
        [entries] = self._send_admin_request(
            f'read the settings of topic "{topic}"',
            lambda admin: admin.describe_configs([resource], request_timeout=self._timeout),
        ).values()
        return {name: entry.value for name, entry in entries.items()}

    def delete_resources(self, topics: Sequence[str], groups: Sequence[str]) -> None:
        """Delete those of `topics` and `groups` that exist."""
        if topics:
            self._send_admin_request(
                f'delete topic "{topics[0]}"',
                lambda admin: admin.delete_topics(list(topics), request_timeout=self._timeout),
                ignored_codes={KafkaError.UNKNOWN_TOPIC_OR_PART},
            )
            self._wait_until(lambda: not any(map(self.has_topic, topics)))
        if groups:
            # A group with members cannot be deleted, but its offsets are deleted with the topics.
            self._send_admin_request(
                f'delete group "{groups[0]}"',
                lambda admin: admin.delete_consumer_groups(
                    list(groups), request_timeout=self._timeout
                ),
                ignored_codes={KafkaError.GROUP_ID_NOT_FOUND, KafkaError.NON_EMPTY_GROUP},
            )

    def get_offset_ranges(self, topic: str) -> dict[int, range]:
        """Return the range of offsets that `topic` holds, by partition."""
        numbers = range(self.get_partition_count(topic))

        def list_offsets(spec: Callable[[], OffsetSpec]) -> list[int]:
            results = self._send_admin_request(
                f'read the offsets of topic "{topic}"',
                lambda admin: admin.list_offsets(
                    {TopicPartition(topic, number): spec() for number in numbers},
                    isolation_level=IsolationLevel.READ_COMMITTED,
                    request_timeout=self._timeout,
                ),
            )
            return [results[TopicPartition(topic, number)].offset for number in numbers]

        starts, ends = list_offsets(OffsetSpec.earliest), list_offsets(OffsetSpec.latest)
        return dict(enumerate(map(range, starts, ends, strict=True)))

    def get_committed_offsets(
        self, group: str, topic: str, numbers: Collection[int]
    ) -> list[TopicPartition]:
        """Return the offsets of `group` for the partitions `numbers`. Negative means none."""
        partitions = [TopicPartition(topic, number) for number in numbers]
        return self._send_group_request(
            group,
            f'read the offsets of group "{group}"',
            lambda consumer: _fetch_offsets(consumer, partitions, self._timeout),
        )

    def commit_offsets(self, group: str, offsets: list[TopicPartition]) -> None:
        """Commit `offsets` for `group`. Does nothing if the group has members."""
        self._send_group_request(
            group,
            f'set the offsets of group "{group}"',
            lambda consumer: consumer.commit(offsets=offsets, asynchronous=False),
            ignored_codes={KafkaError.UNKNOWN_MEMBER_ID},
        )

    def close(self) -> None:
        """Discard the admin client. A later request creates a new one."""
        self._handle = None

    def _run_with_admin[T](self, operation: Callable[[ClientHandle[AdminClient]], T]) -> T:
        with self._lock:
            handle = self._handle or ClientHandle(
                AdminClient, self._config.get_admin_properties(), self._config.url
            )
            self._handle = handle
        try:
            return operation(handle)
        except Error as error:
            if isinstance(error, Unavailable) or handle.get_authentication_error():
                self._handle = None  # A new client has no stalled connection or stale error.
            raise

    def _send_admin_request(
        self,
        action: str,
        request: Callable[[AdminClient], Mapping[Any, Future[Any]]],
        ignored_codes: Collection[int] = (),
    ) -> dict[Any, Any]:
        """Send a request that returns one future per item, and return the results by item."""

        def send_once(admin: AdminClient) -> tuple[dict[Any, Any], list[KafkaError]]:
            outcome = _collect_results(request(admin))
            admin.poll(0)
            return outcome

        return self._run_with_admin(
            lambda handle: self._retry_transient_errors(handle, action, send_once, ignored_codes)
        )

    def _send_group_request(
        self,
        group: str,
        action: str,
        request: Callable[[Consumer], list[TopicPartition]],
        ignored_codes: Collection[int] = (),
    ) -> list[TopicPartition]:
        """Send a request to a group's coordinator, through a consumer that never joins the group.

        The admin client's equivalent calls crash the process if the coordinator moves, restarts or
        becomes unreachable.
        """

        def send_once(consumer: Consumer) -> tuple[list[TopicPartition], list[KafkaError]]:
            try:
                offsets = request(consumer)
            except KafkaException as error:
                consumer.poll(0)
                return [], [error.args[0]]
            return offsets, [offset.error for offset in offsets if offset.error]

        handle = ClientHandle(
            Consumer, self._config.get_offset_client_properties(group), self._config.url
        )
        with closing(handle.client):
            return self._retry_transient_errors(handle, action, send_once, ignored_codes)

    def _retry_transient_errors[C: (AdminClient, Consumer), T](
        self,
        handle: ClientHandle[C],
        action: str,
        send_once: Callable[[C], tuple[T, list[KafkaError]]],
        ignored_codes: Collection[int],
    ) -> T:
        deadline = monotonic() + self._timeout
        while True:
            results, errors = send_once(handle.client)
            error = next((error for error in errors if error.code() not in ignored_codes), None)
            if not error:
                return results
            if error.code() not in _TRANSIENT_CODES or monotonic() > deadline:
                raise handle.convert_error(error, action)
            sleep(_RETRY_DELAY)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = monotonic() + self._timeout
        while not condition():
            if monotonic() > deadline:
                raise Unavailable(
                    f"a topic change on {self._config.url} did not take effect "
                    f"within {self._timeout:g} s"
                )
            sleep(_RETRY_DELAY)


def _fetch_offsets(
    consumer: Consumer, partitions: list[TopicPartition], timeout: float
) -> list[TopicPartition]:
    """Return the committed offsets of `partitions`, waiting up to `timeout` seconds.

    Only `poll` reports that the ACLs deny the group, while `committed` keeps waiting for the
    coordinator. So this polls between attempts of increasing length.
    """
    deadline = monotonic() + timeout
    attempt_timeout = 0.1
    while True:
        try:
            return consumer.committed(partitions, min(attempt_timeout, timeout))
        except KafkaException as caught:
            timeout = deadline - monotonic()
            if timeout <= 0 or caught.args[0].code() not in _TIMEOUTS:
                raise
        event = consumer.poll(0)
        error = None if event is None else event.error()
        if error and error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            raise KafkaException(error)
        attempt_timeout *= 2


def _collect_results(futures: Mapping[Any, Future[Any]]) -> tuple[dict[Any, Any], list[KafkaError]]:
    results, errors = {}, []
    for item, future in futures.items():
        try:
            results[item] = future.result()
        except KafkaException as error:
            errors.append(error.args[0])
    return results, errors
