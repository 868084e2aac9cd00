"""The inbox commits each effect once, however a handler settles messages and whatever wraps it."""

import asyncio
import contextlib
import functools
import inspect
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest
from sqlalchemy import NullPool, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

import mqkit
from contract_tests.waiting import wait_until
from mqkit.sql import Inbox, Outbox
from mqkit.testing import message

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

INSERT_EFFECT = text("INSERT INTO effects VALUES (:name)")


def create_async_inbox(harness):
    driver = "postgresql+asyncpg" if harness.is_postgres else "sqlite+aiosqlite"
    url = make_url(harness.url).set(drivername=driver)
    return Inbox(create_async_engine(url, poolclass=NullPool))


@pytest.fixture(params=["sync", "async"])
def wrap_in_inbox(request, harness):
    """Wrap a plain `function(message, session)` in a sync or an async inbox."""
    if request.param == "sync":
        return Inbox(harness.engine).handler

    def wrap_function(function):
        async def run_function(argument, session):
            return await session.run_sync(lambda sync_session: function(argument, sync_session))

        return create_async_inbox(harness).handler(run_function)

    return wrap_function


def call_handler(handler, argument):
    result = handler(argument)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def build_messages(names):
    return [message(name, idempotency_key=name) for name in names]


def insert_effect(m, session):
    session.execute(INSERT_EFFECT, {"name": m.payload})


async def insert_effect_async(m, session):
    await session.execute(INSERT_EFFECT, {"name": m.payload})


@pytest.mark.parametrize("use_savepoints", [False, True])
def test_writes_before_a_retry_or_dead_letter_in_a_batch_roll_back(
    harness, wrap_in_inbox, use_savepoints
):
    @wrap_in_inbox
    def handle_batch(messages, session):
        for m in messages:
            with session.begin_nested() if use_savepoints else contextlib.nullcontext():
                insert_effect(m, session)
                Outbox().add(session, "receipts", m.payload)
            if m.payload == "retried" and m.attempt == 1:
                m.retry(0)
            elif m.payload == "dead":
                m.dead_letter("invalid account")
        return [m.payload.upper() for m in messages]

    queue = mqkit.Queue("jobs", results=True)
    producer = harness.broker.producer(queue)
    receipts = {name: producer.send(name) for name in ("first", "retried", "dead", "last")}
    with harness.broker.consumer(queue).start_batches(handle_batch, size=4, wait=0.2):
        wait_until(lambda: harness.broker.stats(queue) == mqkit.Stats(0, 0, 0, 1))
    assert harness.effects == ["first", "last", "retried"]
    assert harness.unsent.stats().waiting == 3
    assert [receipts[name].result(0) for name in harness.effects] == ["FIRST", "LAST", "RETRIED"]
    [dead_letter] = harness.broker.dead_letters(queue).list()
    assert (dead_letter.message.payload, dead_letter.reason) == ("dead", "invalid account")


def test_no_message_runs_more_than_three_times_in_one_call(harness, wrap_in_inbox):
    run_counts = Counter()

    @wrap_in_inbox
    def handle_batch(messages, session):
        for m in messages:
            run_counts[m.payload] += 1
            insert_effect(m, session)
        if failing := [m for m in messages if m.payload in "bcde"]:
            failing[0].retry(5)

    batch = build_messages("abcdef")
    assert call_handler(handle_batch, batch) is None
    assert harness.effects == ["a", "f"]
    assert [m.retry_delay for m in batch] == [None, 5, 5, 5, 5, None]
    assert run_counts == {"a": 3, "b": 1, "c": 2, "d": 3, "e": 3, "f": 3}


def test_an_exception_in_a_later_run_keeps_the_earlier_outcomes(harness, wrap_in_inbox):
    @wrap_in_inbox
    def handle_batch(messages, session):
        for m in messages:
            insert_effect(m, session)
        if len(messages) > 1:
            messages[0].dead_letter()
        elif messages[0].payload == "d":
            raise ValueError

    batch = build_messages("abcd")
    with pytest.raises(ValueError):
        call_handler(handle_batch, batch)
    assert [m.outcome for m in batch] == ["dead_lettered", "dead_lettered", "acked", None]
    assert harness.effects == ["c"]


@pytest.mark.parametrize("is_picklable", [True, False])
def test_a_second_run_gets_unmodified_payloads(harness, wrap_in_inbox, is_picklable):
    @dataclass
    class LocalPayload:
        dollars: int

    @wrap_in_inbox
    def handle_batch(messages, session):
        for m in messages:
            fields = m.payload if is_picklable else vars(m.payload)
            fields["dollars"] *= 100
            session.execute(INSERT_EFFECT, {"name": str(fields["dollars"])})
        if len(messages) > 1:
            messages[0].retry()

    payload_type = dict if is_picklable else LocalPayload
    call_handler(handle_batch, [message(payload_type(dollars=n)) for n in (1, 2, 3, 4)])
    assert harness.effects == ["300", "400"]


def test_payloads_that_cannot_be_copied_do_not_run_again(sqlite):
    @Inbox(sqlite.engine).handler
    def handle_batch(messages, session):
        session.execute(INSERT_EFFECT, {"name": "a"})
        messages[0].retry()

    batch = [message({}), message({})]
    batch[1].payload["lock"] = threading.Lock()
    with pytest.raises(mqkit.Error, match="deepcopy fails"):
        handle_batch(batch)
    assert ([m.outcome for m in batch], sqlite.effects) == (["retried", None], [])


