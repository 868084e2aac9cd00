"""FastStream, with no logging and no dependency injection. It uses orjson if installed."""

import asyncio
from functools import partial
from itertools import batched
from typing import Any

import uvloop
from faststream import AckPolicy
lazy from faststream.kafka import KafkaBroker
lazy from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue
lazy from faststream.redis import RedisBroker, StreamSub

from benchmarks.clients.base import Client
from benchmarks.clients.base_async import AsyncClient
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import Payload, RunConfig

MINIMAL_OPTIONS: dict[str, Any] = {"logger": None, "apply_types": False, "serializer": None}
BATCH_SIZE = 1000


class FastStreamClient(AsyncClient):
    broker: Any

    def create_subscriber(self) -> Any:
        raise NotImplementedError

    async def start_consumer(self, counter: HandlerCounter) -> None:
        async def handle_message(payload: Any) -> None:
            counter.record_message(payload["n"])

        async def handle_batch(payloads: Any) -> None:
            counter.record_batch([payload["n"] for payload in payloads])

        self.create_subscriber()(handle_batch if self.config.batches else handle_message)
        await self.broker.start()

    async def close_connection(self) -> None:
        await self.broker.stop()


class RedisClient(FastStreamClient):
    bulk_concurrency = 64

    async def open_connection(self) -> None:
        name = self.config.name
        self.broker = RedisBroker(self.config.url, max_connections=1000, **MINIMAL_OPTIONS)
        self.redis = await self.broker.connect()
        if not await self.redis.exists(name):
            await self.redis.xgroup_create(name, name, id="0", mkstream=True)
        self.send = partial(self.broker.publish, stream=name)

    def send_bulk(self, payloads: list[Payload]) -> None:
        async def send_all() -> None:
            for batch in batched(payloads, BATCH_SIZE, strict=False):
                async with self.redis.pipeline(transaction=False) as pipeline:
                    for payload in batch:
                        await self.broker.publish(
                            payload, stream=self.config.name, pipeline=pipeline
                        )
                    await pipeline.execute()

        self.run_coroutine(send_all())

    def create_subscriber(self) -> Any:
        name, batch = self.config.name, self.config.batches
        stream = StreamSub(name, group=name, consumer="one", batch=batch, max_records=BATCH_SIZE)
        return self.broker.subscriber(stream=stream, ack_policy=AckPolicy.NACK_ON_ERROR)


class RabbitMQClient(FastStreamClient):
    async def open_connection(self) -> None:
        channel = Channel(prefetch_count=500, publisher_confirms=True)
        self.broker = RabbitBroker(self.config.url, default_channel=channel, **MINIMAL_OPTIONS)
        await self.broker.connect()
        self.send = partial(self.broker.publish, queue=self.config.name, persist=True)

    def create_subscriber(self) -> Any:
        queue = RabbitQueue(self.config.name, queue_type=QueueType.QUORUM, durable=True)
        return self.broker.subscriber(queue, ack_policy=AckPolicy.NACK_ON_ERROR)


class KafkaClient(FastStreamClient):
    """FastStream's Kafka broker on aiokafka."""

    worker_count = 8
    """One for each partition, because a worker waits for a commit after every message."""

    def create_broker(self) -> Any:
        return KafkaBroker(
            self.config.address, acks="all", max_batch_size=1_000_000, **MINIMAL_OPTIONS
        )

    async def open_connection(self) -> None:
        self.broker = self.create_broker()
        await self.broker.connect()
        self.send = partial(self.broker.publish, topic=self.config.name)

    def send_bulk(self, payloads: list[Payload]) -> None:
        size = max(1, min(BATCH_SIZE, 500_000 // self.config.payload_bytes, len(payloads) // 8))

        async def send_part(partition: int) -> None:
            for start in range(partition * size, len(payloads), 8 * size):
                batch = payloads[start : start + size]
                await self.broker.publish_batch(*batch, topic=self.config.name, partition=partition)

        async def send_all() -> None:
            await asyncio.gather(*map(send_part, range(8)))

        self.run_coroutine(send_all())

    def create_subscriber(self) -> Any:
        return self.broker.subscriber(
            self.config.name,
            group_id=self.config.name,
            auto_offset_reset="earliest",
            ack_policy=AckPolicy.NACK_ON_ERROR,
            batch=self.config.batches,
            max_records=BATCH_SIZE,
            max_workers=1 if self.config.batches else self.worker_count,
        )


def create_client(config: RunConfig) -> Client:
    client_types = {"redis": RedisClient, "rabbitmq": RabbitMQClient, "kafka": KafkaClient}
    return client_types[config.broker](config, uvloop.new_event_loop())
