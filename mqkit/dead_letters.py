"""Lists, redrives and purges the messages that could not be handled."""

import builtins
import time
from collections.abc import Awaitable, Callable, Collection, Generator, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from typing import Any

from mqkit._option_checks import check_count, check_not_async
from mqkit._wire.envelope import create_fallback_event, get_identity_attributes, read_event
from mqkit._wire.metadata import EMPTY_METADATA, DeliveryMetadata, decode_metadata
from mqkit.adapter import Browser, Delivery, Failures, Inlet, Place
from mqkit.destinations import Group
from mqkit.errors import ConfigError, NotFound, PayloadError
from mqkit.message import Message, MessageState, Origin
lazy from mqkit._engine.blob_store import lacks_data, load_data
lazy from mqkit._engine.bound_destination import BoundDestination
lazy from mqkit._engine.records import copy_delivery, put_records
lazy from mqkit._engine.results import ResultStore
lazy from mqkit._wire.payload_reader import PayloadReader

_MAX_BATCH_COUNT = 500
_MAX_BATCH_BYTES = 8 << 20
_FIRST_BATCH_COUNT = 10
"""Until the size of the messages is known."""


class DeadLetter[T = Any]:
    """A message in a dead-letter queue, and the cause."""

    def __init__(
        self, delivery: Delivery, origin: Origin, bound: BoundDestination, reader: PayloadReader
    ) -> None:
        self._blobs, self._reader = bound.blobs, reader
        metadata, self._has_event = EMPTY_METADATA, True
        with suppress(PayloadError):
            metadata = decode_metadata(delivery.note, delivery.body)
        try:
            event = read_event(delivery, metadata, bare=not bound.destination.envelope)
        except PayloadError:
            event, self._has_event = create_fallback_event(delivery), False
            event.id = str((metadata.event or {}).get("id", event.id))
        self._state = MessageState(delivery, origin, event, metadata)
        self.id: str = event.id
        self.type: str | None = event.type or None
        self.body: bytes = delivery.body
        self.reason: str = metadata.reason if metadata.failed and metadata.reason else "broker"
        """The text given to `Reject`, or "failed", "timeout", "crashed", "expired", "invalid" or
        "unknown". "broker" if the broker moved the message, or if the reason did not fit.
        """
        self.error: str | None = metadata.error
        self.traceback: str | None = metadata.traceback
        self.attempts: int = metadata.attempt - 1
        self.failed_at: datetime | None = (
            datetime.fromtimestamp(metadata.failed, UTC) if metadata.failed else None
        )

    @cached_property
    def message(self) -> Message[T] | None:
        """A read-only view of the message. None if it cannot be decoded."""
        if not self._has_event:
            return None
        event = self._state.event
        try:
            if lacks_data(event):
                load_data(event, self._blobs)
            return Message(self._reader.read(event), max(self.attempts, 1), self._state)
        except PayloadError:
            return None

    def __repr__(self) -> str:
        return f"DeadLetter(id={self.id!r}, reason={self.reason!r}, attempts={self.attempts})"


type Filter[T] = Callable[[DeadLetter[T]], bool]


