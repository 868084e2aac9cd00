"""Computes duplicate counts and recovery times from a history. No I/O."""

from bisect import bisect_left
from itertools import accumulate

from .history import History
from .workload import DESTINATIONS


def count_duplicates(history: History) -> int:
    """Count the successful runs after the first of each message id or idempotency key."""
    success_count = sum(not run.job.fails_on_attempt(run.attempt) for run in history.runs)
    return success_count - len(history.succeeded_keys)


def compute_recovery_times(history: History) -> list[float]:
    """Return the seconds from each fault's end until every queue has handled a later send."""
    times_by_fault: list[list[float]] = [[] for _ in history.faults]
    for queue in DESTINATIONS:
        # (send time, handler end time) of each run, ordered by send time.
        intervals = sorted(
            (history.sent_at.get(run.job.id, 0), run.end)
            for run in history.runs
            if run.job.queue == queue
        )
        # earliest_ends[index] is the earliest end time in intervals[index:].
        earliest_ends = list(accumulate((end for _, end in reversed(intervals)), min))[::-1]
        for fault, times in zip(history.faults, times_by_fault, strict=True):
            if (index := bisect_left(intervals, (fault.end,))) < len(intervals):
                times.append(earliest_ends[index] - fault.end)
    return [max(times) for times in times_by_fault if times]
