"""The sender under injected failures, which no real broker produces on demand."""

import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import mqkit
from contract_tests.waiting import stays_true
from mqkit import Outgoing, Queue, Unavailable
from mqkit._engine.produce import buffer, sender

ordered = Queue("q", ordered=True)


class FlakyAdapter:
    """Fails a record with the next error listed for its id, and stores the others."""

    def __init__(self, adapter, **limits):
        self.adapter, self.limit_changes = adapter, limits
        self.errors, self.calls = {}, []
        self.gate = threading.Event()
        self.gate.set()
        self.stuck_gate = threading.Event()

    def __getattr__(self, name):
        return getattr(self.adapter, name)

    def limits(self, channel):
        return dataclasses.replace(self.adapter.limits(channel), **self.limit_changes)

    def send(self, channel, records, timeout):
        self.calls.append(records)
        self.gate.wait()
        if any(b'"data":"stuck"' in record.body for record in records):
            self.stuck_gate.wait()
        failures = {}
        for index, record in enumerate(records):
            if errors := self.errors.get(record.body.split(b'"')[7].decode()):
                failures[index] = errors.pop(0)
        self.adapter.send(channel, [r for n, r in enumerate(records) if n not in failures], timeout)
        return failures


def install_flaky_adapter(broker, **limits):
    return broker._handle.wrap_adapter(lambda adapter: FlakyAdapter(adapter, **limits))


def receive_ids(broker, destination):
    ids = []
    with broker.consumer(destination) as consumer:
        while broker.stats(destination) != mqkit.Stats(0, 0, 0, 0):
            for message in consumer.receive(100, timeout=0.05):
                ids.append(message.id)
                message.ack()
    return ids


def create_keyed_items(*ids):
    return [Outgoing(0, id=id, key=id[0]) for id in ids]


def test_only_records_that_were_certainly_not_stored_are_retried(broker):
    adapter = install_flaky_adapter(broker)
    adapter.errors = {"a1": [Unavailable("down")] * 2, "b1": [Unavailable("cut", maybe_sent=True)]}
    with pytest.raises(mqkit.BatchError) as raised:
        broker.producer("q").send_batch([*create_keyed_items("a1", "b1", "c1"), object()])
    statuses = [(outcome.id, outcome.status) for outcome in raised.value.outcomes]
    assert statuses == [("a1", "sent"), ("b1", "unknown"), ("c1", "sent"), (None, "refused")]
    assert receive_ids(broker, "q") == ["c1", "a1"]


def test_batches_are_split_by_count_and_by_bytes(broker):
    adapter = install_flaky_adapter(broker, batch_count=10, batch_bytes=10_000, parallel_sends=4)
    broker.producer("q").send_batch(["x"] * 25 + ["x" * 4000] * 5 + ["x" * 20_000])
    assert sum(map(len, adapter.calls)) == 31
    for call in adapter.calls:
        assert len(call) == 1 or (len(call) <= 10 and sum(len(r.body) for r in call) <= 10_000)


def test_a_key_stops_at_its_first_failure_and_other_keys_continue(broker):
    install_flaky_adapter(broker, ordered_batches=False).errors = {"a2": [mqkit.QueueFull("full")]}
    producer = broker.producer(ordered)
    with pytest.raises(mqkit.BatchError) as raised:
        producer.send_batch(create_keyed_items("a1", "a2", "b1", "a3", "b2"))
    assert [o.id for o in raised.value.outcomes if o.status == "refused"] == ["a2", "a3"]
    producer.send_batch(create_keyed_items("a2", "a3"))
    assert [id for id in receive_ids(broker, ordered) if id[0] == "a"] == ["a1", "a2", "a3"]


def test_a_key_keeps_its_order_when_a_send_is_retried(broker):
    install_flaky_adapter(broker, ordered_batches=False).errors = {"a1": [Unavailable("down")]}
    broker.producer(ordered).send_batch(create_keyed_items("a1", "a2", "a3"))
    assert receive_ids(broker, ordered) == ["a1", "a2", "a3"]


