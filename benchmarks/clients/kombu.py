"""Kombu, with orjson and a connection for each thread."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson
from kombu import Connection, Exchange, Queue, serialization

from benchmarks.clients.base import Client
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import Payload, RunConfig

serialization.register("orjson", orjson.dumps, orjson.loads, "application/x-orjson", "binary")


def create_connection(config: RunConfig, *, confirmed: bool = True) -> Connection:
    url, options = config.url, dict[str, Any]()
    match config.broker:
        case "redis":
            keys = ("unacked_key", "unacked_index_key", "unacked_mutex_key")
            options = {key: f"{config.name}.{key.removesuffix('_key')}" for key in keys}
        case "rabbitmq":
            options = {"confirm_publish": confirmed}
        case "kafka":
            url = f"confluentkafka://{config.address}"
            options = {
                "wait_time_seconds": 1,
                "polling_interval": 0.001,
                "kafka_producer_config": {"acks": "all", "linger.ms": 0},
                "kafka_consumer_config": {"group.id": config.name, "fetch.queue.backoff.ms": 10},
            }
        case "sqs":
            url = f"sqs://test:test@{config.address}"
            options = {"region": config.region, "is_secure": False, "wait_time_seconds": 0}
            options["polling_interval"] = 0.01
        case "pubsub":
            # PUBSUB_EMULATOR_HOST is set, so Kombu creates no Cloud Monitoring client.
            url = f"gcpubsub://projects/{config.project}"
            options = {"queue_name_prefix": "", "wait_time_seconds": 1, "polling_interval": 0.01}
            options["ack_deadline_seconds"] = 10
        case "memory":
            url, options = "memory://", {"polling_interval": 0.001}
    return Connection(url, transport_options=options)


class KombuClient(Client):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.bulk_concurrency = {"sqs": 4, "memory": 1}.get(config.broker, 16)
        self.local = threading.local()
        self.connections: list[Connection] = []
        self.exchange = Exchange(config.name if config.broker == "pubsub" else "")
        self.queue = Queue(
            config.name, self.exchange, config.name, no_declare=config.broker != "pubsub"
        )

    def get_producer(self, *, confirmed: bool = True) -> Any:
        if not hasattr(self.local, "producer"):
            connection = create_connection(self.config, confirmed=confirmed)
            self.connections.append(connection)
            self.queue(connection).declare()
            self.local.producer = connection.Producer(
                exchange=self.exchange, routing_key=self.config.name, serializer="orjson"
            )
        return self.local.producer

    def send_each(self, payloads: Iterable[Payload]) -> None:
        publish = self.get_producer().publish
        for payload in payloads:
            publish(payload, delivery_mode=2)

    def send_bulk(self, payloads: list[Payload]) -> None:
        if self.config.broker != "redis":  # The only transport that batches.
            return super().send_bulk(payloads)
        with self.get_producer().batch():
            self.send_each(payloads)

    def fill_queue(self, payloads: list[Payload]) -> None:
        if self.config.broker in ("redis", "sqs", "kafka"):
            return self.send_bulk(payloads)
        producer = self.get_producer(confirmed=False)
        self.send_each(payloads)
        if self.config.broker == "pubsub":
            self.stopping.wait(0.3)  # Kombu publishes in the background and has no flush.
        else:
            producer.channel.queue_declare(self.config.name, passive=True)

    def start(self, counter: HandlerCounter) -> None:
        # These two transports make a blocking request for each ack.
        thread_count = 4 if self.config.broker in ("sqs", "pubsub") else 1
        self.start_consumer_threads(self.run_consumer, counter, thread_count)

    def run_consumer(self, counter: HandlerCounter) -> None:
        def handle_message(payload: Payload, message: Any) -> None:
            counter.record_message(payload["n"])
            message.ack()

        prefetch = {"sqs": 10, "pubsub": 100}.get(self.config.broker, 500)
        with (
            create_connection(self.config) as connection,
            connection.Consumer(
                self.queue, callbacks=[handle_message], accept=["orjson"], prefetch_count=prefetch
            ),
        ):
            while not self.stopping.is_set():
                with suppress(TimeoutError):
                    connection.drain_events(timeout=0.1)

    def close(self) -> None:
        super().close()
        for connection in self.connections:
            connection.release()


create_client = KombuClient
