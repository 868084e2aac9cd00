"""Type-checked, never run. If a line is no longer an error, its unused ignore comment fails."""

from sqlalchemy.orm import Session

import mqkit
from mqkit.sql import Outbox

numbers = mqkit.Queue("numbers", int)
union_topic = mqkit.Topic("union", int | bytes)


def handle_str(message: mqkit.Message[str]) -> None: ...


def handle_int(message: mqkit.Message[int]) -> None: ...


def check_payload_errors(broker: mqkit.Broker, session: Session) -> None:
    broker.producer(numbers).send("1")  # type: ignore
    broker.producer(union_topic).send("1")  # type: ignore
    broker.producer(numbers).send_nowait("1")  # type: ignore
    broker.producer(numbers).send_batch([1, "2"])  # type: ignore
    broker.producer(numbers).send_batch([mqkit.Outgoing("1")])  # type: ignore
    Outbox().add(session, numbers, "1")  # type: ignore


def check_handler_errors(broker: mqkit.Broker) -> None:
    broker.consumer(numbers).run(handle_str)  # type: ignore
    broker.consumer(union_topic).run(handle_int)  # type: ignore
    broker.consumer(numbers).run_batches(handle_int)  # type: ignore


def check_option_errors(broker: mqkit.Broker, app: mqkit.App) -> None:
    mqkit.connect("memory://", name_space="staging")  # type: ignore
    mqkit.Queue("jobs", orderd=True)  # type: ignore
    mqkit.Outgoing(1, kye="A1")  # type: ignore
    broker.producer(numbers).send(1, kye="A1")  # type: ignore
    broker.producer(numbers).send(1, ttl="1h")  # type: ignore
    broker.consumer(numbers, concurency=8)  # type: ignore
    broker.consumer(numbers, retry=5)  # type: ignore
    broker.consumer(numbers, delivery="exactly_once")  # type: ignore
    app.handler(numbers, concurency=8)  # type: ignore


async def check_async_errors(broker: mqkit.aio.Broker) -> None:
    await broker.producer(numbers).send("1")  # type: ignore
    await broker.producer(numbers).send(1, kye="A1")  # type: ignore
    await broker.consumer(numbers).run(handle_str)  # type: ignore
    broker.consumer(numbers, concurency=8)  # type: ignore
