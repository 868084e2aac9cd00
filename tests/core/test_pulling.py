"""What happens to pulled, unsettled messages when their consumer closes."""

import asyncio

import pytest

import mqkit
import mqkit.aio

TWO_ATTEMPTS = mqkit.Retry(delays=[0])


def test_an_exception_that_exits_the_with_block_uses_an_attempt(broker):
    broker.producer("q").send(1)
    for attempt in (1, 2):
        with pytest.raises(ValueError), broker.consumer("q", retry=TWO_ATTEMPTS) as consumer:
            assert consumer.receive(timeout=60)[0].attempt == attempt
            raise ValueError("boom")
    (entry,) = broker.dead_letters("q").list()
    assert (entry.reason, entry.error) == ("failed", "ValueError: boom")


def test_an_exception_that_exits_the_async_with_block_uses_an_attempt(url, broker):
    async def main():
        async with mqkit.aio.connect(url) as aio, aio.consumer("q", retry=TWO_ATTEMPTS) as consumer:
            await consumer.receive(timeout=60)
            raise ValueError

    broker.producer("q").send(1)
    with pytest.raises(ValueError):
        asyncio.run(main())
    assert broker.consumer("q").receive(timeout=60)[0].attempt == 2


def test_keyboard_interrupt_uses_no_attempt(broker):
    broker.producer("q").send(1)
    with pytest.raises(KeyboardInterrupt), broker.consumer("q") as consumer:
        consumer.receive(timeout=60)
        raise KeyboardInterrupt
    assert broker.consumer("q").receive(timeout=60)[0].attempt == 1


def test_an_ack_after_close_warns_that_the_message_will_be_redelivered(broker, caplog):
    broker.producer("q").send(1, id="late")
    with broker.consumer("q") as consumer:
        (message,) = consumer.receive(timeout=60)
    message.ack()
    assert "'late' was settled after its consumer closed" in caplog.text
    assert broker.stats("q").ready == 1
