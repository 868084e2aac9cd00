"""Finds the message that crashes its worker, without charging those that were held with it.

A message that is repeatedly redelivered is a suspect. An outage can create thousands, so suspects
first run in groups, each recorded in the crash log. Those of a group that crashed then run alone,
where a crash has one possible cause. Only then is the message charged, also for earlier crashes.
"""

import random
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import islice
from time import monotonic

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume import exclusive_run
from mqkit._engine.consume.causes import Status
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.leases import LeaseSet
from mqkit._engine.consume.outcomes import OutcomeKind
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit._engine.consume.stages.poison.crash_log import CrashLog
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.threads import Batcher, StartThread, Timers
from mqkit.adapter import Place
from mqkit.errors import Error, Unavailable

_MAX_SESSION_RECORDS = 500
_GROUP_SIZE = 64
_GROUP_TIMEOUT = 0.5
"""Seconds that the next group waits for the slowest message of the previous one."""
_MUST_BE_ALONE_REDELIVERIES = 4
"""From this many redeliveries, a suspect waits for its consumer's handlers with no timeout."""
_MAX_UNLOGGED_REDELIVERIES = 20
"""Without a crash log, a suspect is dead-lettered after `attempts` plus this many redeliveries."""


def is_suspect(attempts: int, message: InFlightMessage) -> bool:
    """Whether `message` has too many redeliveries for a retry policy of `attempts`."""
    return message.delivery.redeliveries > _count_free_redeliveries(attempts, message)


def _count_free_redeliveries(attempts: int, message: InFlightMessage) -> int:
    # Most redeliveries follow a deploy or a lost machine, and running alone is slow.
    return 1 if attempts - message.attempt >= 2 else 0


