"""Type-checked, never run: asserts the types that are inferred for user code."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

from sqlalchemy import Engine
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import mqkit
from mqkit.sql import Inbox, Outbox


@mqkit.schema("order.placed", version=2)
@dataclass
class Placed:
    cents: int


@dataclass
class Cancelled:
    reason: str


placed = mqkit.Queue("placed", Placed, ordered=True)
events = mqkit.Topic("events", Placed | Cancelled, groups=["billing", mqkit.Group("audit")])
app = mqkit.App()


def check_destinations() -> None:
    assert_type(Placed(1), Placed)
    assert_type(placed, mqkit.Queue[Placed])
    assert_type(events, mqkit.Topic[Placed | Cancelled])
    assert_type(mqkit.Queue("numbers", list[int]), mqkit.Queue[list[int]])
    assert_type(mqkit.Queue("anything"), mqkit.Queue[Any])
    assert_type(mqkit.Topic("anything", groups=["billing"]), mqkit.Topic[Any])


def check_producer(broker: mqkit.Broker) -> None:
    assert_type(broker.producer("anything"), mqkit.Producer[Any])
    with broker.producer(placed) as producer:
        assert_type(producer, mqkit.Producer[Placed])
        assert_type(producer.send(Placed(1), key="A1", ttl=timedelta(hours=1)), mqkit.Receipt)
        assert_type(producer.send_nowait(Placed(1), key="A1"), Future[mqkit.Receipt])
        item = mqkit.Outgoing(Placed(1), key="A1")
        assert_type(item, mqkit.Outgoing[Placed])
        assert_type(producer.send_batch([item, Placed(2)]), list[mqkit.Receipt])

    broker.producer(events).send(Cancelled("too slow"))
    broker.producer(events).send_batch([mqkit.Outgoing(Placed(1)), Cancelled("too slow")])
    keyed = [mqkit.Outgoing(Placed(cents), key="A1") for cents in range(3)]
    broker.producer(events).send_batch(keyed)


def check_consumer(broker: mqkit.Broker) -> None:
    assert_type(broker.consumer("anything"), mqkit.Consumer[Any])
    assert_type(broker.consumer(events, group="billing"), mqkit.Consumer[Placed | Cancelled])
    with broker.consumer(placed, concurrency=8, retry=mqkit.Retry(attempts=3)) as consumer:
        assert_type(consumer.receive(timeout=1), list[mqkit.Message[Placed]])
        for message in consumer:
            assert_type(message.payload, Placed)
        consumer.run(lambda message: assert_type(message.payload, Placed))
        consumer.run_batches(lambda messages: assert_type(messages, list[mqkit.Message[Placed]]))
        consumer.run(handle_any_event)
    for entry in broker.dead_letters(placed).list():
        assert_type(entry.message, mqkit.Message[Placed] | None)


def handle_any_event(message: mqkit.Message[Placed | Cancelled]) -> None:
    """A handler may accept a wider payload type than its destination declares."""


def handle_untyped(message: mqkit.Message) -> None:
    assert_type(message.payload, Any)


@app.handler(events, group="billing", concurrency=8, delivery="at_most_once")
def bill_order(message: mqkit.Message[Placed]) -> int:
    return message.payload.cents


def check_testing_kit() -> None:
    assert_type(bill_order(mqkit.testing.message(Placed(1))), int)
    with mqkit.testing.TestBroker() as broker:
        assert_type(broker.sent(placed), list[mqkit.Message[Placed]])


async def check_async_api() -> None:
    async def handle_message(message: mqkit.Message[Placed]) -> None:
        await message.ack()

    async with mqkit.aio.connect("memory://", namespace="staging") as broker:
        producer = broker.producer(placed)
        assert_type(producer, mqkit.aio.Producer[Placed])
        assert_type(await producer.send(Placed(1)), mqkit.aio.Receipt)
        await assert_type(producer.send_nowait(Placed(1)), asyncio.Future[mqkit.aio.Receipt])
        assert_type(broker.consumer("anything"), mqkit.aio.Consumer[Any])
        consumer = broker.consumer(placed, lease=60)
        assert_type(consumer, mqkit.aio.Consumer[Placed])
        async for message in consumer:
            assert_type(message.payload, Placed)
        await consumer.run(handle_message)


async def check_sql(
    broker: mqkit.Broker, engine: Engine, session: Session, async_session: AsyncSession
) -> None:
    assert_type(Outbox().add(session, placed, Placed(1), key="A1"), str)
    assert_type(await Outbox().add(async_session, events, Placed(1)), str)

    @Inbox(engine).handler
    def credit_account(message: mqkit.Message[Placed], session: Session) -> None: ...

    broker.consumer(placed).run(credit_account)
