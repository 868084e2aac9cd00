"""boto3 clients that make one attempt and raise only mqkit's errors."""

import math
from collections.abc import Mapping
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from msgspec import Struct

from mqkit.adapter import URL, ConfigError
from mqkit_sqs.errors import convert_exception
from mqkit_sqs.logs import debug_log_filter

_SESSION_OPTIONS = {
    "profile_name",
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
}
_CONFIG_OPTIONS = {
    "client_cert",
    "max_pool_connections",
    "proxies",
    "proxies_config",
    "use_dualstack_endpoint",
    "use_fips_endpoint",
    "user_agent_extra",
}
_OPTIONS = _SESSION_OPTIONS | _CONFIG_OPTIONS | {"verify"}


class Options(Struct):
    endpoint_url: str | None = None
    profile: str | None = None
    account: str | None = None


class AWS:
    """The clients of one account in one region, which are created on first use."""

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        options = url.options(Options)
        if len(url.hosts) > 1 or url.path or any(port for _, port in url.hosts):
            raise ConfigError("an SQS URL is sqs://REGION; give a server as ?endpoint_url=URL")
        if options.endpoint_url and urlsplit(options.endpoint_url).scheme not in ("http", "https"):
            raise ConfigError("endpoint_url must start with https:// or http://")
        if unknown := sorted(client_options.keys() - _OPTIONS):
            raise ConfigError(
                f"SQS takes no client option {unknown[0]!r}; it takes {', '.join(sorted(_OPTIONS))}"
            )
        self.poll_seconds = min(20, math.ceil(2 * timeout))
        """The length of a long poll. A dead connection shows only after it."""
        self._url = url
        self._timeout = timeout
        self._endpoint = options.endpoint_url
        self._account = options.account
        self._verify = client_options.get("verify")
        self._session_options = {
            "region_name": url.hosts[0][0] if url.hosts else None,
            "profile_name": options.profile,
            "aws_access_key_id": url.username,
            "aws_secret_access_key": url.password,
            **{k: v for k, v in client_options.items() if k in _SESSION_OPTIONS},
        }
        self._config = {
            "connect_timeout": timeout,
            "max_pool_connections": 128,
            "parameter_validation": False,
            # A retry after a lost response would store a duplicate without reporting it.
            "retries": {"mode": "standard", "total_max_attempts": 1},
            **{k: v for k, v in client_options.items() if k in _CONFIG_OPTIONS},
        }
        self._lock = Lock()  # A Session is not thread-safe, though its clients are.
        self._session: Any = None
        self._clients: dict[tuple[str, int], Any] = {}

    def send_request(self, service: str, operation: str, target: str, /, **params: Any) -> Any:
        """Call the boto3 method `operation` of `service` once. `target` is named in errors."""
        poll_seconds = self.poll_seconds if "WaitTimeSeconds" in params else 0
        try:
            with debug_log_filter:
                return getattr(self._get_client(service, poll_seconds), operation)(**params)
        except Exception as error:  # botocore also raises urllib3's and its parsers' errors.
            failure = convert_exception(f'{service.upper()} {operation} on "{target}"', error)
        failure.args = (self._url.redact(str(failure)),)
        raise failure

    def get_arn(self, service: str, name: str) -> str:
        """Return the ARN of the queue or topic `name` of `service` in this account."""
        if not self._account:
            self._account = self.send_request("sts", "get_caller_identity", "this account")[
                "Account"
            ]
        meta = self._get_metadata()
        return f"arn:{meta.partition}:{service}:{meta.region_name}:{self._account}:{name}"

    def get_region(self) -> str:
        return str(self._get_metadata().region_name)

    def is_emulated(self) -> bool:
        """Return whether the endpoint has no TLS, which AWS's endpoints always have."""
        return str(self._get_metadata().endpoint_url).startswith("http:")

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _get_metadata(self) -> Any:
        try:
            with debug_log_filter:
                return self._get_client("sqs", 0).meta
        except Exception as error:
            reason = self._url.redact(str(error))
        raise ConfigError(f"cannot create an SQS client: {reason}")

    def _get_client(self, service: str, poll_seconds: int) -> Any:
        if client := self._clients.get((service, poll_seconds)):
            return client
        with self._lock:
            if (service, poll_seconds) not in self._clients:
                self._session = self._session or boto3.Session(**self._session_options)
                self._clients[service, poll_seconds] = self._session.client(
                    service,
                    endpoint_url=self._endpoint,
                    verify=self._verify,
                    config=Config(read_timeout=self._timeout + poll_seconds, **self._config),
                )
            return self._clients[service, poll_seconds]
