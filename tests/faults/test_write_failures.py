"""A message stays unacked while its retry or dead-letter copy cannot be written."""

import pytest

import mqkit
from contract_tests.faults.injected_bugs import load_adapter_class
from contract_tests.recorder import raise_error
from contract_tests.waiting import wait_until
from mqkit.adapter import Place

BROKERS = ["memory", "sqlite", "redis", "rabbitmq", "kafka", "sqs", "pubsub"]


def inject_write_failures(monkeypatch, adapter_class, failure_count):
    """Fail the first `failure_count` writes to each `Place`. Return the log of writes and acks."""
    put, subscribe, calls = adapter_class.put, adapter_class.subscribe, []

    def put_or_fail(self, inlet, place, records):
        if place is Place.TRIALS:
            return put(self, inlet, place, records)
        if (failed_count := calls.count(f"{place.value} failed")) >= failure_count:
            errors = put(self, inlet, place, records)
            calls.append(f"{place.value} {'failed' if errors else 'written'}")
            return errors
        calls.append(f"{place.value} failed")
        if failed_count % 2:  # An adapter may either raise an error or return it.
            raise mqkit.Unavailable("injected", maybe_sent=True)
        return dict.fromkeys(range(len(records)), mqkit.QueueFull("injected"))

    def subscribe_and_record_acks(self, inlet, terms):
        subscription = subscribe(self, inlet, terms)
        ack = subscription.ack

        def record_ack(deliveries, **options):
            calls.append("acked")
            return ack(deliveries, **options)

        subscription.ack = record_ack
        return subscription

    monkeypatch.setattr(adapter_class, "put", put_or_fail)
    monkeypatch.setattr(adapter_class, "subscribe", subscribe_and_record_acks)
    return calls


@pytest.mark.parametrize("broker", BROKERS)
def test_the_original_is_acked_only_once_its_copy_is_written(
    broker, get_server_url, create_harness, monkeypatch
):
    harness = create_harness(get_server_url(broker))
    harness.send_batch(queue := harness.create_queue(), ["a"])
    calls = inject_write_failures(monkeypatch, load_adapter_class(harness.url), failure_count=2)
    recorder = harness.start_consumer(queue, raise_error, retry=mqkit.Retry(delays=[0]))
    wait_until(lambda: calls.count("acked") >= 2, lambda: f"the calls were {calls}")
    assert calls == [
        *("retry failed", "retry failed", "retry written", "acked"),
        *("dead failed", "dead failed", "dead written", "acked"),
    ]
    assert recorder.get_attempts("a") == [1, 2]
    (letter,) = harness.broker.dead_letters(queue).list(limit=1)
    assert (letter.message.payload, letter.attempts) == ("a", 2)


@pytest.mark.parametrize("broker", BROKERS)
def test_stopping_while_copies_cannot_be_written_loses_nothing(
    broker, get_server_url, create_harness
):
    def reject_or_retry(message):
        raise mqkit.Reject() if message.payload == "rejected" else mqkit.RetryLater(0)

    harness = create_harness(get_server_url(broker))
    harness.send_batch(queue := harness.create_queue(), ["rejected", "retried"])
    with pytest.MonkeyPatch.context() as patch:
        calls = inject_write_failures(
            patch, load_adapter_class(harness.url), failure_count=float("inf")
        )
        first_recorder = harness.start_consumer(
            queue, reject_or_retry, concurrency=2, lease=2 * harness.lease
        )
        wait_until(lambda: {"dead failed", "retry failed"} <= set(calls))
        harness.stop_consumers(first_recorder, grace=0)
    assert "acked" not in calls
    second_recorder = harness.start_consumer(queue)
    wait_until(lambda: set(second_recorder.succeeded_payloads) == {"rejected", "retried"})
