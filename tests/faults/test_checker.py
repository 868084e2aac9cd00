"""Tests each checker rule on small valid and invalid histories, and the suite's other helpers."""

import pytest

from contract_tests.faults import checker, schedule, statistics
from contract_tests.faults.checker import DeadLetterInfo
from contract_tests.faults.history import (
    Fault,
    HandlerRun,
    History,
    Journal,
    KeysClaimed,
    KeysCompleted,
    Resumed,
    SendFinished,
    SendStarted,
)
from contract_tests.faults.memory import PeakMemory
from contract_tests.faults.workload import HandlerBehavior, Job

PLAIN = Job("a", "plain")
DELAYED = Job("a", "plain", delay=5)
FAILS_ONCE = Job("a", "plain", HandlerBehavior.FAIL_ONCE)
FAILS_ALWAYS = Job("a", "plain", HandlerBehavior.FAIL_ALWAYS)
ORDERED_1, ORDERED_2 = (Job(id, "ordered", key="k") for id in "12")
ORDERED_1_FAILS_ONCE = Job("1", "ordered", HandlerBehavior.FAIL_ONCE, "k")
ORIGINAL, DUPLICATE = (Job(id, "dedupe", key="k") for id in "12")


def make_sends(*jobs, status="sent", timestamp=0):
    return [SendStarted(timestamp, list(jobs)), SendFinished({job.id: status for job in jobs})]


def make_run(job, timestamp, attempt=1, worker="w"):
    return HandlerRun(job, attempt, timestamp, timestamp + 0.1, worker, thread_id=1)


def build_history(events):
    history = History()
    for event in events:
        history.add_event(event)
    return history


def find_violated_rules(events, dead_letters):
    history = build_history(events)
    violations = checker.find_liveness_violations(history, dead_letters)
    violations += checker.find_safety_violations(history, dead_letters)
    return {violation.rule for violation in violations}


FIVE_FAILED_RUNS = [make_run(FAILS_ALWAYS, 2 * attempt, attempt) for attempt in range(1, 6)]
ORDERED_EVENTS = [*make_sends(ORDERED_1, ORDERED_2), make_run(ORDERED_1, 1), make_run(ORDERED_2, 2)]
COMPLETED_KEY_EVENTS = [
    *make_sends(ORIGINAL, DUPLICATE),
    make_run(ORIGINAL, 1),
    KeysCompleted(2, ["k"]),
]

VALID_CASES = {
    "a duplicate": ([*make_sends(PLAIN), make_run(PLAIN, 1), make_run(PLAIN, 2)], {}),
    "an unknown send that is delivered": (
        [*make_sends(PLAIN, status="unknown"), make_run(PLAIN, 1)],
        {},
    ),
    "an unknown send that is not delivered": (make_sends(PLAIN, status="unknown"), {}),
    "a send interrupted by SIGKILL": ([SendStarted(0, [PLAIN]), make_run(PLAIN, 1)], {}),
    "a delay": ([*make_sends(DELAYED), make_run(DELAYED, 5)], {}),
    "a retry": (
        [*make_sends(FAILS_ONCE), make_run(FAILS_ONCE, 1), make_run(FAILS_ONCE, 3, attempt=2)],
        {},
    ),
    "a dead letter": (
        [*make_sends(FAILS_ALWAYS), *FIVE_FAILED_RUNS],
        {"a": DeadLetterInfo("failed", 5)},
    ),
    "a replayed suffix": ([*ORDERED_EVENTS, make_run(ORDERED_1, 8), make_run(ORDERED_2, 9)], {}),
    "the first run after SIGCONT": (
        [*ORDERED_EVENTS, Resumed(8, "x"), make_run(ORDERED_1, 8, worker="x")],
        {},
    ),
    "a skipped duplicate": (COMPLETED_KEY_EVENTS, {}),
    "a duplicate claimed before its key is completed": (
        [*COMPLETED_KEY_EVENTS, KeysClaimed(1.9, "w", ["k"]), make_run(DUPLICATE, 3)],
        {},
    ),
}

