"""Handler selection, timeouts, cancellation, batching and forking."""

import asyncio
import time
from dataclasses import dataclass

import pytest

import mqkit
from mqkit.testing import TestBroker as Broker

NO_RETRY = mqkit.Retry(attempts=1)


@dataclass
class Charge:
    cents: int


@dataclass
class Refund:
    cents: int


@pytest.mark.parametrize("consumer_type", [Charge | Refund, Charge])
def test_a_handler_is_not_given_another_class_with_the_same_fields(consumer_type):
    app, handled = mqkit.App(), []

    @app.handler(mqkit.Queue("money", consumer_type), on_unknown="dead_letter")
    def handle_charge(message: mqkit.Message[Charge]):
        handled.append(message.payload)

    with Broker() as broker:
        broker.producer(mqkit.Queue("money", Charge | Refund)).send_batch([Refund(1), Charge(2)])
        broker.drain(app)
        assert [entry.reason for entry in broker.dead_letters("money").list()] == ["unknown"]
    assert handled == [Charge(2)]


async def handle_async(message):
    pass


@pytest.mark.parametrize(("handler", "wrapper"), [(handle_async, print), (print, handle_async)])
def test_middleware_must_be_async_exactly_when_its_handler_is(broker, handler, wrapper):
    with pytest.raises(mqkit.ConfigError, match="must return"):
        broker.consumer("q", middleware=[lambda inner: wrapper]).start(handler)


@pytest.mark.parametrize("suppress_cancellation", [False, True])
def test_an_async_handler_timeout_affects_no_other_message(
    broker, wait_until_empty, suppress_cancellation
):
    handled = []

    async def block_forever(message):
        handled.append(message.payload)
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            if not suppress_cancellation:
                raise

    broker.producer("q").send_batch(range(24))
    broker.consumer("q", max_runtime=0.1, concurrency=8, prefetch=24, retry=NO_RETRY).start(
        block_forever
    )
    wait_until_empty(broker, "q", dead=24)
    assert len(handled) == len(set(handled))
    assert {entry.reason for entry in broker.dead_letters("q").list()} == {"timeout"}


def test_a_failed_task_group_does_not_make_a_later_cancellation_end_the_worker(
    broker, wait_until_empty
):
    async def raise_error():
        await asyncio.sleep(0)
        raise ValueError

    async def handle_message(message):
        if message.payload == 0:
            async with asyncio.TaskGroup() as group:
                group.create_task(raise_error())
        raise asyncio.CancelledError

    broker.producer("q").send_batch(range(3))
    consumer = broker.consumer("q", retry=NO_RETRY).start(handle_message)
    wait_until_empty(broker, "q", dead=3)
    assert consumer.connected


def test_the_batch_wait_must_be_less_than_max_runtime(broker):
    with pytest.raises(mqkit.ConfigError, match="shorter than max_runtime"):
        broker.consumer("q", max_runtime=1).start_batches(print, wait=2)


def test_a_batch_does_not_wait_for_messages_blocked_by_its_own_keys(broker, wait_until):
    queue, handled = mqkit.Queue("q", ordered=True), []
    broker.producer(queue).send_batch(mqkit.Outgoing(number, key="k") for number in range(4))
    consumer = broker.consumer(queue).start_batches(handled.extend, size=50, wait=600)
    wait_until(lambda: len(handled) >= 3)
    consumer.stop()
    assert [message.payload for message in handled[:3]] == [0, 1, 2]


def test_a_rate_limit_still_works_after_a_clock_jump(wait_until):
    handled = []
    with Broker() as broker:
        broker.producer("q").send_batch(range(3))
        broker.consumer("q", rate_limit=5).start(handled.append)
        wait_until(lambda: handled)
        time.sleep(0.05)  # Let the consumer start its rate-limit delay for the second message.
        broker.clock.advance(1)
        wait_until(lambda: len(handled) == 3)


def test_a_child_forked_by_a_handler_can_be_terminated(python):
    process = python("""
        import multiprocessing, time, mqkit

        def run_child(started):
            started.set()
            time.sleep(30)

        def handle(message):
            fork = multiprocessing.get_context("fork")
            process = fork.Process(target=run_child, args=[started := fork.Event()])
            process.start()
            started.wait()
            process.terminate()
            process.join()
            print(process.exitcode)
            consumer.stop()

        broker = mqkit.connect("memory://")
        broker.producer("q").send(1)
        consumer = broker.consumer("q")
        consumer.run(handle)
    """)
    assert process.stdout == "-15\n", process.stderr
