"""The store contract, on every store."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from secrets import token_hex

import psycopg
import pytest
import redis

import mqkit
from contract_tests.brokers import Postgres, Proxy, Redis
from contract_tests.waiting import wait_until
from mqkit._engine.adapter_handle import create_store_handle
from mqkit.store import Claim

ACQUIRED, BUSY, DONE = Claim
LONG_TTL, SHORT_TTL = 600, 0.05


@pytest.fixture(scope="module")
def postgres_url():
    with ExitStack() as cleanup:
        url = os.environ.get("MQKIT_TEST_POSTGRES") or cleanup.enter_context(Postgres()).url
        admin = cleanup.enter_context(psycopg.connect(url, autocommit=True))
        admin.execute(f"CREATE SCHEMA {(schema := f'stores_{token_hex(5)}')}")
        yield f"{url}?options=-csearch_path%3D{schema}"
        admin.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(scope="module", params=["memory", "redis", "sqlite", "postgresql"])
def url(request, tmp_path_factory):
    if request.param == "redis":
        with Redis() as server:
            yield server.url
    elif request.param == "postgresql":
        yield request.getfixturevalue("postgres_url")
    elif request.param == "sqlite":
        yield f"sqlite:///{tmp_path_factory.mktemp('store')}/store.db"
    else:
        yield "memory://stores"


@pytest.fixture
def connect_store(url):
    with ExitStack() as cleanup:
        url_with_timeout = f"{url}{'&' if '?' in url else '?'}timeout=90"
        yield lambda: cleanup.enter_context(closing(create_store_handle(url_with_timeout))).store


@pytest.fixture
def store(connect_store):
    return connect_store()


@pytest.fixture
def scope():
    return f"jobs-{token_hex(5)}"


def claim_key(store, scope, owner, ttl=LONG_TTL, key="k"):
    [state] = store.claim(scope, [key], owner, ttl)
    return state


def test_one_of_many_racing_owners_gets_each_key(connect_store, scope):
    keys, start = [str(n) for n in range(300)], threading.Barrier(4)

    def claim_keys(store, owner):
        ordered_keys = keys[:: 1 if owner in "ab" else -1]
        start.wait()
        claims = store.claim(scope, ordered_keys, owner, LONG_TTL)
        return [key for key, state in zip(ordered_keys, claims, strict=True) if state == ACQUIRED]

    with ThreadPoolExecutor(4) as pool:
        acquired = list(pool.map(claim_keys, [connect_store() for _ in range(4)], "abcd"))
    assert sorted(key for owned in acquired for key in owned) == sorted(keys)


def test_a_batch_gets_a_state_for_each_key_in_order(store, scope):
    store.complete(scope, ["done"], LONG_TTL)
    store.claim(scope, ["busy"], "other", LONG_TTL)
    store.claim(scope, ["mine"], "me", LONG_TTL)
    claims = store.claim(scope, ["mine", "done", "new", "busy"], "me", LONG_TTL)
    assert list(claims) == [ACQUIRED, DONE, ACQUIRED, BUSY]


def test_claiming_again_sets_a_new_expiry(store, scope):
    store.claim(scope, ["k", "control"], "me", SHORT_TTL)
    assert claim_key(store, scope, "me") == ACQUIRED
    wait_until(lambda: claim_key(store, scope, "other", key="control") == ACQUIRED)
    assert claim_key(store, scope, "other") == BUSY


def test_a_refused_claim_changes_nothing(store, scope):
    claim_key(store, scope, "me")
    assert claim_key(store, scope, "other", SHORT_TTL) == BUSY
    claim_key(store, scope, "me", SHORT_TTL, key="control")
    wait_until(lambda: claim_key(store, scope, "other", key="control") == ACQUIRED)
    assert claim_key(store, scope, "other") == BUSY


def test_a_stale_owner_can_neither_renew_nor_release_but_can_complete(store, scope):
    claim_key(store, scope, "stale", SHORT_TTL)
    wait_until(lambda: claim_key(store, scope, "successor") == ACQUIRED)
    store.release(scope, ["k"], "stale")
    assert claim_key(store, scope, "stale") == BUSY
    store.complete(scope, ["k"], LONG_TTL)
    assert claim_key(store, scope, "successor") == DONE


def test_release_frees_a_claim_but_not_a_completed_key(store, scope):
    store.claim(scope, ["failed", "done"], "me", LONG_TTL)
    for _ in range(2):
        store.complete(scope, ["done"], LONG_TTL)
        store.release(scope, ["failed", "done", "unknown"], "me")
    assert list(store.claim(scope, ["failed", "done"], "other", LONG_TTL)) == [ACQUIRED, DONE]


def test_a_completed_key_lasts_for_its_window(connect_store, store, scope):
    store.complete(scope, ["k"], LONG_TTL)
    store.complete(scope, ["brief"], SHORT_TTL)
    wait_until(lambda: claim_key(store, scope, "me", key="brief") == ACQUIRED)
    assert claim_key(connect_store(), scope, "me") == DONE


def test_scopes_keys_and_results_never_collide(store, scope):
    keys = ["", "a", "A", "a ", "a\0", "a\0b", "a\\x00", "é", "e\u0301", "{x}", "';--", '"', "NULL"]
    keys += ["1", "1.0", "😀" * 5000, "😀" * 5000 + "!"]
    for key in keys:
        assert claim_key(store, scope, "me", key=key) == ACQUIRED
        store.complete(scope, [key], LONG_TTL)
    store.put_results(scope, {key: key.encode() for key in keys}, LONG_TTL)
    assert set(store.claim(scope, keys, "me", LONG_TTL)) == {DONE}
    assert set(store.claim(f"{scope}--audit", keys, "me", LONG_TTL)) == {ACQUIRED}
    assert [store.get_result(scope, key) for key in keys] == [key.encode() for key in keys]
    assert store.get_result(f"{scope}--audit", "a") is None


def test_a_result_is_replaced_and_expires(store, scope):
    store.put_results(scope, {"kept": b"old", "brief": b"old"}, LONG_TTL)
    store.put_results(scope, {"kept": b"\0\xff"}, LONG_TTL)
    store.put_results(scope, {"brief": b"new"}, SHORT_TTL)
    wait_until(lambda: store.get_result(scope, "brief") is None)
    assert store.get_result(scope, "kept") == b"\0\xff"


def count_entries(url, store, scope):
    kind, _, rest = url.partition("://")
    if kind == "memory":
        return sum(key[0] == scope for key in [*store._claims, *store._done, *store._results])
    if kind == "redis":
        with redis.from_url(url) as client:
            return len(client.keys(f"*{scope}*"))
    suffix = "" if kind == "sqlite" else "_v1"
    with closing(sqlite3.connect(rest[1:]) if kind == "sqlite" else psycopg.connect(url)) as db:
        return sum(
            db.execute(f"SELECT count(*) FROM {table} WHERE scope = '{scope}'").fetchone()[0]
            for table in (f"mqkit_claims{suffix}", f"mqkit_results{suffix}")
        )


def test_expired_entries_do_not_accumulate(url, store, scope):
    store.complete(scope, ["kept"], LONG_TTL)
    store.claim(scope, [f"abandoned {n}" for n in range(500)], "me", SHORT_TTL)
    store.complete(scope, [f"done {n}" for n in range(500)], SHORT_TTL)
    store.put_results(scope, {str(n): b"" for n in range(500)}, SHORT_TTL)

    def are_expired_entries_deleted():
        keys = [token_hex(8) for _ in range(500)]
        store.complete("other", keys, SHORT_TTL)
        store.put_results("other", dict.fromkeys(keys, b""), SHORT_TTL)
        return count_entries(url, store, scope) == 1

    wait_until(are_expired_entries_deleted)


def test_postgresql_reports_an_outage_without_its_password_and_recovers(postgres_url, scope):
    url = postgres_url.replace("postgresql://postgres@", "postgresql+asyncpg://postgres:hunter2@")
    port = int(psycopg.conninfo.conninfo_to_dict(postgres_url)["port"])
    with Proxy(port) as proxy, closing(create_store_handle(proxy.route_url(url))) as handle:
        assert claim_key(handle.store, scope, "me") == ACQUIRED
        proxy.close_connections()
        for _ in range(2):
            with pytest.raises(mqkit.Unavailable) as caught:
                claim_key(handle.store, scope, "other")
            assert "hunter2" not in f"{caught.value} {caught.value.__context__}"
        proxy.resume_traffic()
        assert claim_key(handle.store, scope, "other") == BUSY


def test_postgresql_refuses_an_unknown_option(postgres_url):
    with pytest.raises(mqkit.ConfigError, match="colour"):
        create_store_handle(f"{postgres_url}&colour=red")
    with pytest.raises(mqkit.ConfigError, match="unencoded") as caught:
        create_store_handle(f"{postgres_url}&password=a&hunter2=b")
    assert "hunter2" not in str(caught.value)


def test_dedupe_and_results_work_through_the_store_option(url, scope):
    jobs, runs = mqkit.Queue(scope, dedupe=True, results=True), []
    with mqkit.connect("memory://", store=url) as broker:
        receipts = [broker.producer(jobs).send(n, idempotency_key="once") for n in range(2)]
        broker.consumer(jobs).start(lambda message: runs.append(message.payload) or "ok")
        assert receipts[0].result(90) == "ok"
        wait_until(lambda: not any(vars(broker.stats(jobs)).values()))
    assert runs == [0]
