"""FastStream's Kafka broker on confluent-kafka."""

from typing import Any

import uvloop
from faststream.confluent import KafkaBroker

from benchmarks.clients.base import Client
from benchmarks.clients.faststream import MINIMAL_OPTIONS, KafkaClient
from benchmarks.run_config import RunConfig


class ConfluentClient(KafkaClient):
    worker_count = 1
    """FastStream allows more workers only if it acks before handling."""

    def create_broker(self) -> Any:
        return KafkaBroker(
            self.config.address,
            acks="all",
            linger_ms=0,
            allow_auto_create_topics=False,
            **MINIMAL_OPTIONS,
        )


def create_client(config: RunConfig) -> Client:
    return ConfluentClient(config, uvloop.new_event_loop())
