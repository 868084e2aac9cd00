"""Builds one consumer's pipeline, starts it and stops it.

    receiver -> stages -> dispatcher -> worker -> policy -> settler

`stage_list.py` lists the stages. A stage can also pass a message directly to the policy. Only two
edges run backwards, both from the settler: `_retry_in_place` and `_advance_key`.
"""

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any
lazy import asyncio

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import Status
from mqkit._engine.consume.circuit import Circuit
from mqkit._engine.consume.dispatcher import Dispatcher
from mqkit._engine.consume.exclusive_run import ExclusiveRunner
from mqkit._engine.consume.failure_log import FailureLog
from mqkit._engine.consume.handlers import apply_middleware
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable
from mqkit._engine.consume.policy import OutcomePolicy
from mqkit._engine.consume.prefetch import PrefetchController
from mqkit._engine.consume.prefetch_monitor import PrefetchMonitor
from mqkit._engine.consume.pull import PullController
from mqkit._engine.consume.receiver import Receiver
from mqkit._engine.consume.settler import Settler
from mqkit._engine.consume.stage_list import list_stages
from mqkit._engine.consume.stages.base import Accept, Stage, StageLinks
from mqkit._engine.consume.stages.dedupe import Claims
from mqkit._engine.consume.stages.in_place_retry import InPlaceRetryStage
from mqkit._engine.consume.stages.key_order import KeyOrderStage
from mqkit._engine.consume.stall_detector import StallDetector
from mqkit._engine.consume.stall_log import StallLog, StallReason, format_ids
from mqkit._engine.consume.startup import StartupChecks
from mqkit._engine.consume.watchdog import Watchdog
from mqkit._engine.consume.workers import BatchOptions, WorkerPool
from mqkit._engine.results import ResultStore
from mqkit._engine.runtime.backoff import log
from mqkit._engine.runtime.threads import Timers, start_thread
from mqkit.clock import to_seconds
from mqkit.destinations import Group
from mqkit.errors import Error
from mqkit.message import Origin
from mqkit.options import ConsumerOptions, Handler

_TICK_INTERVAL = 0.25
_STUCK_DELAY = 60.0
_FINAL_ACK_TIMEOUT = 5.0
_UNREACHABLE_ACK_TIMEOUT = 0.5
"""Replaces `_FINAL_ACK_TIMEOUT` if the broker was already unreachable at the stop."""