def test_an_item_that_cannot_be_encoded_stops_its_key(broker):
    with pytest.raises(mqkit.BatchError):
        broker.producer(ordered).send_batch(
            [
                *create_keyed_items("a1"),
                Outgoing(object(), key="a"),
                *create_keyed_items("a3", "b1"),
            ]
        )
    assert sorted(receive_ids(broker, ordered)) == ["a1", "b1"]


def test_send_nowait_refuses_a_failed_key_until_flush_has_reported_it(broker):
    install_flaky_adapter(broker).errors = {"a1": [mqkit.QueueFull("full")]}
    producer, other_producer = broker.producer(ordered), broker.producer(ordered)
    assert isinstance(producer.send_nowait(0, id="a1", key="a").exception(), mqkit.QueueFull)
    with pytest.raises(Unavailable, match="in order"):
        producer.send_nowait(0, id="a2", key="a")
    other_producer.flush()
    with pytest.raises(mqkit.QueueFull):
        producer.flush()
    producer.send_nowait(0, id="a1", key="a").result()
    assert receive_ids(broker, ordered) == ["a1"]


def test_a_blocked_client_cannot_block_a_caller_past_its_timeout(broker, wait_until):
    adapter = install_flaky_adapter(broker, timed_sends=False)
    producer = broker.producer("q")
    producer.send(0, id="first")
    adapter.gate.clear()
    with pytest.raises(Unavailable) as in_flight:
        producer.send(0, id="stuck", timeout=1)
    wait_until(lambda: len(adapter.calls) == 2)
    with pytest.raises(Unavailable) as queued:
        producer.send(0, id="behind", timeout=0.1)
    assert (in_flight.value.maybe_sent, queued.value.maybe_sent) == (True, False)
    adapter.gate.set()
    producer.send(0, id="last")
    assert receive_ids(broker, "q") == ["first", "stuck", "last"]


@pytest.mark.parametrize(("destination", "parallel_count"), [(Queue("q"), 3), (ordered, 1)])
def test_callers_are_queued_only_past_the_parallel_send_limit_or_when_ordered(
    broker, wait_until, destination, parallel_count
):
    adapter = install_flaky_adapter(broker, timed_sends=False, parallel_sends=3)
    send = partial(broker.producer(destination).send, 0, key="k", timeout=60)
    send()
    adapter.gate.clear()
    with ThreadPoolExecutor(parallel_count) as executor:
        for count in range(parallel_count):
            executor.submit(send)
            wait_until(lambda count=count: len(adapter.calls) == count + 2)
        with pytest.raises(Unavailable, match="has not stored it"):
            send(timeout=0.1)
        adapter.gate.set()
    assert len(receive_ids(broker, destination)) == parallel_count + 1


def test_close_waits_for_every_parallel_send_and_for_its_retry(url, wait_until):
    broker = mqkit.connect(url)
    adapter = install_flaky_adapter(broker, batch_count=1, parallel_sends=4)
    producer = broker.producer("q")
    producer.send(0)
    adapter.errors = {id: [Unavailable("down")] for id in "abcd"}
    adapter.gate.clear()
    futures = [producer.send_nowait(0, id=id, timeout=60) for id in "abcdefgh"]
    wait_until(lambda: len(adapter.calls) == 5)
    threading.Timer(0.05, adapter.gate.set).start()
    broker.close()
    assert "".join(future.result(0).id for future in futures) == "abcdefgh"


def test_a_stuck_send_times_out_while_others_succeed_and_does_not_block_close(url, wait_until):
    broker = mqkit.connect(url)
    adapter = install_flaky_adapter(broker, timed_sends=False, parallel_sends=2)
    producer = broker.producer("q")
    producer.send(0)
    stuck = producer.send_nowait("stuck", timeout=1)
    wait_until(lambda: len(adapter.calls) == 2)
    wait_until(lambda: producer.send(0, timeout=3600) and stuck.done())
    assert stuck.exception().maybe_sent

    adapter.gate.clear()
    calls = len(adapter.calls)
    with ThreadPoolExecutor(1) as executor:
        last = executor.submit(producer.send, 0, timeout=3600)
        wait_until(lambda: len(adapter.calls) > calls)
        threading.Timer(0.1, adapter.gate.set).start()
        broker.close()
    adapter.stuck_gate.set()
    assert last.result().id


