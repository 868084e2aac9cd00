"""Taskiq, with orjson and no validation of parameters."""

import asyncio
from typing import Any

import uvloop
from taskiq import InMemoryBroker
from taskiq.acks import AcknowledgeType
from taskiq.receiver import Receiver
from taskiq.serializers import ORJSONSerializer
lazy from aiokafka.partitioner import DefaultPartitioner
lazy from kafka.admin import NewTopic
lazy from taskiq_aio_kafka import AioKafkaBroker
lazy from taskiq_aio_pika import AioPikaBroker, Exchange, Queue
lazy from taskiq_aio_sqs import SQSBroker
lazy from taskiq_redis import RedisStreamBroker

from benchmarks.clients.base import Client
from benchmarks.clients.base_async import AsyncClient
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import Payload, RunConfig


def create_redis_broker(config: RunConfig) -> Any:
    return RedisStreamBroker(
        config.url,
        queue_name=config.name,
        consumer_group_name=config.name,
        consumer_id="0",
        xread_count=500,
        max_connection_pool_size=1000,
    )


def create_rabbitmq_broker(config: RunConfig) -> Any:
    return AioPikaBroker(
        config.url,
        qos=500,
        exchange=Exchange(name=config.name, declare=False),
        task_queues=[Queue(name=config.name, declare=False)],
        dead_letter_queue=Queue(name=f"{config.name}.XQ"),
    )


def create_kafka_broker(config: RunConfig) -> Any:
    broker = AioKafkaBroker(config.address, kafka_topic=NewTopic(config.name, 8, 1))
    # Taskiq's default partitioner is incompatible with the current kafka-python.
    broker.configure_producer(
        acks="all", max_batch_size=1_000_000, partitioner=DefaultPartitioner()
    )
    return broker


def create_sqs_broker(config: RunConfig) -> Any:
    # Batching stays disabled, because a batched send returns before the broker confirms it.
    return SQSBroker(
        config.name,
        endpoint_url=f"http://{config.address}",
        region_name=config.region,
        max_number_of_messages=10,
        wait_time_seconds=1,
    )


def create_memory_broker(config: RunConfig) -> Any:
    return InMemoryBroker(cast_types=False, await_inplace=True)


BROKER_FACTORIES = {
    "redis": create_redis_broker,
    "rabbitmq": create_rabbitmq_broker,
    "kafka": create_kafka_broker,
    "sqs": create_sqs_broker,
    "memory": create_memory_broker,
}


class TaskiqClient(AsyncClient):
    async def open_connection(self) -> None:
        self.bulk_concurrency = {"redis": 64, "sqs": 16, "memory": 1}.get(self.config.broker, 256)
        self.broker = self.create_broker()
        self.listen_task: asyncio.Task[None] | None = None
        await self.broker.startup()
        self.send = self.broker.find_task("handle").kiq

    def create_broker(self) -> Any:
        async def handle_message(payload: Payload) -> None:
            self.counter.record_message(payload["n"])

        create_broker = BROKER_FACTORIES[self.config.broker]
        broker = create_broker(self.config).with_serializer(ORJSONSerializer())
        broker.register_task(handle_message, task_name="handle")
        return broker

    async def start_consumer(self, counter: HandlerCounter) -> None:
        self.counter = counter
        if self.config.broker == "memory":  # This broker runs each task inside the send.
            return
        self.worker = self.create_broker()
        self.worker.is_worker_process = True
        await self.worker.startup()
        concurrency = 20 if self.config.broker == "sqs" else 100
        receiver = Receiver(
            self.worker,
            validate_params=False,
            max_async_tasks=concurrency,
            max_prefetch=concurrency,
            run_startup=False,
            ack_type=AcknowledgeType.WHEN_EXECUTED,
        )
        self.stop_event = asyncio.Event()
        self.listen_task = asyncio.create_task(receiver.listen(self.stop_event))

    async def close_connection(self) -> None:
        if self.listen_task:
            self.stop_event.set()
            await self.listen_task
            await self.worker.shutdown()
        await self.broker.shutdown()


def create_client(config: RunConfig) -> Client:
    return TaskiqClient(config, uvloop.new_event_loop())
