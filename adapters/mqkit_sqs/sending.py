"""Batch sends to a queue or topic."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mqkit.adapter import Error, Failures, MessageTooLarge
from mqkit_sqs.encoding import Entry, get_entry_size
from mqkit_sqs.errors import convert_error_code

BATCH_COUNT = 10


def send_entries(
    request: Callable[[list[Entry]], Any], target: str, entries: Sequence[Entry], max_bytes: int
) -> Failures:
    """Send `entries` in one request, or in several if encoding made them too large for one.

    Args:
        request: Sends one batch and returns the response.
        target: The queue or topic name, for errors.
        entries: The encoded records.
        max_bytes: The size limit of one entry, and of one request.
    """
    failures: Failures = {}
    sized_entries = []
    for index, entry in enumerate(entries):
        if (size := get_entry_size(entry)) > max_bytes:
            failures[index] = MessageTooLarge(
                f'a message for "{target}" is {size} bytes once encoded for SQS, and the limit is '
                f"{max_bytes}; make it or its headers smaller"
            )
        else:
            entry["Id"] = str(index)
            sized_entries.append((entry, size))
    for batch in _split_batches(sized_entries, max_bytes):
        try:
            response = request(batch)
        except Error as error:
            failures.update((int(entry["Id"]), error) for entry in batch)
            continue
        for failed in response.get("Failed", ()):
            failures[int(failed["Id"])] = convert_error_code(
                f'sending to "{target}"',
                failed["Code"],
                failed.get("Message", ""),
                failed["SenderFault"],
            )
    return failures


def _split_batches(sized_entries: list[tuple[Entry, int]], max_bytes: int) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    total = 0
    for entry, size in sized_entries:
        if len(batch) == BATCH_COUNT or total + size > max_bytes:
            yield batch
            batch, total = [], 0
        batch.append(entry)
        total += size
    if batch:
        yield batch
