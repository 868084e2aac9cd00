"""The asyncio API."""

import asyncio
import functools

import pytest

import mqkit
import mqkit.aio

from .broker_harness import NO_RETRY, make_fast_retry
from .recorder import raise_on_first_attempt
from .waiting import TEST_TIMEOUT, wait_until_async

pytestmark = pytest.mark.proves("asyncio")


def run_in_event_loop(test):
    """Decorate the async function `test` so that it runs without a pytest plugin."""

    @functools.wraps(test)
    def run_test(harness):
        asyncio.run(asyncio.wait_for(test(harness), 1.5 * TEST_TIMEOUT))

    return run_test


@pytest.mark.proves(1, 2, "results")
@run_in_event_loop
async def test_async_handlers_run_concurrently_on_the_callers_loop(harness):
    queue = harness.create_queue(results=True)
    barrier = asyncio.Barrier(4)
    loops = set()

    async def double_payload(message):
        loops.add(asyncio.get_running_loop())
        raise_on_first_attempt(message)
        await barrier.wait()
        return message.payload * 2

    async with mqkit.aio.connect(harness.url, **harness.options) as broker:
        producer = broker.producer(queue)
        receipts = [await producer.send(0), *await producer.send_batch([1, 2])]
        future = producer.send_nowait(3)
        await producer.flush()
        receipts.append(await future)

        consumer = broker.consumer(queue, concurrency=4, retry=make_fast_retry(2))
        run_task = asyncio.create_task(consumer.run(double_payload))
        assert [await receipt.result(timeout=TEST_TIMEOUT) for receipt in receipts] == [0, 2, 4, 6]
        assert await broker.result(queue, receipts[1].id, timeout=TEST_TIMEOUT) == 2
        await consumer.stop(grace=TEST_TIMEOUT)
        await run_task

    assert loops == {asyncio.get_running_loop()}
    harness.wait_for_stats(queue, ready=0, in_flight=0, delayed=0)


@pytest.mark.proves("pull", "dead letters", "stats")
@run_in_event_loop
async def test_pulling_and_dead_letters_are_awaitable(harness):
    queue = harness.create_queue()
    async with mqkit.aio.connect(harness.url, **harness.options) as broker:
        await broker.declare(queue)
        assert (await broker.stats(queue)).ready in (0, None)
        dead_letters = broker.dead_letters(queue)
        async with broker.consumer(queue) as consumer:
            # The send completes only if the pending receive does not block the event loop.
            [message], _ = await asyncio.gather(
                consumer.receive(timeout=TEST_TIMEOUT), broker.producer(queue).send("job")
            )
            await message.retry(delay=0.1)
            [message] = await consumer.receive(timeout=TEST_TIMEOUT)
            assert message.attempt == 2
            await message.dead_letter("not now")
            while not (found := await dead_letters.list(limit=5)):
                await asyncio.sleep(0.2)
            assert [dead_letter.reason for dead_letter in found] == ["not now"]

            assert await dead_letters.redrive(all=True) == 1
            async for message in consumer:
                assert (message.payload, message.attempt) == ("job", 1)
                await message.ack()
                break
        assert await dead_letters.purge(all=True) == 0
    harness.wait_for_stats(queue, ready=0, in_flight=0)


@pytest.mark.proves(6, 7)
@run_in_event_loop
async def test_async_handlers_keep_order_and_skip_duplicates(harness):
    queue = harness.create_queue(ordered=True, dedupe=True)
    done = {"a": [], "b": []}

    async def handle_message(message):
        await asyncio.sleep(0.01 * (message.payload % 3))
        if message.payload == 4:
            raise_on_first_attempt(message)
        done[message.key].append(message.payload)

    async with mqkit.aio.connect(harness.url, **harness.options) as broker:
        await broker.producer(queue).send_batch(
            mqkit.Outgoing(number, key=key, idempotency_key=f"{key}{number}")
            for number in [*range(5), *range(10)]
            for key in done
        )
        await broker.consumer(queue, concurrency=8, retry=make_fast_retry(2)).start(handle_message)
        await wait_until_async(lambda: all(9 in numbers for numbers in done.values()))

    assert done == {"a": list(range(10)), "b": list(range(10))}


@pytest.mark.proves(2, "graceful stop")
@run_in_event_loop
async def test_stop_cancels_a_stuck_async_handler_and_its_message_is_redelivered(harness):
    queue = harness.create_queue()
    started, ended = asyncio.Event(), asyncio.Event()

    async def block_forever(message):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async with mqkit.aio.connect(harness.url, **harness.options) as broker:
        await broker.producer(queue).send("job")
        consumer = broker.consumer(queue, retry=NO_RETRY, lease=harness.lease)
        await consumer.start(block_forever)
        await started.wait()
        await consumer.stop(grace=0.2)
        await ended.wait()

    successor = harness.start_consumer(queue, retry=NO_RETRY)
    successor.wait_for_successes()
    assert successor.get_attempts("job") == [1]
