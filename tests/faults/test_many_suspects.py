"""An outage can redeliver thousands of messages, which makes each a poison-message suspect."""

import time

import pytest

import mqkit
from mqkit.adapter import Place
from mqkit_memory import MemoryAdapter


@pytest.fixture
def crash_records(monkeypatch):
    """Add 2 to every redelivery count, and return the records written to the crash log."""
    put, subscribe, written_records = MemoryAdapter.put, MemoryAdapter.subscribe, []

    def put_and_record(self, inlet, place, records):
        written_records.extend(records if place is Place.TRIALS else ())
        return put(self, inlet, place, records)

    def subscribe_with_redeliveries(self, inlet, terms):
        subscription = subscribe(self, inlet, terms)
        receive = subscription.receive

        def receive_as_redelivered(limit, timeout):
            for delivery in (deliveries := receive(limit, timeout)):
                delivery.redeliveries += 2
            return deliveries

        subscription.receive = receive_as_redelivered
        return subscription

    monkeypatch.setattr(MemoryAdapter, "put", put_and_record)
    monkeypatch.setattr(MemoryAdapter, "subscribe", subscribe_with_redeliveries)
    return written_records


@pytest.mark.parametrize("ordered", [False, True])
def test_suspects_run_in_groups(ordered, crash_records, get_server_url, create_harness):
    harness = create_harness(get_server_url("memory"))
    queue = harness.create_queue(ordered=ordered)
    harness.send_batch(queue, [mqkit.Outgoing(index, key=str(index % 50)) for index in range(2000)])
    recorder = harness.start_consumer(queue, prefetch=2000)
    assert sorted(recorder.wait_for_successes(2000)) == list(range(2000))
    assert 0 < len(crash_records) < 200


def test_suspects_that_wait_past_the_dedupe_claim_ttl_still_run(
    crash_records, get_server_url, create_harness, monkeypatch
):
    put = MemoryAdapter.put
    monkeypatch.setattr(MemoryAdapter, "put", lambda *args: (time.sleep(0.2), put(*args))[1])
    harness = create_harness(get_server_url("memory"))
    queue = harness.create_queue(dedupe=True)
    harness.send_batch(queue, range(20))
    recorder = harness.start_consumer(queue, prefetch=20, lease=2, retry=mqkit.Retry(attempts=2))
    assert set(recorder.wait_for_successes(20)) == set(range(20))
