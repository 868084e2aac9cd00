"""Conversion of gRPC's errors to mqkit's. The adapter catches the subclasses defined here."""

from typing import Any

from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from mqkit.adapter import ConfigError, Error, LeaseLost, MessageTooLarge, NotFound, Unavailable
from mqkit_pubsub.api import SET_POLICY, Method

# gRPC reports all of these as UNAVAILABLE, so only the details distinguish them.
_NOT_SENT_DETAILS = (
    "failed to connect",
    "DNS resolution",
    "errors resolving",
    "metadata from plugin",
)
_CONFIG_ERROR_DETAILS = ("CERTIFICATE_VERIFY_FAILED", "Verification Check failed", "invalid_grant")


class PermissionDenied(ConfigError):
    """The caller lacks a permission."""


class AlreadyExists(ConfigError):
    """The resource to create exists."""


class Conflict(Unavailable):
    """An IAM policy changed after it was read."""


class PartialFailure(Error):
    """An exactly-once subscription refused some ack ids of a request, and accepted the others."""

    def __init__(self, operation_text: str, reasons: dict[str, str]) -> None:
        super().__init__(f"{operation_text} failed for some messages")
        self.by_ack_id: dict[str, Error] = {
            ack_id: (Unavailable if reason.startswith("TRANSIENT") else LeaseLost)(
                f"{operation_text} failed: {reason}"
            )
            for ack_id, reason in reasons.items()
        }


def get_refused_ack_ids(error: Any) -> dict[str, str]:
    """Return the reason for each ack id that the details of the gRPC `error` name."""
    status = dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b"")
    info = ErrorInfo()
    for detail in Status.FromString(status).details:
        if detail.Unpack(info) and info.reason == "EXACTLY_ONCE_ACKID_FAILURE":
            return dict(info.metadata)
    return {}


def convert_status(method: Method, operation_text: str, code: StatusCode, details: str) -> Error:
    """Convert the status of a failed call to `method`. `operation_text` starts the message."""
    text = f"{operation_text} failed: {code.name}: {details}"
    match code:
        case StatusCode.NOT_FOUND:
            return NotFound(
                f"{operation_text} failed: {details or 'not found'}; declare it, or check its name"
            )
        case StatusCode.PERMISSION_DENIED:
            return PermissionDenied(
                f"{text}; grant the permission, or use create=False if it all exists"
            )
        case StatusCode.ALREADY_EXISTS:
            return AlreadyExists(text)
        case StatusCode.ABORTED if method is SET_POLICY:
            return Conflict(text, maybe_sent=True)
        case StatusCode.RESOURCE_EXHAUSTED:
            return Unavailable(text)
        # These two have no status code or error reason of their own.
        case StatusCode.INVALID_ARGUMENT if "too large" in details or "exceeds" in details:
            return MessageTooLarge(text)
        case StatusCode.INVALID_ARGUMENT if "acknowledgement ids" in details:
            return LeaseLost(text)  # Only exactly-once subscriptions report this.
        case (
            StatusCode.INVALID_ARGUMENT
            | StatusCode.FAILED_PRECONDITION
            | StatusCode.UNAUTHENTICATED
            | StatusCode.UNIMPLEMENTED
        ):
            return ConfigError(text)
    if any(fragment in details for fragment in _CONFIG_ERROR_DETAILS):
        return ConfigError(f"{text}; check the endpoint, its certificate and the credentials")
    return Unavailable(
        text, maybe_sent=not any(fragment in details for fragment in _NOT_SENT_DETAILS)
    )
