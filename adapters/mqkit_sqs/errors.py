"""Conversion of botocore's errors to mqkit's."""

import ssl

from botocore import exceptions as boto
from urllib3.util.ssl_match_hostname import CertificateError

from mqkit.adapter import ConfigError, Error, MessageTooLarge, NotFound, Unavailable

_NOT_FOUND_CODES = ("NonExistentQueue", "QueueDoesNotExist", "NotFound")
_TRANSIENT_CODES = (
    "Throttl",
    "OverLimit",
    "QueueDeletedRecently",
    "ConcurrentAccess",
    "RequestTimeout",
)


def convert_exception(operation_text: str, error: Exception) -> Error:
    """Convert an exception of botocore. `operation_text` starts the message."""
    if isinstance(error, boto.ClientError):
        detail = error.response.get("Error", {})
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return convert_error_code(
            operation_text, detail.get("Code") or "", detail.get("Message") or "", status < 500
        )
    text = f"{operation_text} failed: {error}"
    if isinstance(error, boto.SSLError):
        if _is_certificate_error(error.kwargs.get("error")):
            return ConfigError(f'{text}; for a private CA, set client_options={{"verify": PATH}}')
        return Unavailable(text, maybe_sent=True)
    if isinstance(error, boto.ConnectionError | boto.CredentialRetrievalError):
        return Unavailable(text)
    if isinstance(error, boto.HTTPClientError | boto.IncompleteReadError):
        return Unavailable(text, maybe_sent=True)
    if isinstance(error, boto.BotoCoreError | ValueError):
        return ConfigError(f"{text}; check the region, the endpoint and the AWS credentials")
    return Unavailable(text, maybe_sent=True)


def convert_error_code(operation_text: str, code: str, message: str, sender_fault: bool) -> Error:
    """Convert the error `code` of a request, or of one entry of a batch.

    `operation_text` starts the message. `sender_fault` is False for a server error.
    """
    # After its first line, a signature error quotes the request with its session token.
    message = message.partition("\n")[0]
    text = f"{operation_text} failed: {code}: {message}"
    if code.removeprefix("AWS.SimpleQueueService.") in _NOT_FOUND_CODES:
        return NotFound(f"{operation_text} failed: it does not exist or is hidden from this login")
    if code == "429" or any(word in code for word in _TRANSIENT_CODES):
        return Unavailable(text)
    if not sender_fault:
        return Unavailable(text, maybe_sent=True)
    # One oversized message has no code of its own: it is an invalid parameter.
    is_too_long = "must be shorter" in message or "too long" in message
    if "TooLong" in code or ("InvalidParameter" in code and is_too_long):
        return MessageTooLarge(f"{text}; raise its MaximumMessageSize")
    return ConfigError(text)


def _is_certificate_error(error: object) -> bool:
    """Return whether the server's certificate, or the client's, was refused."""
    if isinstance(error, ssl.SSLCertVerificationError | CertificateError):
        return True
    if isinstance(error, ssl.SSLError):
        return "CERTIFICATE" in (getattr(error, "reason", None) or "")  # OpenSSL's error code.
    # urllib3 wraps the cause as an argument.
    return isinstance(error, Exception) and any(map(_is_certificate_error, error.args))
