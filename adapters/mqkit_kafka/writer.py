"""Writes records and waits for the broker's confirmation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, repeat
from math import ceil, exp
from random import sample
from time import monotonic

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from mqkit.adapter import Failures, Unavailable
from mqkit_kafka.client_handle import ClientHandle, describe_partitions
from mqkit_kafka.config import Config
from mqkit_kafka.records import RecordColumns

_PURGED_CODES = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)
_BY_KEY = -1
"""The partition number that lets the client's partitioner choose."""
_METADATA_TTL = 60.0
_STREAM_GAP = 0.1
_MIN_CYCLES_PER_SECOND = 8
"""During continuous sends, each partition is selected at least this often."""


class Writer:
    """Gives each concurrent write its own producer, so that a flush or purge affects no other.

    A producer is discarded after a failure, along with its cached metadata.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._idle_producers: list[_Producer] = []

    def write_records(self, topic: str, columns: RecordColumns, timeout: float) -> Failures:
        """Write `columns` to `topic` within `timeout` seconds, and return the failures by index."""
        try:
            producer = self._idle_producers.pop()
        except IndexError:
            producer = _Producer(self._config)
        failures = producer.write_records(topic, columns, timeout)
        if not failures:
            self._idle_producers.append(producer)
        return failures

    def close(self) -> None:
        """Discard the idle producers. A later write creates a new one."""
        self._idle_producers.clear()


class _Producer:
    def __init__(self, config: Config) -> None:
        self._handle = ClientHandle(Producer, config.get_producer_properties(), config.url)
        self._round_robins: dict[str, _RoundRobin] = {}
        self._errors: dict[int, KafkaError] = {}
        # One reusable callback per batch index. The client calls them only on failure.
        self._callbacks: list[Callable[[KafkaError | None, Message], None]] = []

    def write_records(self, topic: str, columns: RecordColumns, timeout: float) -> Failures:
        deadline = monotonic() + timeout
        action = f'send to topic "{topic}"'
        failures = self._enqueue_records(
            topic, columns, self._get_round_robin(topic, deadline), action
        )
        if reason := self._flush_records(deadline):
            # Only failures are reported, so a record with no report may or may not be stored.
            unconfirmed = Unavailable(
                f"could not {action} on {self._handle.url}: {reason}", maybe_sent=True
            )
            failures = dict.fromkeys(range(len(columns.keys)), unconfirmed) | failures
        for index, cause in self._errors.items():
            if not reason or cause.code() not in _PURGED_CODES:
                failures[index] = self._handle.convert_error(cause, action, maybe_sent=True)
        return failures

    def _flush_records(self, deadline: float) -> str | None:
        """Wait for all delivery reports. If some are missing, purge them and return the reason."""
        client = self._handle.client
        try:
            if not client.flush(_get_remaining_time(deadline)):
                return None
            reason = "the broker did not confirm it before the timeout"
        except KafkaException, SystemError:  # SystemError: a callback ran after a fatal error.
            reason = "the producer reported a fatal error"
        with suppress(KafkaException, SystemError):
            client.purge()
            client.flush(0)
        return reason

    def _get_round_robin(self, topic: str, deadline: float) -> _RoundRobin:
        """Look up the partitions of `topic`. If this raises, no record was sent."""
        round_robin = self._round_robins.get(topic)
        if round_robin and monotonic() < round_robin.expires:
            return round_robin
        if not self._round_robins:
            # The first response closes the bootstrap connection. A second request opens the next
            # one now; otherwise the client waits 0.5 s to get its producer id.
            describe_partitions(self._handle, topic, _get_remaining_time(deadline))
        metadata = describe_partitions(self._handle, topic, _get_remaining_time(deadline))
        partitions = metadata.partitions
        with_leader = [number for number, partition in partitions.items() if partition.leader >= 0]
        round_robin = self._round_robins[topic] = _RoundRobin(with_leader or list(partitions))
        return round_robin

    def _enqueue_records(
        self, topic: str, columns: RecordColumns, round_robin: _RoundRobin, action: str
    ) -> Failures:
        count, callbacks = len(columns.keys), self._callbacks
        callbacks += [partial(_record_error, self._errors, i) for i in range(len(callbacks), count)]
        partitions = columns.partitions or round_robin.assign_partitions(columns.keys)
        # The constant column is `on_delivery`, a second name for the callback.
        arguments = (
            columns.values,
            columns.keys,
            partitions,
            callbacks,
            repeat(None),
            columns.timestamps or repeat(0),
            columns.headers,
        )
        queued: list[None] = []  # On an error, `extend` keeps the results so far, as a count.
        try:
            queued.extend(map(self._handle.client.produce, repeat(topic), *arguments))
        except KafkaException as error:
            cause = error.args[0]
        except BufferError:
            cause = KafkaError(KafkaError._QUEUE_FULL)
        else:
            return {}
        # The remaining records are not sent either, to preserve their order.
        not_attempted = Unavailable(f"did not {action}, as an earlier message was refused")
        failures: Failures = dict.fromkeys(range(len(queued), count), not_attempted)
        failures[len(queued)] = self._handle.convert_error(cause, action)
        return failures


class _RoundRobin:
    """Distributes records that have no key evenly over `partitions`.

    The client would put a whole batch on one partition, and so on one worker. Each partition costs
    a request, so at a high send rate more consecutive records go to the same one.
    """

    def __init__(self, partitions: list[int]) -> None:
        self.expires = monotonic() + _METADATA_TTL
        self._size = len(partitions)
        self._partitions = cycle(sample(partitions, len(partitions)))
        self._current, self._current_count = next(self._partitions), 0
        self._rate, self._written_at = 0.0, 0.0

    def assign_partitions(self, keys: Sequence[bytes | None]) -> list[int]:
        """Return a partition for each of `keys`, or `_BY_KEY` where the key is not None."""
        selected = iter(self._select_partitions(keys.count(None)))
        return [next(selected) if key is None else _BY_KEY for key in keys]

    def _select_partitions(self, count: int) -> list[int]:
        now = monotonic()
        gap = now - self._written_at
        rate = self._rate * exp(-gap) if gap < _STREAM_GAP else 0
        self._rate, self._written_at = rate + count, now
        length = ceil(max(count, rate / _MIN_CYCLES_PER_SECOND) / self._size)
        selected: list[int] = []
        while remaining := count - len(selected):
            if self._current_count >= length:
                self._current, self._current_count = next(self._partitions), 0
            run_length = min(remaining, length - self._current_count)
            selected += [self._current] * run_length
            self._current_count += run_length
        return selected


def _record_error(
    errors: dict[int, KafkaError], index: int, error: KafkaError | None, _: Message
) -> None:
    if error:
        errors[index] = error


def _get_remaining_time(deadline: float) -> float:
    return max(deadline - monotonic(), 0.001)
