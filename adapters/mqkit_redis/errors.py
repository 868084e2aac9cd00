"""Translation of Redis, redis-py and TLS errors to mqkit's errors."""

import re
import ssl

from redis import exceptions

from mqkit.adapter import (
    URL,
    ConfigError,
    Error,
    NotFound,
    QueueFull,
    SubscriptionLost,
    Unavailable,
)

_SCRIPT_LOCATION = re.compile(r" script: [0-9a-f]{40}.*")
_PERMISSIONS = "grant the user the commands and keys that mqkit needs"
_CERTIFICATES = "check the host name and the options ca_file, cert_file and key_file"
_VERSION = "mqkit needs Redis 7 or later, or Valkey; for a sentinel, add sentinel=NAME to the URL"
_DATABASE = "check the URL's path"

_ADVICE_BY_TYPE: dict[type[Exception], str] = {
    exceptions.AuthenticationError: "check the user name and password",
    exceptions.NoPermissionError: _PERMISSIONS,
    exceptions.MovedError: "this is a cluster, so add cluster=true to the URL",
    exceptions.ClusterCrossSlotError: "in a cluster, braces in an address must form a hash tag",
}
_ADVICE_BY_CODE = {
    "WRONGTYPE": "a key that mqkit needs holds another data type, so choose another name",
    "DENIED": "set a password on the server, or turn off its protected mode",
    "FORMAT": "upgrade mqkit",
}
_ADVICE_BY_TLS_REASON = {
    "CERTIFICATE_VERIFY_FAILED": _CERTIFICATES,
    "KEY_VALUES_MISMATCH": _CERTIFICATES,
    "NO_CERTIFICATE_OR_CRL_FOUND": _CERTIFICATES,
    "WRONG_VERSION_NUMBER": "the server does not use TLS, so use redis://",
}
_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA")
# Redis gives all of these the generic code ERR, so only the text identifies them.
_ADVICE_BY_TEXT = {
    "ACL failure in script": _PERMISSIONS,
    "The user executing the script": _PERMISSIONS,
    "Invalid Database": _DATABASE,
    "DB index is out of range": _DATABASE,
    "SELECT is not allowed": _DATABASE,
    "unknown command": _VERSION,
    "Error compiling script": _VERSION,
}


def translate_error(error: Exception, url: URL, *, written: bool) -> Error:
    """Convert a client error. `written` is whether the command may have reached the server."""
    message = _SCRIPT_LOCATION.sub("", str(error)).rstrip(". ")
    # A reply's first word is its code. LAPSED, MISSING and FORMAT come from mqkit's scripts.
    code, _, detail = message.partition(" ")
    if code == "LAPSED":
        return SubscriptionLost(f"this consumer's lease at {url} expired; others have its messages")
    # UNBLOCKED also reports a failover or CLIENT UNBLOCK, and "no such key" has only ERR.
    was_deleted = code == "UNBLOCKED" and "no longer exists" in detail
    if code in ("MISSING", "NOGROUP") or was_deleted or message == "no such key":
        resource = url.redact(detail) if code == "MISSING" else "the stream or its group"
        return NotFound(f"{resource} does not exist at {url}; declare it or create it first")
    if isinstance(error, exceptions.OutOfMemoryError):
        return QueueFull(
            f"{url} is out of memory and stored nothing; let consumers catch up or raise maxmemory"
        )
    advice = (
        _ADVICE_BY_TYPE.get(type(error))
        or _ADVICE_BY_CODE.get(code)
        or _get_tls_advice(error)
        or next((advice for text, advice in _ADVICE_BY_TEXT.items() if text in message), None)
    )
    message = url.redact(message)
    if advice:
        return ConfigError(f"cannot use {url}: {message}; {advice}")
    rejected = isinstance(error, exceptions.ResponseError | exceptions.BusyLoadingError)
    return Unavailable(f"{url} is unavailable: {message}", maybe_sent=written and not rejected)


def _get_tls_advice(error: BaseException | None) -> str | None:
    """Return the advice for a permanent TLS failure among the causes of `error`."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__
    if not error:
        return None
    reason = getattr(error, "reason", None) or ""
    if type(error) is ssl.SSLError and not reason and error.errno != ssl.SSL_ERROR_SSL:
        return _CERTIFICATES  # Raised before the handshake, for an unusable file or option.
    if "_ALERT_" in reason and any(alert in reason for alert in _CERTIFICATE_ALERTS):
        return _CERTIFICATES
    return _ADVICE_BY_TLS_REASON.get(reason)
