"""Translation of confluent-kafka's errors to mqkit's errors."""

import re

from confluent_kafka import KafkaError

from mqkit.adapter import URL, ConfigError, Error, MessageTooLarge, NotFound, Unavailable

_NOT_FOUND_CODES = {
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.UNKNOWN_TOPIC_ID,
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
}
_CERTIFICATE_FAILURE = re.compile("SSL.*(certificate|unknown ca)")
_TOO_LARGE_CODES = {KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE}
_PERMISSIONS = 'grant the permissions that "mqkit plan" lists'
_ADVICE = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: _PERMISSIONS,
    KafkaError.GROUP_AUTHORIZATION_FAILED: _PERMISSIONS,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: _PERMISSIONS,
    KafkaError.SASL_AUTHENTICATION_FAILED: "check the login",
    KafkaError.INVALID_SESSION_TIMEOUT: (
        "choose a lease between the broker's group.min.session.timeout.ms (6 s by default) "
        "and group.max.session.timeout.ms"
    ),
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: (
        "the group's other members must use the cooperative-sticky assignor"
    ),
    KafkaError.OFFSET_METADATA_TOO_LARGE: "restore the broker's offset.metadata.max.bytes to 4096",
    KafkaError.INVALID_REPLICATION_FACTOR: "lower the URL's replicas option",
    KafkaError.INVALID_RECORD: "a compacted topic needs a key on every message",
    KafkaError.INVALID_CONFIG: "create the topic yourself",
    KafkaError.POLICY_VIOLATION: "create the topic yourself",
    KafkaError.TOPIC_EXCEPTION: "choose another name",
    KafkaError.TOPIC_DELETION_DISABLED: "set the broker's delete.topic.enable",
    KafkaError._INVALID_ARG: "check the URL and client_options",
}


def translate_error(error: KafkaError, url: URL, action: str, *, maybe_sent: bool = False) -> Error:
    """Convert a client error.

    Args:
        error: The client's error.
        url: The broker's URL, for the message and for redaction.
        action: The failed operation, as a phrase that completes "could not ...".
        maybe_sent: Whether a record may have been stored, if the result is `Unavailable`.
    """
    text = url.redact(f"could not {action} on {url}: {error.str()}")
    if error.code() in _NOT_FOUND_CODES:
        return NotFound(f"{text}; declare it first")
    if error.code() in _TOO_LARGE_CODES:
        return MessageTooLarge(f"{text}; set the URL's max_bytes to the topic's max.message.bytes")
    if advice := _ADVICE.get(error.code()) or get_authentication_advice(error):
        return ConfigError(f"{text}; {advice}")
    return Unavailable(text, maybe_sent=maybe_sent)


def get_authentication_advice(error: KafkaError) -> str | None:
    """Return advice if `error` is a rejected login or certificate, or else None.

    The client uses the same codes for a connection that broke during the handshake, so only the
    text distinguishes the two.
    """
    if error.code() == KafkaError._AUTHENTICATION and "Local: " not in error.str():
        return "check the login and the URL's mechanism option"
    if error.code() in (KafkaError._SSL, KafkaError._TRANSPORT) and _CERTIFICATE_FAILURE.search(
        error.str()
    ):
        return "check the host name and the URL's ca_file, cert_file and key_file options"
    return None
