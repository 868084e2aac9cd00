"""Runs the transfers while killing processes, then verifies every balance."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

from sqlalchemy import Engine, create_engine, func, make_url, select, text

import mqkit

from ...waiting import TEST_TIMEOUT
from ..checker import Violation
from ..fault_target import add_url_timeout
from ..history import History
from ..process_group import ProcessGroup
from ..workload import LEASE
from . import tables

_CONSUMER, _RELAY, _PRODUCER = "bank.credit_consumer", "bank.relay", "bank.debit_producer"
_MODULES = (_CONSUMER, _RELAY, _PRODUCER)
_MAX_RATE = 60
"""The maximum transfers per second of each producer."""
_MEAN_KILL_DELAY = 0.7


@dataclass
class TransferResult:
    transfer_count: int
    redelivery_count: int
    """Deliveries of transfers that had already been credited."""
    violations: list[Violation]


def run_transfers(
    broker_url: str, postgres_url: str, directory: Path, *, seed: int, kill_count: int
) -> TransferResult:
    """Run transfers through `broker_url`, with the accounts in a new database at `postgres_url`.

    `kill_count` is rounded down to a multiple of 3, and divided equally among producers, relays and
    consumers. `seed` determines the transfers and the kills. Journals and logs go to `directory`.
    """
    namespace = f"bank-{token_hex(4)}"
    with ExitStack() as stack:
        engine = stack.enter_context(_create_temporary_database(postgres_url))
        admin_url = add_url_timeout(broker_url, 60)
        broker = stack.enter_context(mqkit.connect(admin_url, namespace=namespace))
        broker.declare(tables.CREDITS)
        stack.callback(broker.delete, tables.CREDITS)
        processes = ProcessGroup(
            directory,
            [broker_url],
            namespace=namespace,
            database_url=engine.url.render_as_string(hide_password=False),
            seed=seed,
            rate=_MAX_RATE,
            crash_before_ack=[f"{_CONSUMER}0", f"{_CONSUMER}1"],
        )
        scenario = _TransferScenario(stack.enter_context(processes), engine, directory)
        return scenario.run_with_kills(random.Random(seed), kill_count)


class _TransferScenario:
    def __init__(self, processes: ProcessGroup, engine: Engine, directory: Path) -> None:
        self._processes = processes
        self._engine = engine
        self._directory = directory
        self._history = History()

    def run_with_kills(self, rng: random.Random, kill_count: int) -> TransferResult:
        processes, credit_counts = self._processes, self._history.credit_counts
        for module in _MODULES:
            processes.start_child(module)
            processes.start_child(module)
        self._wait_until(lambda: credit_counts.total() > len(credit_counts))  # A redelivery.
        for _ in range(kill_count // len(_MODULES)):
            previous_count = len(credit_counts)
            for module in rng.sample(_MODULES, len(_MODULES)):
                time.sleep(rng.uniform(0, 2 * _MEAN_KILL_DELAY))
                child = rng.choice(processes.get_active_children(module))
                processes.replace_child(child, signal.SIGKILL)
            self._wait_until(lambda count=previous_count: len(credit_counts) > count)
        processes.stop_children(_PRODUCER)
        self._wait_until(lambda: not self._read_balance_errors())
        # Let the killed consumers' leases expire: a redelivery could apply a credit twice.
        time.sleep(LEASE)
        processes.stop_children(_RELAY)
        processes.stop_children(_CONSUMER)
        self._history.read_journals(self._directory)
        violations = [
            Violation("balance", f"account {number}", f"actual minus expected is {cents} cents")
            for number, cents in self._read_balance_errors().items()
        ]
        with self._engine.connect() as connection:
            transfer_count = connection.scalar(select(func.count()).select_from(tables.transfers))
        redelivery_count = credit_counts.total() - len(credit_counts)
        return TransferResult(transfer_count, redelivery_count, violations + processes.violations)

    def _wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true, or `TEST_TIMEOUT` seconds pass with no new credit.

        A timeout does not raise, so that the final balance check reports the missing credits.
        """
        credit_counts, previous_count, deadline = self._history.credit_counts, -1, 0.0
        while not condition():
            if len(credit_counts) > previous_count:
                previous_count, deadline = len(credit_counts), time.monotonic() + TEST_TIMEOUT
            elif time.monotonic() > deadline:
                return
            time.sleep(0.25)
            self._processes.reap_children()
            self._history.read_journals(self._directory)

    def _read_balance_errors(self) -> dict[int, int]:
        with self._engine.connect() as connection:
            return tables.find_balance_errors(connection)


@contextmanager
def _create_temporary_database(postgres_url: str) -> Iterator[Engine]:
    name, url = f"bank_{token_hex(4)}", make_url(postgres_url).set(drivername="postgresql+psycopg")
    admin_engine = create_engine(url, isolation_level="AUTOCOMMIT")
    engine = create_engine(url.set(database=name))
    with admin_engine.connect() as admin_connection:
        admin_connection.execute(text(f"CREATE DATABASE {name}"))
        try:
            with engine.begin() as connection:
                tables.metadata.create_all(connection)
                rows = [
                    {"number": number, "cents": tables.INITIAL_BALANCE}
                    for number in tables.ACCOUNT_NUMBERS
                ]
                connection.execute(tables.accounts.insert(), rows)
            yield engine
        finally:
            engine.dispose()
            admin_connection.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))
    admin_engine.dispose()
