"""Compare the relay and the inbox on PostgreSQL with hand-written batched loops on psycopg.

    python -m benchmarks.sql [--postgres URL] [--broker URL]

Both relays send the same rows through the same producer, so the ratio is the relay's own cost.
Both inboxes are given the same messages, and insert one row for each as its effect.
"""

import argparse
import json
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from secrets import token_hex
from typing import Any

import psycopg
from sqlalchemy import Engine, create_engine, make_url, text
from sqlalchemy.orm import Session

import mqkit
from contract_tests.brokers import Postgres
from mqkit.adapter import ENVELOPE_TYPE, Record
from mqkit.outgoing import Encoded
from mqkit.sql import Inbox, Outbox, Relay, create_tables
from mqkit.testing import message

BATCH_SIZE = 1000
MAX_TIMED_ROWS = 30_000
PAYLOAD = {"account": "A-000123", "cents": 995, "memo": "x" * 100}
EFFECT_SQL = "INSERT INTO effects SELECT unnest(CAST(:ids AS text[]))"

TimedRun = Callable[[], tuple[int, float]]
"""Performs one run, and returns (message count, seconds)."""


class SendCounter(mqkit.Observer):
    """Sets `reached` once the expected number of messages has been sent."""

    def reset_count(self, count: int) -> None:
        self.count, self._expected_count, self.reached = 0, count, threading.Event()

    def sent(self, destination: str, count: int) -> None:
        self.count += count
        if self.count >= self._expected_count:
            self.reached.set()


class SqlBenchmark:
    def __init__(self, engine: Engine, db: psycopg.Connection[Any], broker: mqkit.Broker) -> None:
        self.engine, self.db, self.broker = engine, db, broker
        self.shared_relay = Relay(broker, engine, batch_size=BATCH_SIZE)
        create_tables(engine)
        db.execute("CREATE TABLE effects (id text)")

    def fill_outbox(self, backlog_count: int) -> None:
        """Fill the outbox to `backlog_count` rows with copies of one real row."""
        if not (row_count := self.db.execute("SELECT count(*) FROM mqkit_outbox").fetchall()[0][0]):
            with self.engine.begin() as connection:
                row_count = len(Outbox().add_batch(connection, "jobs", [PAYLOAD]))
        columns = "version, destination, options, fields, body"
        self.db.execute(
            f"INSERT INTO mqkit_outbox ({columns}) SELECT {columns} "
            "FROM (SELECT * FROM mqkit_outbox LIMIT 1) AS model, generate_series(1, %s)",
            [backlog_count - row_count],
        )
        self.broker.delete("jobs")
        self.broker.declare("jobs")

    def time_relay(self, backlog_count: int, counter: SendCounter) -> tuple[int, float]:
        self.fill_outbox(backlog_count)
        counter.reset_count(min(backlog_count, MAX_TIMED_ROWS))
        start_time = time.perf_counter()
        if backlog_count <= MAX_TIMED_ROWS:  # Creating a relay would dominate a short run.
            self.shared_relay.drain()
        else:
            with Relay(self.broker, self.engine, batch_size=BATCH_SIZE):
                counter.reached.wait()
        return counter.count, time.perf_counter() - start_time

    def time_raw_relay(self, backlog_count: int, counter: SendCounter) -> tuple[int, float]:
        self.fill_outbox(backlog_count)
        counter.reset_count(min(backlog_count, MAX_TIMED_ROWS))
        producer, start_time = self.broker.producer("jobs"), time.perf_counter()
        rows: list[Any] = [None]
        # Like the relay, this loop ends a short backlog with a query that returns no rows.
        while rows and (backlog_count <= MAX_TIMED_ROWS or not counter.reached.is_set()):
            with self.db.transaction():
                rows = self.db.execute(
                    "DELETE FROM mqkit_outbox WHERE id = ANY(ARRAY(SELECT id FROM mqkit_outbox "
                    "ORDER BY id LIMIT %s FOR UPDATE SKIP LOCKED)) RETURNING id, body",
                    [BATCH_SIZE],
                    binary=True,
                    prepare=False,
                ).fetchall()
                producer.send_batch(
                    Encoded(str(id), Record(body, None, ENVELOPE_TYPE)) for id, body in rows
                )
        return counter.count, time.perf_counter() - start_time

    def fill_inbox(self, key_count: int) -> None:
        self.db.execute("TRUNCATE mqkit_inbox_v1")
        self.db.execute(
            "INSERT INTO mqkit_inbox_v1 (scope, key, expires_at) SELECT 'test', md5(n::text), "
            "now() + interval '1 day' FROM generate_series(1, %s) AS n",
            [key_count],
        )

    def time_inbox(self, batch_size: int) -> tuple[int, float]:
        @Inbox(self.engine).handler
        def handle_batch(messages: list[mqkit.Message[Any]], session: Session) -> None:
            session.execute(text(EFFECT_SQL), {"ids": [m.id for m in messages]})

        return time_handler(handle_batch, batch_size)

    def time_raw_inbox(self, batch_size: int) -> tuple[int, float]:
        def handle_batch(messages: list[mqkit.Message[Any]]) -> None:
            with self.db.transaction():
                new_keys = self.db.execute(
                    "INSERT INTO mqkit_inbox_v1 (scope, key, expires_at) "
                    "SELECT 'test', unnest(%s::text[]), now() + interval '1 day' "
                    "ON CONFLICT DO NOTHING RETURNING key",
                    [sorted(m.idempotency_key for m in messages)],
                ).fetchall()
                self.db.execute(EFFECT_SQL.replace(":ids", "%s"), [[key for (key,) in new_keys]])

        return time_handler(handle_batch, batch_size)


