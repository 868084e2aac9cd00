import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

import mqkit
from contract_tests.brokers import Proxy
from contract_tests.waiting import TEST_TIMEOUT, stays_true, wait_until
from mqkit import Outgoing
from mqkit.sql import Outbox, Relay, create_tables
from mqkit_memory import MemoryAdapter

outbox = Outbox()
transfers = mqkit.Queue("transfers", ordered=True)
TOO_LARGE = "x" * 300_000


@mqkit.schema("outbox.paid")
@dataclass
class Paid:
    cents: int


def commit_rows(harness, destination, *items):
    with harness.engine.begin() as connection:
        return outbox.add_batch(connection, destination, items)


def receive_payloads(harness, destination):
    return [message.payload for message in harness.receive_all(destination)]


@pytest.fixture
def send_hook(monkeypatch):
    """To inject faults, set `.intercept` to a function of the records and the real send."""
    original_send = MemoryAdapter.send

    def send(adapter, channel, records, timeout):
        return send.intercept(
            records, lambda subset: original_send(adapter, channel, subset, timeout)
        )

    send.intercept = lambda records, store: store(records)
    monkeypatch.setattr(MemoryAdapter, "send", send)
    return send


def test_a_commit_sends_under_the_original_id_and_leaves_no_row(harness):
    payments = mqkit.Topic("payments", Paid, groups=["billing", "audit"], dedupe=True)
    with Session(harness.engine) as session, session.begin():
        id = outbox.add(
            session, payments, Paid(5), key="a\0é", idempotency_key="p1", headers={"h": "v"}
        )
        assert harness.create_relay().drain() == 0
    assert harness.unsent.stats().waiting == 1
    assert abs(datetime.now(UTC) - harness.unsent.stats().oldest) < timedelta(minutes=10)

    assert harness.create_relay().drain() == 1

    for group in ("billing", "audit"):
        [m] = harness.receive_all(payments, group)
        assert (m.id, m.payload, m.key, m.idempotency_key) == (id, Paid(5), "a\0é", "p1")
        assert m.headers == {"h": "v"}
    assert harness.execute_sql("SELECT * FROM mqkit_outbox") == []


def test_a_rollback_of_the_transaction_or_a_savepoint_removes_its_rows(harness):
    with Session(harness.engine) as session:
        outbox.add(session, "jobs", "rolled back")
        session.rollback()
        outbox.add(session, "jobs", "kept")
        savepoint = session.begin_nested()
        outbox.add(session, "jobs", "undone")
        savepoint.rollback()
        session.commit()
    harness.create_relay().drain()
    assert receive_payloads(harness, "jobs") == ["kept"]


def test_bad_input_is_refused_and_adds_nothing(harness):
    with harness.engine.begin() as connection:
        with pytest.raises(mqkit.PayloadError):
            outbox.add_batch(connection, "jobs", [1, object()])
        with pytest.raises(mqkit.ConfigError, match="needs a key"):
            outbox.add(connection, transfers, 1)
        with pytest.raises(mqkit.ConfigError, match="use add"):
            outbox.add_batch(connection, "jobs", "text")
    with pytest.raises(mqkit.ConfigError, match="Session or a Connection"):
        outbox.add(harness.engine, "jobs", 1)
    with (
        harness.create_engine(isolation_level="AUTOCOMMIT").connect() as connection,
        pytest.raises(mqkit.ConfigError, match="autocommit"),
    ):
        outbox.add(connection, "jobs", 1)
    assert harness.unsent.stats().waiting == 0


def test_delay_priority_and_bare_bodies_survive_the_outbox(harness):
    urgent, bare = mqkit.Queue("urgent", priorities=2), mqkit.Queue("bare", envelope=False)
    commit_rows(harness, "later", Outgoing(1, delay=3600))
    commit_rows(harness, urgent, Outgoing(1, priority=1))
    [id] = commit_rows(harness, bare, b"\0\xff")
    assert harness.create_relay().drain() == 3
    assert harness.broker.stats("later").delayed == 1
    assert harness.broker.stats(mqkit.Queue("urgent")).ready == 0
    assert harness.broker.stats(urgent).ready == 1
    assert [(m.id, m.body) for m in harness.receive_all(bare)] == [(id, b"\0\xff")]


