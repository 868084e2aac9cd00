"""Finds the rule violations in a history. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .history import HandlerRun, History
from .workload import LEASE, RETRY, HandlerBehavior, Job

_DUE_TIME_TOLERANCE = 0.002
"""Seconds that a run may start early, because due times are stored in whole milliseconds."""
_DISCONNECT_DETECTION_TIME = 1.0
"""Seconds that a worker may take to detect a lost connection."""

_EXPECTED_REASONS = {
    HandlerBehavior.FAIL_ALWAYS: "failed",
    HandlerBehavior.REJECT: "rejected",
    HandlerBehavior.CRASH: "crashed",
}


class Violation(NamedTuple):
    rule: str
    subject: str
    detail: str


class DeadLetterInfo(NamedTuple):
    reason: str
    attempts: int


type DeadLetters = Mapping[str, DeadLetterInfo]
"""Dead letters by message id."""


def find_liveness_violations(history: History, dead_letters: DeadLetters) -> list[Violation]:
    """Return the work that is still pending. It is a violation if it remains after the drain."""
    return [*_find_lost_messages(history, dead_letters), *_find_incomplete_replays(history)]


def find_safety_violations(history: History, dead_letters: DeadLetters) -> list[Violation]:
    """Return the events that a rule forbids. No process may still be writing to `history`."""
    return [
        *_find_invented_messages(history, dead_letters),
        *_find_retry_policy_violations(history, dead_letters),
        *_find_early_runs(history),
        *_find_out_of_order_runs(history),
        *_find_runs_after_completion(history),
    ]


def _find_lost_messages(history: History, dead_letters: DeadLetters) -> Iterator[Violation]:
    for job in history.get_confirmed_jobs():
        if job.dedupe_key not in history.succeeded_keys and job.id not in dead_letters:
            run_count = len(history.runs_by_id.get(job.id, ()))
            detail = (
                f"neither handled nor dead-lettered (behavior={job.behavior}, runs={run_count})"
            )
            yield Violation("lost", job.id, detail)


def _find_invented_messages(history: History, dead_letters: DeadLetters) -> Iterator[Violation]:
    for id in history.runs_by_id.keys() | dead_letters.keys():
        if id not in history.jobs:
            yield Violation("invented", id, "delivered, but never sent")
        elif history.send_statuses.get(id) == "refused":
            yield Violation("invented", id, 'delivered, but its send status was "refused"')
        elif any(run.job != history.jobs[id] for run in history.runs_by_id.get(id, ())):
            yield Violation("invented", id, "the delivered payload differs from the sent payload")


def _find_retry_policy_violations(
    history: History, dead_letters: DeadLetters
) -> Iterator[Violation]:
    for run in history.runs:
        if not 1 <= run.attempt <= RETRY.attempts:
            detail = f"attempt={run.attempt} is outside the range 1 to {RETRY.attempts}"
            yield Violation("attempts", run.job.id, detail)
    for id, dead_letter in dead_letters.items():
        if job := history.jobs.get(id):
            attempts = sorted(run.attempt for run in history.runs_by_id.get(id, ()))
            if not _is_expected_dead_letter(job, dead_letter, attempts):
                detail = f"unexpected {dead_letter} (behavior={job.behavior}, attempts={attempts})"
                yield Violation("attempts", id, detail)


def _is_expected_dead_letter(job: Job, dead_letter: DeadLetterInfo, attempts: list[int]) -> bool:
    always_fails = job.behavior is HandlerBehavior.FAIL_ALWAYS
    if always_fails and dead_letter.reason == "crashed":
        # Handler errors used all attempts but one, and a killed worker used the last.
        return max(attempts, default=0) >= RETRY.attempts - 1
    if dead_letter.reason != _EXPECTED_REASONS.get(job.behavior):
        return False
    return RETRY.attempts in attempts if always_fails else bool(attempts)


def _find_early_runs(history: History) -> Iterator[Violation]:
    for run in history.runs:
        job = run.job
        due_time = history.sent_at.get(job.id, 0) + job.delay
        # Only the first retry is checked: a later attempt can follow a crash, with no backoff.
        if run.attempt == 2:
            failed_at = [other.end for other in history.runs_by_id[job.id] if other.attempt == 1]
            if not failed_at:
                yield Violation("attempts", job.id, "attempt 2 ran, but attempt 1 did not")
            due_time = min(failed_at, default=0) + RETRY.delays[0]
        if (seconds_early := due_time - run.start) > _DUE_TIME_TOLERANCE:
            detail = f"attempt {run.attempt} started {seconds_early:.3f} s before its due time"
            yield Violation("early", job.id, detail)


def _find_out_of_order_runs(history: History) -> Iterator[Violation]:
    for earlier, later in _iter_consecutive_jobs(history):
        if later_runs := history.runs_by_id.get(later.id):
            first_start = min(run.start for run in later_runs)
            earlier_runs = history.runs_by_id.get(earlier.id, ())
            if not any(_is_final_attempt(run) and run.end <= first_start for run in earlier_runs):
                yield Violation("order", later.id, f"started before {earlier.id} finished")


def _find_incomplete_replays(history: History) -> Iterator[Violation]:
    """When an ordered message runs again, the later messages of its key must also run again."""
    exempt_runs = _find_first_runs_after_resume(history)
    for earlier, later in _iter_consecutive_jobs(history):
        earlier_runs = history.runs_by_id.get(earlier.id, ())
        later_runs = history.runs_by_id.get(later.id)
        if len(earlier_runs) > 1 and later_runs:
            last_start = max((r.start for r in earlier_runs if r not in exempt_runs), default=0)
            if last_start > max(run.start for run in later_runs) + _DISCONNECT_DETECTION_TIME:
                yield Violation("order", earlier.id, f"was replayed, but {later.id} was not")


def _find_runs_after_completion(history: History) -> Iterator[Violation]:
    late_runs = [
        run
        for run in history.runs
        if run.job.queue == "dedupe"
        and run.start > history.completed_at.get(run.job.key, run.start)
    ]
    keys, claim_times = {run.job.key for run in late_runs}, defaultdict(list)
    for claim in history.claims:
        for key in keys.intersection(claim.keys):
            claim_times[claim.worker, key].append(claim.timestamp)
    exempt_runs = _find_first_runs_after_resume(history)
    for run in late_runs:
        # A worker whose claim expired can complete a key that another worker has just claimed.
        key = run.job.key
        completed_at = history.completed_at[key]
        valid_since = 0 if run in exempt_runs else run.start - LEASE - _DISCONNECT_DETECTION_TIME
        if not any(valid_since < time < completed_at for time in claim_times[run.worker, key]):
            detail = f"started {run.start - completed_at:.3f} s after key {key} was completed"
            yield Violation("repeated", run.job.id, detail)


def _is_final_attempt(run: HandlerRun) -> bool:
    return (
        not run.job.fails_on_attempt(run.attempt)
        or run.job.behavior is HandlerBehavior.REJECT
        or run.attempt == RETRY.attempts
    )


def _iter_consecutive_jobs(history: History) -> Iterator[tuple[Job, Job]]:
    """Yield each confirmed job of the ordered queue, paired with the next job of the same key."""
    previous_by_key: dict[str, Job] = {}
    for job in history.get_confirmed_jobs():
        if job.queue == "ordered":
            if job.key in previous_by_key:
                yield previous_by_key[job.key], job
            previous_by_key[job.key] = job


def _find_first_runs_after_resume(history: History) -> set[HandlerRun]:
    """Return each thread's first run after a SIGCONT. Its lease check may precede the SIGSTOP."""
    first_runs: dict[tuple[float, int], HandlerRun] = {}
    resume_times = defaultdict(list)
    for resume in history.resumes:
        resume_times[resume.worker].append(resume.timestamp)
    for run in history.runs:
        for resumed_at in resume_times.get(run.worker, ()):
            if run.end >= resumed_at:
                first_runs.setdefault((resumed_at, run.thread_id), run)
    return set(first_runs.values())
