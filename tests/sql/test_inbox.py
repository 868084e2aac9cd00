import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pytest
from sqlalchemy import event, make_url, text
from sqlalchemy.exc import DBAPIError, InvalidRequestError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

import mqkit
import mqkit.aio
from contract_tests.waiting import TEST_TIMEOUT, stays_true, wait_until, wait_until_async
from mqkit.sql import Inbox, Outbox, Relay, create_tables
from mqkit.testing import message

outbox = Outbox()


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    name: Mapped[str] = mapped_column(primary_key=True)


@mqkit.schema("inbox.opened")
@dataclass
class Opened:
    name: str


@mqkit.schema("inbox.closed")
@dataclass
class Closed:
    name: str


def add_effect(m, session):
    session.add(Effect(name=m.payload))


def build_message(key, payload=None):
    return message(payload or key, idempotency_key=key)


def test_a_key_takes_effect_once(harness):
    handle_message = Inbox(harness.engine).handler(add_effect)
    keys = ["a", "a\0", "a\\x00", "é" * 512, "é" * 511 + "e", "'; --"]
    for _ in range(2):
        for index, key in enumerate(keys):
            handle_message(build_message(key, str(index)))
    assert harness.effects == list("012345")


def raise_error(m, session):
    raise ValueError


def ack_and_fail(m, session):
    m.ack()
    raise ValueError


def commit_and_fail(m, session):
    session.commit()
    raise ValueError


@pytest.mark.parametrize(
    ("end_handler", "outcome"),
    [
        (raise_error, None),
        (ack_and_fail, None),
        (commit_and_fail, None),
        (lambda m, session: m.retry(), "retried"),
        (lambda m, session: m.dead_letter("no"), "dead_lettered"),
    ],
)
def test_a_failure_leaves_no_effect_record_or_message(harness, end_handler, outcome):
    inbox = Inbox(sessionmaker(harness.engine))

    @inbox.handler
    def handle_message(m, session):
        add_effect(m, session)
        outbox.add(session, "next", 1)
        end_handler(m, session)

    first = build_message("a")
    with suppress(ValueError):
        handle_message(first)
    assert (first.outcome, harness.effects, harness.unsent.stats().waiting) == (outcome, [], 0)
    inbox.handler(add_effect)(build_message("a"))
    assert harness.effects == ["a"]


@pytest.mark.parametrize("continues", [False, True])
def test_a_handler_that_rolls_back_is_not_recorded_as_done(harness, continues):
    @Inbox(harness.engine).handler
    def handle_message(m, session):
        session.execute(text("SELECT 1"))
        session.rollback()
        if continues:
            add_effect(m, session)
            session.commit()

    with pytest.raises(InvalidRequestError if continues else mqkit.Error, match="transaction"):
        handle_message(build_message("a"))
    assert harness.effects == []


def test_a_savepoint_undoes_only_its_part(harness):
    @Inbox(harness.engine).handler
    def handle_message(m, session):
        with suppress(DBAPIError), session.begin_nested():
            session.add(Effect(name="undone"))
            session.flush()
            session.execute(text("SELECT * FROM absent"))
        add_effect(m, session)

    handle_message(build_message("a"))
    handle_message(build_message("a"))
    assert harness.effects == ["a"]


def test_a_suppressed_error_that_aborted_the_transaction_is_a_failure(postgres):
    @Inbox(postgres.engine).handler
    def handle_message(m, session):
        with suppress(DBAPIError):
            session.execute(text("SELECT 1 / 0"))

    with pytest.raises(DBAPIError, match="aborted"):
        handle_message(build_message("a"))


@pytest.mark.parametrize("first_fails", [False, True])
def test_a_concurrent_duplicate_waits_for_the_first_transaction(harness, first_fails):
    inbox, started, finish = Inbox(harness.engine), threading.Event(), threading.Event()

    @inbox.handler
    def handle_slowly(m, session):
        add_effect(m, session)
        started.set()
        finish.wait(TEST_TIMEOUT)
        if first_fails:
            m.retry()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(handle_slowly, build_message("a", "first"))
        assert started.wait(TEST_TIMEOUT)
        second = pool.submit(inbox.handler(add_effect), build_message("a", "second"))
        waited = stays_true(lambda: not second.done(), 0.2)
        finish.set()
        first.result(), second.result()
    assert waited
    assert harness.effects == ["second" if first_fails else "first"]


def test_a_batch_handler_gets_only_new_keys_and_may_retry_some(harness):
    inbox = Inbox(harness.engine)
    inbox.handler(add_effect)(build_message("old"))

    @inbox.handler
    def handle_message(messages, session):
        for m in messages:
            m.retry() if m.payload == "bad" else add_effect(m, session)
        return [m.payload for m in messages]

    batch = [build_message(key) for key in ("new", "old", "bad", "new", "bad")]
    assert handle_message(batch) == ["new", None, "bad", "new", "bad"]
    assert [m.outcome for m in batch] == [None, "acked", "retried", None, "retried"]
    assert harness.effects == ["new", "old"]
    inbox.handler(add_effect)(build_message("bad"))
    assert harness.effects == ["bad", "new", "old"]


