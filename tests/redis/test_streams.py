"""Leases, retries, trimming and shards, which the adapter builds out of streams and scripts."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from contract_tests.brokers import Redis
from contract_tests.waiting import wait_until
from mqkit.adapter import (
    Channel,
    Claim,
    ConfigError,
    Inlet,
    NotFound,
    Place,
    QueueFull,
    Record,
    Stats,
    SubscriptionLost,
    partition_of,
)

ordered_and_unordered = pytest.mark.parametrize(
    "ordered", [False, True], ids=["unordered", "ordered"]
)


@pytest.fixture(scope="module", params=["redis-7", "redis-8", "valkey"])
def server(request):
    with Redis(request.param) as server:
        yield server


def get_bodies(deliveries):
    return [delivery.body for delivery in deliveries]


def get_stream_key(inlet):
    return f"mqkit:{{{inlet.channel.name}}}"


def test_each_consumer_has_its_own_lease(harness, native):
    inlet = harness.declare()
    harness.send(inlet, b"long", b"short")
    long_lease = harness.subscribe(inlet, lease=600)
    kept = harness.receive_deliveries(long_lease, 1)
    short_lease = harness.subscribe(inlet, lease=0.3)
    stale = harness.receive_deliveries(short_lease, 1)

    successor = harness.subscribe(inlet, lease=0.3)
    [reclaimed] = harness.receive_deliveries(successor, 1)

    assert (reclaimed.body, reclaimed.redeliveries) == (b"short", 1)
    assert successor.receive(1, 0.2) == []
    for settle in (short_lease.ack, short_lease.release, short_lease.extend):
        with pytest.raises(SubscriptionLost):
            settle(stale)
    assert native.xpending(get_stream_key(inlet), "queue")["pending"] == 2
    assert len(native.xinfo_consumers(get_stream_key(inlet), "queue")) == 2
    assert long_lease.ack(kept) == {}


@ordered_and_unordered
def test_a_release_is_not_counted_and_cannot_be_followed_by_an_ack(harness, ordered):
    inlet = harness.declare(ordered=ordered)
    harness.send(inlet, b"1", b"2", key="k")
    subscription = harness.subscribe(inlet)
    first = harness.receive_deliveries(subscription, 2)
    subscription.release(first)

    again = harness.receive_deliveries(subscription, 2)
    subscription.ack(first)

    assert [(item.body, item.redeliveries) for item in again] == [(b"1", 0), (b"2", 0)]
    assert harness.adapter.stats(inlet) == Stats(0, 2, 0, 0)


def test_only_what_every_group_has_acked_is_trimmed(harness, native):
    channel = Channel("trimmed", fanout=True)
    fast, slow = Inlet(channel, "fast"), Inlet(channel, "slow")
    harness.adapter.declare(channel, [fast, slow])
    harness.send(fast, *[b"x"] * 9000)

    subscription = harness.subscribe(fast)
    subscription.ack(harness.receive_deliveries(subscription, 9000))
    assert native.xlen("mqkit:{trimmed}") == 9000

    subscription = harness.subscribe(slow)
    deliveries = harness.receive_deliveries(subscription, 8990)
    unfinished = deliveries.pop(8000)
    subscription.ack(deliveries)
    assert native.xlen("mqkit:{trimmed}") == 1000

    subscription.ack([unfinished])
    assert native.xlen("mqkit:{trimmed}") == 10
    assert harness.adapter.stats(slow) == Stats(10, 0, 0, 0)


def test_a_late_group_counts_only_what_was_sent_after_it(harness):
    channel = Channel("late", fanout=True)
    early, late = Inlet(channel, "early"), Inlet(channel, "late")
    harness.adapter.declare(channel, [early])
    harness.send(early, b"1", b"2")
    harness.adapter.declare(channel, [late])
    harness.send(early, *[b"3"] * 11_000)

    assert [harness.adapter.stats(inlet).ready for inlet in (early, late)] == [11_002, 11_000]
    assert harness.adapter.groups(channel) == ["early", "late"]


def test_a_delayed_send_waits_in_redis_and_blocks_no_other_message(harness):
    inlet = harness.declare()
    subscription = harness.subscribe(inlet)
    harness.send(inlet, *[b"in an hour"] * 1000, delay=3600)
    started = time.monotonic()
    harness.send(inlet, b"soon", delay=0.2)

    assert get_bodies(harness.receive_deliveries(subscription, 1)) == [b"soon"]
    assert time.monotonic() - started >= 0.2
    assert harness.adapter.stats(inlet) == Stats(0, 1, 1000, 0)

    browser = harness.adapter.browse(inlet, Place.RETRY)
    browser.remove(browser.read(400))
    assert harness.adapter.stats(inlet).delayed == 600


def test_retries_and_new_messages_alternate(harness):
    inlet = harness.declare()
    harness.send(inlet, *[b"new"] * 10)
    harness.adapter.put(inlet, Place.RETRY, [Record(b"retry")] * 10)

    subscription = harness.subscribe(inlet)
    deliveries = harness.receive_deliveries(subscription, 2) + harness.receive_deliveries(
        subscription, 2
    )
    assert set(get_bodies(deliveries)) == {b"new", b"retry"}


def test_an_idle_consumer_makes_few_requests(harness, native):
    inlet = harness.declare()
    harness.send(inlet, b"in an hour", delay=3600)
    subscription = harness.subscribe(inlet)
    subscription.receive(1, 0)
    native.config_resetstat()

    assert subscription.receive(1, 0.5) == []
    assert native.info("commandstats")["cmdstat_xreadgroup"]["calls"] <= 6


@ordered_and_unordered
def test_waking_ends_a_blocked_receive(harness, native, ordered):
    subscription = harness.subscribe(harness.declare(ordered=ordered))
    with ThreadPoolExecutor() as pool:
        receiving = pool.submit(subscription.receive, 1, 170)
        wait_until(lambda: native.info("clients")["blocked_clients"])
        subscription.wake()
        assert receiving.result(90) == []


def test_a_shard_moves_only_once_its_deliveries_are_settled(harness):
    inlet = harness.declare(ordered=True, partitions=2)
    keys = {partition_of(key, 2): key for key in "abcdef"}.values()
    for key in keys:
        harness.send(inlet, b"1", b"2", b"3", key=key)
    recalled = []
    first = harness.subscribe(inlet, recall=recalled.extend)
    harness.receive_deliveries(first, 6)
    second = harness.subscribe(inlet)

    wait_until(lambda: first.idle() or recalled)
    running, *waiting = sorted(recalled, key=lambda delivery: delivery.body)
    harness.send(inlet, b"4", key=running.key)
    first.release(waiting)
    assert first.receive(9, 0.2) == second.receive(9, 0.2) == []

    first.ack([running])
    moved = wait_until(lambda: first.idle() or second.receive(9, 0.1))
    assert [(item.body, item.redeliveries) for item in moved] == [(b"2", 0), (b"3", 0), (b"4", 0)]
    assert {delivery.key for delivery in moved} == {running.key}


def test_an_expired_owner_receives_nothing_and_its_pending_entries_come_first(harness):
    inlet = harness.declare(ordered=True, partitions=1)
    harness.send(inlet, b"1", b"2", b"3", b"4", key="k")
    suspended = harness.subscribe(inlet, lease=0.3)
    harness.receive_deliveries(suspended, 2)
    successor = harness.subscribe(inlet)

    deliveries = harness.receive_deliveries(successor, 1)
    with pytest.raises(SubscriptionLost):
        suspended.receive(9, 0)
    deliveries += harness.receive_deliveries(successor, 3)

    assert get_bodies(deliveries) == [b"1", b"2", b"3", b"4"]
    assert [delivery.redeliveries for delivery in deliveries] == [1, 1, 0, 0]


def test_out_of_memory_refuses_sends_but_consumers_still_drain(harness, native, cleanup):
    inlet = harness.declare()
    harness.send(inlet, b"done", b"retried", b"dead")
    native.config_set("maxmemory", 1)
    cleanup.callback(native.config_set, "maxmemory", 0)

    for batch in ([b"x"], [b"x", b"y"]):
        with pytest.raises(QueueFull, match="out of memory"):
            harness.send(inlet, *batch)
    harness.adapter.declare(inlet.channel, [inlet])
    subscription = harness.subscribe(inlet)
    deliveries = harness.receive_deliveries(subscription, 3)
    store = harness.adapter.store()
    assert store.claim("jobs", ["key"], "me", 60) == [Claim.ACQUIRED]
    store.complete("jobs", ["key"], 60)
    harness.adapter.put(inlet, Place.RETRY, [Record(b"retried", delay=0.01)])
    harness.adapter.put(inlet, Place.DEAD, [Record(b"dead")])
    subscription.ack(deliveries + harness.receive_deliveries(subscription, 1))

    assert native.xlen(get_stream_key(inlet)) == 0
    assert harness.adapter.stats(inlet) == Stats(0, 0, 0, 1)


@ordered_and_unordered
def test_delete_removes_every_key_and_no_later_call_recreates_one(harness, native, ordered):
    native.flushall()
    channel = Channel("deleted", fanout=True, ordered=ordered)
    inlet = Inlet(channel, "unlisted")
    harness.adapter.declare(channel, [inlet])
    planned = {name for _, name in harness.adapter.plan(channel, [inlet]).resources}
    assert {key.decode() for key in native.scan_iter()} == planned - {"unlisted"}
    harness.send(inlet, b"x")
    harness.adapter.put(inlet, Place.RETRY, [Record(b"x", delay=0 if ordered else 60)])
    subscription = harness.subscribe(inlet)
    deliveries = harness.receive_deliveries(subscription, 1)

    harness.adapter.delete(Channel("deleted"), [])

    for batch in ([b"x"], [b"x", b"y"]):
        with pytest.raises(NotFound):
            harness.send(inlet, *batch)
    with pytest.raises(NotFound):
        harness.adapter.put(inlet, Place.DEAD, [Record(b"x")])
    with pytest.raises(SubscriptionLost):
        subscription.ack(deliveries)
    subscription.close()
    assert native.keys() == []


def test_a_different_definition_or_key_type_is_refused(harness, native):
    name = harness.declare(ordered=True, partitions=4).channel.name
    with pytest.raises(ConfigError, match="exists as an ordered queue with 4 partitions"):
        harness.adapter.inspect(Inlet(Channel(name, ordered=True, partitions=2)))

    native.set("a string", "x")
    with pytest.raises(ConfigError, match="WRONGTYPE"):
        harness.declare(address="a string")


@pytest.mark.parametrize(
    "headers",
    [
        {"plain": "", "\udcff": "\udc80\0"},
        {"body": "x", "mqkit": "\udcff", "content-type": "y", "mqkit-headers": "z"},
        {str(number): "x" for number in range(5000)},
    ],
    ids=["bytes", "reserved", "many"],
)
def test_any_headers_survive_a_retry(harness, headers):
    inlet = harness.declare()
    record = Record(b"", "key", "text/plain", "note", headers, delay=0.01)
    harness.adapter.put(inlet, Place.RETRY, [record])

    [delivery] = harness.receive_deliveries(harness.subscribe(inlet), 1)
    assert (
        Record(
            delivery.body,
            delivery.key,
            delivery.content_type,
            delivery.note,
            delivery.headers,
            0.01,
        )
        == record
    )


def test_the_store_isolates_owners_and_scopes_and_gives_every_key_a_ttl(harness, native):
    native.flushall()
    store = harness.adapter.store()
    keys = ["a", "\0\ud800", "}"]
    assert store.claim("s", keys, "me", 60) == [Claim.ACQUIRED] * 3
    store.complete("s", keys[:1], 60)
    store.release("s", keys, "you")
    store.release("s", keys[2:], "me")
    store.put_results("s", {"a": b""}, 60)

    assert store.claim("s", keys, "you", 60) == [Claim.DONE, Claim.BUSY, Claim.ACQUIRED]
    assert store.claim("s", keys, "me", 60) == [Claim.DONE, Claim.ACQUIRED, Claim.BUSY]
    assert store.claim("t", keys, "me", 60) == [Claim.ACQUIRED] * 3
    assert (store.get_result("s", "a"), store.get_result("t", "a")) == (b"", None)
    assert all(native.pttl(key) > 0 for key in native.scan_iter())