class PoisonStage(Stage):
    def __init__(
        self,
        links: StageLinks,
        bound: BoundDestination,
        attempts: int,
        exclusive_runner: exclusive_run.ExclusiveRunner,
        timers: Timers,
        start_thread: StartThread,
    ) -> None:
        super().__init__(links)
        self._adapter = bound.handle.adapter
        self._attempts = attempts
        self._exclusive_runner = exclusive_runner
        self._timers = timers
        self._suspects: deque[InFlightMessage] = deque()
        self._backoff = Backoff(f"write the crash log of {bound.destination}", bound.redact)
        self._batcher = Batcher("poison", self._run_suspects, start_thread)

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        if suspects := [message for message in messages if message.is_suspect]:
            messages = [message for message in messages if not message.is_suspect]
            self._batcher.add_items(suspects)
        self._next_stage(messages)

    @property
    def is_idle(self) -> bool:
        """When idle, the log is pruned. A remaining record would count as a crash."""
        return self._batcher.is_idle

    def close(self) -> None:
        self._batcher.close()

    def _run_suspects(self, messages: list[InFlightMessage]) -> None:
        in_flight, suspects = self._in_flight, self._suspects
        suspects.extend(messages)
        while first := self._peek_suspect():
            in_flight.wait_until(lambda: not in_flight.is_paused or in_flight.is_stopping)
            try:
                self._run_session(first.leases)
                self._backoff.record_success()
            except Error as error:
                if not isinstance(error, Unavailable):  # The log is missing or forbidden.
                    first.leases.disable_place(Place.TRIALS)
                retry = partial(self._batcher.add_items, list(suspects))
                self._timers.call_later(self._backoff.record_failure(error), retry)
                suspects.clear()

    def _peek_suspect(self) -> InFlightMessage | None:
        """Return the first suspect that has neither run nor been released."""
        suspects = self._suspects
        suspects.extend(self._batcher.take_items())
        while suspects and not self._in_flight.is_waiting(suspects[0]):
            suspects.popleft()
        return suspects[0] if suspects else None

    def _peek_suspect_of(self, leases: LeaseSet) -> InFlightMessage | None:
        message = self._peek_suspect()
        is_eligible = message and message.leases is leases and not self._in_flight.is_paused
        return message if is_eligible else None

    def _run_session(self, leases: LeaseSet) -> None:
        """Run the suspects of one subscription, under one crash log session."""
        if Place.TRIALS not in leases.facilities.places:
            random.shuffle(self._suspects)  # So that each eventually runs before the poison one.
            self._run_singly(leases, None)
            return
        log, has_crashed = CrashLog(self._adapter, leases.inlet), False
        try:
            has_crashed = self._run_groups(leases, log) or self._run_singly(leases, log)
        finally:
            with suppress(Error):  # The next session deletes what remains.
                log.prune_log(has_crashed=has_crashed)

    def _can_join_group(self, message: InFlightMessage, log: CrashLog | None) -> bool:
        """It needs one attempt each for its free redelivery, the group and a run alone."""
        if log is None or self._attempts - message.attempt < 3:
            return False
        return log.get_attempt_after_crashes(message.delivery) is None

    def _has_lost_leases(self, leases: LeaseSet) -> bool:
        """A run that outlasts its lease counts as a crash."""
        return not leases.is_valid and not self._in_flight.is_stopping

    def _run_groups(self, leases: LeaseSet, log: CrashLog) -> bool:
        """Run suspects beside other messages. Returns whether a group outlasted its leases."""
        deadline = monotonic() + exclusive_run.SUSPEND_TIMEOUT
        running: list[InFlightMessage] = []
        joining: list[InFlightMessage] = []
        excluded: list[InFlightMessage] = []
        try:
            while log.record_count < _MAX_SESSION_RECORDS:
                if excluded and monotonic() > deadline:
                    break
                while len(running) + len(joining) < _GROUP_SIZE:
                    if not (message := self._peek_suspect_of(leases)):
                        break
                    (joining if self._can_join_group(message, log) else excluded).append(message)
                    self._suspects.popleft()
                if joining:  # Only the last record counts, so it names the running ones too.
                    log.write_record([each.delivery for each in running + joining])
                    self._next_stage(joining)
                    running, joining = running + joining, []
                if not running:
                    return False
                self._in_flight.wait_until(partial(self._have_run, running), _GROUP_TIMEOUT)
                if not leases.is_valid:
                    return self._has_lost_leases(leases)
                running = [each for each in running if not self._have_run([each])]
            self._in_flight.wait_until(partial(self._have_run, running))
            return bool(running) and self._has_lost_leases(leases)
        finally:
            self._suspects.extendleft(reversed(excluded + joining))

    def _have_run(self, messages: list[InFlightMessage]) -> bool:
        return all(message.outcome or self._is_with_idle_caller(message) for message in messages)

    def _is_with_idle_caller(self, message: InFlightMessage) -> bool:
        """Whether a pulling caller holds `message` and has called `receive` again."""
        return self._in_flight.is_running(message) and self._exclusive_runner.is_quiescent

    def _run_singly(self, leases: LeaseSet, log: CrashLog | None) -> bool:
        """Run the suspects that cannot join a group. Returns whether one outlasted its lease."""

        def peek_excluded() -> InFlightMessage | None:
            message = self._peek_suspect_of(leases)
            return None if message is None or self._can_join_group(message, log) else message

        if not peek_excluded():
            return False
        redeliveries = max(message.delivery.redeliveries for message in self._suspects)
        must_be_alone = redeliveries >= _MUST_BE_ALONE_REDELIVERIES
        with self._exclusive_runner.suspend_process(must_be_alone=must_be_alone) as is_alone:
            deadline = monotonic() + exclusive_run.SUSPEND_TIMEOUT
            for message in islice(iter(peek_excluded, None), _MAX_SESSION_RECORDS):
                has_crashed = self._run_suspect(message, log, is_alone=is_alone)
                self._suspects.popleft()
                if has_crashed or monotonic() > deadline:
                    return has_crashed
        return False

    def _run_suspect(
        self, message: InFlightMessage, log: CrashLog | None, *, is_alone: bool
    ) -> bool:
        """Returns whether the run outlasted its lease."""
        in_flight = self._in_flight
        after_crashes = self._get_attempt_after_crashes(message, log)
        message.attempt = max(message.attempt, after_crashes or 0)
        if after_crashes and message.attempt > self._attempts:
            self._settle(in_flight.take_waiting([message]), Status.CRASHED)
            in_flight.wait_until(lambda: self._is_settled(message))
        elif not is_alone:  # Long handlers are running. If it crashes, it will be redelivered.
            self._next_stage([message])
            return False
        else:
            if log:
                # The redelivery that made it a suspect, the free one, and its group's crash.
                free_count = _count_free_redeliveries(self._attempts, message)
                uncharged = 0 if after_crashes else 1 + free_count + (after_crashes == 0)
                log.write_record([message.delivery], message.attempt + uncharged + 1)
            finished_count, message.runs_alone = in_flight.finished_count, True
            self._next_stage([message])
            in_flight.wait_until(
                lambda: self._is_settled(message) or self._is_with_idle_caller(message)
            )
            if in_flight.finished_count > finished_count and self._has_lost_leases(message.leases):
                return True
        if log and _has_left_inlet(message):
            log.mark_settled(message.delivery)
        return False

    def _get_attempt_after_crashes(
        self, message: InFlightMessage, log: CrashLog | None
    ) -> int | None:
        if log:
            return log.get_attempt_after_crashes(message.delivery)
        is_exhausted = message.delivery.redeliveries > self._attempts + _MAX_UNLOGGED_REDELIVERIES
        return self._attempts + 1 if is_exhausted else None

    def _is_settled(self, message: InFlightMessage) -> bool:
        return message.is_settled or (message.outcome is not None and self._in_flight.is_stopping)


def _has_left_inlet(message: InFlightMessage) -> bool:
    if message.outcome is None or message.is_released:
        return False
    return message.outcome.kind not in (OutcomeKind.RELEASE, OutcomeKind.DEFER)
