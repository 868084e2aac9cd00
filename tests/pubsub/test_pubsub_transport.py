"""The adapter without the core: sends, pulls and acks."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

from contract_tests.brokers import Proxy, uses_pstest
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import (
    NOTE_ROOM,
    LeaseLost,
    MessageTooLarge,
    Place,
    Record,
    Unavailable,
)
from mqkit_pubsub import api, connection
from tests.pubsub.emulator_proxy import EmulatorProxy
from tests.pubsub.helpers import send_records


def call_ignoring_outage(function, *args):
    try:
        return function(*args)
    except Unavailable:
        return None


@pytest.mark.skipif(uses_pstest(), reason="pstest leases one message of a key at a time")
def test_the_records_of_a_key_fail_together_and_the_next_send_succeeds(harness, proxy):
    def fail_key_a(request, context):
        if request.messages[0].ordering_key == "a":
            context.abort(grpc.StatusCode.UNAVAILABLE, "try again")

    inlet = harness.declare(ordered=True)
    adapter = harness.connect_through(proxy)
    records = [Record(b"a1", "a"), Record(b"b1", "b"), Record(b"a2", "a")]
    proxy.rules[api.PUBLISH] = fail_key_a

    assert adapter.send(inlet.channel, records, 60).keys() == {0, 2}
    assert len(proxy.get_requests(api.PUBLISH)) == 2
    proxy.rules.clear()
    send_records(adapter, inlet, records[0], records[2])

    deliveries = harness.receive_deliveries(harness.subscribe(inlet), 3)
    assert [delivery.body for delivery in deliveries if delivery.key == "a"] == [b"a1", b"a2"]


@pytest.mark.skipif(uses_pstest(), reason="pstest leases one message of a key at a time")
def test_released_messages_keep_their_order_within_their_key(harness):
    inlet = harness.declare(ordered=True)
    bodies = [b"1", b"2", b"3", b"4"]
    send_records(harness.adapter, inlet, *[Record(body, "k") for body in bodies])
    subscription = harness.subscribe(inlet)

    assert subscription.release(harness.receive_deliveries(subscription, 2)) == {}

    assert [delivery.body for delivery in harness.receive_deliveries(subscription, 4)] == bodies


def test_the_largest_record_arrives_and_can_be_dead_lettered(harness):
    inlet = harness.declare()
    body = bytes(harness.adapter.limits(inlet.channel).max_bytes - NOTE_ROOM)

    send_records(harness.adapter, inlet, Record(body))

    assert harness.receive_deliveries(harness.subscribe(inlet), 1)[0].body == body
    assert harness.adapter.put(inlet, Place.DEAD, [Record(body, note="n" * NOTE_ROOM)]) == {}


def test_headers_too_large_for_attributes_are_never_mixed_into_a_sent_body(harness):
    inlet = harness.declare()
    record = Record(b"bare", headers={"h": "v" * 20_000})

    assert (
        type(harness.adapter.send(inlet.channel, [Record(b"a"), record], 60)[1]) is MessageTooLarge
    )
    assert harness.adapter.put(inlet, Place.DEAD, [record]) == {}
    [dead_letter] = harness.adapter.browse(inlet, Place.DEAD).read(10)
    assert (dead_letter.body, dead_letter.headers) == (record.body, record.headers)


def test_a_short_delay_overtakes_many_long_ones_and_waiting_is_not_a_redelivery(harness):
    inlet = harness.declare()
    assert harness.adapter.put(inlet, Place.RETRY, [Record(b"long", delay=600)] * 500) == {}
    due = time.time() + 2
    assert harness.adapter.put(inlet, Place.RETRY, [Record(b"short", delay=2)]) == {}
    subscription = harness.subscribe(inlet)

    [delivery] = harness.receive_deliveries(subscription, 1)

    assert (delivery.body, delivery.redeliveries, delivery.headers) == (b"short", 0, None)
    assert time.time() >= due


@pytest.mark.skipif(uses_pstest(), reason="pstest returns a backlog in random order")
def test_a_backlog_is_pulled_in_order_and_within_the_limit(harness):
    inlet = harness.declare()
    bodies = [b"%d" % index for index in range(500)]
    send_records(harness.adapter, inlet, *map(Record, bodies))

    deliveries = harness.receive_deliveries(
        harness.subscribe(inlet), 350
    ) + harness.receive_deliveries(harness.subscribe(inlet), 150)

    assert [(d.body, d.redeliveries) for d in deliveries] == [(body, 0) for body in bodies]


def test_an_expired_lease_counts_as_a_redelivery(harness):
    inlet = harness.declare()
    assert harness.adapter.put(inlet, Place.RETRY, [Record(b"retried", delay=1)]) == {}
    send_records(harness.adapter, inlet, Record(b"sent"))
    subscription = harness.subscribe(inlet, lease=1)
    counts = {b"sent": [], b"retried": []}

    while min(map(len, counts.values())) < 2:
        [delivery] = harness.receive_deliveries(subscription, 1)
        counts[delivery.body].append(delivery.redeliveries)

    assert all(second > first for first, second, *_ in counts.values())


def test_an_idle_subscription_keeps_its_two_pulls_across_receives(harness, proxy):
    inlet = harness.declare()
    proxy.rules[api.PULL] = lambda request, context: wait_until(lambda: not context.is_active())
    subscription = harness.subscribe(inlet, adapter=harness.connect_through(proxy))

    wait_until(lambda: subscription.receive(1000, 0.05) or len(proxy.requests) == 2)
    for _ in range(10):
        assert subscription.receive(1000, 0.05) == []
        assert subscription.extend([]) == {}

    assert [method for method, _ in proxy.requests] == [api.PULL] * 2


@pytest.mark.parametrize("stop_method", ["close", "pause", "stop receiving"])
def test_a_message_sent_after_a_consumer_left_reaches_another(harness, stop_method):
    inlet = harness.declare()
    subscription = harness.subscribe(inlet)
    assert subscription.receive(10, 0.2) == []
    if stop_method == "close":
        subscription.close()
    elif stop_method == "pause":
        subscription.resize(0)

    send_records(harness.adapter, inlet, Record(b"late"))

    assert harness.receive_deliveries(harness.subscribe(inlet), 1)[0].body == b"late"


def test_the_subscription_whose_message_was_released_is_pulled_first(harness, proxy):
    inlet = harness.declare()
    send_records(harness.adapter, inlet, *[Record(b"sent")] * 5)
    assert harness.adapter.put(inlet, Place.RETRY, [Record(b"retried")] * 5) == {}
    subscription = harness.subscribe(inlet, adapter=harness.connect_through(proxy))

    [first] = subscription.receive(1, TEST_TIMEOUT)
    wait_until(
        lambda: 0 in [r.ack_deadline_seconds for r in proxy.get_requests(api.MODIFY_ACK_DEADLINE)]
    )
    [second] = subscription.receive(1, TEST_TIMEOUT)

    assert {first.body, second.body} == {b"sent", b"retried"}
    assert len(proxy.get_requests(api.PULL)) == 3


def test_an_unresponsive_connection_is_detected_and_replaced(harness, url, emulator, cleanup):
    inlet = harness.declare()
    tcp_proxy = cleanup.enter_context(Proxy(int(emulator.rpartition(":")[2])))
    adapter = harness.create_adapter(tcp_proxy.route_url(url), timeout=0.5)
    wait_until(lambda: call_ignoring_outage(adapter.stats, inlet))
    subscription = harness.subscribe(inlet, adapter=adapter, lease=3)

    tcp_proxy.drop_traffic()
    with pytest.raises(Unavailable):
        wait_until(lambda: subscription.receive(1, 0.5))
    tcp_proxy.resume_traffic()

    send_records(harness.adapter, inlet, Record(b"heard"))
    assert (
        wait_until(lambda: call_ignoring_outage(subscription.receive, 1, 0.5))[0].body == b"heard"
    )


def test_a_send_is_maybe_sent_only_if_it_may_have_been_transmitted(harness, url, emulator, cleanup):
    inlet = harness.declare()
    tcp_proxy = cleanup.enter_context(Proxy(int(emulator.rpartition(":")[2])))
    adapter = harness.create_adapter(tcp_proxy.route_url(url))
    send_records(adapter, inlet, Record(b"first"))

    tcp_proxy.drop_traffic()
    assert adapter.send(inlet.channel, [Record(b"silence")], 0.2)[0].maybe_sent
    tcp_proxy.close_connections()
    assert not adapter.send(inlet.channel, [Record(b"refused")], TEST_TIMEOUT)[0].maybe_sent


def test_exactly_once_delivery_fails_only_the_ack_ids_that_it_names(harness, proxy):
    def refuse_two_ack_ids(request, context):
        reasons = ["PERMANENT_FAILURE_INVALID_ACK_ID", "TRANSIENT_FAILURE_UNORDERED_ACK_ID"]
        named = dict(zip(request.ack_ids[1:], reasons, strict=True))
        status = Status()
        status.details.add().Pack(ErrorInfo(reason="EXACTLY_ONCE_ACKID_FAILURE", metadata=named))
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Some acknowledgement ids were invalid")

    inlet = harness.declare()
    send_records(harness.adapter, inlet, *[Record(b"m")] * 3)
    subscription = harness.subscribe(inlet, adapter=harness.connect_through(proxy))
    deliveries = harness.receive_deliveries(subscription, 3)
    proxy.rules = dict.fromkeys([api.ACKNOWLEDGE, api.MODIFY_ACK_DEADLINE], refuse_two_ack_ids)

    for failures in (subscription.extend(deliveries), subscription.ack(deliveries)):
        assert {n: type(error) for n, error in failures.items()} == {1: LeaseLost, 2: Unavailable}


def test_sends_are_made_once_while_the_server_retires_its_connections(
    harness, emulator, certificates, cleanup
):
    def send_repeatedly(_):
        sent = 0
        while len(peers) < 8:
            send_records(adapter, inlet, Record(b"m"))
            sent += 1
        return sent

    inlet, peers = harness.declare(), set()
    short_lived = [("grpc.max_connection_age_ms", 100)]
    proxy = cleanup.enter_context(closing(EmulatorProxy(emulator, certificates, short_lived)))
    proxy.rules[api.PUBLISH] = lambda _, context: peers.add(context.peer()) or Empty()
    adapter = harness.connect_through(proxy)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(send_repeatedly, range(8))) == len(proxy.get_requests(api.PUBLISH))


def test_an_idle_connection_is_closed_before_a_nat_gateway_would_drop_it(
    harness, proxy, monkeypatch
):
    options = dict(connection._CHANNEL_OPTIONS)
    assert 2 * options["grpc.client_idle_timeout_ms"] < 240_000  # gRPC may take two periods.
    options["grpc.client_idle_timeout_ms"] = 1000
    monkeypatch.setattr(connection, "_CHANNEL_OPTIONS", list(options.items()))
    inlet, adapter, peers = harness.declare(), harness.connect_through(proxy), set()
    proxy.rules[api.PUBLISH] = lambda _, context: peers.add(context.peer())

    def reconnects_when_idle():
        send_records(adapter, inlet, Record(b"m"))
        return len(peers) > 1 or time.sleep(2.5)

    wait_until(reconnects_when_idle)