def time_handler(handle_batch: Callable[[Any], object], batch_size: int) -> tuple[int, float]:
    batch_count = 50 if batch_size > 1 else 300
    batches = [[message(PAYLOAD) for _ in range(batch_size)] for _ in range(batch_count)]
    start_time = time.perf_counter()
    for batch in batches:
        handle_batch(batch)
    return len(batches) * batch_size, time.perf_counter() - start_time


def compare_rates(case: str, mqkit_run: TimedRun, raw_run: TimedRun, runs: int) -> dict[str, Any]:
    """Print and return the median rates of `runs` alternating runs, after one warm-up pair."""
    pairs = [(mqkit_run(), raw_run()) for _ in range(runs + 1)][1:]
    mqkit_rate, raw_rate = (
        statistics.median(count / seconds for count, seconds in side)
        for side in zip(*pairs, strict=True)
    )
    ratio = mqkit_rate / raw_rate
    print(f"| {case} | {mqkit_rate:,.0f} | {raw_rate:,.0f} | {ratio:.2f} |", flush=True)
    return {"case": case, "mqkit": round(mqkit_rate), "by_hand": round(raw_rate)}


@contextmanager
def create_temporary_database(url: str | None) -> Iterator[tuple[Engine, psycopg.Connection[Any]]]:
    with ExitStack() as cleanup:
        url = url or cleanup.enter_context(Postgres()).url
        admin = cleanup.enter_context(psycopg.connect(url, autocommit=True))
        admin.execute(f"CREATE DATABASE {(name := f'bench_{token_hex(5)}')}")
        cleanup.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
        engine = create_engine(make_url(url).set(drivername="postgresql+psycopg", database=name))
        cleanup.callback(engine.dispose)
        yield engine, cleanup.enter_context(psycopg.connect(url, dbname=name, autocommit=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", default=os.environ.get("MQKIT_TEST_POSTGRES"))
    parser.add_argument(
        "--broker", default="memory://", help="default: memory://, which adds no cost"
    )
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--json", help="a file for the results")
    options = parser.parse_args()
    counter, results, namespace = SendCounter(), [], f"bench-{token_hex(5)}"
    with (
        create_temporary_database(options.postgres) as (engine, db),
        mqkit.connect(options.broker, namespace=namespace, observers=[counter]) as broker,
    ):
        benchmark = SqlBenchmark(engine, db, broker)
        print("| Messages a second | mqkit | By hand | Ratio |\n|---|---:|---:|---:|")
        for rows in sorted(options.rows):
            relays = [
                partial(run, rows, counter)
                for run in (benchmark.time_relay, benchmark.time_raw_relay)
            ]
            results.append(compare_rates(f"Relay, {rows:,} rows waiting", *relays, options.runs))
        db.execute("TRUNCATE mqkit_outbox")
        broker.delete("jobs")
        for rows in options.rows:
            benchmark.fill_inbox(rows)
            for batch_size in (100, 1):
                inboxes = [
                    partial(run, batch_size)
                    for run in (benchmark.time_inbox, benchmark.time_raw_inbox)
                ]
                case = f"Inbox, batches of {batch_size}, {rows:,} keys recorded"
                results.append(compare_rates(case, *inboxes, options.runs))
    if options.json:
        with open(options.json, "w") as file:
            json.dump(results, file, indent=2)


if __name__ == "__main__":
    main()