def test_observers_add_their_headers_when_the_row_is_added(sqlite):
    class Tracer(mqkit.Observer):
        def sending(self, destination):
            return {"trace": destination, "shared": "observer"}

    with sqlite.engine.begin() as connection:
        Outbox(observers=[Tracer()]).add(connection, "jobs", 1, headers={"shared": "caller"})
    sqlite.create_relay().drain()
    assert sqlite.receive_all("jobs")[0].headers == {"trace": "jobs", "shared": "caller"}


def test_rows_keep_their_order_across_a_change_of_the_destination(sqlite):
    before = mqkit.Topic("events", groups=["old"], ordered=True)
    after = mqkit.Topic("events", groups=["old", "new"], ordered=True)
    for number, topic in enumerate([before, after, before]):
        commit_rows(sqlite, topic, Outgoing(number, key="k"))
    sqlite.create_relay().drain()
    assert [m.payload for m in sqlite.receive_all(after, "old")] == [0, 1, 2]
    assert [m.payload for m in sqlite.receive_all(after, "new")] == [1, 2]


def test_a_row_that_commits_after_a_later_one_is_still_sent(postgres):
    relay = postgres.create_relay()
    with postgres.engine.begin() as slow_transaction:
        outbox.add(slow_transaction, transfers, "slow", key="a")
        commit_rows(postgres, transfers, Outgoing("quick", key="b"))
        assert relay.drain() == 1
    assert relay.drain() == 1


def test_transactions_of_one_key_commit_in_the_order_of_their_rows(postgres):
    with ThreadPoolExecutor() as pool:
        with postgres.engine.begin() as first:
            outbox.add(first, transfers, 1, key="a")
            second = pool.submit(commit_rows, postgres, transfers, Outgoing(3, key="a"))
            assert stays_true(lambda: not second.done(), 0.3)
            outbox.add(first, transfers, 2, key="a")
        second.result(TEST_TIMEOUT)
    postgres.create_relay().drain()
    assert receive_payloads(postgres, transfers) == [1, 2, 3]


def test_several_relays_send_each_row_once_and_each_key_in_order(harness):
    relays = [harness.create_relay(batch_size=7, poll=0.005).start() for _ in range(3)]

    def add_rows(key):
        for number in range(40):
            commit_rows(harness, transfers, Outgoing(number, key=key))

    with ThreadPoolExecutor() as pool:
        list(pool.map(add_rows, "abc"))
    wait_until(lambda: harness.unsent.stats().waiting == 0)
    for relay in relays:
        relay.stop()
    messages = harness.receive_all(transfers)
    for key in "abc":
        assert [m.payload for m in messages if m.key == key] == list(range(40))


def test_unknown_outcomes_lose_nothing_and_keep_each_key_in_order(harness, send_hook):
    rng = random.Random(1)

    def lose_confirmations(records, store):
        stored = rng.randint(0, len(records))
        store(records[:stored])
        lost = mqkit.Unavailable("no response", maybe_sent=True)
        return dict.fromkeys(range(rng.randint(min(stored, 1), stored), len(records)), lost)

    send_hook.intercept = lose_confirmations
    ids = commit_rows(harness, transfers, *(Outgoing(n, key="ab"[n % 2]) for n in range(60)))
    harness.create_relay(batch_size=20).start()
    wait_until(lambda: harness.unsent.stats().waiting == 0)

    messages = harness.receive_all(transfers)
    assert len(messages) > 60
    assert {m.id for m in messages} == set(ids)
    for start, key in enumerate("ab"):
        first_payloads = dict.fromkeys(m.payload for m in messages if m.key == key)
        assert list(first_payloads) == list(range(start, 60, 2))


