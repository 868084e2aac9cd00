"""How poison message detection interacts with other features.

A suspect is a message that was redelivered often enough that it may be crashing its worker.
"""

import threading
import time

import pytest

import mqkit
from mqkit._engine.consume import exclusive_run

TWO_ATTEMPTS = mqkit.Retry(attempts=2)


@pytest.fixture
def send_suspects(broker):
    """A function that sends `payloads` with two redeliveries each, as after two crashes."""

    def send_payloads(payloads):
        broker.declare("q")
        bound = broker._bind_destination("q")
        adapter = bound.handle.adapter
        with adapter._server.changed:
            for payload in payloads:
                record = broker.producer("q")._shared_producer.encode_message(payload, {}).record
                adapter.send(bound.channels[0], [record], 1)
            for entry in adapter._get_backlog(bound.list_group_inlets(None)[0]).partitions[0]:
                entry.redeliveries = 2

    return send_payloads


@pytest.mark.parametrize("starts_late", [False, True])
def test_no_other_consumer_in_the_process_runs_concurrently_with_a_suspect(
    broker, send_suspects, wait_until, monkeypatch, starts_late
):
    monkeypatch.setattr(exclusive_run, "SUSPEND_TIMEOUT", 600)
    events = []

    def start_other_consumer():
        broker.consumer("other").start(lambda message: events.append("other"))

    def handle_message(message):
        if starts_late:
            start_other_consumer()
        broker.producer("other").send(1)
        wait_until(lambda: not broker.stats("other").ready)
        time.sleep(0.1)  # Time for the other handler to start, if it is not suspended.
        events.append("suspect")

    if not starts_late:
        start_other_consumer()
    send_suspects([1])
    broker.consumer("q", retry=TWO_ATTEMPTS).start(handle_message)
    wait_until(lambda: len(events) == 2)
    assert events == ["suspect", "other"]


def test_a_suspect_does_not_block_idle_workers_during_a_long_handler(
    broker, send_suspects, wait_until, monkeypatch
):
    monkeypatch.setattr(exclusive_run, "SUSPEND_TIMEOUT", 0.05)
    handled, release = [], threading.Event()

    def handle_message(message):
        handled.append(message.payload)
        if message.payload == "long":
            release.wait(120)

    broker.producer("q").send("long")
    broker.consumer("q", concurrency=4, retry=TWO_ATTEMPTS).start(handle_message)
    try:
        wait_until(lambda: handled)
        send_suspects(["suspect"])
        broker.producer("q").send("next")
        wait_until(lambda: len(handled) == 3)
    finally:
        release.set()
    assert sorted(handled) == ["long", "next", "suspect"]


def test_a_stop_while_a_suspect_runs_is_not_counted_as_a_crash(
    broker, send_suspects, wait_until, wait_until_empty
):
    attempts, release = [], threading.Event()

    def block_until_released(message):
        attempts.append(message.attempt)
        release.wait(120)

    send_suspects([1])
    consumer = broker.consumer("q", retry=TWO_ATTEMPTS).start(block_until_released)
    wait_until(lambda: attempts)
    consumer.stop(0)
    release.set()
    broker.consumer("q", retry=TWO_ATTEMPTS).start(lambda message: attempts.append(message.attempt))
    wait_until_empty(broker, "q")
    assert attempts == [1, 1]


def test_suspects_obey_the_rate_limit(broker, send_suspects, wait_until):
    handled = []
    send_suspects(range(5))
    with broker.consumer("q", rate_limit=0.001, prefetch=5, retry=TWO_ATTEMPTS).start(
        handled.append
    ):
        wait_until(lambda: handled)
        time.sleep(0.2)  # Time for a second suspect to start, if the rate limit is ignored.
    assert len(handled) == 1


def test_a_message_that_crashes_its_decoder_is_dead_lettered(python, tmp_path):
    script = """
        import os, sys, time, mqkit

        class CrashingCodec:
            content_type = "x/crashing"

            def encode(self, payload):
                return b"1"

            def decode(self, data, payload_type):
                if not is_sent:  # The producer also decodes, to check the payload.
                    return 1
                os._exit(9)

        is_sent = False
        queue = mqkit.Queue("q", codec=CrashingCodec())
        with mqkit.connect(sys.argv[1]) as broker:
            if sys.argv[2] == "0":
                broker.producer(queue).send(1)
            is_sent = True
            broker.consumer(queue, lease=1, retry=mqkit.Retry(attempts=2)).start(print)
            while not broker.stats(queue).dead:
                time.sleep(0.02)
    """
    url = f"sqlite:///{tmp_path}/q.db"
    assert any(python(script, url, str(index)).returncode == 0 for index in range(4))
    with mqkit.connect(url) as broker:
        assert [entry.reason for entry in broker.dead_letters("q").list()] == ["crashed"]