def test_a_message_without_a_stable_key_is_dead_lettered(harness, wrap_in_inbox, monkeypatch):
    has_stable_key = property(lambda m: m.payload != "unstable")
    monkeypatch.setattr(mqkit.testing.TestMessage, "has_stable_key", has_stable_key)

    @wrap_in_inbox
    def handle_batch(messages, session):
        insert_effect(*messages, session)
        return ["done"]

    single, *batch = build_messages(["unstable", "unstable", "stable"])
    assert call_handler(wrap_in_inbox(insert_effect), single) is None
    assert call_handler(handle_batch, batch) == [None, "done"]
    assert [m.outcome for m in (single, *batch)] == ["dead_lettered", "dead_lettered", None]
    assert "consumer option idempotency_key=" in single.reason
    assert harness.effects == ["stable"]


def test_an_empty_batch_does_nothing(sqlite):
    assert Inbox(sqlite.engine).handler(insert_effect)([]) is None


def wrap_plain(function):
    return functools.wraps(function)(lambda *args: function(*args))


def wrap_without_awaiting(function):
    async def call_function(m, session):
        return function(m, session)

    return call_function


def wrap_in_object(function):
    return type("Handler", (), {"__call__": lambda self, m, session: function(m, session)})()


def wrap_in_task(function):
    return lambda m, session: asyncio.create_task(function(m, session))


def wrap_in_thread(function):
    def submit_function(m, session):
        executor = ThreadPoolExecutor(1)
        future = executor.submit(function, m, session)
        executor.shutdown(wait=False)
        return future

    return submit_function


def wrap_with_ack(function):
    return lambda m, session: function(m, session) or m.ack()


@pytest.mark.parametrize(
    "wrap", [wrap_plain, functools.partial, wrap_in_object, wrap_in_thread, wrap_with_ack]
)
def test_a_wrapped_function_runs_once(sqlite, wrap):
    handler = Inbox(sqlite.engine).handler(wrap(insert_effect))
    assert [handler(m) for m in build_messages("aa")] == [None, None]
    assert sqlite.effects == ["a"]


@pytest.mark.parametrize(
    "wrap", [wrap_plain, functools.partial, wrap_in_object, wrap_without_awaiting, wrap_in_task]
)
def test_a_wrapped_async_function_runs_once(sqlite, wrap):
    handler = create_async_inbox(sqlite).handler(wrap(insert_effect_async))
    assert [call_handler(handler, m) for m in build_messages("aa")] == [None, None]
    assert sqlite.effects == ["a"]


def test_a_plain_wrapper_may_skip_an_async_function_by_acking(sqlite):
    def skip_message(m, session):
        m.ack()

    call_handler(create_async_inbox(sqlite).handler(skip_message), *build_messages("a"))
    assert sqlite.execute_sql("SELECT key FROM mqkit_inbox_v1") == [("a",)]


def yield_once(m, session):
    yield


async def yield_once_async(m, session):
    yield


@pytest.mark.parametrize(
    ("is_async", "function", "expected"),
    [
        (False, wrap_plain(yield_once), "generator"),
        (False, wrap_plain(yield_once_async), "generator"),
        (False, contextlib.contextmanager(yield_once), "generator"),
        (False, wrap_plain(insert_effect_async), "async engine"),
        (True, wrap_plain(yield_once_async), "generator"),
        (True, wrap_without_awaiting(yield_once), "generator"),
        (True, contextlib.asynccontextmanager(yield_once_async), "generator"),
        (True, lambda m, session: insert_effect_async(m, session).close(), "async def"),
    ],
)
def test_nothing_commits_if_the_body_did_not_run(sqlite, is_async, function, expected):
    handler = (create_async_inbox(sqlite) if is_async else Inbox(sqlite.engine)).handler(function)
    with pytest.raises(mqkit.ConfigError, match=expected):
        call_handler(handler, *build_messages("a"))
    assert sqlite.execute_sql("SELECT * FROM mqkit_inbox_v1") == []


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (yield_once, "generator"),
        (lambda m: None, r"must take \(message, session\)"),
        (lambda m, session, client: None, "'client'"),
        (None, "must be a function"),
    ],
)
def test_an_unusable_function_is_refused_when_it_is_decorated(sqlite, function, expected):
    with pytest.raises(mqkit.ConfigError, match=expected):
        Inbox(sqlite.engine).handler(function)


def test_the_handler_takes_only_the_message_and_keeps_its_annotation(sqlite):
    app = mqkit.App()

    @app.handler("jobs")
    @Inbox(sqlite.engine).handler
    def handle_job(m: mqkit.Message[str], session: Session) -> None:
        insert_effect(m, session)

    [parameter] = inspect.signature(handle_job).parameters.values()
    assert (parameter.annotation, handle_job.__name__) == (mqkit.Message[str], "handle_job")
    assert handle_job.__annotations__ == {"message": mqkit.Message[str], "return": None}
    sqlite.broker.producer("jobs").send("a")
    with app.start(sqlite.broker):
        wait_until(lambda: sqlite.effects == ["a"])
