"""Runs the fault suite on private brokers, and prints its tables. Exits with 1 on a violation."""

import argparse
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ..brokers import LOOPBACK_GUARDS, BrokerError, Postgres
from . import memory, scenario
from .bank import scenario as bank
from .checker import Violation
from .fault_target import TARGET_FACTORIES, FaultTarget, open_target
from .statistics import compute_recovery_times, count_duplicates

type Row = dict[str, str]
type CheckResult = tuple[Row, list[Violation]]


class RunSize(NamedTuple):
    """The size of each check. Each field has the name of the option that overrides it."""

    messages: int
    faults: int
    kills: int = 0
    backlog: int = 0


DEFAULT_SIZES = {
    "redis": RunSize(200_000, 50, 30, 1_000_000),
    "rabbitmq": RunSize(200_000, 50, 30, 1_000_000),
    "rabbitmq-cluster": RunSize(20_000, 12),
    "kafka": RunSize(200_000, 50, 30, 1_000_000),
    "kafka-cluster": RunSize(20_000, 12),
    "sqlite": RunSize(200_000, 30, 30, 1_000_000),
    "sqs": RunSize(20_000, 25, 30),
    "pubsub": RunSize(20_000, 25, 30),
}


def check_faults(target: FaultTarget, size: RunSize, seed: int, directory: Path) -> CheckResult:
    schedules = scenario.build_schedules(target, seed, size.faults)
    result = scenario.run_scenario(target, schedules, directory, seed=seed, min_sends=size.messages)
    history = result.history
    recovery_times = compute_recovery_times(history) or [0]
    return {
        "Faults": f"{len(history.faults)}",
        "Sent": f"{history.confirmed_count:,}",
        "Lost": f"{sum(violation.rule == 'lost' for violation in result.violations):,}",
        "Duplicated": f"{count_duplicates(history):,}",
        "Recovery, median": f"{median(recovery_times):.1f} s",
        "Recovery, worst": f"{max(recovery_times):.1f} s",
    }, result.violations


def check_transfers(target: FaultTarget, size: RunSize, seed: int, directory: Path) -> CheckResult:
    with Postgres() as postgres:
        result = bank.run_transfers(
            target.admin_url, postgres.url, directory, seed=seed, kill_count=size.kills
        )
    return {
        "Kills": f"{size.kills}",
        "Transfers": f"{result.transfer_count:,}",
        "Delivered again": f"{result.redelivery_count:,}",
        "Wrong balances": f"{sum(violation.rule == 'balance' for violation in result.violations)}",
    }, result.violations


def check_memory(target: FaultTarget, size: RunSize, _seed: int, directory: Path) -> CheckResult:
    backlog = size.backlog
    peaks = memory.measure_peak_memory(target.admin_url, directory, backlog)
    return {
        f"Backlog of {backlog // 10:,}": f"{peaks.small_backlog:.0f} MB",
        f"{backlog:,}, first half": f"{peaks.first_half:.0f} MB",
        "Second half": f"{peaks.second_half:.0f} MB",
        f"{backlog // 100:,} delayed": f"{peaks.few_delayed:.0f} MB",
        f"{backlog // 10:,} delayed": f"{peaks.many_delayed:.0f} MB",
    }, peaks.find_violations()


CHECKS: dict[str, tuple[Callable[[FaultTarget, RunSize, int, Path], CheckResult], str]] = {
    "faults": (check_faults, "faults"),
    "transfers": (check_transfers, "kills"),
    "memory": (check_memory, "backlog"),
}
"""Each check's function and its `RunSize` field. A broker skips the check if that field is 0."""


def run_check(check: str, broker: str, size: RunSize, seed: int) -> Row:
    """Run `check` on a private `broker`, print up to 5 violations per rule, and return its row."""
    print(f"{check} on {broker}, seed {seed}: ", end="", file=sys.stderr, flush=True)
    directory, start_time = Path(tempfile.mkdtemp(prefix="mqkit-faults-")), time.monotonic()
    with open_target(broker) as target:
        row, violations = CHECKS[check][0](target, size, seed, directory)
    print(f"{len(violations)} violations, {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    count_by_rule: Counter[str] = Counter()
    for rule, subject, detail in violations:
        count_by_rule[rule] += 1
        if count_by_rule[rule] <= 5:
            print(f"  {rule}: {subject}: {detail}", file=sys.stderr)
    if violations:
        print(f"  The history and the logs are in {directory}", file=sys.stderr)
    else:
        shutil.rmtree(directory)
    return {"Broker": broker, **row, "Violations": str(len(violations))}


def print_table(rows: list[Row]) -> None:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths, strict=False)), "|")
    print(flush=True)


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "--broker", nargs="+", choices=TARGET_FACTORIES, default=list(TARGET_FACTORIES)
    )
    parser.add_argument("--check", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--seed", type=int, default=1)
    for option, description in {
        "--messages": "minimum number of confirmed sends in the faults check",
        "--faults": "number of faults in the faults check",
        "--kills": "number of processes killed in the transfers check",
        "--backlog": "largest backlog in the memory check, in messages",
    }.items():
        parser.add_argument(option, type=parse_positive_int, help=description)
    args = parser.parse_args()

    # Raise SystemExit on SIGTERM, so that the context managers stop the brokers.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    os.environ.update(LOOPBACK_GUARDS)
    logging.getLogger("mqkit").setLevel(logging.ERROR)  # Outages are expected.
    overrides = {name: value for name in RunSize._fields if (value := getattr(args, name))}
    sizes = {broker: DEFAULT_SIZES[broker]._replace(**overrides) for broker in args.broker}
    failed = False
    for check in args.check:
        brokers = [broker for broker, size in sizes.items() if getattr(size, CHECKS[check][1])]
        if rows := [run_check(check, broker, sizes[broker], args.seed) for broker in brokers]:
            print_table(rows)
            failed |= any(row["Violations"] != "0" for row in rows)
    sys.exit(int(failed))


if __name__ == "__main__":
    try:
        main()
    except BrokerError as error:
        sys.exit(str(error))
