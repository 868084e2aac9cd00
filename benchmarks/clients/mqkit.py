"""mqkit with default settings, except for the features in `RunConfig.variant`.

The baseline runs this module too, so it uses only the public API.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import attrgetter, itemgetter
from typing import Any

lazy from opentelemetry.sdk.trace import TracerProvider
lazy from pydantic import create_model

import mqkit
from benchmarks.clients.base import Client
from benchmarks.handler_counter import HandlerCounter
from benchmarks.run_config import RunConfig
lazy from benchmarks.clients.mqkit_async import AsyncMqkitClient
lazy from mqkit.otel import Tracing
lazy from mqkit.prometheus import Metrics

HANDLER_DELAY = 0.01
BATCH_SIZE = 1000

DESTINATION_OPTIONS: dict[str, dict[str, Any]] = {
    "topic": {"groups": ["a", "b", "c"]},
    "ordered": {"ordered": True},
    "dedupe": {"dedupe": 120},
    "results": {"results": 120},
    "max-depth": {"max_depth": 10**8},
    "priorities": {"priorities": 3},
}
CONSUMER_OPTIONS: dict[str, dict[str, Any]] = {
    "wait": {"concurrency": 100},
    "failures": {"retry": mqkit.Retry(delay=0.001)},
    "rate-limit": {"rate_limit": 10**8},
    "at-most-once": {"delivery": "at_most_once"},
}
SEND_OPTIONS: dict[str, Callable[[int], dict[str, Any]]] = {
    "ordered": lambda index: {"key": f"account-{index % 200}"},
    "priorities": lambda index: {"priority": index % 3},
    "scheduled": lambda _: {"at": datetime.now(UTC)},
}


@dataclass
class Order:
    n: int
    customer: str
    total: float
    text: str


class MqkitSettings:
    """The destination, options and payloads that a `RunConfig` selects."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.features = config.variant.split()
        self.payload_type = self._create_payload_type()
        destination_type = mqkit.Topic if "topic" in self.features else mqkit.Queue
        self.destination = destination_type(
            config.name, self.payload_type, **self._select_options(DESTINATION_OPTIONS)
        )
        self.groups = getattr(self.destination, "groups", [None])
        self.consumer_options = self._select_options(CONSUMER_OPTIONS)
        self.get_index = attrgetter("n") if self.payload_type else itemgetter("n")

    def get_connect_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        needs_store = "dedupe" in self.features or "results" in self.features
        if needs_store and self.config.broker not in ("memory", "sqlite"):
            options["store"] = os.environ["MQKIT_TEST_STORE"]
        if "blobs" in self.features:
            options["blobs"] = tempfile.gettempdir()
        if "tracing" in self.features:
            options["observers"] = [Tracing(TracerProvider())]
        if "metrics" in self.features:
            options["observers"] = [Metrics()]
        return options

    def create_payloads(self) -> list[Any]:
        payloads: list[Any] = self.config.create_payloads()
        if self.payload_type:
            payloads = [self.payload_type(**payload) for payload in payloads]
        for feature in SEND_OPTIONS.keys() & self.features:
            payloads = [
                mqkit.Outgoing(payload, **SEND_OPTIONS[feature](index))
                for index, payload in enumerate(payloads)
            ]
        return payloads

    def _select_options(self, table: dict[str, dict[str, Any]]) -> dict[str, Any]:
        return {
            key: value for feature in self.features for key, value in table.get(feature, {}).items()
        }

    def _create_payload_type(self) -> Any:
        if "pydantic" in self.features:
            return create_model("Order", n=int, customer=str, total=float, text=str)
        return Order if "dataclass" in self.features else None


class MqkitClient(Client):
    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.settings = MqkitSettings(config)
        self.deliveries_per_message = len(self.settings.groups)
        self.broker = mqkit.connect(config.url, **self.settings.get_connect_options())
        self.producer = self.broker.producer(self.settings.destination)

    def create_payloads(self) -> list[Any]:
        return self.settings.create_payloads()

    def send_each(self, payloads: Iterable[Any]) -> None:
        send = self.producer.send
        for payload in payloads:
            send(payload)

    def send_bulk(self, payloads: list[Any]) -> None:
        if "nowait" in self.settings.features:
            for payload in payloads:
                self.producer.send_nowait(payload)
            self.producer.flush()
        else:
            self.producer.send_batch(payloads)

    def start(self, counter: HandlerCounter) -> None:
        settings, get_index = self.settings, self.settings.get_index

        def handle_message(message: Any) -> None:
            counter.record_message(get_index(message.payload))

        def handle_with_delay(message: Any) -> None:
            time.sleep(HANDLER_DELAY)
            handle_message(message)

        def handle_with_failures(message: Any) -> None:
            if message.attempt == 1 and get_index(message.payload) % 10 == 0:
                raise RuntimeError("every tenth message fails on its first attempt")
            counter.record_message(get_index(message.payload))

        def handle_batch(messages: list[Any]) -> None:
            counter.record_batch([get_index(message.payload) for message in messages])

        def pull_messages(_: HandlerCounter) -> None:
            while not self.stopping.is_set():
                for message in consumer.receive(BATCH_SIZE, timeout=0.1):
                    counter.record_message(get_index(message.payload))
                    message.ack()

        for group in settings.groups:
            consumer = self.broker.consumer(
                settings.destination, group=group, **settings.consumer_options
            )
            if self.config.batches:
                consumer.start_batches(handle_batch)
            elif "pull" in settings.features:
                self.start_consumer_threads(pull_messages, counter)
            elif "wait" in settings.features:
                consumer.start(handle_with_delay)
            elif "failures" in settings.features:
                consumer.start(handle_with_failures)
            else:
                consumer.start(handle_message)

    def close(self) -> None:
        super().close()
        self.broker.close()


def create_client(config: RunConfig) -> Client:
    if "async" in config.variant.split():
        return AsyncMqkitClient(config)
    return MqkitClient(config)


def create_queue(config: RunConfig) -> None:
    with mqkit.connect(config.url) as broker:
        broker.declare(MqkitSettings(config).destination)


def count_unacked(config: RunConfig) -> int:
    """Count the messages that the broker holds for the group with the largest backlog."""
    settings = MqkitSettings(config)
    with mqkit.connect(config.url) as broker:
        stats = [broker.stats(settings.destination, group) for group in settings.groups]
    return max(sum(filter(None, (s.ready, s.in_flight, s.delayed, s.dead))) for s in stats)


def delete_queue(config: RunConfig) -> None:
    with mqkit.connect(config.url) as broker:
        broker.delete(MqkitSettings(config).destination)
