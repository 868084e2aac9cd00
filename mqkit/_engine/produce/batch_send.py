"""`send_batch`: encodes the next request while earlier ones are in flight."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import chain, compress, islice, repeat
from time import monotonic
from typing import Any

from mqkit._engine.produce.batch_encoder import BatchEncoder
from mqkit._engine.produce.send_request import (
    SendRequest,
    StoppedKeys,
    TimedOut,
    create_stopped_key_error,
    release_frames,
)
from mqkit._engine.produce.sender import Sender
from mqkit._engine.produce.shared_producer import SharedProducer
from mqkit._engine.runtime.waiters import Waiter
from mqkit.adapter import Failures, Record
from mqkit.clock import Duration
from mqkit.errors import BatchError, Closed, ConfigError, Error, SendOutcome, Unavailable
from mqkit.outgoing import Encoded, Outgoing

_MAX_REQUEST_RECORDS = 1000
_MAX_REQUEST_BYTES = 4 << 20
_MAX_PENDING_BYTES = 16 << 20
_MAX_FILL_TIME = 0.1
"""Seconds after which a request is submitted although a slow iterator has not filled it."""
_MAX_SLICE_LENGTH = 64
"""Items that are read between two checks of the clock."""
_MAX_TRACEBACKS = 3
"""Encoding errors that keep their traceback and cause, and with them their payload."""


class IncompleteBatchError(BatchError):
    """The broker was unavailable, so the iterator was not read to its end."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()}; send_batch stopped reading after {len(self.outcomes):,} items, "
            "and any later items are still in the iterator"
        )


class BatchSend:
    """One call of `send_batch`."""

    def __init__(self, shared: SharedProducer, waiter: Waiter, timeout: Duration | None) -> None:
        self._shared = shared
        self._waiter = waiter
        self._timeout = shared.get_timeout(timeout)
        self._ids: list[str] = []
        self._send_ids: dict[int, str] = {}
        self._failures: Failures = {}
        self._pending_sizes: dict[int, int] = {}
        """The size in bytes of each unfinished request, by its first index."""
        sender = shared.senders[0]
        self._max_record_count = min(sender.round_size, _MAX_REQUEST_RECORDS)
        self._max_request_bytes = min(sender.round_bytes, _MAX_REQUEST_BYTES)
        # Encode the next rounds ahead, so that the sender does not wait for the encoder.
        rounds = 2 * sender.parallel_rounds
        self._max_pending = max(rounds * sender.round_size // self._max_record_count, 3)
        self._stopped_keys: StoppedKeys = {}
        self._blocked_keys: dict[str | None, tuple[int, Error]] = {}
        """For each ordered key, its first item that could not be encoded."""
        self._outage_error: Error | None = None

    async def send[R](self, items: Iterable[Any], create_receipt: Callable[..., R]) -> list[R]:
        """Return a receipt for each item, or raise `BatchError`."""
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise ConfigError("send_batch takes an iterable of payloads; for one payload, use send")
        ids, failures, remaining = self._ids, self._failures, iter(items)
        # A collection can be read again, so each of its items gets an outcome. Reading an
        # iterator during an outage would consume items only to refuse them.
        is_lazy, is_exhausted = not isinstance(items, Sized), False
        try:
            while not (is_lazy and self._outage_error):
                count = self._max_record_count
                if not self._submit_next(
                    chain.from_iterable(_slice_until_timeout(remaining, count))
                    if is_lazy
                    else islice(remaining, count)
                ):
                    is_exhausted = True
                    break
                await self._wait_for_pending(self._max_pending)
                await self._waiter.yield_to_loop()
        except Exception as error:  # From the caller's iterator.
            await self._wait_for_pending(0)
            error.add_note(f"mqkit had sent {len(ids) - len(failures)} of {len(ids)} messages")
            raise
        await self._wait_for_pending(0)
        if failures:
            raise (BatchError if is_exhausted else IncompleteBatchError)(
                [SendOutcome.from_error(id or None, failures.get(n)) for n, id in enumerate(ids)]
            )
        bound = self._shared.bound
        receipts = list(map(create_receipt, ids, repeat(bound)))
        for index, send_id in self._send_ids.items():
            receipts[index] = create_receipt(ids[index], bound, send_id)
        return receipts

    def _submit_next(self, items: Iterator[Any]) -> bool:
        """Encode and submit one request for each priority. Return whether any item was read."""
        start = len(self._ids)
        encoder = BatchEncoder(
            self._shared, self._max_request_bytes, self._ids, self._send_ids, self._refuse_item
        )
        try:
            encoder.encode_items(items)
        finally:
            count = len(self._ids) - start
            for priority, (indexes, records) in enumerate(encoder.batches):
                if indexes:
                    size = encoder.size * len(records) // count
                    self._submit_records(self._shared.senders[priority], indexes, records, size)
        return count > 0

    def _refuse_item(self, index: int, item: Any, error: Error) -> None:
        if len(self._failures) >= _MAX_TRACEBACKS:
            release_frames(error)
        self._failures[index] = error
        key = item.options.get("key") if type(item) is Outgoing else None
        key = item.record.key if type(item) is Encoded else key
        if self._shared.bound.destination.ordered and isinstance(key, str):
            self._blocked_keys.setdefault(key, (index, error))

    def _submit_records(
        self, sender: Sender, indexes: list[int], records: list[Record], size: int
    ) -> None:
        if self._outage_error or self._blocked_keys:
            sendable = list(map(self._check_sendable, indexes, records, strict=False))
            indexes, records = list(compress(indexes, sendable)), list(compress(records, sendable))
        if indexes:
            on_done = partial(self._finish_request, indexes)
            request = SendRequest(records, size, self._timeout, on_done, self._stopped_keys)
            self._pending_sizes[indexes[0]] = size
            try:
                sender.submit_request(request)
            except Closed as error:
                request.failures = dict.fromkeys(range(len(records)), error)
                on_done(request)

    def _check_sendable(self, index: int, record: Record) -> bool:
        """Return whether the record may be sent. If not, record its failure."""
        first_index, cause = self._blocked_keys.get(record.key, (index, None))
        if self._outage_error:
            self._failures[index] = self._outage_error
        elif cause and first_index < index:
            self._failures[index] = create_stopped_key_error(cause)
        return index not in self._failures

    def _finish_request(self, indexes: list[int], request: SendRequest) -> None:
        failures = request.failures
        self._failures.update({indexes[n]: error for n, error in failures.items()})
        # Do not spend a whole timeout on each request of a long batch.
        if timeout_error := next((e for e in failures.values() if isinstance(e, TimedOut)), None):
            self._outage_error = Unavailable(
                f"not attempted, because an earlier request timed out: {timeout_error}"
            )
        del self._pending_sizes[indexes[0]]
        self._waiter.wake()

    async def _wait_for_pending(self, max_count: int) -> None:
        """Wait until the pending requests are within `max_count` and `_MAX_PENDING_BYTES`."""
        pending_sizes = self._pending_sizes
        while (
            len(pending_sizes) > max_count
            or sum(pending_sizes.copy().values()) > _MAX_PENDING_BYTES
        ):
            await self._waiter.wait_for_wake()


def _slice_until_timeout(items: Iterator[Any], count: int) -> Iterator[Iterable[Any]]:
    """Yield slices of up to `count` items in all, until `_MAX_FILL_TIME` has passed."""
    deadline, length = monotonic() + _MAX_FILL_TIME, 1
    while True:
        yield islice(items, min(length, count))
        count -= length
        if count <= 0 or monotonic() > deadline:
            return
        length = min(2 * length, _MAX_SLICE_LENGTH)
