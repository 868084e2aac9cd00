"""Enforces `max_runtime`. Time for which other code blocks the event loop does not count."""

from contextlib import suppress
from contextvars import Context
from time import monotonic
lazy import asyncio

from mqkit._engine.consume.causes import Failed, HandlerTimeout
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable
from mqkit._engine.consume.orphans import OrphanedCalls
from mqkit._engine.consume.policy import OutcomePolicy
from mqkit._engine.consume.workers import WorkerPool, list_messages
from mqkit._engine.runtime.event_loop import current_work


class Watchdog:
    """Runs on the timer thread, except for `record_lost_leases`."""

    def __init__(
        self,
        in_flight: InFlightTable,
        policy: OutcomePolicy,
        workers: WorkerPool | None,
        max_runtime: float,
    ) -> None:
        self._in_flight = in_flight
        self._policy = policy
        self._workers = workers
        self._max_runtime = max_runtime
        self._excused_seconds: dict[InFlightMessage, float] = {}
        self._probe_sent_at: float | None = None
        self.orphans = OrphanedCalls()
        self.loop_blocked_seconds = 0.0
        self.blocking_messages: list[InFlightMessage] = []
        """The messages of this consumer whose handler is blocking the event loop."""

    def handle_tick(self) -> None:
        """Fail the runs that have exceeded `max_runtime`, and replace their workers."""
        self.orphans.remove_ended()
        start_times = self._in_flight.get_start_times()
        if self._workers and (loop := self._workers.loop):
            self._check_loop(self._workers, loop, start_times)
        cutoff, excused = monotonic() - self._max_runtime, self._excused_seconds
        overdue = [
            message
            for message, started_at in start_times.items()
            if started_at < cutoff and started_at + excused.get(message, 0) < cutoff
        ]
        if not self._workers:
            for message in overdue:
                self._policy.settle_run(message, self._create_failure())
        elif overdue:
            for call in self._workers.list_calls(overdue):
                call.overdue_since = monotonic()
                self.orphans.add_call(call)
                self._policy.settle_batch(call.messages, self._create_failure())
                self._workers.replace_workers(call.messages)

    def record_lost_leases(self) -> list[InFlightMessage]:
        """Return the running messages that have no lease, and record their calls as orphaned."""
        lost = [message for message in self._in_flight.get_start_times() if not message.is_leased]
        for call in self._workers.list_calls(lost) if self._workers and lost else ():
            self.orphans.add_call(call)
        return lost

    def _create_failure(self) -> Failed:
        return Failed(HandlerTimeout(f"the handler exceeded max_runtime={self._max_runtime:g} s"))

    def _check_loop(
        self,
        workers: WorkerPool,
        loop: asyncio.AbstractEventLoop,
        start_times: dict[InFlightMessage, float],
    ) -> None:
        """Measure how long the loop takes to run a callback."""
        excused = {m: seconds for m, seconds in self._excused_seconds.items() if m in start_times}
        self._excused_seconds = excused
        if (sent_at := self._probe_sent_at) is None:
            self.loop_blocked_seconds, self.blocking_messages = 0, []
            if not self._in_flight.is_idle:
                self._probe_sent_at = monotonic()
                with suppress(RuntimeError):  # The loop is closed, which blocks it for good.
                    loop.call_soon_threadsafe(self._receive_probe, context=Context())
            return
        previous_seconds = self.loop_blocked_seconds
        self.loop_blocked_seconds = monotonic() - sent_at
        task = asyncio.current_task(loop)
        blocking = list_messages(task.get_context().get(current_work) or []) if task else []
        self.blocking_messages = [each for each in blocking if each.table is self._in_flight]
        for message in workers.select_loop_users(start_times).difference(blocking):
            added_seconds = self.loop_blocked_seconds - previous_seconds
            excused[message] = excused.get(message, 0) + added_seconds

    def _receive_probe(self) -> None:
        self._probe_sent_at = None
