"""The parameters of one run. Peers' environments import this, so it uses no third-party module."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlsplit

Payload = dict[str, Any]

STALL_TIMEOUT = 15.0
"""Seconds without progress after which a step fails."""

_BROKERS_BY_SCHEME = {"amqp": "rabbitmq"}


class BenchmarkError(Exception):
    """A library failed a run."""


@dataclass(frozen=True)
class RunConfig:
    url: str = ""
    name: str = ""
    """The name of the queue and of the consumer group, unique to the run."""
    message_count: int = 0
    payload_bytes: int = 200
    batches: bool = False
    """Whether the handler takes a list."""
    variant: str = ""
    """mqkit features to enable, separated by spaces. See `clients.mqkit`."""

    @property
    def broker(self) -> str:
        return get_broker_name(self.url)

    @property
    def address(self) -> str:
        """The broker's HOST:PORT."""
        url = urlsplit(self.url)
        if self.broker == "sqs":
            return urlsplit(parse_qs(url.query)["endpoint_url"][0]).netloc
        if self.broker == "pubsub":
            return parse_qs(url.query)["emulator"][0]
        return url.netloc.rpartition("@")[2]

    @property
    def region(self) -> str:
        """The region of an SQS URL."""
        return urlsplit(self.url).netloc

    @property
    def project(self) -> str:
        """The project of a Pub/Sub URL."""
        return urlsplit(self.url).netloc

    def create_payloads(self) -> list[Payload]:
        """Return `message_count` payloads of about `payload_bytes` as JSON, indexed by "n"."""
        text = "x" * (self.payload_bytes - 64)
        return [
            {"n": index, "customer": "c-1042", "total": 99.5, "text": text}
            for index in range(self.message_count)
        ]


def get_broker_name(url: str) -> str:
    scheme = urlsplit(url).scheme
    return _BROKERS_BY_SCHEME.get(scheme, scheme)