def test_a_row_that_cannot_be_sent_is_set_aside_and_blocks_nothing(harness):
    items = [("a", 1), ("a", TOO_LARGE), ("b", 2), ("a", 3), ("c", 4)]
    ids = commit_rows(harness, transfers, *(Outgoing(payload, key=key) for key, payload in items))
    harness.execute_sql("UPDATE mqkit_outbox SET fields = 'damaged' WHERE id = 5")

    assert harness.create_relay().drain() == 3

    assert sorted(receive_payloads(harness, transfers)) == [1, 2, 3]
    large, damaged = harness.unsent.set_aside()
    assert (large.id, large.destination, damaged.id) == (ids[1], "transfers", None)
    assert "over the limit" in large.reason
    assert TOO_LARGE.encode() in large.body
    assert "cannot be read" in damaged.reason
    assert harness.unsent.stats() == mqkit.sql.OutboxStats(0, 2, None)


def test_only_set_aside_rows_can_be_retried_or_discarded(harness, tmp_path):
    commit_rows(harness, "jobs", TOO_LARGE, TOO_LARGE)
    harness.create_relay().drain()
    commit_rows(harness, "jobs", "waiting")
    assert harness.unsent.discard([1, 3]) == 1
    assert harness.unsent.retry([2, 3]) == 1
    with pytest.raises(mqkit.ConfigError, match="row numbers"):
        harness.unsent.discard("2")
    with mqkit.connect(f"sqlite:///{tmp_path}/larger-limit.db") as broker:
        assert Relay(broker, harness.engine).drain() == 2


def test_a_row_that_alone_is_refused_twice_is_set_aside(sqlite, send_hook):
    def refuse_poison(records, store):
        bad = {n for n, record in enumerate(records) if b"poison" in record.body}
        store([record for n, record in enumerate(records) if n not in bad])
        return dict.fromkeys(bad, mqkit.ConfigError("invalid attribute"))

    send_hook.intercept = refuse_poison
    relay = sqlite.create_relay()
    commit_rows(sqlite, "jobs", "poison", 1)
    with pytest.raises(mqkit.ConfigError):
        relay.drain()
    assert sqlite.unsent.stats().waiting == 1
    commit_rows(sqlite, "jobs", 2)
    assert relay.drain() == 1
    assert [entry.reason for entry in sqlite.unsent.set_aside()] == ["invalid attribute"]


def test_a_failing_destination_keeps_its_rows_and_blocks_no_other(harness):
    harness.broker.declare(mqkit.Topic("mismatch", groups=["g"]))
    commit_rows(harness, "mismatch", 1)
    commit_rows(harness, mqkit.Topic("no-groups"), 2)
    commit_rows(harness, mqkit.Queue("full", max_depth=1), 3, 4)
    commit_rows(harness, "jobs", 5)
    with pytest.raises(mqkit.ConfigError, match="exists as a topic"):
        harness.create_relay().drain()
    assert receive_payloads(harness, "jobs") == [5]
    stats = harness.unsent.stats()
    assert (stats.waiting, stats.set_aside) == (3, 0)

    harness.create_relay().start()
    harness.broker.delete(mqkit.Topic("mismatch"))
    harness.broker.declare(mqkit.Topic("no-groups", groups=["g"]))
    assert receive_payloads(harness, "full") == [3]
    wait_until(lambda: harness.unsent.stats().waiting == 0)


def test_a_batch_is_bounded_in_bytes(harness, monkeypatch):
    monkeypatch.setattr("mqkit.sql.queries._MAX_BATCH_BYTES", 2500)
    sizes = []

    class Counter(mqkit.Observer):
        def sent(self, destination, count):
            sizes.append(count)

    commit_rows(harness, "jobs", "x" * 5000, *["x" * 1200] * 3)
    with mqkit.connect("memory://bounded", observers=[Counter()]) as broker:
        Relay(broker, harness.engine).drain()
    assert sizes == [1, 2, 1]


def test_a_relay_keeps_its_lock_while_the_broker_is_slow(postgres, send_hook):
    def send_slowly(records, store):
        assert stays_true(lambda: True, 4)
        return store(records)

    send_hook.intercept = send_slowly
    commit_rows(postgres, "jobs", 1)
    assert postgres.create_relay(lease=3).drain() == 1
    assert postgres.unsent.stats().waiting == 0


