"""Conversion of the URL's options and `client_options` to librdkafka properties."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from confluent_kafka import KafkaException, Producer
from msgspec import Meta, Struct

from mqkit.adapter import URL, ConfigError, Terms

BATCH_COUNT = 10_000
HEADROOM = 128 << 10
"""Bytes that topics accept beyond `max_bytes`, so that a copy has space for its metadata."""

_PRODUCER_PROPERTIES = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",
    "delivery.report.only.error": True,
    # Every send ends in a flush, which overrides this. It only prevents splitting a batch.
    "linger.ms": 900_000,
    "batch.num.messages": BATCH_COUNT,
    "message.timeout.ms": 0,
}
_CONSUMER_PROPERTIES = {
    "group.protocol": "classic",
    "partition.assignment.strategy": "cooperative-sticky",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "enable.partition.eof": False,
}
_RESERVED_PROPERTIES = {
    *_PRODUCER_PROPERTIES,
    *_CONSUMER_PROPERTIES,
    *("request.required.acks", "queue.buffering.max.ms", "delivery.timeout.ms"),
    *("bootstrap.servers", "metadata.broker.list", "allow.auto.create.topics", "transactional.id"),
    *("group.id", "group.instance.id", "session.timeout.ms", "max.poll.interval.ms"),
    *("heartbeat.interval.ms", "auto.commit.enable", "message.max.bytes", "default.topic.config"),
    *("batch.size", "error_cb", "on_commit", "on_delivery"),
}


class Options(Struct, frozen=True):
    """The URL's query options."""

    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password: str | None = None
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    replicas: Annotated[int, Meta(ge=1, le=32767)] | None = None
    max_bytes: Annotated[int, Meta(ge=16 << 10, le=64 << 20)] = 1_000_000


class Config:
    """Properties for each client. `client_options` override tuning, but never delivery guarantees.

    Args:
        url: The broker's URL.
        timeout: Seconds to wait for a request.
        client_options: librdkafka properties and confluent-kafka callbacks, for every client.
    """

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        if not url.hosts or url.path:
            raise ConfigError("a Kafka URL is kafka://[user:password@]host[:port][,host...]")
        self.url = url
        self.timeout = timeout
        self.options = url.options(Options)
        _check_client_options(url, client_options)
        self._overrides = dict(client_options)
        self._common = {
            "bootstrap.servers": ",".join(
                f"{f'[{host}]' if ':' in host else host}:{port or 9092}" for host, port in url.hosts
            ),
            "client.id": "mqkit",
            "allow.auto.create.topics": False,
            "socket.nagle.disable": True,
            "socket.keepalive.enable": True,
            "socket.timeout.ms": _to_milliseconds(min(max(timeout, 2), 300)),
            "socket.connection.setup.timeout.ms": _to_milliseconds(max(timeout, 2)),
            "reconnect.backoff.ms": 20,
            "reconnect.backoff.max.ms": 1000,
            "topic.metadata.propagation.max.ms": 0,
            # Failures reach the core as errors, and the core rate-limits their logging.
            "logger": logging.getLogger("mqkit.kafka"),
            "log_level": 0,
            **_get_security_properties(url, self.options, "oauth_cb" in client_options),
        }

    def get_admin_properties(self) -> dict[str, Any]:
        """Return the admin client's properties."""
        return {**self._common, **self._overrides}

    def get_producer_properties(self) -> dict[str, Any]:
        """Return the properties of an idempotent producer."""
        size = self.options.max_bytes
        sizes = {"message.max.bytes": size + HEADROOM, "batch.size": size}
        return {**self._common, **self._overrides, **sizes, **_PRODUCER_PROPERTIES}

    def get_browser_properties(self, group: str) -> dict[str, Any]:
        """Return the properties of a consumer in `group` that reads partitions to their end."""
        until_eof = {"enable.partition.eof": True, "fetch.wait.max.ms": 5}
        return {
            **self._get_consumer_properties(group),
            **until_eof,
            "auto.offset.reset": "earliest",
        }

    def get_offset_client_properties(self, group: str) -> dict[str, Any]:
        """Return the properties of a consumer that only reads and commits offsets for `group`."""
        # The session timeout also limits how long a commit waits for the coordinator.
        return {
            **self._get_consumer_properties(group),
            "session.timeout.ms": _to_milliseconds(min(self.timeout, 300)),
        }

    def get_member_properties(self, group: str, terms: Terms) -> dict[str, Any]:
        """Return the properties of a member of `group`, with timeouts derived from `terms`."""
        return {
            **self._get_consumer_properties(group),
            "session.timeout.ms": _to_milliseconds(terms.lease),
            "heartbeat.interval.ms": _to_milliseconds(get_heartbeat_interval(terms)),
            # This also limits how long a rebalance waits for a member's running handlers.
            "max.poll.interval.ms": _to_milliseconds(min(terms.max_hold + terms.lease, 86400)),
        }

    def _get_consumer_properties(self, group: str) -> dict[str, Any]:
        tuning = {
            "queued.max.messages.kbytes": 8 << 10,
            "queued.min.messages": 20_000,
            "fetch.max.bytes": 4 << 20,
            "fetch.queue.backoff.ms": 5,
            # A partition that is assigned or resumed waits for the fetch in flight.
            "fetch.wait.max.ms": 100,
            "fetch.error.backoff.ms": 100,
        }
        return {
            **self._common,
            **tuning,
            **self._overrides,
            **_CONSUMER_PROPERTIES,
            "group.id": group,
        }


def get_heartbeat_interval(terms: Terms) -> float:
    """Return seconds between heartbeats. Short, since they are how members detect a rebalance."""
    return min(terms.lease / 10, 0.5)


def _get_security_properties(url: URL, options: Options, oauth: bool) -> dict[str, Any]:
    files = {
        "ssl.ca.location": options.ca_file,
        "ssl.certificate.location": options.cert_file,
        "ssl.key.location": options.key_file,
        "ssl.key.password": options.key_password,
    }
    if any(files.values()) and not options.tls:
        raise ConfigError("ca_file, cert_file and key_file need TLS: add tls=true to the URL")
    mechanism = options.mechanism or ("OAUTHBEARER" if oauth else url.username and "PLAIN")
    if (url.password or mechanism not in (None, "OAUTHBEARER")) and not (
        url.username and url.password
    ):
        raise ConfigError("a Kafka login needs both parts: kafka://user:password@host")
    transport = "SSL" if options.tls else "PLAINTEXT"
    properties = {
        "security.protocol": f"SASL_{transport}" if mechanism else transport,
        "sasl.mechanism": mechanism,
        "sasl.username": url.username,
        "sasl.password": url.password,
        **files,
    }
    return {name: value for name, value in properties.items() if value}


def _check_client_options(url: URL, client_options: Mapping[str, Any]) -> None:
    if reserved := sorted(
        n for n in client_options if n.removeprefix("topic.") in _RESERVED_PROPERTIES
    ):
        raise ConfigError(
            f"client_options may not set {reserved[0]!r}, which mqkit's guarantees need; remove it"
        )
    # The client validates properties in order, so a final unknown one validates all the others
    # without starting a client.
    sentinel_property = "mqkit.end.of.options"
    try:
        Producer({**client_options, sentinel_property: ""})
    except (KafkaException, TypeError, ValueError, AttributeError) as error:
        reason = error.args[0].str() if isinstance(error, KafkaException) else str(error)
    if sentinel_property not in reason:
        raise ConfigError(f"bad client_options for Kafka: {url.redact(reason)}")


def _to_milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
