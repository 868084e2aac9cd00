"""Serves `receive` and iteration. Messages are requested only while a caller is pulling."""

import threading
from collections.abc import Sequence
from typing import Any

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import SUCCEEDED, Failed
from mqkit._engine.consume.dispatcher import Dispatcher
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable
from mqkit._engine.consume.outcomes import RELEASE
from mqkit._engine.consume.policy import OutcomePolicy
from mqkit._engine.consume.prefetch import PrefetchController
from mqkit._engine.consume.receiver import Receiver
from mqkit._engine.runtime.backoff import log
from mqkit._engine.runtime.waiters import Waiter
from mqkit.errors import ConfigError, Unavailable
from mqkit.message import Message

_MIN_TIMEOUT = 0.05
"""Even `receive(timeout=0)` must give the broker time to reply."""
_REPORT_INTERVAL = 64
"""After this many buffered messages, the prefetch controller is updated."""


class PullController:
    def __init__(
        self,
        bound: BoundDestination,
        in_flight: InFlightTable,
        dispatcher: Dispatcher,
        policy: OutcomePolicy,
        prefetch: PrefetchController,
        receivers: Sequence[Receiver],
    ) -> None:
        self._bound = bound
        self._in_flight = in_flight
        self._dispatcher = dispatcher
        self._policy = policy
        self._prefetch = prefetch
        self._receivers = receivers
        self._lock = threading.Lock()  # Protects `_demand`.
        self._demand = self._recent_count = 0

    def pull_buffered(self, max_count: int) -> list[Message[Any]]:
        """Start up to `max_count` prefetched messages, without waiting."""
        messages = self._dispatcher.start_ready(max_count)
        self._recent_count += len(messages)
        if self._recent_count % _REPORT_INTERVAL < len(messages):
            self._change_demand(0)
        return self._create_views(messages)

    async def pull_messages(
        self, waiter: Waiter, max_count: int, timeout: float | None
    ) -> list[Message[Any]]:
        """Start up to `max_count` messages, waiting up to `timeout` seconds for the first."""
        messages: list[InFlightMessage] = []
        self._change_demand(max_count)
        try:
            timeout = None if timeout is None else max(timeout, _MIN_TIMEOUT)
            messages = await self._dispatcher.wait_for_messages(waiter, max_count, timeout=timeout)
        finally:
            self._recent_count += len(messages)
            self._change_demand(-max_count)
        if not messages and not self._in_flight.is_stopping:
            self._raise_receive_error()
        return self._create_views(messages)

    def fail_unsettled(self, error: Exception) -> None:
        """Count `error` as a failed attempt for each message that the caller holds."""
        for message in self._in_flight.get_start_times():
            self._policy.settle_run(message, Failed(error))

    def handle_tick(self) -> None:
        self._recent_count //= 4
        self._change_demand(0)

    def _create_views(self, messages: list[InFlightMessage]) -> list[Message[Any]]:
        settle = self._settle_message
        return [Message(each.payload, each.attempt, each, settle) for each in messages]

    def _settle_message(self, message: InFlightMessage, error: Exception | None) -> None:
        if message.outcome is RELEASE and not message.cause:
            template = "message %r was settled after its consumer closed; it will be redelivered"
            log.warning(template, message.event.id)
        message.request_settlement(error)
        self._policy.settle_run(message, SUCCEEDED)

    def _change_demand(self, difference: int) -> None:
        with self._lock:
            self._demand += difference
            self._prefetch.record_pulls(self._recent_count, self._demand)
        for receiver in self._receivers:
            if self._prefetch.slots:
                receiver.wake()
            elif receiver.is_polling:
                receiver.interrupt_poll()

    def _raise_receive_error(self) -> None:
        bound = self._bound
        for receiver in self._receivers:
            if error := receiver.error:
                error_type = ConfigError if isinstance(error, ConfigError) else Unavailable
                raise error_type(bound.redact(f"cannot receive from {bound.destination}: {error}"))
