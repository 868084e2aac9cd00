"""Reports handler speed to the prefetch controller, and releases a buffer that is too deep."""

from time import monotonic

from mqkit._engine.consume.causes import Status
from mqkit._engine.consume.dispatcher import Dispatcher
from mqkit._engine.consume.in_flight import InFlightTable, Settle
from mqkit._engine.consume.prefetch import PrefetchController
from mqkit.destinations import Destination

_SURPLUS_TICKS = 4
"""For how many ticks a surplus must last before it is released."""


class PrefetchMonitor:
    def __init__(
        self,
        destination: Destination,
        in_flight: InFlightTable,
        controller: PrefetchController,
        dispatcher: Dispatcher,
        settle: Settle,
        *,
        is_pull: bool,
    ) -> None:
        self._destination = destination
        self._in_flight = in_flight
        self._controller = controller
        self._dispatcher = dispatcher
        self._settle = settle
        self._is_pull = is_pull
        self._measured_seconds, self._measured_count = 0.0, 0
        self._finished_at_tick = self._bypassed_before = self._surplus_ticks = 0

    def measure_runs(self) -> None:
        """Called on the settler thread, after each batch."""
        in_flight = self._in_flight
        self._controller.record_bypassed(in_flight.bypassed_count - self._bypassed_before)
        seconds, count = in_flight.busy_seconds, in_flight.finished_count
        if count > self._measured_count and not self._is_pull:
            runtime = (seconds - self._measured_seconds) / (count - self._measured_count)
            self._measured_seconds, self._measured_count = seconds, count
            self._controller.record_runtime(runtime)

    def handle_tick(self) -> None:
        """Called on the timer thread, several times a second."""
        in_flight = self._in_flight
        is_stalled = in_flight.finished_count == self._finished_at_tick
        if is_stalled and not self._is_pull and (start_times := in_flight.get_start_times()):
            self._controller.record_runtime(monotonic() - min(start_times.values()))
        self._finished_at_tick = in_flight.finished_count
        self._bypassed_before += (in_flight.bypassed_count - self._bypassed_before + 1) // 2
        self._controller.record_bypassed(in_flight.bypassed_count - self._bypassed_before)
        if not self._destination.ordered:
            self._release_surplus()

    def _release_surplus(self) -> None:
        levels = self._destination.priorities
        buffered = [message for message in self._dispatcher.list_ready() if not message.is_acked]
        surplus = self._controller.count_surplus(len(buffered) // levels) * levels
        self._surplus_ticks = self._surplus_ticks + 1 if surplus else 0
        if self._in_flight.is_paused or self._surplus_ticks >= _SURPLUS_TICKS:
            released = buffered if self._in_flight.is_paused else buffered[-surplus:]
            self._settle(self._in_flight.take_waiting(released), Status.NOT_STARTED)
