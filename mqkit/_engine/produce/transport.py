"""One attempt to send records to a channel, within the adapter's limits."""

import time
from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec.structs import replace

from mqkit._engine.blob_store import BlobStore
from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.definition import prepare_for_sending
from mqkit._engine.produce.depth_limiter import DepthLimiter
from mqkit._engine.records import (
    get_record_size,
    round_delay_down,
    split_into_chunks,
    try_batch_call,
)
from mqkit._engine.runtime.pool import Pool
from mqkit.adapter import NOTE_ROOM, Channel, Failures, Record
from mqkit.errors import Error, NotFound, QueueFull, Unavailable

Indexes = Sequence[int]


class DeadlineExceeded(Unavailable):
    """A request was not attempted, because earlier ones used up the timeout."""


class Transport:
    """Not thread-safe if it has a `depth` limiter or its channel is ordered."""

    def __init__(
        self,
        bound: BoundDestination,
        channel: Channel,
        depth: DepthLimiter | None,
        parallel_requests: int | None = None,
    ) -> None:
        """Only a move of messages omits `parallel_requests`, and gets the adapter's maximum."""
        self._is_moving = parallel_requests is None
        self._parallel_requests = parallel_requests or bound.limits.parallel_sends
        self._bound = bound
        self._channel = channel
        self._limits = bound.limits
        self._depth = depth
        self._pool = Pool("mqkit-send")
        self.is_prepared = False
        self.can_send_directly = False
        """Whether `send_one` may be used, and returns within its timeout."""

    def prepare_destination(self) -> Error | None:
        """Declare or check the channel of every priority, and return the error if there is one."""
        error = try_batch_call(self._prepare_channels, self._bound.channels).get(0)
        self.is_prepared = error is None
        self.can_send_directly = self.is_prepared and self._limits.timed_sends and not self._depth
        return Unavailable(str(error)) if isinstance(error, Unavailable) else error

    def send_one(self, record: Record, timeout: float) -> Error | None:
        """The fast path, for a record that needs no blob, delay or depth check."""
        return self._send_chunk([record], timeout).get(0)

    def send(self, records: list[Record], timeout: float) -> Failures:
        """Send `records` within `timeout` seconds, and return the failures. Never raises."""
        return try_batch_call(
            lambda _: self._send_records(records, time.monotonic() + timeout), records
        )

    def _prepare_channels(self, channels: Sequence[Channel]) -> Failures:
        prepare_for_sending(self._bound)
        return {}

    def _send_records(self, records: list[Record], deadline: float) -> Failures:
        bound = self._bound
        failures: Failures = {}
        try:
            accepted_count = (
                self._depth.reserve_slots(len(records)) if self._depth else len(records)
            )
        except Unavailable as error:
            raise Unavailable(str(error)) from None  # Without maybe_sent: nothing was sent.
        except NotFound:
            self.is_prepared = False
            raise
        if accepted_count < len(records):
            limit, group = bound.destination.max_depth, self._depth and self._depth.fullest_group
            location = f' in group "{group}"' if group else ""
            full_error = QueueFull(
                f"{bound.destination} is at its max_depth of {limit}{location}; try again later"
            )
            failures = dict.fromkeys(range(accepted_count, len(records)), full_error)
        indexes: Indexes = range(accepted_count)
        if bound.blobs or any(map(attrgetter("delay"), records)):
            records = list(records)
            indexes = list(self._fit_records(records, indexes, failures))
        if self._channel.ordered:
            self._send_in_order(records, indexes, deadline, failures)
        else:
            self._send_requests(records, self._split_requests(records, indexes), deadline, failures)
        return failures

    def _fit_records(
        self, records: list[Record], indexes: Indexes, failures: dict[int, Error]
    ) -> Iterator[int]:
        """Round delays and offload large data. Yield the indexes of the sendable records."""
        blobs, max_size = self._bound.blobs, self._limits.max_bytes - NOTE_ROOM
        for index in indexes:
            record = records[index]
            try:
                if blobs and get_record_size(record) > max_size and self._channel.envelope:
                    # In place, so that another attempt does not upload it again.
                    offload_record(blobs, self._channel, record, max_size)
            except Error as error:
                failures[index] = error
            else:
                if self._is_moving or record.delay > self._limits.max_send_delay:
                    delay = round_delay_down(record.delay, self._limits)
                    records[index] = replace(record, delay=delay)
                yield index

    def _send_in_order(
        self, records: list[Record], indexes: Indexes, deadline: float, failures: Failures
    ) -> None:
        """Send in sequential steps, so that no record follows a failed one with the same key."""
        keeps_order = self._limits.ordered_batches
        if keeps_order:
            steps = self._split_requests(records, indexes)
        else:
            steps = _split_by_key_rank(records, indexes)
        for step in steps:
            if failures:
                first_failures = {records[i].key: i for i in sorted(failures, reverse=True)}
                blocked = {i for i in step if first_failures.get(records[i].key, i) < i}
                failures.update(
                    dict.fromkeys(blocked, Unavailable("an earlier send of its key failed"))
                )
                step = [i for i in step if i not in blocked]
            if step:
                requests = [step] if keeps_order else self._split_requests(records, step)
                self._send_requests(records, requests, deadline, failures)

    def _split_requests(self, records: list[Record], indexes: Indexes) -> list[Indexes]:
        return [
            indexes[chunk]
            for chunk in split_into_chunks(_select_records(records, indexes), self._limits)
        ]

    def _send_requests(
        self, records: list[Record], requests: list[Indexes], deadline: float, failures: Failures
    ) -> None:
        def send(indexes: Indexes) -> Failures:
            remaining_time = deadline - time.monotonic()
            if remaining_time > 0:
                return self._send_chunk(_select_records(records, indexes), remaining_time)
            error = DeadlineExceeded(
                f"{self._bound.handle.url} did not respond before the deadline"
            )
            return dict.fromkeys(range(len(indexes)), error)

        outcomes = self._pool.map(send, requests, self._parallel_requests)
        for indexes, failed in zip(requests, outcomes, strict=True):
            failures.update((indexes[n], error) for n, error in failed.items())

    def _send_chunk(self, records: list[Record], timeout: float) -> Failures:
        bound = self._bound
        adapter = bound.handle.adapter
        failures = try_batch_call(
            lambda batch: adapter.send(self._channel, batch, timeout), records
        )
        if failures and any(isinstance(error, NotFound) for error in failures.values()):
            self.is_prepared = self.can_send_directly = False
        if bound.observers and len(failures) < len(records):
            bound.observers.sent(bound.destination.name, len(records) - len(failures))
        return failures


def offload_record(blobs: BlobStore, channel: Channel, record: Record, max_size: int) -> None:
    """Move the record's data to a blob, so that the record fits in `max_size` bytes."""
    blobs.offload_data(channel, record, max_size - get_record_size(record) + len(record.body))


def _select_records(records: list[Record], indexes: Indexes) -> list[Record]:
    if isinstance(indexes, range):
        return records[indexes.start : indexes.stop]
    return [records[index] for index in indexes]


def _split_by_key_rank(records: list[Record], indexes: Indexes) -> list[Indexes]:
    """Group the indexes so that each group has at most one record of each key."""
    steps: dict[int, list[int]] = {}
    key_counts: dict[str | None, int] = {}
    for index in indexes:
        key = records[index].key
        key_counts[key] = key_counts.get(key, -1) + 1
        steps.setdefault(key_counts[key], []).append(index)
    return list(steps.values())