class ConsumerRunner:
    def __init__(
        self,
        bound: BoundDestination,
        group: Group | None,
        options: ConsumerOptions,
        handler: Handler | None,
        batch: tuple[int, float] | None,
        loop: asyncio.AbstractEventLoop | None,
        *,
        checks_dedupe: bool,
    ) -> None:
        """Without a `handler`, the caller pulls. `batch` is a size and a wait in seconds."""
        handler = (
            handler if handler is None else apply_middleware(handler, options.middleware or ())
        )
        destination, is_pull = bound.destination, handler is None
        self.bound = bound
        self.inlets = bound.list_group_inlets(group)
        self.failure: BaseException | None = None
        """What ended the consumer, if `stop` did not."""
        self.interrupted_count = 0
        """How many messages were still in their handlers when a stop's grace ended."""
        self._lock = threading.Lock()  # Protects `_is_stop_requested` and `_stop_callbacks`.
        self._is_stop_requested = False
        self._stop_callbacks: list[Callable[[], object]] = []
        self._stopped_event = threading.Event()
        self._receiver_threads: list[threading.Thread] = []
        self._timers = timers = Timers(bound.handle.adapter.clock)
        self._failure_log = failure_log = FailureLog(str(destination), bound.redact)
        origin = Origin(destination.name, group.name if group else None, bound.namespace)
        self.in_flight = in_flight = InFlightTable(origin)
        self._stall_log = stall_log = StallLog(bound, origin.group)
        claims = _create_claims(bound, group, options)
        clock, breaker = bound.handle.adapter.clock, options.circuit_breaker
        self.circuit = circuit = Circuit(breaker, str(destination), clock) if breaker else None

        # From the end of the pipeline to its start, since each part needs the next.
        self._settler = Settler(
            bound,
            in_flight,
            claims,
            ResultStore(bound, group) if destination.results else None,
            failure_log,
            timers,
            self._start_thread,
            retry_in_place=self._retry_in_place,
            advance_key=self._advance_key,
            after_batch=self._report_progress,
        )
        self._policy = policy = OutcomePolicy(
            bound, options, in_flight, failure_log, self._settler, circuit, stall_log
        )
        settle = policy.settle_messages
        self._dispatcher = dispatcher = Dispatcher(
            in_flight,
            settle,
            timers,
            priorities=destination.priorities,
            rate_limit=options.rate_limit,
            circuit=circuit,
            is_pull=is_pull,
        )
        self._workers = None
        if handler is not None:
            self._workers = WorkerPool(
                bound,
                in_flight,
                dispatcher,
                policy,
                handler,
                concurrency=options.concurrency,
                batch=BatchOptions(*batch) if batch else None,
                loop=loop,
                start_thread=self._start_thread,
                on_error=self._stop_on_error,
            )
        max_runtime = to_seconds(options.max_runtime, "max_runtime")
        self.watchdog = Watchdog(in_flight, policy, self._workers, max_runtime)
        self._exclusive_runner = ExclusiveRunner(dispatcher, in_flight, timers)
        self._stages: dict[type[Stage], Any] = {}
        next_stage: Accept = dispatcher.accept_messages
        stage_factories = list_stages(
            bound,
            options,
            claims=claims,
            orphans=None if is_pull else self.watchdog.orphans,
            exclusive=self._exclusive_runner,
            timers=timers,
            start=self._start_thread,
            on_mismatch=self._stop_on_error if checks_dedupe else None,
        )
        for create_stage in reversed(stage_factories):
            stage = create_stage(StageLinks(in_flight, next_stage, settle))
            self._stages[type(stage)], next_stage = stage, stage.accept_messages
        entry = StageLinks(in_flight, next_stage, settle)
        self._in_place_retry = InPlaceRetryStage(entry, timers)
        slots = 0 if is_pull else options.concurrency * (batch[0] if batch else 1)
        prefetch = PrefetchController(options, slots, destination.priorities, circuit)
        prepare_inlet = StartupChecks(
            bound, group, options, checks_dedupe=checks_dedupe
        ).prepare_inlet
        self._receivers = [
            Receiver(
                entry,
                bound,
                inlet,
                options,
                prefetch,
                prepare_inlet,
                self._report_lost_leases,
                is_pull=is_pull,
            )
            for inlet in self.inlets
        ]

        self.pull = PullController(bound, in_flight, dispatcher, policy, prefetch, self._receivers)
        self._monitor = PrefetchMonitor(
            destination, in_flight, prefetch, dispatcher, settle, is_pull=is_pull
        )
        self._stall_detector = StallDetector(
            stall_log, in_flight, self.watchdog, self._receivers, circuit
        )

    # The back edges

    def _retry_in_place(self, message: InFlightMessage) -> None:
        """Send `message` through all the stages again when it is due."""
        self._in_place_retry.accept_messages([message])

    def _advance_key(self, head: InFlightMessage) -> None:
        """Let the next message of `head`'s ordering key leave `KeyOrderStage`."""
        self._stages[KeyOrderStage].advance_key(head)

    # Starting

    def start(self) -> None:
        self._start_thread("timers", self._timers.run)
        self._timers.call_later(_TICK_INTERVAL, self._handle_tick)
        if self._workers:
            self._workers.start()
        for receiver in self._receivers:
            self._receiver_threads.append(self._start_thread("receiver", receiver.run_receive_loop))
            self._start_thread("leases", receiver.run_extend_loop)

    @property
    def has_started(self) -> bool:
        attempts_done = (receiver.first_attempt_done.is_set() for receiver in self._receivers)
        return self._stopped_event.is_set() or all(attempts_done)

    def wait_until_started(self) -> None:
        """Wait for the first attempt to subscribe. If the broker is down, attempts continue."""
        for receiver in self._receivers:
            while not receiver.first_attempt_done.wait(0.05) and not self._stopped_event.is_set():
                pass
        self.raise_failure()

    def raise_failure(self) -> None:
        if isinstance(self.failure, Exception):
            raise self.failure

    def _start_thread(self, name: str, target: Callable[[], object]) -> threading.Thread:
        def run_guarded() -> None:
            try:
                target()
            except BaseException as error:
                self._stop_on_error(error)

        return start_thread(f"{self.bound.destination.name}-{name}", run_guarded)

    def _stop_on_error(self, error: BaseException) -> None:
        if self._is_stop_requested:
            return
        if isinstance(error, Exception):
            log.error(
                "the consumer of %s has stopped: %s",
                *(self.bound.destination, self._failure_log.describe_exception(error)),
                exc_info=None if isinstance(error, Error) else error,
            )
        self.failure = error
        self.stop(0, wait=False)

    # Running

    def set_paused(self, is_paused: bool) -> None:
        self.in_flight.is_paused = is_paused
        self._apply_status_change()

    @property
    def is_connected(self) -> bool:
        return not self.in_flight.is_stopping and all(r.is_connected for r in self._receivers)

    @property
    def is_stuck(self) -> bool:
        """Whether a restart would help: a client call, a handler or the event loop hangs."""
        cutoff = monotonic() - _STUCK_DELAY - 6 * self.bound.handle.timeout
        return bool(
            self.failure
            or any(receiver.last_heartbeat < cutoff for receiver in self._receivers)
            or (self._workers and self._workers.is_exhausted)
            or self.watchdog.loop_blocked_seconds >= _STUCK_DELAY
            or self.watchdog.orphans.list_overdue(_STUCK_DELAY)
        )

    @property
    def is_waiting_for_probe(self) -> bool:
        """Whether nothing happens until the circuit breaker's next probe is due."""
        is_closed_off = self.circuit and self.circuit.is_open and not self.circuit.can_probe
        return bool(is_closed_off) and not self.in_flight.running_count and self._settler.is_idle

    @property
    def is_idle(self) -> bool:
        """Whether the consumer holds only messages that wait for their due time."""
        stages_idle = all(stage.is_idle for stage in self._stages.values())
        return stages_idle and self.in_flight.is_idle and self._settler.is_idle

    @property
    def is_in_handler(self) -> bool:
        return self._workers is not None and self._workers.is_in_handler

    def _apply_status_change(self) -> None:
        self._dispatcher.update_source()
        for receiver in self._receivers:
            receiver.interrupt_poll()

    def _report_progress(self) -> None:
        self._monitor.measure_runs()
        self.in_flight.notify_progress()

    def _handle_tick(self) -> None:
        self._timers.call_later(_TICK_INTERVAL, self._handle_tick)
        if self._workers is None:
            self.pull.handle_tick()
        self.watchdog.handle_tick()
        self._monitor.handle_tick()
        self._stall_detector.handle_tick()
        self._failure_log.limiter.log_summaries()

    def _report_lost_leases(self, error: Exception) -> None:
        if lost := self.watchdog.record_lost_leases():
            cause = self._failure_log.describe_exception(error)
            detail = f"they lost their leases while running, and will run again: {cause!r}"
            self._stall_log.add_messages(StallReason.LEASE_LOST, lost, _STUCK_DELAY, detail)

    # Stopping

    def stop_receiving(self) -> None:
        """The first step of a stop: start no more messages, and release those that wait."""
        self.in_flight.is_stopping = True
        self._apply_status_change()
        self._policy.settle_messages(self.in_flight.take_revoked(), Status.NOT_STARTED)
        self._dispatcher.wake_all()

    def stop(self, grace: float, *, wait: bool = True) -> None:
        """Stop within `grace` seconds. Safe to repeat. From a handler, it does not wait."""
        with self._lock:
            is_first, self._is_stop_requested = not self._is_stop_requested, True
        wait = wait and not self.is_in_handler
        self.stop_receiving()
        if is_first and wait:
            self._shut_down(grace)
        elif is_first:
            start_thread("stop", partial(self._shut_down, grace))
        elif wait and not self._stopped_event.wait(grace):
            self._release_running()
            self._stopped_event.wait()

    def add_stop_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` when the consumer has stopped, or now if it already has."""
        with self._lock:
            if not self._stopped_event.is_set():
                self._stop_callbacks.append(callback)
                return
        callback()

    def _shut_down(self, grace: float) -> None:
        try:
            self.in_flight.wait_until(lambda: self.is_idle, grace)
        finally:
            self._close_resources()

    def _release_running(self) -> None:
        running = self.in_flight.take_running(self.in_flight.get_start_times())
        self._policy.settle_messages(running, Status.INTERRUPTED)
        if running and self._workers:
            self.interrupted_count += len(running)
            template = (
                "%s stopped before the handlers of these messages ended, so they will run again: %s"
            )
            log.warning(template, self.bound.destination, format_ids([m.event.id for m in running]))

    def _close_resources(self) -> None:
        in_flight = self.in_flight
        self._release_running()
        if self._workers:
            self._workers.close()
            self._release_running()  # A worker may have started an acked message meanwhile.
        waiting = in_flight.take_waiting(in_flight.list_waiting())
        self._policy.settle_messages(waiting, Status.NOT_STARTED)
        lease_sets = [leases for receiver in self._receivers if (leases := receiver.leases)]
        is_reachable = all(receiver.error is None for receiver in self._receivers)
        timeout = _FINAL_ACK_TIMEOUT if is_reachable else _UNREACHABLE_ACK_TIMEOUT
        in_flight.wait_until(
            lambda: self.is_idle and not any(s.is_valid and s.unsettled_count for s in lease_sets),
            timeout,
        )
        self._settler.stop_retrying()
        for receiver in self._receivers:
            receiver.close()
        deadline = monotonic() + timeout
        for thread in self._receiver_threads:
            thread.join(max(deadline - monotonic(), 0))
        self._exclusive_runner.close()
        self._timers.close()
        self._stall_log.report_stalls(is_final=True)
        self._failure_log.limiter.log_summaries(force=True)
        self._settler.close()
        for stage in self._stages.values():
            stage.close()
        with self._lock:
            self._stopped_event.set()
        for callback in self._stop_callbacks:
            callback()


def _create_claims(
    bound: BoundDestination, group: Group | None, options: ConsumerOptions
) -> Claims | None:
    if not (window := bound.destination.dedupe_window):
        return None
    return Claims(
        bound.require_store("dedupe"),
        bound.get_store_scope(group),
        to_seconds(options.lease, "lease"),
        window,
    )