def test_another_relay_takes_over_from_a_disconnected_one(postgres, send_hook):
    blocked, resume = threading.Event(), threading.Event()

    def block_first_send(records, store):
        if not blocked.is_set():
            blocked.set()
            resume.wait(TEST_TIMEOUT)
        return store(records)

    send_hook.intercept = block_first_send
    commit_rows(postgres, "jobs", 1)
    with (
        Proxy(postgres.engine.url.port) as proxy,
        mqkit.connect("memory://cut-off?timeout=90") as broker,
        Relay(broker, proxy.route_url(postgres.url), lease=1),
    ):
        assert blocked.wait(TEST_TIMEOUT)
        proxy.delay_traffic()
        assert postgres.create_relay().drain() == 1
        proxy.resume_traffic()
        resume.set()


def test_a_relay_reconnects_after_losing_its_connections(postgres):
    with Proxy(postgres.engine.url.port) as proxy:
        proxy.close_connections()
        with Relay(postgres.broker, proxy.route_url(postgres.url)):
            for number in range(2):
                commit_rows(postgres, "jobs", number)
                proxy.resume_traffic()
                wait_until(lambda: postgres.unsent.stats().waiting == 0)
                proxy.close_connections()
    assert set(receive_payloads(postgres, "jobs")) == {0, 1}


def test_run_returns_when_stopped(sqlite):
    relay = Relay(sqlite.broker, sqlite.url)
    commit_rows(sqlite, "jobs", 1)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(relay.run)
        wait_until(lambda: sqlite.unsent.stats().waiting == 0)
        relay.stop()
        running.result(TEST_TIMEOUT)
    with pytest.raises(mqkit.Closed):
        relay.start()


def test_a_relay_without_its_table_names_create_tables(harness):
    harness.execute_sql("DROP TABLE mqkit_outbox")
    with pytest.raises(mqkit.NotFound, match="create_tables"):
        Relay(harness.broker, harness.url).start()


def test_a_password_that_sqlalchemy_parses_as_the_host_is_not_shown(sqlite):
    # `creator` fails in place of the driver, so nothing connects.
    def fail_to_connect():
        raise psycopg.OperationalError("failed to resolve host 'Xw9@db' for password Zq7")

    engine = create_engine("postgresql+psycopg://ann:Zq7@Xw9@db/shop", creator=fail_to_connect)
    with pytest.raises(mqkit.Unavailable, match="failed to resolve") as caught:
        Relay(sqlite.broker, engine).drain()
    assert "Zq7" not in str(caught.value) and "Xw9" not in str(caught.value)


def test_a_file_that_is_not_a_database_is_a_config_error(sqlite, tmp_path):
    (path := tmp_path / "text.db").write_text("not a database" * 100)
    with pytest.raises(mqkit.ConfigError, match=r"text\.db"):
        Relay(sqlite.broker, f"sqlite:///{path}").start()


def test_a_relay_refuses_a_wrong_database_without_showing_its_password(postgres, tmp_path):
    url = postgres.engine.url.set(password="hunter2", database="absent")
    with pytest.raises(mqkit.ConfigError, match="absent") as caught:
        Relay(postgres.broker, url.render_as_string(hide_password=False)).start()
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"
    for invalid_url in (
        f"sqlite:///{tmp_path}/typo.db",
        "sqlite://",
        "mysql://localhost/app",
        None,
    ):
        with pytest.raises(mqkit.ConfigError):
            Relay(postgres.broker, invalid_url).start()
    assert not list(tmp_path.iterdir())


def test_the_tables_can_be_in_a_schema(postgres):
    postgres.execute_sql('CREATE SCHEMA "Mail; room"')
    create_tables(postgres.engine, schema="Mail; room")
    with postgres.engine.begin() as connection:
        Outbox(schema="Mail; room").add(connection, "jobs", 1)
        assert connection.scalar(text("SELECT count(*) FROM public.mqkit_outbox")) == 0
    assert postgres.create_relay(schema="Mail; room").drain() == 1
