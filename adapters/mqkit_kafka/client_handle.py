"""A confluent-kafka client, with the connection errors that it has reported."""

from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, ClusterMetadata, TopicMetadata  # type: ignore[attr-defined]

from mqkit.adapter import URL, ConfigError, Error
from mqkit_kafka.errors import get_authentication_advice, translate_error


class ClientHandle[C: (AdminClient, Consumer, Producer)]:
    """Collects `error_cb` reports, which are the only explanation of why a request timed out.

    Args:
        client_type: The confluent-kafka class to instantiate.
        properties: Its librdkafka properties.
        url: The broker's URL, for error messages.
    """

    def __init__(self, client_type: type[C], properties: dict[str, Any], url: URL) -> None:
        self.url = url
        self._reported_errors: deque[KafkaError] = deque(maxlen=8)
        properties = {**properties, "error_cb": self._reported_errors.append}
        try:
            self.client: C = client_type(properties)
        except KafkaException as error:
            reason = url.redact(error.args[0].str())
        else:
            return
        raise ConfigError(f"could not set up a client for {url}: {reason}")

    def run_request[T](self, action: str, request: Callable[[], T]) -> T:
        """Call `request`, converting client errors. `action` completes "could not ..."."""
        try:
            return request()
        except KafkaException as error:
            cause = error.args[0]
        raise self.convert_error(cause, action)

    def get_authentication_error(self) -> KafkaError | None:
        """Return a recently reported login or certificate failure, if any."""
        return next(filter(get_authentication_advice, list(self._reported_errors)), None)

    def convert_error(self, error: KafkaError, action: str, *, maybe_sent: bool = False) -> Error:
        """Like `translate_error`, but replace a timeout with its reported cause."""
        if not maybe_sent and error.code() in (KafkaError._TRANSPORT, KafkaError._TIMED_OUT):
            reasons = [
                e for e in list(self._reported_errors) if e.code() != KafkaError._ALL_BROKERS_DOWN
            ]
            error = self.get_authentication_error() or (reasons[-1] if reasons else error)
        return translate_error(error, self.url, action, maybe_sent=maybe_sent)


def fetch_metadata(
    handle: ClientHandle[AdminClient] | ClientHandle[Producer], topic: str | None, timeout: float
) -> ClusterMetadata:
    """Return the metadata of `topic`, or of all topics if None, within `timeout` seconds.

    Makes attempts of increasing length, so that an authentication failure is detected early.
    """
    deadline = monotonic() + timeout
    attempt_timeout = 0.25
    while True:
        try:
            metadata: ClusterMetadata = handle.client.list_topics(
                topic, min(attempt_timeout, timeout)
            )
        except KafkaException as error:
            cause = error.args[0]
        else:
            return metadata
        handle.client.poll(0)
        timeout = deadline - monotonic()
        if timeout <= 0 or handle.get_authentication_error():
            raise handle.convert_error(cause, "reach Kafka")
        attempt_timeout *= 2


def describe_partitions(
    handle: ClientHandle[AdminClient] | ClientHandle[Producer], topic: str, timeout: float
) -> TopicMetadata:
    """Return the metadata of `topic` within `timeout` seconds, or raise `NotFound`."""
    metadata: TopicMetadata = fetch_metadata(handle, topic, timeout).topics[topic]
    if metadata.error:
        raise handle.convert_error(metadata.error, f'find topic "{topic}"')
    return metadata
