"""Dramatiq, with orjson and no middleware."""

from collections.abc import Iterable
from typing import Any

import dramatiq
import orjson
lazy from dramatiq.brokers.rabbitmq import RabbitmqBroker
lazy from dramatiq.brokers.redis import RedisBroker
lazy from dramatiq.brokers.stub import StubBroker
lazy from dramatiq_sqs import SQSBroker

from benchmarks.clients.base import Client
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import Payload, RunConfig


class OrjsonEncoder(dramatiq.Encoder):
    encode = staticmethod(orjson.dumps)
    decode = staticmethod(orjson.loads)


def create_redis_broker(config: RunConfig) -> Any:
    return RedisBroker(url=config.url, namespace=config.name, middleware=[])


def create_rabbitmq_broker(config: RunConfig) -> Any:
    class QuorumQueueBroker(RabbitmqBroker):
        def _build_queue_arguments(self, queue_name: str) -> dict[str, str]:
            return {"x-queue-type": "quorum"}

    return QuorumQueueBroker(url=config.url, confirm_delivery=True, middleware=[])


def create_sqs_broker(config: RunConfig) -> Any:
    return SQSBroker(
        endpoint_url=f"http://{config.address}", region_name=config.region, middleware=[]
    )


def create_memory_broker(config: RunConfig) -> Any:
    return StubBroker(middleware=[])


BROKER_FACTORIES = {
    "redis": create_redis_broker,
    "rabbitmq": create_rabbitmq_broker,
    "sqs": create_sqs_broker,
    "memory": create_memory_broker,
}


class DramatiqClient(Client):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        dramatiq.set_encoder(OrjsonEncoder())
        self.bulk_concurrency = {"redis": 4, "sqs": 4, "memory": 1}.get(config.broker, 16)
        self.broker = BROKER_FACTORIES[config.broker](config)
        self.actor = dramatiq.actor(
            self.handle_message, actor_name="handle", queue_name=config.name, broker=self.broker
        )
        self.worker: dramatiq.Worker | None = None

    def handle_message(self, payload: Payload) -> None:
        self.counter.record_message(payload["n"])

    def send_each(self, payloads: Iterable[Payload]) -> None:
        send = self.actor.send
        for payload in payloads:
            send(payload)

    def start(self, counter: HandlerCounter) -> None:
        self.counter = counter
        thread_count = 4 if self.config.broker in ("redis", "sqs") else 1
        self.worker = dramatiq.Worker(self.broker, worker_threads=thread_count, worker_timeout=100)
        self.worker.queue_prefetch = 500
        self.worker.start()

    def close(self) -> None:
        if self.worker:
            self.worker.stop()
        self.broker.close()
        super().close()


create_client = DramatiqClient
