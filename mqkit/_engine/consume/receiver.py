"""Keeps one inlet's subscription open, receives its deliveries and extends their leases."""

import threading
from collections.abc import Callable, Sequence
from itertools import filterfalse
from time import monotonic

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import Status
from mqkit._engine.consume.leases import LeaseSet
from mqkit._engine.consume.prefetch import PrefetchController, PrefetchUsage
from mqkit._engine.consume.stages.base import StageLinks
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.threads import AutoResetEvent
from mqkit.adapter import Delivery, Facilities, Inlet, Place, SubscriptionLost, Terms
from mqkit.clock import to_seconds
from mqkit.errors import Unavailable
from mqkit.options import ConsumerOptions

_MAX_RECEIVE_COUNT = 2000
_CHUNK_SIZE = 200
"""How many messages pass the stages together. They then stay in the CPU's cache."""
_IDLE_INTERVAL = 0.2
_SHRINK_DELAY = 1.0


class Receiver:
    """`run_receive_loop` and `run_extend_loop` each need a thread."""

    def __init__(
        self,
        links: StageLinks,
        bound: BoundDestination,
        inlet: Inlet,
        options: ConsumerOptions,
        prefetch: PrefetchController,
        prepare_inlet: Callable[[Inlet], Facilities],
        on_leases_lost: Callable[[Exception], None],
        *,
        is_pull: bool,
    ) -> None:
        """`prepare_inlet` declares and checks the inlet before each subscription."""
        self._in_flight, self._first_stage, self._settle = links
        self._bound = bound
        self._inlet = inlet
        self._options = options
        self._prefetch = prefetch
        self._prepare_inlet = prepare_inlet
        self._on_leases_lost = on_leases_lost
        self._is_pull = is_pull
        self._lease = to_seconds(options.lease, "lease")
        self._mean_size = 1
        self._broker_prefetch = -1
        self._prefetch_needed_at = self._last_call_at = 0.0
        self._closing_event = threading.Event()
        self._wake_event = AutoResetEvent()
        self.leases: LeaseSet | None = None
        self.error: Exception | None = None
        """Why there is no subscription, or why the last receive failed."""
        self.first_attempt_done = threading.Event()
        self.is_polling = False
        self.is_full = False
        """Whether messages that wait for their key or due time fill the prefetch limit."""
        self.last_heartbeat = monotonic()

    @property
    def is_connected(self) -> bool:
        leases = self.leases
        return leases is not None and leases.is_valid and self.error is None

    def wake(self) -> None:
        """Make the receive loop check again for free slots."""
        self._wake_event.set()

    def interrupt_poll(self) -> None:
        self.wake()
        if leases := self.leases:
            leases.subscription.wake()

    def close(self) -> None:
        self._closing_event.set()
        self.interrupt_poll()

    # Receiving

    def run_receive_loop(self) -> None:
        """Raises a permanent error of the first subscription. Later errors are retried."""
        backoff = Backoff(f"receive from {self._bound.destination}", self._bound.redact)
        has_subscribed = False
        while not self._closing_event.is_set():
            self.last_heartbeat = monotonic()
            try:
                if self.leases is None and not self._in_flight.is_stopping:
                    self.leases = self._open_subscription()
                    has_subscribed, self.error = True, None
                    self.first_attempt_done.set()
                if self.leases is None:
                    self._closing_event.wait(_IDLE_INTERVAL)
                elif self._receive_batch(self.leases):
                    self.error = None
                    backoff.record_success()
            except Exception as error:
                self.error = error
                if not has_subscribed and not isinstance(error, Unavailable):
                    raise
                self.first_attempt_done.set()
                if not _is_transient(error):
                    self._close_subscription()
                    self._on_leases_lost(error)
                elif self._bound.destination.ordered:  # The lost reply may leave a gap in a key.
                    self._wait_for_handlers()
                    self._close_subscription()
                    self._on_leases_lost(error)
                self._closing_event.wait(backoff.record_failure(error))
        self._close_subscription()

    def _receive_batch(self, leases: LeaseSet) -> bool:
        """Returns whether the broker was asked for messages."""
        if not leases.is_valid:
            raise SubscriptionLost("the leases expired, so their messages will be redelivered")
        free_slots = self._count_free_slots(leases)
        if free_slots <= 0:
            is_woken = self._wake_event.wait(_IDLE_INTERVAL)
            if not is_woken or monotonic() - self._last_call_at > _IDLE_INTERVAL:
                self._last_call_at = monotonic()
                leases.subscription.idle()
            return False
        self.is_polling = True
        deliveries = leases.subscription.receive(free_slots, min(1, self._lease / 6))
        self.is_polling, self._last_call_at = False, monotonic()
        if deliveries:
            size = leases.add_received(deliveries)
            self._mean_size = max(size // len(deliveries), self._mean_size // 2, 1)
            for start in range(0, len(deliveries), _CHUNK_SIZE):
                chunk = deliveries[start : start + _CHUNK_SIZE]
                self._first_stage(self._in_flight.create_messages(leases, chunk))
        return True

    def _count_free_slots(self, leases: LeaseSet) -> int:
        """Also tells the subscription how many deliveries its client should prefetch."""
        in_flight = self._in_flight
        if in_flight.is_stopping or in_flight.is_paused or not self._prefetch.slots:
            self._resize_prefetch(leases, 0, at_once=in_flight.is_paused or not self._is_pull)
            self.is_full = False
            return 0
        blocked_count = in_flight.blocked_count
        # Failed probes stay held, and must leave room for another key's message.
        if self._bound.destination.ordered and self._prefetch.is_probing:
            blocked_count += in_flight.count_due_retries()
        usage = PrefetchUsage(
            held_count=leases.unsettled_count,
            held_bytes=leases.unsettled_bytes,
            mean_size=self._mean_size,
            blocked_count=blocked_count,
            pulled_count=in_flight.running_count if self._is_pull else 0,
        )
        total, free_slots = self._prefetch.compute_quota(usage)
        self._resize_prefetch(leases, total)
        self.is_full = free_slots <= 0 and usage.held_count <= usage.blocked_count
        return min(free_slots, _MAX_RECEIVE_COUNT)

    def _resize_prefetch(self, leases: LeaseSet, size: int, *, at_once: bool = False) -> None:
        """Grow at once, but shrink only after `_SHRINK_DELAY`, because a resize can be costly."""
        if size > 16 and size != self._options.prefetch:
            size = 1 << (size - 1).bit_length()
            size = min(size, self._options.prefetch or size)
        now = monotonic()
        may_shrink = at_once or now - self._prefetch_needed_at > _SHRINK_DELAY
        if size >= self._broker_prefetch or may_shrink:
            self._prefetch_needed_at = now
            if size != self._broker_prefetch:
                leases.subscription.resize(size)
                self._broker_prefetch = size

    # Subscribing

    def _open_subscription(self) -> LeaseSet:
        bound, inlet = self._bound, self._inlet
        facilities = self._prepare_inlet(inlet)
        max_hold = _estimate_max_hold(bound.destination.ordered, self._options, facilities)
        terms = Terms(self._lease, max_hold, facilities, self._recall_deliveries)
        subscription = bound.handle.adapter.subscribe(inlet, terms)
        self._last_call_at, self._broker_prefetch = monotonic(), -1
        priority = bound.channels.index(inlet.channel)
        return LeaseSet(subscription, inlet, priority, facilities, self._lease, self._wake_event)

    def _wait_for_handlers(self) -> None:
        """Release what has not started, and wait for the rest, so no key runs twice at once."""
        if leases := self.leases:
            self._recall_deliveries(leases.list_held())
            while leases.is_valid and leases.unsettled_count and not self._closing_event.wait(0.02):
                self.last_heartbeat = monotonic()

    def _recall_deliveries(self, deliveries: Sequence[Delivery]) -> None:
        if leases := self.leases:
            leases.mark_recalled(deliveries)
            self._release_revoked()

    def _close_subscription(self) -> None:
        leases, self.leases = self.leases, None
        if leases:
            leases.invalidate_all()
            self._release_revoked()
            leases.subscription.close()

    def _release_revoked(self) -> None:
        self._settle(self._in_flight.take_revoked(), Status.NOT_STARTED)

    # Extending leases

    def run_extend_loop(self) -> None:
        backoff = Backoff(f"extend leases on {self._bound.destination}", self._bound.redact)
        delay = interval = self._lease / 3
        while not self._closing_event.wait(delay):
            leases, requested_at, delay = self.leases, monotonic(), interval
            if leases is None or not leases.is_valid:
                continue
            if error := self._extend_leases(leases):
                delay = min(interval / 4, backoff.record_failure(error))
            elif leases.is_valid:
                leases.record_extension(requested_at)
                delay -= monotonic() - requested_at
                backoff.record_success()

    def _extend_leases(self, leases: LeaseSet) -> Exception | None:
        """Return the error, if the extension must be repeated."""
        held = leases.list_held()
        try:
            failures = leases.subscription.extend(held)
        except Exception as error:
            if isinstance(error, SubscriptionLost):
                leases.invalidate_all()
            return error
        refused = [held[index] for index, error in failures.items() if not _is_transient(error)]
        # A delivery that was settled during the request is refused too, but is no longer held.
        if leases.drop_refused(refused):
            if self._bound.destination.ordered:
                leases.invalidate_all()
            self._release_revoked()
            self._on_leases_lost(next(filterfalse(_is_transient, failures.values())))
        return next(filter(_is_transient, failures.values()), None)


def _is_transient(error: Exception) -> bool:
    """Whether the subscription and its leases may still be valid."""
    return isinstance(error, Unavailable) and not isinstance(error, SubscriptionLost)


def _estimate_max_hold(ordered: bool, options: ConsumerOptions, facilities: Facilities) -> float:
    """An upper bound in seconds on one delivery's time queued, running and retrying in place."""
    retry, runtime = options.retry, to_seconds(options.max_runtime, "max_runtime")
    if ordered or retry.in_place or Place.RETRY not in facilities.places:
        return max(86400, retry.attempts * (runtime + max(retry.delays, default=retry.max_delay)))
    return 3 * runtime + 60
