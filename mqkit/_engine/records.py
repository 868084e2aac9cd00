"""Fits records to an adapter's limits, and makes batch calls."""

import traceback
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import accumulate

from mqkit._engine.runtime.backoff import log
from mqkit._wire.metadata import DeliveryMetadata
from mqkit.adapter import Adapter, Delivery, Failures, Inlet, Limits, Place, Record
from mqkit.errors import Error, Unavailable

FRAMING = 128
"""The bytes reserved for what a broker adds to each record of a batch."""


def get_record_size(record: Record) -> int:
    size = len(record.body)
    if key := record.key:
        size += len(key if key.isascii() else key.encode(errors="replace"))
    if record.note:
        size += len(record.note)
    for name, value in (record.headers or {}).items():
        size += len(f"{name}{value}".encode(errors="replace"))
    return size


def split_into_chunks(records: Sequence[Record], limits: Limits) -> Iterator[slice]:
    """Yield consecutive slices of `records` that each fit one request."""
    sizes = [
        FRAMING
        + (get_record_size(each) if each.key or each.note or each.headers else len(each.body))
        for each in records
    ]
    start, offsets = 0, list(accumulate(sizes, initial=0))
    while start < len(records):
        byte_limit_stop = bisect_right(offsets, offsets[start] + limits.batch_bytes) - 1
        stop = max(min(byte_limit_stop, start + limits.batch_count), start + 1)
        yield slice(start, stop)
        start = stop


def round_delay_down(delay: float, limits: Limits) -> float:
    """Return the broker's longest delay that does not exceed `delay`, or 0 if there is none."""
    steps = limits.delay_steps
    if steps is None:
        return max(delay, 0)
    index = bisect_right(steps, delay)
    return steps[index - 1] if index else 0


def try_batch_call[T](call: Callable[[Sequence[T]], Failures], items: Sequence[T]) -> Failures:
    """Return `call(items)`. An exception becomes a failure of each item."""
    try:
        return call(items)
    except Error as error:
        return dict.fromkeys(range(len(items)), error)
    except Exception as error:
        _report_bug(type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
        unknown = Unavailable(f"the adapter failed: {type(error).__name__}", maybe_sent=True)
        return dict.fromkeys(range(len(items)), unknown)


@cache
def _report_bug(error_name: str, stack: str) -> None:
    """Log once for each stack. The exception's text is omitted, because it is not redacted."""
    log.error("an adapter raised %s, which is not a mqkit.Error:\n%s", error_name, stack)


def copy_delivery(delivery: Delivery, metadata: DeliveryMetadata, delay: float = 0) -> Record:
    """Return the same message with another metadata header."""
    body, header = delivery.body, metadata.encode_header(delivery.body)
    return Record(
        body, delivery.key, delivery.content_type, header, delivery.headers, delay, delivery.native
    )


def put_records(
    adapter: Adapter, inlet: Inlet, place: Place, records: Sequence[Record]
) -> Failures:
    """Write any number of records to `place`. If the broker is unreachable, the rest fail too."""
    failures: Failures = {}
    for chunk in split_into_chunks(records, adapter.limits(inlet.channel)):
        failed = try_batch_call(lambda batch: adapter.put(inlet, place, batch), records[chunk])
        failures.update((chunk.start + index, error) for index, error in failed.items())
        if len(failed) == chunk.stop - chunk.start and isinstance(failed[0], Unavailable):
            failures.update(dict.fromkeys(range(chunk.stop, len(records)), failed[0]))
            break
    return failures
