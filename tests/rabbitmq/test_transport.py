"""The adapter without the core, in AMQP edge cases that the contract suite cannot reach."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from contract_tests.brokers import Proxy
from contract_tests.waiting import stays_true, wait_until
from mqkit.adapter import (
    Channel,
    ConfigError,
    Inlet,
    MessageTooLarge,
    NotFound,
    Place,
    QueueFull,
    Record,
    SubscriptionLost,
    Unavailable,
)


def send_numbered(harness, inlet, count, keys=1):
    records = [Record(b"%d" % n, f"key-{n % keys}") for n in range(count)]
    assert harness.adapter.send(inlet.channel, records, 60) == {}


def get_numbers(deliveries):
    return [int(delivery.body) for delivery in deliveries]


def browse_dead_letters(harness, inlet, limit=100):
    browser = harness.adapter.browse(inlet, Place.DEAD)
    try:
        return browser.read(limit)
    finally:
        browser.close()


def test_a_closed_subscription_drops_its_references_to_unsettled_deliveries(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 10)
    subscription = harness.subscribe(inlet)
    subscription.resize(8)
    [delivery] = harness.receive_deliveries(subscription, 1)

    subscription.close()

    # The local variable, and the argument of getrefcount.
    wait_until(lambda: sys.getrefcount(delivery) == 2)


def test_resizing_keeps_the_order_and_the_counts(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 4000)
    subscription = harness.subscribe(inlet)
    seen = []
    for prefetch in [1, 2, 8, 64, 512, 32, 256, 1, 128, 16]:
        subscription.resize(prefetch)
        for _ in range(250):
            seen += harness.receive_deliveries(subscription, 1)
            subscription.ack(seen[-1:])

    assert get_numbers(seen) == list(range(2500))
    assert {delivery.redeliveries for delivery in seen} == {0}


def test_an_ack_covers_only_its_deliveries_and_may_be_repeated(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 10)
    first = harness.subscribe(inlet, 10)
    deliveries = harness.receive_deliveries(first, 10)
    for _ in range(2):
        assert first.ack([deliveries[n] for n in (9, 0, 1, 2, 4, 5, 7)], confirm=True) == {}
    first.close()

    assert get_numbers(harness.receive_deliveries(harness.subscribe(inlet, 10), 3)) == [3, 6, 8]
    assert harness.adapter.stats(inlet).ready == 0


@pytest.mark.parametrize("ordered", [False, True])
def test_a_burst_of_non_contiguous_acks_survives_an_immediate_close(harness, ordered):
    inlet = harness.declare(ordered=ordered, partitions=1)
    send_numbered(harness, inlet, 120)
    first = harness.subscribe(inlet, 120)
    first.ack(harness.receive_deliveries(first, 120)[1:])
    first.close()

    second = harness.subscribe(inlet, 120)
    harness.adapter.send(inlet.channel, [Record(b"120")], 60)
    assert sorted(get_numbers(harness.receive_deliveries(second, 2))) == [0, 120]


def test_a_clean_stop_counts_as_one_delivery_at_most(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 8)
    first = harness.subscribe(inlet, 8)
    first.release(harness.receive_deliveries(first, 4))
    first.close()

    again = harness.receive_deliveries(harness.subscribe(inlet, 8), 8)
    assert sorted(get_numbers(again)) == list(range(8))
    assert max(delivery.redeliveries for delivery in again) <= 1


def test_a_pause_releases_prefetched_messages(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 8)
    paused = harness.subscribe(inlet, 8)
    harness.receive_deliveries(paused, 1)
    paused.resize(0)

    assert get_numbers(harness.receive_deliveries(harness.subscribe(inlet, 8), 7)) == list(
        range(1, 8)
    )


def test_no_number_of_requeues_deletes_a_message(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 1)
    for _ in range(25):
        subscription = harness.subscribe(inlet)
        assert get_numbers(harness.receive_deliveries(subscription, 1)) == [0]
        subscription.close()


@pytest.mark.parametrize("existing", [False, True], ids=["own", "existing"])
def test_no_number_of_listings_deletes_a_dead_letter(harness, native, existing):
    inlet = Inlet(
        harness.declare().channel, dead_letter=native.create_queue() if existing else None
    )
    harness.adapter.put(inlet, Place.DEAD, [Record(b"1", note="why", headers={"CC": "x"})])
    for _ in range(25):
        [dead_letter] = browse_dead_letters(harness, inlet)
        assert (dead_letter.body, dead_letter.note, dead_letter.headers) == (
            b"1",
            "why",
            {"CC": "x"},
        )


def test_short_and_long_listings_leave_dead_letters_oldest_first(harness):
    inlet = harness.declare()
    harness.adapter.put(inlet, Place.DEAD, [Record(b"%d" % n) for n in range(200)])
    for limit in (150, 3, 3, 200):
        assert get_numbers(browse_dead_letters(harness, inlet, limit)) == list(range(limit))


def test_concurrent_listings_each_see_every_dead_letter(harness):
    inlet = harness.declare()
    harness.adapter.put(inlet, Place.DEAD, [Record(b"%d" % n) for n in range(30)])
    with ThreadPoolExecutor(3) as pool:
        seen = list(pool.map(lambda _: get_numbers(browse_dead_letters(harness, inlet)), range(3)))
    assert seen == [list(range(30))] * 3


def test_a_deleted_queue_does_not_block_the_delay_queues(harness):
    gone, kept = harness.declare(), harness.declare()
    harness.adapter.put(gone, Place.RETRY, [Record(b"0", delay=1)] * 100)
    harness.adapter.delete(gone.channel, [gone])
    harness.adapter.put(kept, Place.RETRY, [Record(b"1", delay=1)])

    assert get_numbers(harness.receive_deliveries(harness.subscribe(kept), 1)) == [1]


def test_headers_named_like_broker_instructions_are_only_data(harness, native):
    inlet, other_queue = harness.declare(), native.create_queue()
    names = ["CC", "BCC", "x-death", "x-delivery-count", "mqkit", "mqkit-key", "mqkit-header-CC"]
    headers = dict.fromkeys(names, other_queue) | {"raw\udcff": "\udcfe", "amqp.type": "t" * 300}
    record = Record(b"", note="note", headers=headers, delay=1)
    assert harness.adapter.put(inlet, Place.RETRY, [record]) == {}

    [delivery] = harness.receive_deliveries(harness.subscribe(inlet), 1)
    assert (delivery.headers, delivery.note, delivery.key) == (headers, "note", None)
    assert native.get_depth(other_queue) == 0


@pytest.mark.parametrize("headers", [{"n" * 256: ""}, {"big": "x" * 130_000}], ids=["name", "size"])
def test_headers_that_amqp_cannot_carry_fail_their_own_key_only(harness, headers):
    inlet = harness.declare(ordered=True, partitions=1)
    records = [Record(b"0", "a"), Record(b"1", "a", headers=headers)]
    records += [Record(b"2", "a"), Record(b"3", "b")]

    failures = harness.adapter.send(inlet.channel, records, 60)
    assert {n: type(e) for n, e in failures.items()} == {1: MessageTooLarge, 2: MessageTooLarge}
    assert get_numbers(harness.receive_deliveries(harness.subscribe(inlet), 2)) == [0, 3]


def test_only_the_unroutable_messages_of_a_batch_are_refused(harness, native):
    exchange, queue = native.create_exchange("direct"), native.create_queue()
    native.channel.queue_bind(queue, exchange, "bound")
    records = [Record(b"same", "bound" if n % 3 else "unbound") for n in range(300)]

    failures = harness.adapter.send(Channel("events", fanout=True, address=exchange), records, 60)
    assert {n: type(e) for n, e in failures.items()} == dict.fromkeys(range(0, 300, 3), NotFound)
    wait_until(lambda: native.get_depth(queue) == 200)


def test_sends_to_a_missing_exchange_do_not_fail_other_sends(harness):
    channels = [harness.declare().channel, Channel("missing", fanout=True)] * 50
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda c: harness.adapter.send(c, [Record(b"")], 60), channels))
    assert outcomes[::2] == [{}] * 50
    assert {type(failures[0]) for failures in outcomes[1::2]} == {NotFound}


def test_a_queue_at_its_length_limit_refuses_the_rest(harness, native):
    queue = native.create_queue("classic", **{"x-max-length": 2, "x-overflow": "reject-publish"})
    failures = harness.adapter.send(Channel("jobs", address=queue), [Record(b"")] * 4, 60)
    assert {n: type(e) for n, e in failures.items()} == {2: QueueFull, 3: QueueFull}


def test_deleting_a_queue_ends_its_subscription(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 1)
    subscription = harness.subscribe(inlet)
    harness.receive_deliveries(subscription, 1)
    harness.adapter.delete(inlet.channel, [inlet])

    with pytest.raises(SubscriptionLost):
        harness.receive_deliveries(subscription, 1)


def test_a_shard_moves_in_order_and_only_once_its_messages_are_settled(harness):
    inlet = harness.declare(ordered=True, partitions=1)
    send_numbered(harness, inlet, 300)
    recalled = []
    first = harness.subscribe(inlet, recall=recalled.extend)
    deliveries = harness.receive_deliveries(first, 5)
    first.resize(0)
    assert stays_true(lambda: not (first.idle() or recalled), 0.3), "no other worker has joined yet"
    second = harness.subscribe(inlet)
    assert wait_until(lambda: first.idle() or recalled) == deliveries

    first.ack(deliveries[:2])
    first.release(deliveries[3:])
    assert stays_true(lambda: not first.receive(1, 0.05) and not second.receive(1, 0.05), 0.5)
    assert first.ack(deliveries[2:3], confirm=True) == {}

    seen = []
    while len(seen) < 297:
        seen += harness.receive_deliveries(second, 1)
        second.ack(seen[-1:])
    assert get_numbers(seen) == list(range(3, 300))


def test_a_standby_gets_a_shard_in_order_when_its_owner_closes_with_unsettled_messages(
    harness, native
):
    inlet = harness.declare(ordered=True, partitions=1)
    send_numbered(harness, inlet, 300)
    # Without this exchange each worker consumes every shard, and the broker picks the active one.
    native.channel.exchange_delete(f"{inlet.name}--members")
    owner = harness.subscribe(inlet)
    harness.receive_deliveries(owner, 5)
    standby = harness.subscribe(inlet)
    assert stays_true(lambda: not standby.receive(1, 0.05), 0.3)
    owner.close()

    assert get_numbers(harness.receive_deliveries(standby, 100)) == list(range(100))


def test_heartbeats_keep_a_lease_that_is_not_extended(harness):
    inlet = harness.declare()
    send_numbered(harness, inlet, 1)
    subscription = harness.subscribe(inlet, lease=4)
    deliveries = harness.receive_deliveries(subscription, 1)

    assert stays_true(lambda: harness.adapter.stats(inlet).ready == 0, 7)
    assert subscription.ack(deliveries, confirm=True) == {}


def test_both_sides_detect_an_unresponsive_connection(harness, proxy):
    inlet = harness.declare()
    send_numbered(harness, inlet, 1)
    subscription = harness.subscribe(
        inlet, adapter=harness.create_adapter(proxy.route_url(harness.url)), lease=2
    )
    deliveries = harness.receive_deliveries(subscription, 1)
    proxy.drop_traffic()

    with pytest.raises(SubscriptionLost, match="stopped responding"):
        harness.receive_deliveries(subscription, 1)
    with pytest.raises(SubscriptionLost):
        subscription.ack(deliveries)
    assert harness.receive_deliveries(harness.subscribe(inlet), 1)[0].redeliveries == 1


def test_a_send_without_a_response_is_maybe_sent_and_a_later_one_reconnects(harness, proxy):
    channel = harness.declare().channel
    adapter = harness.create_adapter(proxy.route_url(harness.url), timeout=2)

    def try_send():
        with suppress(Unavailable):
            return adapter.send(channel, [Record(b"")], 2) == {}

    wait_until(try_send)
    proxy.drop_traffic()
    assert adapter.send(channel, [Record(b"")], 0.2)[0].maybe_sent
    proxy.resume_traffic()
    wait_until(try_send)


def test_the_next_host_takes_over_and_an_outage_logs_nothing(harness, proxy, cleanup, caplog):
    caplog.set_level(logging.INFO)
    inlet = harness.declare()
    spare = cleanup.enter_context(Proxy(proxy.target_port))
    first = f":{proxy.port}"
    adapter = harness.create_adapter(
        proxy.route_url(harness.url).replace(first, f"{first},127.0.0.1:{spare.port}")
    )
    assert adapter.send(inlet.channel, [Record(b"0")], 60) == {}

    proxy.close_connections()
    harness.subscribe(inlet, adapter=adapter).close()
    wait_until(lambda: adapter.send(inlet.channel, [Record(b"1")], 60) == {})
    assert get_numbers(
        harness.receive_deliveries(harness.subscribe(inlet, 2, adapter=adapter), 2)
    ) == [0, 1]

    spare.close_connections()
    with pytest.raises(Unavailable) as raised:
        wait_until(lambda: adapter.send(inlet.channel, [Record(b"2")], 60) is None)
    assert not raised.value.maybe_sent
    assert [record for record in caplog.records if record.name.startswith("pika")] == []


@pytest.mark.parametrize(
    "channel",
    [
        Channel("jobs", ordered=True, address="jobs"),
        Channel("jobs", address="q" * 256),
        Channel("events", fanout=True, address="/key"),
    ],
)
def test_an_address_that_cannot_work_is_refused(harness, channel):
    with pytest.raises(ConfigError, match="address"):
        harness.adapter.limits(channel)
