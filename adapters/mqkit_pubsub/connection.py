"""One gRPC channel, whose calls make one attempt and raise only mqkit's errors."""

from collections.abc import Mapping, Sequence
from threading import Lock
from time import monotonic
from typing import Any
from urllib.parse import quote

import google.auth
import google.auth.credentials
import grpc
from google.auth.exceptions import GoogleAuthError
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport

from mqkit.adapter import URL, ConfigError, Error, Failures, Unavailable
from mqkit_pubsub.api import Method
from mqkit_pubsub.errors import PartialFailure, convert_status, get_refused_ack_ids
from mqkit_pubsub.options import read_options

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 4 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Without a retry policy, gRPC repeats only a call that the server never started, which happens
    # whenever Google retires a connection.
    ("grpc.service_config_disable_resolution", 1),
    # NAT gateways silently drop a connection that is idle for four minutes or more.
    ("grpc.client_idle_timeout_ms", 100_000),
    # Otherwise a new channel would share the socket of a dead one, or of the parent process.
    ("grpc.use_local_subchannel_pool", 1),
]
_RETIREMENT_SECONDS = 120
# gRPC raises ValueError on a closed channel.
_CALL_ERRORS = (grpc.RpcError, grpc.FutureCancelledError, ValueError)


class Connection:
    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        self.options = read_options(url, client_options)
        self.project = url.hosts[0][0]
        self.timeout = timeout
        self._url = url
        self._client_options = dict(client_options)
        self._lock = Lock()
        self._channel: Any = None
        self._retired: list[tuple[float, Any]] = []
        self._closed = False

    def call_method(self, method: Method, /, **fields: Any) -> Any:
        """Call `method` with a request built from `fields`, and the default timeout."""
        return self.send_request(method, method.request(**fields), self.timeout)

    def send_request(
        self, method: Method, request: Any, timeout: float, *, is_long_poll: bool = False
    ) -> Any:
        """Send `request` and return the response, within `timeout` seconds.

        With `is_long_poll`, a timeout returns None instead of raising `Unavailable`.
        """
        channel = self._get_channel()
        try:
            return _create_stub(channel, method)(
                request, timeout, _get_routing_header(method, request)
            )
        except _CALL_ERRORS as error:
            if is_long_poll and _is_timeout(error):
                return None
            failure = self._handle_failure(channel, method, request, error)
        raise failure

    def send_requests(self, method: Method, requests: Sequence[Any], timeout: float) -> Failures:
        """Send `requests` concurrently within `timeout` seconds, and return the errors by index."""
        if not requests:
            return {}
        try:
            channel = self._get_channel()
        except Error as error:
            return dict.fromkeys(range(len(requests)), error)
        stub, deadline = _create_stub(channel, method), monotonic() + timeout
        failures: Failures = {}
        futures = {}
        for index, request in enumerate(requests):
            try:
                if len(requests) == 1:  # A future would cost a thread.
                    stub(request, timeout, _get_routing_header(method, request))
                else:
                    remaining = deadline - monotonic()
                    futures[index] = stub.future(
                        request, remaining, _get_routing_header(method, request)
                    )
            except _CALL_ERRORS as error:
                failures[index] = self._handle_failure(channel, method, request, error)
        for index, future in futures.items():
            try:
                future.result()
            except _CALL_ERRORS as error:
                failures[index] = self._handle_failure(channel, method, requests[index], error)
        return failures

    def get_credentials(self) -> Any:
        if not self._client_options.get("credentials"):
            try:
                credentials, _ = google.auth.default(scopes=_SCOPES)
            except GoogleAuthError as error:
                credentials, reason = None, self._url.redact(str(error))
            if not credentials:
                raise ConfigError(f"Pub/Sub needs Application Default Credentials: {reason}")
            self._client_options["credentials"] = credentials
        return google.auth.credentials.with_scopes_if_required(  # type: ignore[no-untyped-call]
            self._client_options["credentials"], _SCOPES
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            channels = [self._channel, *(channel for _, channel in self._retired)]
            self._channel, self._retired = None, []
        for channel in filter(None, channels):
            channel.close()

    def _get_channel(self) -> Any:
        if channel := self._channel:
            return channel
        with self._lock:
            if self._closed:
                raise Unavailable("the connection to Pub/Sub was closed")
            if not self._channel and self.options.emulator:
                self._channel = grpc.insecure_channel(self.options.emulator, _CHANNEL_OPTIONS)
            elif not self._channel:
                self._channel = PublisherGrpcTransport.create_channel(
                    self.options.endpoint or "pubsub.googleapis.com:443",
                    **{**self._client_options, "credentials": self.get_credentials()},
                    options=_CHANNEL_OPTIONS,
                )
            return self._channel

    def _retire_channel(self, channel: Any) -> None:
        """Replace a channel that may be dead, and close it once its requests have timed out."""
        with self._lock:
            if channel is self._channel:
                now = monotonic()
                self._channel = None
                self._retired.append((now + _RETIREMENT_SECONDS + self.timeout, channel))
                while self._retired[0][0] < now:
                    self._retired.pop(0)[1].close()

    def _handle_failure(self, channel: Any, method: Method, request: Any, error: Any) -> Error:
        operation_text = (
            f'Pub/Sub {method.path.rpartition("/")[2]} on "{getattr(request, method.subject)}"'
        )
        if not isinstance(error, grpc.RpcError):
            return Unavailable(f"{operation_text} was cancelled by close()", maybe_sent=True)
        if _is_timeout(error):
            self._retire_channel(channel)
        if reasons := get_refused_ack_ids(error):
            return PartialFailure(operation_text, reasons)
        return convert_status(
            method, operation_text, error.code(), self._url.redact(error.details() or "")
        )


def _is_timeout(error: Any) -> bool:
    return isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.DEADLINE_EXCEEDED


def _create_stub(channel: Any, method: Method) -> Any:
    return channel.unary_unary(
        method.path, method.request.SerializeToString, method.response.FromString
    )


def _get_routing_header(method: Method, request: Any) -> tuple[tuple[str, str]]:
    """Return the header by which Google's front end routes `request`."""
    subject = quote(getattr(request, method.subject))
    return (("x-goog-request-params", f"{method.subject}={subject}"),)
