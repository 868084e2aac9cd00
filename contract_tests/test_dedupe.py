"""Deduplication by idempotency key."""

import time

import pytest

import mqkit

from .broker_harness import NO_RETRY, make_fast_retry
from .recorder import raise_on_first_attempt
from .waiting import stays_true, wait_until
from .worker_processes import make_job

pytestmark = pytest.mark.proves(7)


def make_outgoing(payload, idempotency_key="once"):
    return mqkit.Outgoing(payload, key="k", idempotency_key=idempotency_key)


def test_a_key_runs_once_in_each_group_even_after_a_restart(harness):
    topic = harness.create_topic(groups=["billing", "audit"], dedupe=True)
    keys = ["plain", "nul\0", "🔑", "k" * 200]
    harness.send_batch(topic, [make_outgoing(key, key) for key in keys * 3])
    harness.send_batch(topic, [mqkit.Outgoing("by id", key="k", id="same-id")] * 2)

    for group in ("billing", "audit"):
        recorder = harness.start_consumer(topic, group=group, concurrency=4)
        recorder.wait_for_successes(5)
        harness.wait_for_stats(topic, group, ready=0, in_flight=0, delayed=0)
        harness.stop_consumers(recorder)
        assert sorted(recorder.started_payloads) == sorted([*keys, "by id"])
        assert recorder.get_runs("🔑")[0].message.idempotency_key == "🔑"

    harness.send_batch(topic, [make_outgoing("duplicate", "plain"), make_outgoing("new", "new")])
    restarted = harness.start_consumer(topic, group="billing", broker=harness.connect_broker())
    restarted.wait_for_successes()
    assert stays_true(lambda: restarted.started_payloads == ["new"], 0.5)


def test_a_failure_releases_the_key_and_only_later_duplicates_are_skipped(harness):
    queue = harness.create_queue(dedupe=True)
    recorder = harness.start_consumer(queue, raise_on_first_attempt, retry=make_fast_retry(2))

    harness.send_batch(queue, [make_outgoing("original")])
    recorder.wait_for_successes()
    harness.send_batch(queue, [make_outgoing("duplicate"), make_outgoing("other", "other")])

    assert recorder.wait_for_successes(2) == ["original", "other"]
    assert recorder.started_payloads == ["original", "original", "other", "other"]


def test_a_key_runs_again_after_its_dedupe_window(harness):
    queue = harness.create_queue(dedupe=1)
    harness.send_batch(queue, [make_outgoing("first")])
    first = harness.start_consumer(queue)
    first.wait_for_successes()
    harness.stop_consumers(first)

    time.sleep(1.5)
    harness.send_batch(queue, [make_outgoing("second")])

    assert harness.start_consumer(queue).wait_for_successes() == ["second"]


@pytest.mark.proves(5)
def test_a_duplicate_waits_without_using_an_attempt_while_its_key_is_claimed(harness):
    queue = harness.create_queue(dedupe=True)
    gate = harness.create_gate()

    def handle_message(message):
        if message.payload == "original":
            gate.wait()
            raise mqkit.Reject("rejected")

    options = {"concurrency": 2, "lease": harness.lease, "retry": NO_RETRY}
    first = harness.start_consumer(queue, handle_message, **options)
    harness.send_batch(queue, [make_outgoing("original")])
    first.wait_for_runs()
    second = harness.start_consumer(
        queue, handle_message, broker=harness.connect_broker(), **options
    )
    harness.send_batch(
        queue, [mqkit.Outgoing("duplicate", key=key, idempotency_key="once") for key in "abcd"]
    )

    assert stays_true(
        lambda: first.started_payloads + second.started_payloads == ["original"],
        1.5 * harness.lease,
    )
    gate.set()
    [message] = wait_until(lambda: first.succeeded_messages + second.succeeded_messages)
    assert (message.payload, message.attempt) == ("duplicate", 1)


@pytest.mark.processes
def test_the_key_of_a_killed_worker_runs_after_its_claim_expires(harness, workers):
    queue = harness.create_queue(dedupe=True)
    harness.send_batch(queue, [make_outgoing(make_job("payment", "hang"))])
    worker = workers.start_consumer(queue)
    workers.wait_for_events("start")

    worker.kill()

    assert harness.start_consumer(queue, lease=harness.lease).wait_for_successes() == [
        make_job("payment", "hang")
    ]


@pytest.mark.proves(10)
def test_dedupe_requires_a_store_unless_the_broker_has_one(harness):
    queue = harness.create_queue(dedupe=True)
    broker_without_store = harness.connect_broker(store=None)
    harness.send_batch(queue, [make_outgoing("job")], broker_without_store)

    if broker_without_store.has_store:
        assert harness.start_consumer(queue, broker=broker_without_store).wait_for_successes() == [
            "job"
        ]
    else:
        with pytest.raises(mqkit.ConfigError, match="store"):
            harness.start_consumer(queue, broker=broker_without_store)
