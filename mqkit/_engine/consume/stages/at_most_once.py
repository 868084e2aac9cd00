"""Acks each message before its run, and forwards it once the broker has confirmed the ack."""

from functools import partial
from itertools import groupby
from operator import attrgetter

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import Status
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.leases import LeaseSet
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit._engine.consume.stages.dedupe import Claims
from mqkit._engine.records import try_batch_call
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.threads import Batcher, StartThread, Timers
from mqkit.adapter import SubscriptionLost
from mqkit.errors import Error, LeaseLost


class AtMostOnceStage(Stage):
    def __init__(
        self,
        links: StageLinks,
        bound: BoundDestination,
        claims: Claims | None,
        timers: Timers,
        start_thread: StartThread,
    ) -> None:
        super().__init__(links)
        self._claims = claims
        self._timers = timers
        self._backoff = Backoff(f"ack messages of {bound.destination}", bound.redact, 0.5)
        self._batcher = Batcher("at-most-once", self._process_messages, start_thread)

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        self._batcher.add_items(messages)

    @property
    def is_idle(self) -> bool:
        return self._batcher.is_idle

    def close(self) -> None:
        self._batcher.close()

    def _process_messages(self, messages: list[InFlightMessage]) -> None:
        messages = self._in_flight.take_waiting(messages)
        unacked = [message for message in messages if not message.is_acked]
        self._forward_acked([message for message in messages if message.is_acked])
        for leases, batch in groupby(unacked, attrgetter("leases")):
            self._forward_acked(self._ack_messages(leases, list(batch)))

    def _ack_messages(
        self, leases: LeaseSet, messages: list[InFlightMessage]
    ) -> list[InFlightMessage]:
        """Return the messages whose acks were confirmed."""
        if not leases.is_valid:
            self._settle(messages, Status.NOT_STARTED)
            return []
        deliveries = [message.delivery for message in messages]
        leases.untrack_leases(deliveries)
        failures = try_batch_call(partial(leases.subscription.ack, confirm=True), deliveries)
        retryable: dict[InFlightMessage, Error] = {}
        for index, error in failures.items():
            if isinstance(error, LeaseLost | SubscriptionLost):
                self._settle([messages[index]], Status.NOT_STARTED)
            else:
                leases.restore_lease(deliveries[index])
                retryable[messages[index]] = error
        if retryable:
            self._retry_later([*retryable], next(iter(retryable.values())))
        else:
            self._backoff.record_success()
        return [message for index, message in enumerate(messages) if index not in failures]

    def _forward_acked(self, messages: list[InFlightMessage]) -> None:
        for message in messages:
            message.is_acked = True
        try:
            if self._claims:  # Done before the run, because the broker may deliver a duplicate.
                self._claims.complete_keys(messages)
        except Error as error:
            self._retry_later(messages, error)
        else:
            self._forward_owned(messages)

    def _retry_later(self, messages: list[InFlightMessage], error: Error) -> None:
        retry = partial(self._batcher.add_items, self._mark_waiting(messages))
        self._timers.call_later(self._backoff.record_failure(error), retry)
