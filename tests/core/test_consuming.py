"""The consumer's lifecycle, error isolation, redaction and prefetch."""

import asyncio
import contextlib
import logging
import threading

import pytest
from msgspec.structs import replace

import mqkit
from mqkit._engine.consume.prefetch import PrefetchController
from mqkit.options import ConsumerOptions

NO_RETRY = mqkit.Retry(attempts=1)


def test_a_handler_can_stop_its_own_consumer_and_its_message_is_acked(broker):
    broker.producer("q").send(1)
    consumer = broker.consumer("q")
    consumer.run(lambda message: consumer.stop())
    assert broker.stats("q") == mqkit.Stats(0, 0, 0, 0)


def test_run_returns_immediately_after_an_earlier_stop(broker):
    broker.producer("q").send(1)
    consumer = broker.consumer("q")
    consumer.stop()
    consumer.run(lambda message: None)
    assert broker.stats("q").ready == 1


@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError()])
@pytest.mark.parametrize("is_async", [False, True])
def test_no_exception_from_a_handler_ends_its_worker(broker, wait_until, error, is_async):
    def handle_message(message):
        if message.payload:
            raise error

    async def handle_async(message):
        handle_message(message)

    broker.producer("q").send_batch([True, False])
    broker.consumer("q", retry=NO_RETRY).start(handle_async if is_async else handle_message)
    wait_until(lambda: broker.stats("q") == mqkit.Stats(0, 0, 0, 1))


def test_a_coroutine_returned_by_a_sync_handler_is_awaited_before_the_ack(broker, wait_until):
    async def raise_error(message):
        raise ValueError("late")

    broker.producer("q").send(1)
    broker.consumer("q", retry=NO_RETRY).start(lambda message: raise_error(message))
    assert wait_until(broker.dead_letters("q").list)[0].error == "ValueError: late"


def test_closing_a_broker_ends_every_thread(url, wait_until):
    initial_threads = set(threading.enumerate())
    with mqkit.connect(url) as broker:
        queue = mqkit.Queue("q", dedupe=True)
        broker.producer(queue).send_batch(range(10))
        broker.consumer(queue, concurrency=3).start(lambda message: None)
        broker.consumer(queue).start(asyncio.sleep)
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)


def test_secrets_are_redacted_from_dead_letters_and_logs(wait_until, caplog):
    caplog.set_level(logging.DEBUG)

    def handle_message(message):
        raise ValueError("hunter2, and postgresql://app:swordfish@db/x\n\x1b[31m")

    with mqkit.connect("memory://user:hunter2@secrets") as broker:
        broker.producer("q").send(1)
        broker.consumer("q", retry=mqkit.Retry(2, delay=0)).start(handle_message)
        (entry,) = wait_until(broker.dead_letters("q").list)
    output = f"{entry.error} {entry.traceback.splitlines()[-2]} {caplog.text} {broker!r}"
    assert "hunter2" not in output and "swordfish" not in output
    assert "\x1b" not in caplog.text
    assert [(record.destination, record.attempt) for record in caplog.records] == [
        ("q", 1),
        ("q", 2),
    ]


def test_a_failing_observer_changes_no_outcome(url, wait_until):
    class FailingObserver(mqkit.Observer):
        def sending(self, *args):
            raise RuntimeError

        sent = settled = sending

        def handling(self, messages):
            return contextlib.suppress(ValueError)

    def handle_message(message):
        if message.payload:
            raise ValueError

    with mqkit.connect(url, observers=[FailingObserver()]) as broker:
        broker.producer("q").send_batch([True, False])
        broker.consumer("q", retry=NO_RETRY).start(handle_message)
        wait_until(lambda: broker.stats("q") == mqkit.Stats(0, 0, 0, 1))


def test_a_redrive_terminates_even_if_its_messages_are_dead_lettered_again(broker, wait_until):
    broker.producer("q").send_batch(range(50))
    broker.consumer("q", retry=NO_RETRY).start(lambda message: 1 / 0)
    wait_until(lambda: broker.stats("q").dead == 50)
    assert broker.dead_letters("q").redrive(all=True, rate=500) == 50


@pytest.mark.parametrize(("runtime", "window"), [(1e-6, 2008), (0.01, 88), (0.5, 8)])
def test_the_prefetch_window_adapts_to_the_handler_runtime(runtime, window):
    controller = PrefetchController(ConsumerOptions(), slots=8)
    assert controller.window == 8
    for _ in range(10):
        controller.record_runtime(runtime)
    assert controller.window == window


def test_a_deep_prefetch_buffer_is_released_when_handlers_become_slow(broker, wait_until):
    release = threading.Event()
    broker.producer("q").send_batch(range(3000))
    broker.consumer("q").start(lambda message: message.payload < 1000 or release.wait())
    wait_until(lambda: 1998 <= broker.stats("q").ready <= 1999)
    release.set()


def test_messages_that_are_not_due_are_deferred_in_large_batches(broker, wait_until):
    class NoSendDelayAdapter:
        """Ignores the delay of each send, so that the consumer has to defer the message."""

        def __init__(self, adapter):
            self.adapter, self.put_sizes = adapter, []

        def __getattr__(self, name):
            return getattr(self.adapter, name)

        def send(self, channel, records, timeout):
            return self.adapter.send(
                channel, [replace(record, delay=0) for record in records], timeout
            )

        def put(self, inlet, place, records):
            self.put_sizes.append(len(records))
            return self.adapter.put(inlet, place, records)

    adapter, handled = broker._handle.wrap_adapter(NoSendDelayAdapter), []
    broker.producer("q").send_batch([mqkit.Outgoing(0, delay=3600)] * 20_000 + ["now"])
    broker.consumer("q").start(handled.append)
    wait_until(lambda: handled)
    assert max(adapter.put_sizes) > 100
