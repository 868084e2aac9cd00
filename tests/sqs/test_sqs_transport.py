"""The adapter without the core: sends, polls and acks."""

import threading

import pytest

from contract_tests.brokers import Proxy
from contract_tests.waiting import TEST_TIMEOUT, stays_true, wait_until
from mqkit.adapter import (
    NOTE_ROOM,
    MessageTooLarge,
    Place,
    Record,
    Unavailable,
)
from tests.sqs.helpers import send_records


def call_ignoring_outage(function, *args, **options):
    try:
        return function(*args, **options)
    except Unavailable:
        return None


@pytest.mark.parametrize("group", ["", "billing"])
@pytest.mark.parametrize("ordered", [False, True])
def test_edge_case_and_largest_records_arrive_and_can_be_dead_lettered(harness, group, ordered):
    inlet = harness.declare(group, ordered=ordered, envelope=False)
    largest = b"\x00" * (harness.adapter.limits(inlet.channel).max_bytes - NOTE_ROOM - 1)
    headers = {"a b": "", "AWS.x": "\x00", **{f"h{index}": "v" for index in range(12)}}
    records = [Record(b"", "k", headers=headers), Record(largest, "k"), Record(largest, "k")]

    send_records(harness.adapter, inlet, *records)

    deliveries = harness.receive_deliveries(harness.subscribe(inlet), 3)
    assert [(d.body, d.headers) for d in deliveries] == [(r.body, r.headers) for r in records]
    dead_letter = Record(largest, "k", note="n" * NOTE_ROOM)
    assert harness.adapter.put(inlet, Place.DEAD, [dead_letter]) == {}


@pytest.mark.parametrize(("group", "kib"), [("", 1023), ("billing", 255)])
def test_an_envelope_has_the_whole_limit_unless_it_needs_base64(harness, group, kib):
    inlet = harness.declare(group, ordered=True)
    assert harness.adapter.limits(inlet.channel).max_bytes == kib << 10
    key = "k" * 128
    text = b"x" * ((kib << 10) - NOTE_ROOM - len(key))
    forbidden = "\uffff".encode()
    records = [Record(text, key), Record(text[3:] + forbidden, "a"), Record(forbidden, "b")]

    failures = harness.adapter.send(inlet.channel, records, 60)

    assert {index: type(error) for index, error in failures.items()} == {1: MessageTooLarge}
    assert {d.body for d in harness.receive_deliveries(harness.subscribe(inlet), 2)} == {
        text,
        forbidden,
    }
    assert harness.adapter.put(inlet, Place.DEAD, [Record(text, key, note="n" * NOTE_ROOM)]) == {}


def test_headers_that_grow_past_the_limit_fail_only_their_record(harness):
    inlet = harness.declare()
    records = [Record(b"a"), Record(b"b", headers={"h": "\x00" * 200_000}), Record(b"c")]

    failures = harness.adapter.send(inlet.channel, records, 60)

    assert {index: type(error) for index, error in failures.items()} == {1: MessageTooLarge}
    assert harness.adapter.stats(inlet).ready == 2


def test_only_the_refused_entry_of_a_batch_is_reported(harness, proxy):
    def refuse_fourth_entry(params, forward):
        refused = params["Entries"].pop(3)
        status, response = forward(params)
        failed = {"Id": refused["Id"], "Code": "RequestThrottled", "SenderFault": False}
        return status, response | {"Failed": [failed]}

    inlet = harness.declare()
    proxy.rules["SendMessageBatch"] = refuse_fourth_entry

    failures = harness.create_adapter(proxy.url).send(inlet.channel, [Record(b"m")] * 10, 60)

    assert list(failures) == [3]
    assert (type(failures[3]), failures[3].maybe_sent) == (Unavailable, False)
    assert harness.adapter.stats(inlet).ready == 9


@pytest.mark.parametrize(("operation", "count"), [("SendMessage", 1), ("SendMessageBatch", 2)])
@pytest.mark.parametrize("response", [None, (500, {"__type": "InternalError"})])
def test_a_send_without_a_successful_response_is_maybe_sent_and_is_not_repeated(
    harness, proxy, monkeypatch, response, operation, count
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "5")
    inlet = harness.declare()
    proxy.rules[operation] = lambda params, forward: forward(params) and response

    failures = harness.create_adapter(proxy.url).send(inlet.channel, [Record(b"once")] * count, 60)

    assert [error.maybe_sent for error in failures.values()] == [True] * count
    assert harness.adapter.stats(inlet).ready == count


def test_equal_records_on_a_fifo_queue_are_not_deduplicated(harness):
    inlet = harness.declare(ordered=True)

    send_records(harness.adapter, inlet, Record(b"same", "k"), Record(b"same", "k"))
    assert harness.adapter.put(inlet, Place.RETRY, [Record(b"same", "k")]) == {}

    assert harness.adapter.stats(inlet).ready == 3


