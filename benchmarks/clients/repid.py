"""Repid, with orjson and no validation."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
import repid
import uvloop

from benchmarks.clients.base import Client
from benchmarks.clients.base_async import AsyncClient
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import Payload, RunConfig

CONCURRENCY = {"redis": 100, "sqs": 20, "memory": 100}
"""The number of in-flight sends or handlers, on brokers where the default of 500 is slower."""


def create_server(config: RunConfig) -> Any:
    match config.broker:
        case "redis":
            return repid.RedisServer(
                config.url, stream_name_strategy=str, consumer_group_strategy=str, batch_size=500
            )
        case "rabbitmq":
            return repid.AmqpServer(config.url)
        case "kafka":
            return repid.KafkaServer(config.address, group_id=config.name)
        case "sqs":
            return repid.SqsServer(
                f"http://{config.address}", config.region, receive_wait_time_seconds=1
            )
        case "pubsub":
            return repid.PubsubServer(
                f"http://{config.address}", default_project=config.project, use_google_auth=False
            )
    return repid.InMemoryServer()


class RepidClient(AsyncClient):
    async def open_connection(self) -> None:
        self.bulk_concurrency = CONCURRENCY.get(self.config.broker, 500)
        self.server = create_server(self.config)
        self.app = repid.Repid(default_serializer=orjson.dumps)
        self.app.servers.register_server("default", self.server, is_default=True)
        self.worker: asyncio.Task[Any] | None = None
        await self.server.connect()
        if self.config.broker == "rabbitmq":
            # Repid's AMQP client can wait for a confirm, but no public setting enables that.
            pool = self.server._managed_session.sender_pool
            pool.send = partial(pool.send, settled=False)
        self.send = self.send_json

    def send_json(self, payload: Payload) -> Any:
        return self.app.send_message_json(channel=self.config.name, payload=payload)

    async def start_consumer(self, counter: HandlerCounter) -> None:
        router = repid.Router()

        @router.actor(
            channel=self.config.name,
            routing_strategy=repid.catch_all_routing_strategy,
            converter=repid.BasicConverter,
        )
        async def handle_message(n: int, customer: str, total: float, text: str) -> None:
            counter.record_message(n)

        self.app.include_router(router)
        # On Kafka, Repid commits each message serially, whatever the number of tasks.
        concurrency = 20 if self.config.broker == "kafka" else self.bulk_concurrency
        self.worker = asyncio.create_task(
            self.app.run_worker(
                tasks_limit=concurrency,
                messages_limit=self.config.message_count,
                register_signals=[],
            )
        )

    async def close_connection(self) -> None:
        if self.worker:  # The worker exits at `messages_limit`.
            with suppress(TimeoutError):
                await asyncio.wait_for(self.worker, 5)
        await self.server.disconnect()


def create_client(config: RunConfig) -> Client:
    return RepidClient(config, uvloop.new_event_loop())
