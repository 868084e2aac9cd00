"""Executes outcomes in batches: store records first, then copies, then acks. Decides nothing."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.failure_log import FailureLog
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable
from mqkit._engine.consume.leases import LeaseSet
from mqkit._engine.consume.outcomes import (
    DUPLICATE,
    HANDLED,
    RELEASE,
    SKIPPED,
    Outcome,
    OutcomeKind,
)
from mqkit._engine.consume.stages.dedupe import Claims
from mqkit._engine.records import copy_delivery, put_records, round_delay_down, try_batch_call
from mqkit._engine.results import ResultStore
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.threads import Batcher, StartThread, Timers
from mqkit.adapter import Delivery, Failures, Place, SubscriptionLost
from mqkit.errors import Error, LeaseLost, MessageTooLarge
from mqkit.message import Message

_FINAL_FAILURES = (OutcomeKind.DEAD_LETTER, OutcomeKind.DISCARD)


class Settler:
    """One thread for the whole consumer, so that each key's acks reach the broker in order."""

    def __init__(
        self,
        bound: BoundDestination,
        in_flight: InFlightTable,
        claims: Claims | None,
        results: ResultStore | None,
        failure_log: FailureLog,
        timers: Timers,
        start_thread: StartThread,
        *,
        retry_in_place: Callable[[InFlightMessage], None],
        advance_key: Callable[[InFlightMessage], None],
        after_batch: Callable[[], None],
    ) -> None:
        """`retry_in_place` and `advance_key` are the pipeline's two back edges."""
        self._bound = bound
        self._in_flight = in_flight
        self._claims = claims
        self._results = results
        self._failure_log = failure_log
        self._timers = timers
        self._retry_in_place = retry_in_place
        self._advance_key = advance_key
        destination = bound.destination
        self._copy_backoff = Backoff(f"retry or dead-letter for {destination}", bound.redact)
        self._ack_backoff = Backoff(f"settle messages of {destination}", bound.redact)
        self._batcher = Batcher(
            "settler", self._settle_batch, start_thread, after_batch=after_batch
        )
        self._closing_event = threading.Event()
        self.add_message: Callable[[InFlightMessage], None] = (
            self._add_ordered_message if destination.ordered else self._batcher.add_item
        )

    @property
    def is_idle(self) -> bool:
        return self._batcher.is_idle

    def _add_ordered_message(self, message: InFlightMessage) -> None:
        self._batcher.add_item(message)
        # After the message is queued, so that its key's acks keep their order.
        if message.holds_key and message.outcome is HANDLED:
            self._advance_key(message)

    def add_messages(self, messages: list[InFlightMessage]) -> None:
        if self._bound.destination.ordered:
            for message in messages:
                self.add_message(message)
        else:
            self._batcher.add_items(messages)

    def stop_retrying(self) -> None:
        """From now on, leave a message to its lease if a request for it fails."""
        self._closing_event.set()

    def close(self) -> None:
        self._batcher.close()

    def _settle_batch(self, batch: list[InFlightMessage]) -> None:
        for leases, group in groupby(batch, attrgetter("leases")):
            messages = list(group)
            # Also after a lost lease: the record is what stops the redelivery from running.
            uses_store = self._claims or self._results
            if uses_store and not self._retry_until_closed(partial(self._write_records, messages)):
                leases.invalidate_all()
            if unhandled := [message for message in messages if message.outcome is not HANDLED]:
                self._settle_mixed(leases, messages, unhandled)
            else:
                deliveries = [message.delivery for message in messages]
                self._ack_deliveries(leases, deliveries)
                self._notify_observers(messages)
                leases.mark_settled(deliveries)
        for message in batch:
            if message.is_suspect:
                message.is_settled = True

    def _write_records(self, messages: list[InFlightMessage]) -> None:
        """Store the results, and end the dedupe claims. Safe to repeat."""
        handled = [message for message in messages if message.outcome is HANDLED]
        if self._results:
            duplicates = [message.event for message in messages if message.outcome is DUPLICATE]
            self._results.write_successes([(m.event, m.result) for m in handled], duplicates)
        if self._claims:
            self._claims.complete_keys(handled)
            if len(handled) < len(messages):
                self._claims.release_keys(messages)

    def _settle_mixed(
        self, leases: LeaseSet, messages: list[InFlightMessage], unhandled: list[InFlightMessage]
    ) -> None:
        pending = self._write_copies(leases, unhandled)
        unhandled = [message for message in unhandled if message not in pending]
        self._report_dead_letters(unhandled)
        acked = [m for m in messages if not m.is_released and m not in pending]
        self._ack_deliveries(leases, [message.delivery for message in acked])
        self._in_flight.bypassed_count += sum(map(_has_bypassed_handler, unhandled))
        released = self._release_messages(leases, [m for m in unhandled if m.is_released])
        for message in unhandled:
            if message.holds_key:
                self._advance_key(message)
        self._notify_observers(acked + released)
        leases.mark_settled([message.delivery for message in acked + released])

    # Retries and dead letters

    def _write_copies(
        self, leases: LeaseSet, messages: list[InFlightMessage]
    ) -> set[InFlightMessage]:
        """Write retry and dead-letter copies. Returns the messages that stay in flight."""
        pending: set[InFlightMessage] = set()
        copies: dict[Place, list[InFlightMessage]] = {Place.RETRY: [], Place.DEAD: []}
        for message in messages:
            outcome = _get_outcome(message)
            if outcome is DUPLICATE or outcome is SKIPPED or outcome.kind is OutcomeKind.DISCARD:
                continue
            if outcome is RELEASE or not message.is_leased:
                self._in_flight.mark_released([message])
            elif outcome.in_place:
                self._hold_in_place(message)
                pending.add(message)
            else:
                is_dead = outcome.kind is OutcomeKind.DEAD_LETTER
                copies[Place.DEAD if is_dead else Place.RETRY].append(message)
        for place, originals in copies.items():
            if originals:
                pending.update(self._put_copies(leases, place, originals))
        return pending

    def _hold_in_place(self, message: InFlightMessage) -> None:
        outcome = _get_outcome(message)
        self._retry_in_place(self._in_flight.create_delayed(message, outcome.metadata))
        if outcome.kind is OutcomeKind.RETRY:
            self._notify_observers([message])

    def _put_copies(
        self, leases: LeaseSet, place: Place, messages: list[InFlightMessage]
    ) -> list[InFlightMessage]:
        """Return the messages that stay in flight, because their copies were not confirmed."""
        adapter, limits = self._bound.handle.adapter, self._bound.limits
        put = partial(put_records, adapter, leases.inlet, place)
        now, records = adapter.clock.time(), []
        for message in messages:
            metadata = _get_outcome(message).metadata
            delay = round_delay_down((metadata.due or 0) - now, limits)
            records.append(copy_delivery(message.delivery, metadata, delay))
        failures, held, unconfirmed = put(records), [], []
        for index, error in failures.items():
            message = messages[index]
            # Another service's message may leave no room for the metadata header.
            is_too_large = isinstance(error, MessageTooLarge)
            if self._closing_event.is_set():
                self._in_flight.mark_released([message])
            elif is_too_large and place is Place.RETRY and not message.is_acked:
                self._hold_in_place(message)
                held.append(message)
            elif not is_too_large or put([replace(records[index], note=None)]):
                unconfirmed.append(message)
        if unconfirmed:
            delay = self._copy_backoff.record_failure(next(iter(failures.values())))
            self._timers.call_later(delay, partial(self._batcher.add_items, unconfirmed))
        else:
            self._copy_backoff.record_success()
        return held + unconfirmed

    def _report_dead_letters(self, messages: list[InFlightMessage]) -> None:
        """Log dead letters and discards, and store them as failed results."""
        dead = [message for message in messages if _get_kind(message) in _FINAL_FAILURES]
        for message in dead:
            self._failure_log.log_dead_letter(message)
        if dead and self._results:
            failures = [(message.event, _get_outcome(message).metadata) for message in dead]
            self._retry_until_closed(partial(self._results.write_failures, failures))

    # Acks and releases

    def _ack_deliveries(self, leases: LeaseSet, deliveries: list[Delivery]) -> None:
        deliveries = leases.untrack_leases(deliveries)
        ack = leases.subscription.ack
        # An ack must be confirmed before the next suspect can crash the process.
        needs_confirmation = self._in_flight.is_isolating and deliveries
        if not needs_confirmation or try_batch_call(partial(ack, confirm=True), deliveries):
            self._send_settlement(leases, ack, deliveries)

    def _release_messages(
        self, leases: LeaseSet, heads: list[InFlightMessage]
    ) -> list[InFlightMessage]:
        """Release `heads` with the messages behind them in their keys, and return them all."""
        messages = [
            each for head in heads for each in (head, *self._in_flight.take_successors(head))
        ]
        deliveries = leases.untrack_leases([message.delivery for message in messages])
        self._send_settlement(leases, leases.subscription.release, deliveries)
        return messages

    def _send_settlement(
        self,
        leases: LeaseSet,
        request: Callable[[Sequence[Delivery]], Failures],
        deliveries: list[Delivery],
    ) -> None:
        def send_remaining() -> None:
            failures = try_batch_call(request, deliveries) if leases.is_valid else {}
            retryable = {
                i: error for i, error in failures.items() if not isinstance(error, LeaseLost)
            }
            # After a lost lease on an ordered destination, another consumer may have the key.
            has_lost_key = self._bound.destination.ordered and len(retryable) < len(failures)
            if has_lost_key or any(isinstance(e, SubscriptionLost) for e in retryable.values()):
                leases.invalidate_all()
            elif retryable:
                deliveries[:] = [deliveries[index] for index in sorted(retryable)]
                raise next(iter(retryable.values()))

        if deliveries:
            self._retry_until_closed(send_remaining)

    def _retry_until_closed(self, request: Callable[[], None]) -> bool:
        """Repeat `request` until it succeeds. Returns False if the consumer closes first."""
        while True:
            try:
                request()
            except Error as error:
                if self._closing_event.wait(self._ack_backoff.record_failure(error)):
                    return False
            else:
                self._ack_backoff.record_success()
                return True

    def _notify_observers(self, messages: list[InFlightMessage]) -> None:
        if observers := self._bound.observers:
            for kind, group in groupby(messages, _get_kind):
                observers.settled(kind.value, list(map(_take_view, group)))


def _get_outcome(message: InFlightMessage) -> Outcome:
    assert message.outcome is not None
    return message.outcome


def _get_kind(message: InFlightMessage) -> OutcomeKind:
    """What happened to the message, which is a release if its outcome could not be executed."""
    return OutcomeKind.RELEASE if message.is_released else _get_outcome(message).kind


def _has_bypassed_handler(message: InFlightMessage) -> bool:
    """A run that failed has increased the attempt in the outcome's metadata."""
    return not message.is_released and _get_outcome(message).metadata.attempt <= message.attempt


def _take_view(message: InFlightMessage) -> Message[Any]:
    view, message.view = message.view, None  # The view refers to the message: break the cycle.
    return view or Message(message.payload, message.attempt, message)