class DeadLetters[T = Any]:
    """The dead letters of a queue, or of one group. Iteration reads them in bounded memory."""

    def __init__(self, bound: BoundDestination, group: Group | None) -> None:
        self._bound = bound
        self._group = group
        self._origin = Origin(
            bound.destination.name, group.name if group else None, bound.namespace
        )
        self._inlets = bound.list_group_inlets(group)
        self._reader = bound.create_payload_reader()

    def __iter__(self) -> Iterator[DeadLetter[T]]:
        for _, _, batch in self._read_batches(_MAX_BATCH_COUNT):
            yield from batch

    def list(self, limit: int | None = 100) -> builtins.list[DeadLetter[T]]:
        """Return up to `limit` (default 100; None for all), and consume nothing.

        The oldest come first, where the broker keeps order.
        """
        check_count(limit, "limit")
        batch_size = min(limit or _MAX_BATCH_COUNT, _MAX_BATCH_COUNT)
        with closing(self._read_batches(batch_size)) as batches:
            return [*islice((entry for _, _, batch in batches for entry in batch), limit)]

    def redrive(
        self,
        ids: Collection[str] | None = None,
        *,
        all: bool = False,
        where: Filter[T] | None = None,
        rate: float | None = None,
    ) -> int:
        """Return dead letters to their group, with attempts and TTL reset. Returns the count.

        Select them by message `ids`, by the predicate `where`, or with `all=True`. `rate` is in
        messages a second (default: no limit). Each is removed only after its copy is confirmed,
        so an interruption loses nothing.
        """
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise ConfigError(f"rate is messages a second, above zero, not {rate!r}")
        is_selected = _create_filter(ids, all, where, "redrive")
        return self._remove_selected(is_selected, self._write_redrive_copies, rate)

    def purge(
        self,
        ids: Collection[str] | None = None,
        *,
        all: bool = False,
        where: Filter[T] | None = None,
    ) -> int:
        """Delete dead letters, selected as for `redrive`. Returns the count."""
        return self._remove_selected(_create_filter(ids, all, where, "purge"), lambda *_: {}, None)

    def _write_redrive_copies(self, inlet: Inlet, states: builtins.list[MessageState]) -> Failures:
        adapter = self._bound.handle.adapter
        now, records = adapter.clock.time(), []
        if self._bound.destination.results:
            ResultStore(self._bound, self._group).reset_failures([each.event for each in states])
        for state in states:
            event = state.metadata.event or get_identity_attributes(state.event)
            records.append(
                copy_delivery(state.delivery, DeliveryMetadata(redriven=now, event=event))
            )
        return put_records(adapter, inlet, Place.RETRY, records)

    def _remove_selected(
        self,
        is_selected: Filter[T],
        write_copies: Callable[[Inlet, builtins.list[MessageState]], Failures],
        rate: float | None,
    ) -> int:
        removed_count, started_at = 0, time.monotonic()
        # A message that is dead-lettered again is skipped, or the redrive might never end.
        cutoff = self._bound.handle.adapter.clock.time()
        batch_size = min(max(int(rate / 10), 1), _MAX_BATCH_COUNT) if rate else _MAX_BATCH_COUNT
        with closing(self._read_batches(batch_size)) as batches:
            for inlet, browser, batch in batches:
                older = (each for each in batch if (each._state.metadata.redriven or 0) < cutoff)
                if not (states := [entry._state for entry in older if is_selected(entry)]):
                    continue
                if rate:
                    time.sleep(max(started_at + removed_count / rate - time.monotonic(), 0))
                copy_failures = write_copies(inlet, states)
                copied = [
                    s.delivery for index, s in enumerate(states) if index not in copy_failures
                ]
                remove_failures = browser.remove(copied) if copied else {}
                removed_count += len(copied) - len(remove_failures)
                for error in (*copy_failures.values(), *remove_failures.values()):
                    error.add_note(f"{removed_count} dead letters were removed; the rest are kept")
                    raise error
        return removed_count

    def _read_batches(
        self, max_count: int
    ) -> Generator[tuple[Inlet, Browser, builtins.list[DeadLetter[T]]]]:
        bound = self._bound
        for inlet in reversed(self._inlets):
            try:
                with closing(bound.handle.adapter.browse(inlet, Place.DEAD)) as browser:
                    count = _FIRST_BATCH_COUNT
                    while batch := browser.read(min(max_count, count)):
                        count = _MAX_BATCH_BYTES // max(len(each.body) + 1 for each in batch) + 1
                        yield (
                            inlet,
                            browser,
                            [DeadLetter(each, self._origin, bound, self._reader) for each in batch],
                        )
            except NotFound as error:
                raise bound.explain_not_found(error) from None


def _create_filter[T](
    ids: Collection[str] | None, selects_all: bool, where: Filter[T] | None, action: str
) -> Filter[T]:
    if isinstance(ids, str):
        raise ConfigError(f'ids must be a list: {action}(ids=["{ids}"])')
    if selects_all == (ids is not None or where is not None):
        raise ConfigError(f"{action} needs either ids=[...] or where=..., or else all=True")
    id_set = None if ids is None else set(ids)
    check_not_async(where, "where")

    def is_selected(entry: DeadLetter[T]) -> bool:
        if id_set is not None and entry.id not in id_set:
            return False
        is_match = where is None or where(entry)
        if isinstance(is_match, Awaitable):
            raise ConfigError("where must return a bool, not an awaitable")
        return is_match

    return is_selected