@pytest.mark.parametrize("method", ["send_batch", "send_nowait"])
def test_a_few_large_messages_use_every_parallel_send(broker, wait_until, method):
    adapter = install_flaky_adapter(broker, batch_bytes=10_000, parallel_sends=3)
    producer, payloads = broker.producer("q"), ["x" * 6000] * 5
    producer.send(0)
    adapter.gate.clear()
    with ThreadPoolExecutor(5) as executor:
        for argument in [payloads] if method == "send_batch" else payloads:
            executor.submit(getattr(producer, method), argument, timeout=60)
        try:
            wait_until(lambda: len(adapter.calls) == 4)
        finally:
            adapter.gate.set()
    producer.flush()
    assert broker.stats("q").ready == 6


def test_a_missing_queue_is_not_looked_up_for_each_request(url, proxy):
    lookups = []

    def groups(channel):
        lookups.append(time.sleep(0.02))
        raise mqkit.NotFound("no such queue")

    with mqkit.connect(url, create=False) as broker:
        install_flaky_adapter(broker, batch_count=10, parallel_sends=16)
        broker._handle.wrap_adapter(lambda adapter: proxy(adapter, groups=groups))
        with pytest.raises(mqkit.BatchError):
            broker.producer("q").send_batch(range(3000))
    assert 0 < len(lookups) < 150


def test_a_long_batch_has_a_bounded_read_ahead(broker, wait_until):
    adapter = install_flaky_adapter(broker)
    adapter.gate.clear()
    read_indexes = []
    payloads = (read_indexes.append(n) or "x" * 100_000 for n in range(400))
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(broker.producer("q").send_batch, payloads, timeout=60)
        wait_until(lambda: adapter.calls)
        bounded = stays_true(lambda: len(read_indexes) <= 220, 0.3)
        adapter.gate.set()
    assert (bounded, len(future.result())) == (True, 400)


def test_the_buffer_is_bounded(broker, monkeypatch):
    monkeypatch.setattr(buffer, "MAX_COUNT", 5)
    adapter = install_flaky_adapter(broker)
    adapter.gate.clear()
    producer = broker.producer("q")
    futures = [producer.send_nowait(n, timeout=60) for n in range(5)]
    with pytest.raises(mqkit.QueueFull, match="flush"):
        producer.send_nowait(5, timeout=0.05)
    adapter.gate.set()
    producer.flush()
    assert receive_ids(broker, "q") == [future.result(0).id for future in futures]


def test_close_reports_a_buffered_send_that_it_could_not_deliver(url):
    broker = mqkit.connect(url)
    install_flaky_adapter(broker).errors = {"lost": [Unavailable("down")] * 1000}
    broker.producer("q").send_nowait(0, id="lost", timeout=2)
    with pytest.raises(Unavailable, match="has not stored it: down"):
        broker.close()


def test_a_failing_iterator_reports_the_sent_count(broker):
    def generate_payloads():
        yield from range(3)
        raise OSError("disk")

    with pytest.raises(OSError) as raised:
        broker.producer("q").send_batch(generate_payloads())
    assert raised.value.__notes__ == ["mqkit had sent 3 of 3 messages"]
    assert broker.stats("q").ready == 3


def test_an_idle_sender_ends_its_threads_and_starts_them_again(broker, monkeypatch, wait_until):
    monkeypatch.setattr(sender, "_IDLE_TIMEOUT", 0.01)
    before = set(threading.enumerate())
    for _ in range(2):
        broker.producer("q").send_batch([1])
        wait_until(lambda: set(threading.enumerate()) <= before)
    assert broker.stats("q").ready == 2


def test_a_new_producer_declares_a_deleted_queue_again(broker):
    old = broker.producer("q")
    old.send(1)
    broker.delete("q")
    with pytest.raises(mqkit.NotFound):
        old.send(2)
    broker.producer("q").send(3)
    assert broker.stats("q").ready == 1
