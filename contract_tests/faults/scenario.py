"""Starts producers and workers, injects faults, drains the queues and checks the history."""

import random
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from secrets import token_hex

import mqkit

from ..brokers import Redis
from ..waiting import TEST_TIMEOUT
from .checker import (
    DeadLetterInfo,
    DeadLetters,
    Violation,
    find_liveness_violations,
    find_safety_violations,
)
from .fault_target import FaultInjector, FaultTarget, add_url_timeout, kill_and_restart
from .history import Fault, History, Journal, Resumed
from .process_group import ProcessGroup
from .producer import send_and_record, send_single_job
from .schedule import Schedule, ScheduledFault, build_schedule, compute_duration
from .workload import DESTINATIONS, GROUPS, LEASE, HandlerBehavior, Job

PROCESS_FAULTS = (
    *("worker killed", "worker frozen", "worker terminated", "worker joins and leaves"),
    *("producer killed", "producer frozen", "producer terminated"),
)
_PROCESS_COUNTS = {"worker": 3, "producer": 2}
_SEND_TIMEOUT = 3
_RATE_FACTOR = 1.3
"""Multiplies the send rate, to compensate for the time that faults block the producers."""

type BrokerFactory = Callable[[], mqkit.Broker]


@dataclass
class ScenarioResult:
    history: History
    violations: list[Violation]


