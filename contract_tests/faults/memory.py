"""Checks that a worker's memory grows with neither the backlog nor the messages it has handled."""

import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

import mqkit

from ..waiting import TEST_TIMEOUT
from .checker import Violation
from .fault_target import add_url_timeout
from .history import History
from .process_group import ProcessGroup

MAX_PEAK_MB = 150
MAX_GROWTH_MB = 20

_BATCH_SIZE = 20_000


@dataclass
class PeakMemory:
    """A worker's peak resident set size under each load, in megabytes."""

    small_backlog: float
    first_half: float
    """While draining the first half of a backlog ten times the size of the small one."""
    second_half: float
    few_delayed: float
    many_delayed: float

    def find_violations(self) -> list[Violation]:
        large_backlog = max(self.first_half, self.second_half)
        growth_by_subject = {
            "while draining": self.second_half - self.first_half,
            "with the backlog": large_backlog - self.small_backlog,
            "with the delayed messages": self.many_delayed - self.few_delayed,
        }
        violations = [
            Violation("memory", subject, f"grew by {growth:.0f} MB (limit: {MAX_GROWTH_MB} MB)")
            for subject, growth in growth_by_subject.items()
            if growth > MAX_GROWTH_MB
        ]
        if (peak := max(vars(self).values())) > MAX_PEAK_MB:
            detail = f"reached {peak:.0f} MB (limit: {MAX_PEAK_MB} MB)"
            violations.append(Violation("memory", "peak", detail))
        return violations


def measure_peak_memory(url: str, directory: Path, backlog: int) -> PeakMemory:
    """Drain four backlogs at `url`, the largest of `backlog` messages. Logs go to `directory`."""
    small = _measure_drain(url, directory, ready_count=backlog // 10)
    large = _measure_drain(url, directory, ready_count=backlog)
    few = _measure_drain(url, directory, ready_count=backlog // 10, delayed_count=backlog // 100)
    many = _measure_drain(url, directory, ready_count=backlog // 10, delayed_count=backlog // 10)
    return PeakMemory(max(small), *large, max(few), max(many))


def _measure_drain(
    url: str, parent_directory: Path, ready_count: int, delayed_count: int = 0
) -> list[float]:
    """Return a new worker's peak megabytes during each half of `ready_count` messages."""
    namespace = f"memory-{token_hex(4)}"
    (directory := parent_directory / namespace).mkdir()
    history, peaks = History(), [0.0, 0.0]
    with (
        mqkit.connect(add_url_timeout(url, 60), namespace=namespace) as broker,
        ProcessGroup(directory, [url], namespace=namespace) as processes,
    ):
        for _ in range(10):
            _send_messages(broker, ready_count // 20, delay=None)
            _send_messages(broker, delayed_count // 10, delay=3600)
        _send_messages(broker, ready_count - ready_count // 20 * 10, delay=None)
        pid = processes.start_child("memory_worker").process.pid
        deadline = time.monotonic() + TEST_TIMEOUT
        while (previous_count := history.handled_count) < ready_count:
            time.sleep(0.2)
            history.read_journals(directory)
            half_index = int(history.handled_count > ready_count // 2)
            peaks[half_index] = max(peaks[half_index], _read_rss_megabytes(pid))
            if history.handled_count > previous_count:
                deadline = time.monotonic() + TEST_TIMEOUT
            elif time.monotonic() > deadline:
                raise TimeoutError(
                    f"the worker made no progress for {TEST_TIMEOUT:g} s after {previous_count} "
                    f"of {ready_count} messages; its log is in {directory}"
                )
        processes.stop_children("memory_worker")
        broker.delete("backlog")
    return peaks


def _send_messages(broker: mqkit.Broker, count: int, delay: float | None) -> None:
    message = mqkit.Outgoing({"text": "x" * 200}, delay=delay)
    for sent_count in range(0, count, _BATCH_SIZE):
        broker.producer("backlog").send_batch([message] * min(_BATCH_SIZE, count - sent_count))


def _read_rss_megabytes(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 / 1e6