INVALID_CASES = {
    "never run": ("lost", make_sends(PLAIN), {}),
    "never retried": ("lost", [*make_sends(FAILS_ONCE), make_run(FAILS_ONCE, 1)], {}),
    "never dead-lettered": ("lost", [*make_sends(FAILS_ALWAYS), *FIVE_FAILED_RUNS], {}),
    "never sent": ("invented", [make_run(PLAIN, 1)], {}),
    "delivered after a refused send": (
        "invented",
        [*make_sends(PLAIN, status="refused"), make_run(PLAIN, 1)],
        {},
    ),
    "a changed payload": (
        "invented",
        [*make_sends(PLAIN), make_run(Job("a", "plain", key="x"), 1)],
        {},
    ),
    "a sixth attempt": ("attempts", [*make_sends(PLAIN), make_run(PLAIN, 1, attempt=6)], {}),
    "a skipped attempt": ("attempts", [*make_sends(PLAIN), make_run(PLAIN, 9, attempt=2)], {}),
    "dead-lettered before the last attempt": (
        "attempts",
        [*make_sends(FAILS_ALWAYS), make_run(FAILS_ALWAYS, 1)],
        {"a": DeadLetterInfo("failed", 1)},
    ),
    "a successful job dead-lettered as crashed": (
        "attempts",
        [*make_sends(PLAIN), make_run(PLAIN, 1)],
        {"a": DeadLetterInfo("crashed", 5)},
    ),
    "run before its delay expires": ("early", [*make_sends(DELAYED), make_run(DELAYED, 4.9)], {}),
    "an early retry": (
        "early",
        [*make_sends(FAILS_ONCE), make_run(FAILS_ONCE, 1), make_run(FAILS_ONCE, 2, attempt=2)],
        {},
    ),
    "out of order": (
        "order",
        [*make_sends(ORDERED_1, ORDERED_2), make_run(ORDERED_2, 1), make_run(ORDERED_1, 1.5)],
        {},
    ),
    "overlapping runs of one key": (
        "order",
        [*make_sends(ORDERED_1, ORDERED_2), make_run(ORDERED_1, 1), make_run(ORDERED_2, 1.05)],
        {},
    ),
    "out of order during a retry": (
        "order",
        [
            *make_sends(ORDERED_1_FAILS_ONCE, ORDERED_2),
            make_run(ORDERED_1_FAILS_ONCE, 1),
            make_run(ORDERED_2, 2),
            make_run(ORDERED_1_FAILS_ONCE, 3, attempt=2),
        ],
        {},
    ),
    "an incomplete replay": ("order", [*ORDERED_EVENTS, make_run(ORDERED_1, 8)], {}),
    "a stale second run after SIGCONT": (
        "order",
        [
            *ORDERED_EVENTS,
            *make_sends(PLAIN),
            Resumed(8, "x"),
            make_run(PLAIN, 8, worker="x"),
            make_run(ORDERED_1, 9, worker="x"),
        ],
        {},
    ),
    "run after its key is completed": (
        "repeated",
        [*COMPLETED_KEY_EVENTS, KeysClaimed(2.5, "w", ["k"]), make_run(DUPLICATE, 3)],
        {},
    ),
    "run with an expired claim": (
        "repeated",
        [*COMPLETED_KEY_EVENTS, KeysClaimed(1.9, "w", ["k"]), make_run(DUPLICATE, 30)],
        {},
    ),
}


@pytest.mark.parametrize("case", VALID_CASES)
def test_valid_history_has_no_violations(case):
    assert find_violated_rules(*VALID_CASES[case]) == set()


@pytest.mark.parametrize("case", INVALID_CASES)
def test_invalid_history_violates_only_the_expected_rule(case):
    expected_rule, events, dead_letters = INVALID_CASES[case]
    assert find_violated_rules(events, dead_letters) == {expected_rule}


def test_duplicates_are_counted_by_id_or_by_idempotency_key():
    runs = [
        make_run(FAILS_ONCE, 1),
        make_run(FAILS_ONCE, 3, 2),
        make_run(FAILS_ONCE, 4, 2),
        make_run(ORIGINAL, 1),
        make_run(DUPLICATE, 2),
    ]
    assert statistics.count_duplicates(build_history(runs)) == 2


def test_recovery_time_ends_when_the_slowest_queue_handles_a_new_message():
    events = [
        *make_sends(ORDERED_1, timestamp=1),
        *make_sends(PLAIN, ORDERED_2, timestamp=11),
        Fault("link cut", 5, 10),
    ]
    events += [make_run(ORDERED_1, 10.5), make_run(PLAIN, 12), make_run(ORDERED_2, 14)]
    assert statistics.compute_recovery_times(build_history(events)) == [pytest.approx(4.1)]


def test_partial_journal_line_is_read_once_it_is_complete(tmp_path):
    journal, history = Journal(tmp_path, "w"), History()
    journal.write_event(make_run(PLAIN, 1))
    journal.close()
    line = (path := tmp_path / "w.jsonl").read_bytes()
    for content in (line + line[:9], line + line):
        path.write_bytes(content)
        history.read_journals(tmp_path)
    assert history.runs == [make_run(PLAIN, 1)] * 2


def test_schedule_is_determined_by_its_seed_and_contains_every_fault():
    first, same_seed, other_seed = (
        schedule.build_schedule(seed, ["a", "b", "c"], 3, 1) for seed in (1, 1, 2)
    )
    assert first == same_seed != other_seed
    assert sorted(fault.name for fault in first) == ["a", "b", "c"]


def test_memory_growth_and_peak_above_their_limits_are_reported():
    assert PeakMemory(60, 62, 63, 60, 61).find_violations() == []
    violations = PeakMemory(60, 62, 160, 60, 90).find_violations()
    assert {violation.subject for violation in violations} == {
        "while draining",
        "with the backlog",
        "with the delayed messages",
        "peak",
    }