def build_schedules(
    target: FaultTarget, seed: int, fault_count: int, mean_delay: float = 2.0
) -> list[Schedule]:
    """Split `fault_count` faults into two concurrent schedules: process faults and outages.

    `mean_delay` is the mean number of seconds between process faults. It is doubled for outages.
    """
    outages = [*target.injectors, "store killed"]
    outage_count = min(fault_count * 2 // 5, 3 * len(outages))
    if "leader killed" in outages:
        outages, outage_count = ["leader killed"], max(fault_count // 4, 1)
    process_fault_count = max(fault_count - outage_count - 1, 0)
    process_schedule = build_schedule(seed, PROCESS_FAULTS, process_fault_count, mean_delay)
    poison_fault = ScheduledFault(mean_delay, "poison message", 0, 0)
    process_schedule.insert(len(process_schedule) // 2, poison_fault)
    return [process_schedule, build_schedule(seed, outages, outage_count, mean_delay * 2)]


def run_scenario(
    target: FaultTarget,
    schedules: Sequence[Schedule],
    directory: Path,
    *,
    seed: int,
    min_sends: int,
    injected_bug: str | None = None,
) -> ScenarioResult:
    """Run on `target` until all `schedules` have ended and `min_sends` sends are confirmed.

    Journals and logs go to `directory`. `seed` determines the jobs. `injected_bug` is a key of
    `BUG_INJECTORS` to apply in every worker, or None for no bug.
    """
    namespace = f"faults-{token_hex(4)}"
    duration = max(*map(compute_duration, schedules), 5)
    # Connect for each use, because a fault can leave an existing connection unresponsive.
    admin_url = add_url_timeout(target.admin_url, 60)
    connect_broker = partial(mqkit.connect, admin_url, namespace=namespace)
    with ExitStack() as stack:
        store = stack.enter_context(Redis(aof=True))
        with connect_broker() as broker:
            for destination in DESTINATIONS.values():
                broker.declare(destination)
        stack.callback(_delete_destinations, connect_broker)
        processes = ProcessGroup(
            directory,
            [add_url_timeout(url, _SEND_TIMEOUT) for url in target.client_urls],
            namespace=namespace,
            store_url=store.url,
            seed=seed,
            injected_bug=injected_bug,
            rate=min_sends * _RATE_FACTOR / duration / _PROCESS_COUNTS["producer"],
        )
        journal = stack.enter_context(closing(Journal(directory, "faults")))
        scenario = _Scenario(connect_broker, stack.enter_context(processes), journal, directory)
        scenario.injectors |= target.injectors | {"store killed": partial(kill_and_restart, store)}
        return scenario.run_schedules(schedules, min_sends)


def _delete_destinations(connect_broker: BrokerFactory) -> None:
    with connect_broker() as broker:
        for destination in DESTINATIONS.values():
            broker.delete(destination)


class _Scenario:
    def __init__(
        self,
        connect_broker: BrokerFactory,
        processes: ProcessGroup,
        journal: Journal,
        directory: Path,
    ) -> None:
        self._connect_broker = connect_broker
        self._processes = processes
        self._journal = journal
        self._directory = directory
        self._history = History()
        self._poison_indexes = count()
        self._stop_event = threading.Event()
        self.injectors: dict[str, FaultInjector] = {
            "worker joins and leaves": self._add_and_remove_worker,
            "poison message": self._send_poison_message,
        }
        for module in _PROCESS_COUNTS:
            self.injectors |= {
                f"{module} killed": partial(self._replace_process, module, signal.SIGKILL),
                f"{module} terminated": partial(self._replace_process, module, signal.SIGTERM),
                f"{module} frozen": partial(self._suspend_process, module),
            }

    def run_schedules(self, schedules: Sequence[Schedule], min_sends: int) -> ScenarioResult:
        history, processes = self._history, self._processes
        for module, process_count in _PROCESS_COUNTS.items():
            for _ in range(process_count):
                processes.start_child(module)
        self._wait_for_first_runs()
        with ThreadPoolExecutor() as pool, ExitStack() as stack:
            stack.callback(self._stop_event.set)
            for future in [pool.submit(self._inject_faults, schedule) for schedule in schedules]:
                while not future.done():
                    self._poll_processes()
                future.result()
        send_violations = self._wait_for_sends(min_sends)
        processes.stop_children("producer")
        with self._connect_broker() as broker:
            liveness_violations, dead_letters = self._wait_for_drain(broker)
        processes.stop_children("worker")
        history.read_journals(self._directory)
        safety_violations = find_safety_violations(history, dead_letters)
        return ScenarioResult(
            history,
            [*send_violations, *liveness_violations, *safety_violations, *processes.violations],
        )

    def _poll_processes(self) -> None:
        time.sleep(0.25)
        self._processes.reap_children()
        self._history.read_journals(self._directory)

    def _wait_for_first_runs(self) -> None:
        """Wait for a handler run on every queue. After a timeout, later checks report the cause."""
        deadline = time.monotonic() + TEST_TIMEOUT
        while {run.job.queue for run in self._history.runs} != DESTINATIONS.keys():
            if time.monotonic() > deadline:
                return
            self._poll_processes()

    def _wait_for_sends(self, min_sends: int) -> list[Violation]:
        """Wait for `min_sends` confirmed sends in total, and for a new one on every queue."""
        history, start_time = self._history, time.time()
        pending_queues, deadline = set(DESTINATIONS), time.monotonic() + TEST_TIMEOUT
        while pending_queues or history.confirmed_count < min_sends:
            previous_count = history.confirmed_count
            self._poll_processes()
            if pending_queues:
                pending_queues -= {
                    job.queue
                    for job in history.get_confirmed_jobs()
                    if history.sent_at[job.id] > start_time
                }
            if not pending_queues and history.confirmed_count > previous_count:
                deadline = time.monotonic() + TEST_TIMEOUT
            elif time.monotonic() > deadline:
                subject = ", ".join(sorted(pending_queues)) or "producers"
                return [
                    Violation("stalled", subject, f"no send was confirmed for {TEST_TIMEOUT:g} s")
                ]
        return []

    def _wait_for_drain(self, broker: mqkit.Broker) -> tuple[list[Violation], DeadLetters]:
        """Wait until no work is pending, the queues are empty, or the workers stop progressing."""
        history = self._history
        min_pending_count, deadline = float("inf"), 0.0
        while True:
            # The first iteration lasts one lease, so a killed worker's messages are redelivered.
            for _ in range(4 if deadline else int(LEASE * 4)):
                self._poll_processes()
            is_empty, dead_letters = _are_queues_empty(broker), _read_dead_letters(broker)
            history.read_journals(self._directory)
            pending = find_liveness_violations(history, dead_letters)
            if len(pending) < min_pending_count:
                min_pending_count, deadline = len(pending), time.monotonic() + TEST_TIMEOUT
            if not pending or is_empty or time.monotonic() > deadline:
                return pending, dead_letters

    def _inject_faults(self, schedule: Schedule) -> None:
        for fault in schedule:
            if self._stop_event.wait(fault.delay):
                return
            start_time = time.time()
            with self.injectors[fault.name](random.Random(fault.seed)):
                self._stop_event.wait(fault.duration)
            self._journal.write_event(Fault(fault.name, start_time, time.time()))

    @contextmanager
    def _replace_process(
        self, module: str, signal_number: int, rng: random.Random
    ) -> Iterator[None]:
        child = rng.choice(self._processes.get_active_children(module))
        self._processes.replace_child(child, signal_number)
        yield

    @contextmanager
    def _suspend_process(self, module: str, rng: random.Random) -> Iterator[None]:
        child = rng.choice(self._processes.get_active_children(module))
        child.process.send_signal(signal.SIGSTOP)
        yield
        self._journal.write_event(Resumed(time.time(), child.name))
        child.process.send_signal(signal.SIGCONT)

    @contextmanager
    def _add_and_remove_worker(self, rng: random.Random) -> Iterator[None]:
        self._processes.start_child("worker")
        yield
        self._processes.terminate_child(rng.choice(self._processes.get_active_children("worker")))

    @contextmanager
    def _send_poison_message(self, _: random.Random) -> Iterator[None]:
        job = Job(f"poison-{next(self._poison_indexes)}", "plain", HandlerBehavior.CRASH)
        with self._connect_broker() as broker:
            producer = broker.producer(DESTINATIONS["plain"])
            send_and_record(self._journal, producer, [job], send_single_job)
        yield


def _are_queues_empty(broker: mqkit.Broker) -> bool:
    """Read each queue's stats twice, because the counts of one call are not an atomic snapshot."""
    with suppress(mqkit.Unavailable):
        stats = map(broker.stats, [*DESTINATIONS.values()] * 2)
        return all((s.ready, s.in_flight, s.delayed) == (0, 0, 0) for s in stats)
    return False


def _read_dead_letters(broker: mqkit.Broker) -> DeadLetters:
    dead_letters = {}
    for queue, destination in DESTINATIONS.items():
        # An unread dead letter counts as pending work, so the caller reads again.
        with suppress(mqkit.Unavailable):
            for letter in broker.dead_letters(destination, GROUPS[queue]):
                dead_letters[letter.id] = DeadLetterInfo(letter.reason, letter.attempts)
    return dead_letters
