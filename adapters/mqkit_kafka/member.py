"""A consumer group member: the only thread that uses a subscription's Kafka consumer."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from threading import Thread
from time import monotonic, sleep, time
from typing import Any, NoReturn

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from mqkit.adapter import Error, NotFound, Terms, Unavailable
from mqkit_kafka.assignment import Assignment
from mqkit_kafka.client_handle import ClientHandle
from mqkit_kafka.committer import Committer
from mqkit_kafka.config import Config
from mqkit_kafka.offset_state import OffsetState
from mqkit_kafka.partition import Partition
from mqkit_kafka.records import decode_message
from mqkit_kafka.subscribed_topics import SubscribedTopics, TopicChange

_POLL_INTERVAL = 0.1
_BATCH_COUNT = 1000
_BATCH_BYTES = 1 << 20
_PREFETCH_BYTES = 4 << 20
_RETRY_PREFETCH_BYTES = 1 << 20
_PAUSE_AFTER = 0.25  # Seconds. Pausing discards fetched records, so a short stall must not pause.


class Member(Thread):
    """Polls independently of the handlers, to detect a rebalance or a lost session at once."""

    def __init__(
        self, config: Config, topics: SubscribedTopics, terms: Terms, assignment: Assignment
    ) -> None:
        super().__init__(name=f"mqkit-kafka-{topics.group}", daemon=True)
        self._topics = topics
        self._terms = terms
        self._timeout = config.timeout
        self._assignment = assignment
        self._committer = Committer(assignment, config.url)
        properties = {
            **config.get_member_properties(topics.group, terms),
            "on_commit": self._committer.on_commit,
        }
        self._client_handle = ClientHandle(Consumer, properties, config.url)
        self._consumer = self._client_handle.client
        self._had_capacity_at = monotonic()

    def run(self) -> None:
        assignment = self._assignment
        try:
            with self._fail_on_error():
                self._run_poll_loop()
        finally:
            assignment.mark_lost("it was closed")
            with suppress(KafkaException):
                self._consumer.close()
            for partition in list(assignment.partitions.values()):
                assignment.remove_partition(partition)

    def _run_poll_loop(self) -> None:
        assignment, consumer = self._assignment, self._consumer
        if self._topics.retry_delays:
            # Without this, the client takes over a second to look up an assigned topic. Calling it
            # within a callback would abort the process.
            with suppress(KafkaException):
                consumer.list_topics(self._topics.retry_topic, self._timeout)
        consumer.subscribe([self._topics.topic], self._on_assign, self._on_revoke, self._on_lost)
        received_last_poll = False
        while not assignment.closing:
            assignment.record_heartbeat()
            assignment.wakeup.clear()
            change = self._topics.poll_change()
            # Heartbeats monitor the connection only once this member has partitions.
            if change and not (change is TopicChange.UNREACHABLE and assignment.partitions):
                self._raise_for_change(change)
            self._committer.commit_if_due(consumer)
            received_last_poll = self._fetch_records(received_last_poll)
        self._commit_final_offsets(list(assignment.partitions.values()))

    def _raise_for_change(self, change: TopicChange) -> NoReturn:
        description = f'topic "{self._topics.topic}" {change.value}'
        if change is TopicChange.DELETED:
            raise NotFound(f"{description}; declare it again")
        if change is TopicChange.REPLACED and self._assignment.partitions:
            # Offsets committed since then refer to the old topic, and would skip new records.
            starts = [TopicPartition(*name, 0) for name in self._assignment.partitions]
            self._consumer.commit(offsets=starts, asynchronous=False)
        raise Unavailable(description)

    def _fetch_records(self, received_last_poll: bool) -> bool:
        """Wait briefly for records or a wakeup, and return whether records arrived."""
        assignment = self._assignment
        with assignment.changed:
            partitions = list(assignment.partitions.values())
            # A poll cannot be interrupted, so when a wakeup is likely, wait on the event instead.
            has_due_records = any(partition.has_due_records for partition in partitions)
            confirming = assignment.has_confirmed_acks and any(
                p.in_flight or p.changed for p in partitions
            )
        has_capacity = self._apply_backpressure(partitions)
        commit_age = self._committer.commit_age
        timeout = (
            _POLL_INTERVAL
            if commit_age is None
            else min(max(commit_age / 4, 0.001), _POLL_INTERVAL)
        )
        if confirming:
            timeout = min(timeout, 0.005)
        if not has_capacity or (commit_age is None and (has_due_records or confirming)):
            if not (has_capacity and received_last_poll):
                assignment.wakeup.wait(timeout)
            timeout = 0
        # Poll even without capacity, because only a poll runs callbacks. Each may add one record,
        # until `_apply_backpressure` pauses the partitions.
        first = self._consumer.poll(timeout)
        if first is None:
            if authentication_error := self._client_handle.get_authentication_error():
                raise KafkaException(authentication_error)
            return False
        self._buffer_messages([first])
        if has_capacity:
            count = min(_BATCH_COUNT, _BATCH_BYTES // (len(first) + 1) + 1)
            self._buffer_messages(self._consumer.consume(count, 0))
        with assignment.changed:
            assignment.changed.notify_all()
        return True

    def _buffer_messages(self, messages: list[Any]) -> None:
        for failed in filter(Message.error, messages):
            if failed.error().code() == KafkaError._AUTO_OFFSET_RESET:
                self._reset_to_log_start(failed.topic(), failed.partition())
            raise KafkaException(failed.error())
        assignment = self._assignment
        for topic, topic_messages in groupby(messages, Message.topic):
            for number, partition_messages in groupby(topic_messages, Message.partition):
                if partition := assignment.partitions.get((str(topic), number or 0)):
                    deliveries = [
                        decode_message(m, m.offset(), partition) for m in partition_messages
                    ]
                    with assignment.changed:
                        partition.add_fetched(deliveries, time())

    def _reset_to_log_start(self, topic: str, number: int) -> None:
        """Commit the partition's first offset, if the group's offset is out of range."""
        fetch_offset = self._assignment.partitions[topic, number].fetched
        low, high = self._consumer.get_watermark_offsets(
            TopicPartition(topic, number), self._timeout
        )
        if not low <= fetch_offset <= high:
            self._consumer.commit(offsets=[TopicPartition(topic, number, low)], asynchronous=False)
            self._assignment.mark_lost(
                f'partition {number} of topic "{topic}" now holds offsets {low} to {high}, and the '
                f"group was at {fetch_offset}; Kafka has dropped records, "
                f"so the group restarts at {low}"
            )

    def _apply_backpressure(self, partitions: list[Partition]) -> bool:
        """Pause or resume partitions to bound the buffer. Return whether to fetch more."""
        max_count = max(2 * self._assignment.reservation_size, _BATCH_COUNT)
        main = [partition for partition in partitions if partition.delay is None]
        load = max(
            sum(len(partition.ready) for partition in main) / max_count,
            sum(partition.ready_bytes for partition in main) / _PREFETCH_BYTES,
        )
        if load < 1:
            self._had_capacity_at = monotonic()
        stalled = load > 4 or monotonic() - self._had_capacity_at > _PAUSE_AFTER
        for partition in partitions:
            if partition.delay is None:
                pause = load > 0.5 if partition.paused else stalled
            else:
                retry_load = max(
                    len(partition.ready) / max_count, partition.ready_bytes / _RETRY_PREFETCH_BYTES
                )
                pause = retry_load > (0.5 if partition.paused else 1)
            self._set_paused(partition, pause)
        return load < 1 or all(partition.paused for partition in main)

    def _set_paused(self, partition: Partition, paused: bool) -> None:
        if paused != partition.paused:
            pause_or_resume = self._consumer.pause if paused else self._consumer.resume
            pause_or_resume([TopicPartition(partition.topic, partition.number)])
            partition.paused = paused

    def _on_assign(self, consumer: Consumer, assigned: list[TopicPartition]) -> None:
        starts = []
        with self._fail_on_error():
            starts = self._load_partitions(assigned)
        consumer.incremental_assign(starts)

    def _load_partitions(self, assigned: list[TopicPartition]) -> list[TopicPartition]:
        """Load the committed state of new partitions, and return the offsets to fetch from."""
        if not assigned or self._assignment.closing or self._assignment.failure:
            return []
        partitions = self._topics.add_retry_partitions(assigned)
        starts = []
        for committed in self._consumer.committed(partitions, self._timeout):
            if committed.error:
                raise KafkaException(committed.error)
            initial_state = OffsetState.from_commit(committed.offset, committed.metadata)
            with self._assignment.changed:
                partition = Partition(
                    committed.topic,
                    committed.partition,
                    initial_state,
                    self._topics.get_delay(committed),
                )
                self._assignment.partitions[committed.topic, committed.partition] = partition
            offset = OFFSET_BEGINNING if committed.offset < 0 else committed.offset
            starts.append(TopicPartition(committed.topic, committed.partition, offset))
        self._committer.commit_if_due(self._consumer)
        return starts

    def _on_revoke(self, consumer: Consumer, revoked: list[TopicPartition]) -> None:
        assignment = self._assignment
        names = self._topics.add_retry_partitions(revoked)
        owned = [assignment.partitions.get((name.topic, name.partition)) for name in names]
        partitions = [partition for partition in owned if partition]
        with suppress(Error):  # The session has ended, and the poll loop will report that.
            self._recall_deliveries(partitions)
            self._commit_final_offsets(partitions)
        for partition in partitions:
            self._set_paused(partition, False)
            assignment.remove_partition(partition)
        consumer.incremental_unassign([TopicPartition(p.topic, p.number) for p in partitions])

    def _on_lost(self, consumer: Consumer, lost: list[TopicPartition]) -> None:
        self._assignment.mark_lost("its session timed out")
        self._on_revoke(consumer, lost)

    def _recall_deliveries(self, partitions: list[Partition]) -> None:
        """Recall the deliveries of `partitions`, and wait until all are settled."""
        assignment = self._assignment
        assignment.raise_if_failed()
        with assignment.changed:
            for partition in partitions:
                partition.is_revoking = True
            assignment.pending_recalls += partitions
            assignment.changed.notify_all()
        while not assignment.closing and any(partition.in_flight for partition in partitions):
            assignment.wakeup.wait(_POLL_INTERVAL)
            assignment.wakeup.clear()
            # Within a callback, only a commit shows whether the session is alive.
            if self._committer.commit_now(self._consumer):
                assignment.record_heartbeat()
            assignment.raise_if_failed()

    def _commit_final_offsets(self, partitions: list[Partition]) -> None:
        """Commit the final state of `partitions`, retrying until the session times out."""
        with self._assignment.changed:
            for partition in partitions:
                partition.is_revoking = True
        self._assignment.raise_if_failed()
        while not self._committer.commit_now(self._consumer, final=partitions):
            sleep(_POLL_INTERVAL)
            self._assignment.raise_if_failed()

    @contextmanager
    def _fail_on_error(self) -> Iterator[None]:
        """End the session on any error. The core resubscribes if the error is transient."""
        try:
            yield
        except (KafkaException, Error) as caught:
            action = f'read topic "{self._topics.topic}"'
            error = (
                caught
                if isinstance(caught, Error)
                else self._client_handle.convert_error(caught.args[0], action)
            )
            if isinstance(error, Unavailable):
                self._assignment.mark_lost(str(error))
            else:
                self._assignment.mark_failed(error)
