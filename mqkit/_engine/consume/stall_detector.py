"""Finds the stalls that are states of a consumer, and not events."""

from collections.abc import Sequence
from time import monotonic

from mqkit._engine.consume.circuit import Circuit
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable
from mqkit._engine.consume.receiver import Receiver
from mqkit._engine.consume.stall_log import StallLog, StallReason
from mqkit._engine.consume.watchdog import Watchdog

_BLOCKED_LOOP_DELAY = 5.0
_OVERDUE_DELAY = 1.0
_FULL_BUFFER_DELAY = 10.0
_DURATION = 0.2
"""Shorter than a tick, so that each tick replaces the previous one's messages."""


class StallDetector:
    def __init__(
        self,
        stall_log: StallLog,
        in_flight: InFlightTable,
        watchdog: Watchdog,
        receivers: Sequence[Receiver],
        circuit: Circuit | None,
    ) -> None:
        self._stall_log = stall_log
        self._in_flight = in_flight
        self._watchdog = watchdog
        self._receivers = receivers
        self._circuit = circuit
        self._had_capacity_at = monotonic()

    def handle_tick(self) -> None:
        in_flight, watchdog = self._in_flight, self._watchdog
        if (seconds := watchdog.loop_blocked_seconds) >= _BLOCKED_LOOP_DELAY:
            culprit = "the handler of these" if watchdog.blocking_messages else "other code"
            self._add_stall(
                StallReason.LOOP_BLOCKED,
                watchdog.blocking_messages
                or [*in_flight.get_start_times(), *in_flight.list_waiting()],
                f"{culprit} has blocked the event loop for {seconds:.0f} s",
            )
        if overdue := watchdog.orphans.list_overdue(_OVERDUE_DELAY):
            detail = "their handlers are still running after max_runtime"
            self._add_stall(StallReason.HANDLER_OVERDUE, overdue, detail)
        if self._circuit and self._circuit.is_open:
            held = [*in_flight.get_start_times(), *in_flight.list_waiting()]
            self._add_stall(StallReason.CIRCUIT_OPEN, held, "its circuit breaker is open")
        elif not any(receiver.is_full for receiver in self._receivers):
            self._had_capacity_at = monotonic()
        elif monotonic() - self._had_capacity_at >= _FULL_BUFFER_DELAY:
            detail = (
                f"it receives nothing, because {in_flight.blocked_count} messages that wait for "
                "these fill prefetch or prefetch_bytes"
            )
            self._add_stall(StallReason.BUFFER_FULL, in_flight.list_delayed(), detail)
        self._stall_log.report_stalls()

    def _add_stall(self, reason: StallReason, messages: list[InFlightMessage], detail: str) -> None:
        self._stall_log.add_messages(reason, messages, _DURATION, detail)
