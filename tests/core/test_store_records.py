"""The records in the store: idempotency keys and results."""

import json
import os
from contextlib import suppress

import pytest

import mqkit
from mqkit.adapter import ENVELOPE_TYPE

dedupe_queue = mqkit.Queue("q", dedupe=True)


def test_other_services_ids_are_unique_only_within_their_source(
    broker, send_raw_record, wait_until_empty
):
    keys = []
    for source in ("/shop", "/till", "/shop"):
        event = {"specversion": "1.0", "id": "1", "source": source, "type": "t", "data": 0}
        send_raw_record(
            broker, dedupe_queue, json.dumps(event).encode(), content_type=ENVELOPE_TYPE
        )
    broker.consumer(dedupe_queue).start(lambda message: keys.append(message.idempotency_key))
    wait_until_empty(broker, dedupe_queue)
    assert sorted(keys) == ["/shop 1", "/till 1"]


def test_duplicates_of_a_completed_key_are_all_dropped_without_a_delay(
    broker, wait_until_empty, monkeypatch
):
    handled, delayed = [], []
    producer = broker.producer(dedupe_queue)
    producer.send(0, idempotency_key="x")
    consumer = broker.consumer(dedupe_queue, prefetch=50).start(
        lambda message: handled.append(message.payload)
    )
    wait_until_empty(broker, dedupe_queue)
    stage = consumer._runner._in_place_retry
    accept_messages = stage.accept_messages
    monkeypatch.setattr(
        stage, "accept_messages", lambda batch: (delayed.append(batch), accept_messages(batch))
    )
    producer.send_batch([mqkit.Outgoing(1, idempotency_key="x")] * 20)
    wait_until_empty(broker, dedupe_queue)
    assert (handled, delayed) == ([0], [])


def test_an_expired_duplicate_does_not_overwrite_the_originals_result(broker, wait_until_empty):
    queue = mqkit.Queue("q", dedupe=True, results=True)
    producer = broker.producer(queue)
    receipt = producer.send(1, id="pay")
    with broker.consumer(queue).start(lambda message: "paid"):
        assert receipt.result(60) == "paid"
        producer.send(1, id="pay", ttl=1e-6)
        wait_until_empty(broker, queue, dead=1)
    assert receipt.result(60) == "paid"


def test_a_redriven_message_has_no_result_until_it_has_run_again(broker):
    queue = mqkit.Queue("q", results=True)
    receipt = broker.producer(queue).send(1)
    consumer = broker.consumer(queue).start(lambda message: message.dead_letter("no"))
    with consumer, pytest.raises(mqkit.TaskFailed):
        receipt.result(60)
    assert broker.dead_letters(queue).redrive(all=True) == 1
    with pytest.raises(mqkit.ResultTimeout):
        receipt.result(0)
    broker.consumer(queue).start(lambda message: "ok")
    assert receipt.result(60) == "ok"


def test_an_error_that_is_not_valid_unicode_is_stored_escaped(broker):
    def reject_message(message):
        raise mqkit.Reject("bad file " + os.fsdecode(b"\xff"))

    queue = mqkit.Queue("q", results=True)
    receipt = broker.producer(queue).send(1)
    broker.consumer(queue).start(reject_message)
    with pytest.raises(mqkit.TaskFailed) as failure:
        receipt.result(60)
    assert failure.value.reason == r"bad file \udcff"


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_result_is_encoded_before_the_handler_can_change_it(broker, is_batch):
    queue, totals = mqkit.Queue("q", results=True), {}

    def update_totals(message):
        totals["last"] = message.payload
        return totals

    receipts = broker.producer(queue).send_batch(range(200))
    if is_batch:
        broker.consumer(queue).start_batches(lambda batch: [update_totals(batch[0])], size=1)
    else:
        broker.consumer(queue).start(update_totals)
    assert [receipt.result(60)["last"] for receipt in receipts] == list(range(200))


def test_dedupe_dead_letters_a_message_that_has_no_stable_id(broker, proxy, wait_until):
    def subscribe(adapter, *args):
        subscription = adapter.subscribe(*args)

        def receive_without_ids(*args):
            deliveries = subscription.receive(*args)
            for delivery in deliveries:
                delivery.id = None
            return deliveries

        return proxy(subscription, receive=receive_without_ids)

    broker.declare(dedupe_queue)
    adapter = broker._handle.wrap_adapter(
        lambda adapter: proxy(adapter, subscribe=lambda *args: subscribe(adapter, *args))
    )
    adapter.send(
        broker._bind_destination(dedupe_queue).channels[0], [mqkit.adapter.Record(b"1")], 1
    )
    broker.consumer(dedupe_queue).start(lambda message: None)
    (entry,) = wait_until(broker.dead_letters(dedupe_queue).list)
    assert entry.reason == "invalid"
    assert "idempotency_key=" in entry.error


@pytest.mark.parametrize("ordered", [False, True])
def test_the_idempotency_key_function_identifies_duplicates(broker, wait_until_empty, ordered):
    queue, keys = mqkit.Queue("q", dedupe=True, ordered=ordered), []
    payloads = [{"order": "A"}, {"order": "B"}, {"order": "A"}, {}, {"order": 7}]
    broker.producer(queue).send_batch(mqkit.Outgoing(payload, key="k") for payload in payloads)
    consumer = broker.consumer(queue, idempotency_key=lambda message: message.payload["order"])
    consumer.start(lambda message: keys.append(message.idempotency_key))
    wait_until_empty(broker, queue, dead=2)
    assert sorted(keys) == ["A", "B"]
    assert all("idempotency_key" in entry.error for entry in broker.dead_letters(queue))


@pytest.mark.parametrize("option", ["dedupe", "results"])
def test_a_store_that_refuses_the_login_is_an_error_at_start(broker, proxy, option):
    def refuse_login(*args):
        raise mqkit.ConfigError("wrong password")

    store = proxy(None, release=refuse_login, get_result=refuse_login)
    broker._handle.wrap_adapter(lambda adapter: proxy(adapter, store=lambda: store))
    with pytest.raises(mqkit.ConfigError, match="wrong password"):
        broker.consumer(mqkit.Queue("q", **{option: True})).start(print)


@pytest.mark.parametrize("envelope", [True, False])
def test_each_send_under_one_id_gets_its_own_result(broker, envelope):
    def double_payload(message):
        if message.payload == 0:
            raise mqkit.Reject("zero")
        return message.payload * 2

    queue = mqkit.Queue("q", results=True, envelope=envelope)
    producer, receipts = broker.producer(queue), []
    for payload in (1, 0, 50):
        receipts.append(producer.send(payload, id="report"))
        with pytest.raises(mqkit.ResultTimeout):
            receipts[-1].result(0)
        with broker.consumer(queue).start(double_payload), suppress(mqkit.TaskFailed):
            receipts[-1].result(60)
    assert [receipts[0].result(0), receipts[2].result(0)] == [2, 100]
    with pytest.raises(mqkit.TaskFailed, match="zero"):
        receipts[1].result(0)
    assert broker.result(queue, "report") == 100


def test_a_result_stored_without_a_send_id_is_still_found(broker):
    queue = mqkit.Queue("q", results=True)
    receipt = broker.producer(queue).send(1, id="report")
    broker._handle.store.put_results("q", {"report": b'{"v":1,"data":2}'}, 60)
    assert receipt.result(0) == 2