def test_expired_keys_are_deleted_and_others_kept(harness):
    Inbox(harness.engine).handler(add_effect)(build_message("kept"))
    Inbox(harness.engine, window=1e-6).handler(add_effect)(build_message("brief"))
    Inbox(harness.engine).handler(add_effect)(build_message("later"))
    assert sorted(harness.execute_sql("SELECT key FROM mqkit_inbox_v1")) == [("kept",), ("later",)]


def test_an_app_dispatches_to_inbox_handlers_and_each_group_has_its_own_keys(harness):
    accounts = mqkit.Topic("accounts", Opened | Closed, groups=["one", "two"])
    app, inbox = mqkit.App(), Inbox(harness.engine)

    @app.handler(accounts, group="one")
    @app.handler(accounts, group="two")
    @inbox.handler
    def handle_opened(m: mqkit.Message[Opened], session: Session):
        session.add(Effect(name=f"{m.group} opened"))

    @app.handler(accounts, group="one")
    @app.handler(accounts, group="two")
    @inbox.handler
    def handle_closed(m: mqkit.Message[Closed], session: Session):
        outbox.add(session, "receipts", m.group)

    for _ in range(2):
        harness.broker.producer(accounts).send(Opened("a"), id="1")
        harness.broker.producer(accounts).send(Closed("a"), id="2")
    with app.start(harness.broker):
        wait_until(lambda: not any(vars(harness.broker.stats(accounts)).values()))
    assert harness.effects == ["one opened", "two opened"]
    assert harness.unsent.stats().waiting == 2


def test_a_mismatched_handler_or_engine_is_refused(harness):
    async def handle_message(m, session):
        pass

    with pytest.raises(mqkit.ConfigError, match="plain def"):
        Inbox(harness.engine).handler(handle_message)
    with pytest.raises(mqkit.ConfigError, match="bound to just one"):
        Inbox(sessionmaker())
    with pytest.raises(mqkit.ConfigError, match="autocommit"):
        Inbox(harness.create_engine(isolation_level="AUTOCOMMIT")).handler(add_effect)(
            build_message("a")
        )
    assert harness.execute_sql("SELECT * FROM mqkit_inbox_v1") == []


def test_one_sqlite_file_can_be_the_database_and_the_broker(sqlite):
    engine = sqlite.create_engine()  # With an explicit BEGIN, as SQLAlchemy's manual advises.
    event.listen(engine, "connect", lambda db, _: setattr(db, "isolation_level", None))
    event.listen(engine, "begin", lambda db: db.exec_driver_sql("BEGIN IMMEDIATE"))
    with mqkit.connect(f"{sqlite.url}?timeout=90") as broker, Relay(broker, engine):
        broker.consumer("jobs").start(Inbox(engine).handler(add_effect))
        for name in "abc":
            with Session(engine) as session, session.begin():
                outbox.add(session, "jobs", name)
        wait_until(lambda: sqlite.effects == ["a", "b", "c"])


@pytest.mark.parametrize(
    ("database", "driver"),
    [
        ("postgres", "postgresql+asyncpg"),
        ("postgres", "postgresql+psycopg"),
        ("sqlite", "sqlite+aiosqlite"),
    ],
)
def test_async_sessions_go_from_outbox_to_inbox(request, database, driver):
    harness = request.getfixturevalue(database)
    url = make_url(harness.url).set(drivername=driver).render_as_string(hide_password=False)
    jobs = mqkit.Queue("jobs", ordered=True)

    async def main(engine):
        await create_tables(engine)
        sessions = async_sessionmaker(engine)

        @Inbox(sessions).handler
        async def handle_message(m, session):
            add_effect(m, session)
            await session.flush()
            if m.attempt == 1:
                raise ValueError
            if m.attempt == 2:
                m.retry()
            if m.attempt == 3:
                await session.rollback()
                add_effect(m, session)
                await session.commit()

        async with sessions() as session:
            await outbox.add(session, jobs, "never", key="k")
            await session.rollback()
            assert await outbox.add(session, jobs, "a", key="k", id="1") == "1"
            await session.commit()
        async with engine.begin() as connection:
            items = [mqkit.Outgoing(name, key="k", id=id) for name, id in ("a1", "b2")]
            await outbox.add_batch(connection, jobs, items)
        async with mqkit.aio.connect(f"memory://{driver[-7:]}") as broker, Relay(broker, url):
            await broker.consumer(jobs, retry=mqkit.Retry(attempts=4, delay=0.01)).start(
                handle_message
            )
            await wait_until_async(lambda: "b" in harness.effects)

    async def run_with_engine():
        engine = create_async_engine(url)
        try:
            await main(engine)
        finally:
            await engine.dispose()

    asyncio.run(run_with_engine())
    assert harness.effects == ["a", "b"]
