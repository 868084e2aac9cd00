"""The source side of a move: reads each batch, and removes it once the target has stored it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic

from msgspec.structs import replace

from mqkit._engine.blob_store import find_blob_reference
from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.records import try_batch_call
from mqkit._engine.runtime.threads import start_thread
from mqkit._wire.envelope import get_identity_attributes, read_event
from mqkit._wire.metadata import decode_metadata
from mqkit.adapter import (
    ENVELOPE_TYPE,
    Browser,
    Delivery,
    Failures,
    Inlet,
    Place,
    Record,
    Stats,
    Subscription,
    Terms,
)
from mqkit.admin.move_target import MoveTarget
from mqkit.errors import ConfigError, LeaseLost, MessageTooLarge, PayloadError

_LEASE = 10.0
_RECEIVE_TIMEOUT = 0.5
_MAX_BATCH_SIZE = 2048
_MAX_BATCH_BYTES = 8 << 20


@dataclass
class MoveCounts:
    """The number of messages moved for a queue, or for one group."""

    group: str | None
    ready: int = 0
    delayed: int = 0
    dead: int = 0
    left: Stats | None = None
    """The source's counts after the last completed run."""


class MoveSource:
    """Empties one inlet of the source."""

    def __init__(
        self,
        bound: BoundDestination,
        inlet: Inlet,
        target: MoveTarget,
        counts: MoveCounts,
        on_progress: Callable[[int], object],
    ) -> None:
        self._blobs, self._inlet, self._target = bound.blobs, inlet, target
        self._counts, self._on_progress = counts, on_progress
        self._adapter = bound.handle.adapter
        # `Delivery.native` is meaningful only to the adapter class that made it.
        self._keeps_native = type(self._adapter) is type(target.adapter)
        self._facilities = self._adapter.inspect(inlet)
        self._lease = min(max(_LEASE, bound.limits.min_lease), bound.limits.max_lease)
        self._in_flight: list[Delivery] = []
        self._batch_size = 16  # Until the message size is known.

    def move_messages(self, timeout: float) -> None:
        """Move delayed messages, ready ones for up to `timeout` seconds, and dead letters."""
        # An ordered inlet delays nothing, and only a subscription returns its messages in order.
        if Place.RETRY in self._facilities.places and not self._inlet.channel.ordered:
            self._move_browsed(Place.RETRY)
        with self._open_subscription() as subscription:
            self._move_received(subscription, monotonic() + timeout)
        if Place.DEAD in self._facilities.places:
            self._move_browsed(Place.DEAD)

    def _move_browsed(self, place: Place) -> None:
        with closing(self._adapter.browse(self._inlet, place)) as browser:
            if place is Place.RETRY and not _can_remove(browser):
                return
            while deliveries := browser.read(self._batch_size):
                self._move_batch(deliveries, browser.remove, dead=place is Place.DEAD)

    def _move_received(self, subscription: Subscription, deadline: float) -> None:
        ack = partial(subscription.ack, confirm=True)
        received_at, prefetch, counted_empty = monotonic(), 0, False
        while monotonic() < deadline:
            if prefetch != 2 * self._batch_size:
                subscription.resize(prefetch := 2 * self._batch_size)
            self._in_flight = subscription.receive(self._batch_size, _RECEIVE_TIMEOUT)
            if self._in_flight:
                self._move_batch(self._in_flight, ack, dead=False)
                self._in_flight = []
                received_at, counted_empty = monotonic(), False
                continue
            # One more receive follows a count of zero, for messages that were being prefetched.
            if counted_empty:
                return
            stats, idle_time = self._adapter.stats(self._inlet), monotonic() - received_at
            # A message that counts as delayed may be due already, and about to be delivered.
            if stats.ready == 0 and not stats.in_flight and not stats.delayed:
                counted_empty = True
            elif idle_time > self._lease * (4 if stats.ready or stats.in_flight else 1.5):
                return  # A killed move's leases have expired, so the rest cannot be received.

    def _move_batch(
        self,
        deliveries: list[Delivery],
        remove: Callable[[Sequence[Delivery]], Failures],
        *,
        dead: bool,
    ) -> None:
        capacity = _MAX_BATCH_BYTES // max(len(delivery.body) + 1 for delivery in deliveries)
        self._batch_size = min(1 << max(capacity.bit_length() - 1, 0), _MAX_BATCH_SIZE)
        records, target = self._create_records(deliveries), self._target
        failures = target.write_dead_letters(records) if dead else target.write_messages(records)
        stored = [index for index in range(len(records)) if index not in failures]
        removal_failures = try_batch_call(remove, [deliveries[i] for i in stored]) if stored else {}
        if dead:
            self._counts.dead += len(stored)
        else:
            delayed_count = sum(1 for index in stored if records[index].delay)
            self._counts.delayed += delayed_count
            self._counts.ready += len(stored) - delayed_count
        self._on_progress(len(stored))
        if failures:
            error = failures[min(failures)]
            if isinstance(error, MessageTooLarge):
                error.add_note("set blobs= in the config, to keep large payloads in a blob store")
            raise error
        for error in removal_failures.values():
            if not isinstance(error, LeaseLost):  # That message is redelivered, and moved again.
                raise error

    def _create_records(self, deliveries: list[Delivery]) -> list[Record]:
        now, bare = self._adapter.clock.time(), not self._inlet.channel.envelope
        records = [_create_record(delivery, now, bare=bare) for delivery in deliveries]
        if self._keeps_native:
            for record, delivery in zip(records, deliveries, strict=True):
                record.native = delivery.native
        if self._blobs:  # Deleting or pruning the emptied source must not delete these blobs.
            for reference in filter(None, (find_blob_reference(each.body) for each in records)):
                self._blobs.mark_shared(reference)
        return records

    @contextmanager
    def _open_subscription(self) -> Iterator[Subscription]:
        # A delivery is held only while its batch is copied, so a recall needs no action.
        terms = Terms(self._lease, 600, self._facilities, recall=lambda deliveries: None)
        subscription, closed_event = self._adapter.subscribe(self._inlet, terms), threading.Event()

        def extend_leases() -> None:
            while not closed_event.wait(self._lease / 3):
                try_batch_call(subscription.extend, self._in_flight)

        start_thread("move-leases", extend_leases)
        try:
            yield subscription
        finally:
            closed_event.set()
            if self._in_flight:
                try_batch_call(subscription.release, self._in_flight)
            subscription.close()


def _create_record(delivery: Delivery, now: float, *, bare: bool) -> Record:
    """Copy `delivery`, restoring the key and content type that the source may have altered."""
    record = Record(
        delivery.body, delivery.key, delivery.content_type, delivery.note, delivery.headers
    )
    try:
        metadata = decode_metadata(delivery.note, delivery.body)
        event = read_event(delivery, metadata, bare=bare)
    except PayloadError:
        return record  # Unchanged, for a consumer to dead-letter.
    record.key = event.partitionkey or record.key
    if metadata.due:
        record.delay = max(metadata.due - now, 0)
    if not metadata.event:
        if event.mqkitversion:
            record.content_type = ENVELOPE_TYPE
        elif identity := get_identity_attributes(event):  # The source assigned its id and time.
            record.note = replace(metadata, event=identity).encode_header(delivery.body)
    return record


def _can_remove(browser: Browser) -> bool:
    """A record that is copied but cannot be removed would be delivered twice."""
    try:
        browser.remove([])
    except ConfigError:
        return False
    return True