def test_a_browser_reads_every_dead_letter_of_one_key_and_leaves_them(harness):
    inlet = harness.declare(ordered=True)
    bodies = [b"%d" % index for index in range(25)]
    assert harness.adapter.put(inlet, Place.DEAD, [Record(body, "k") for body in bodies]) == {}

    for _ in range(2):
        browser = harness.adapter.browse(inlet, Place.DEAD)
        assert [(d.body, d.key) for d in browser.read(100)] == [(body, "k") for body in bodies]
        assert browser.read(100) == []
        browser.close()


def test_an_idle_subscription_keeps_one_long_poll_across_receives(harness, proxy):
    inlet = harness.declare()
    ended = threading.Event()
    proxy.rules["ReceiveMessage"] = lambda params, forward: ended.wait(TEST_TIMEOUT) and (200, {})
    subscription = harness.subscribe(inlet, adapter=harness.create_adapter(proxy.url, timeout=10))

    wait_until(lambda: subscription.receive(1000, 0.05) or proxy.get_requests("ReceiveMessage"))
    for _ in range(10):
        assert subscription.receive(1000, 0.05) == subscription.receive(1, 0) == []
        assert subscription.extend([]) == {}

    assert [name for name, _ in proxy.requests] == ["GetQueueUrl", "ReceiveMessage"]
    assert proxy.get_requests("ReceiveMessage")[0]["WaitTimeSeconds"] == 20
    ended.set()


def test_a_poll_ends_before_a_dead_workers_leases_would(harness, proxy):
    subscription = harness.subscribe(
        harness.declare(), adapter=harness.create_adapter(proxy.url), lease=3
    )

    wait_until(lambda: subscription.receive(1, 0.05) or proxy.get_requests("ReceiveMessage"))

    assert proxy.get_requests("ReceiveMessage")[0]["WaitTimeSeconds"] == 2


def test_polls_and_acks_use_several_connections_under_load(harness, proxy):
    def wait_for_concurrent_request(params, forward):
        if params.get("Entries") or len(proxy.get_requests("ReceiveMessage")) in (2, 3):
            barrier.wait(TEST_TIMEOUT)
        return forward(params)

    inlet = harness.declare()
    send_records(harness.adapter, inlet, *[Record(b"m")] * 30)
    barrier = threading.Barrier(2)
    proxy.rules = {
        "ReceiveMessage": wait_for_concurrent_request,
        "DeleteMessageBatch": wait_for_concurrent_request,
    }
    subscription = harness.subscribe(inlet, adapter=harness.create_adapter(proxy.url))

    deliveries = harness.receive_deliveries(subscription, 30)

    assert subscription.ack(deliveries[:20]) == {}
    assert harness.adapter.stats(inlet).in_flight == 10


@pytest.mark.parametrize("stop_method", ["close", "pause", "stop receiving"])
def test_a_late_poll_result_is_released(harness, proxy, stop_method):
    inlet = harness.declare()
    subscription = harness.subscribe(inlet, adapter=harness.create_adapter(proxy.url))
    wait_until(lambda: subscription.receive(10, 0.05) or proxy.get_requests("ReceiveMessage"))
    if stop_method == "close":
        subscription.close()
    elif stop_method == "pause":
        subscription.resize(0)

    send_records(harness.adapter, inlet, Record(b"late"))

    wait_until(lambda: proxy.get_requests("ChangeMessageVisibilityBatch"))
    assert harness.receive_deliveries(harness.subscribe(inlet), 1)[0].body == b"late"


def test_receiving_one_message_leaves_the_rest(harness):
    inlet = harness.declare()
    send_records(harness.adapter, inlet, *[Record(b"m")] * 10)

    harness.receive_deliveries(harness.subscribe(inlet), 1)

    assert stays_true(lambda: harness.adapter.stats(inlet).ready == 9, 0.3)


def test_an_unresponsive_connection_is_detected_and_replaced(harness, url, endpoint, cleanup):
    inlet = harness.declare()
    tcp_proxy = cleanup.enter_context(Proxy(int(endpoint.rpartition(":")[2])))
    adapter = harness.create_adapter(tcp_proxy.route_url(url), timeout=0.5)
    subscription = wait_until(
        lambda: call_ignoring_outage(harness.subscribe, inlet, adapter=adapter, lease=3)
    )

    tcp_proxy.drop_traffic()
    with pytest.raises(Unavailable):
        wait_until(lambda: subscription.receive(1, 0.5))
    tcp_proxy.resume_traffic()

    send_records(harness.adapter, inlet, Record(b"heard"))
    assert (
        wait_until(lambda: call_ignoring_outage(subscription.receive, 1, 0.5))[0].body == b"heard"
    )
