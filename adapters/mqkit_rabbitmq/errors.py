"""Conversion of pika's errors to mqkit's."""

import ssl
from collections.abc import Iterator

from pika.adapters.utils.connection_workflow import (
    AMQPConnectionWorkflowFailed,
    AMQPConnectorPhaseErrorBase,
)
from pika.exceptions import AuthenticationError, ChannelClosedByBroker, ConnectionClosedByBroker
from pika.spec import ACCESS_REFUSED, NOT_ALLOWED, NOT_FOUND, PRECONDITION_FAILED, RESOURCE_LOCKED

from mqkit.adapter import URL, ConfigError, Error, NotFound, Unavailable

_TLS_REASONS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "WRONG_VERSION_NUMBER")
"""Parts of OpenSSL's codes for errors that a retry cannot fix."""


class Forbidden(ConfigError):
    """The user lacks a permission."""


class Conflict(ConfigError):
    """A request contradicts an existing resource or a limit of the broker."""


class Locked(Unavailable):
    """Another connection holds an exclusive queue."""


def convert_error(url: URL, reason: BaseException) -> Error:
    """Convert the `reason` for which a channel or connection to `url` closed."""
    if isinstance(reason, ChannelClosedByBroker):
        text = url.redact(f"{url} answered {reason.reply_text}")
        if reason.reply_code == ACCESS_REFUSED:
            return Forbidden(f"{text}; grant the user that permission")
        # A queue whose node is down has the same code, and differs only in the text.
        if reason.reply_code == NOT_FOUND and "NOT_FOUND - no " in reason.reply_text:
            return NotFound(f"{text}; declare it first")
        if reason.reply_code == RESOURCE_LOCKED:
            return Locked(text)
        return Conflict(text) if reason.reply_code == PRECONDITION_FAILED else Unavailable(text)
    text, causes = url.redact(repr(reason)), list(_iterate_causes(reason))
    if any(map(_is_tls_error, causes)):
        return ConfigError(f"TLS with {url} failed; check the port and the certificates: {text}")
    if any(map(_is_login_error, causes)):
        return ConfigError(f"{url} refused the login; check the user and virtual host: {text}")
    return Unavailable(f"no connection to {url}: {text}")


def _iterate_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and the errors that pika has wrapped in it."""
    yield error
    causes = [error.__cause__, *error.args]
    if isinstance(error, AMQPConnectionWorkflowFailed):
        causes += error.exceptions
    elif isinstance(error, AMQPConnectorPhaseErrorBase):
        causes.append(error.exception)
    for cause in causes:
        if isinstance(cause, BaseException):
            yield from _iterate_causes(cause)


def _is_tls_error(error: BaseException) -> bool:
    code = getattr(error, "reason", None) if isinstance(error, ssl.SSLError) else None
    return any(part in (code or "") for part in _TLS_REASONS)


def _is_login_error(error: BaseException) -> bool:
    if not isinstance(error, ConnectionClosedByBroker):
        return isinstance(error, AuthenticationError)
    if error.reply_code == NOT_ALLOWED:  # Also the code of a node's connection limit.
        return error.reply_text.startswith(("NOT_ALLOWED - access", "NOT_ALLOWED - vhost"))
    return error.reply_code == ACCESS_REFUSED
