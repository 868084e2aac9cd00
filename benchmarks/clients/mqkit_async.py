"""mqkit's async API, on uvloop like the peers."""

import asyncio
from typing import Any

import uvloop

from benchmarks.clients.base_async import AsyncClient
from benchmarks.clients.mqkit import BATCH_SIZE, HANDLER_DELAY, MqkitSettings
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import RunConfig
from mqkit import aio


class AsyncMqkitClient(AsyncClient):
    def __init__(self, config: RunConfig) -> None:
        self.settings = MqkitSettings(config)
        super().__init__(config, uvloop.new_event_loop())

    async def open_connection(self) -> None:
        self.broker = aio.connect(self.config.url)
        self.producer = self.broker.producer(self.settings.destination)
        self.send = self.producer.send
        self.pull_task: asyncio.Task[None] | None = None

    def send_bulk(self, payloads: list[Any]) -> None:
        self.run_coroutine(self.producer.send_batch(payloads))

    async def start_consumer(self, counter: HandlerCounter) -> None:
        async def handle_message(message: Any) -> None:
            counter.record_message(message.payload["n"])

        async def handle_with_delay(message: Any) -> None:
            await asyncio.sleep(HANDLER_DELAY)
            counter.record_message(message.payload["n"])

        async def handle_batch(messages: list[Any]) -> None:
            counter.record_batch([message.payload["n"] for message in messages])

        async def pull_messages() -> None:
            while not self.stopping.is_set():
                for message in await consumer.receive(BATCH_SIZE, timeout=0.1):
                    counter.record_message(message.payload["n"])
                    await message.ack()

        consumer = self.broker.consumer(self.settings.destination, **self.settings.consumer_options)
        if self.config.batches:
            await consumer.start_batches(handle_batch)
        elif "pull" in self.settings.features:
            self.pull_task = asyncio.create_task(pull_messages())
        else:
            await consumer.start(
                handle_with_delay if "wait" in self.settings.features else handle_message
            )

    async def close_connection(self) -> None:
        self.stopping.set()
        if self.pull_task:
            await self.pull_task
        await self.broker.close()
