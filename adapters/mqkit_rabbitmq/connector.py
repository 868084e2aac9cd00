"""Validates the URL's options and opens connections."""

import math
import ssl
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pika
from msgspec import Meta, Struct
from pika.credentials import ExternalCredentials, PlainCredentials

from mqkit.adapter import URL, ConfigError, Unavailable
from mqkit_rabbitmq.connection import Connection

_CLIENT_OPTIONS = {"client_properties", "credentials", "locale", "ssl_options", "tcp_options"}
_MAX_MESSAGE_BYTES = 512 << 20


class Options(Struct, frozen=True):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password: str | None = None
    server_name: str | None = None
    auth: Literal["plain", "external"] = "plain"
    max_message_size: Annotated[int, Meta(ge=1 << 14, le=_MAX_MESSAGE_BYTES)] = 16 << 20
    ack_timeout: Annotated[int, Meta(ge=60)] = 30 * 60


class Connector:
    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        self.url = url
        self.timeout = timeout
        self.options = url.options(Options)
        self._client_options = dict(client_options)
        self._first_host = 0
        self._check_options()

    def open_connection(
        self,
        timeout: float,
        idle_timeout: float | None = None,
        connection_type: type[Connection] = Connection,
    ) -> Connection:
        """Connect to the first host that responds.

        Args:
            timeout: The limit for all hosts together, in seconds.
            idle_timeout: Seconds without a heartbeat after which either side closes the connection.
                The default is the adapter's timeout.
            connection_type: The class to instantiate.
        """
        hosts = self.url.hosts
        heartbeat = min(math.ceil((idle_timeout or self.timeout) / 2), 0xFFFF)
        deadline = time.monotonic() + timeout
        for untried in range(len(hosts), 0, -1):
            index = self._first_host
            connection = connection_type(
                self.url, self._create_parameters(*hosts[index], heartbeat), self.timeout
            )
            try:
                connection.start_connection((deadline - time.monotonic()) / untried)
            except Unavailable as error:
                failure = error
                self._first_host = (index + 1) % len(hosts)
            else:
                return connection
        raise failure

    @property
    def username(self) -> str | None:
        """The login name, or None if a certificate or a custom mechanism determines it."""
        if credentials := self._client_options.get("credentials"):
            return getattr(credentials, "username", None)
        return None if self.options.auth == "external" else self.url.username or "guest"

    def _check_options(self) -> None:
        options = self.options
        if not self.url.hosts:
            raise ConfigError("the URL names no host; write it as amqp://user:password@host/vhost")
        if unknown := sorted(self._client_options.keys() - _CLIENT_OPTIONS):
            raise ConfigError(
                f"client option {unknown[0]!r} is unknown or is mqkit's to set; "
                f"RabbitMQ takes {', '.join(sorted(_CLIENT_OPTIONS))}"
            )
        for name, value in self._client_options.items():
            try:
                pika.ConnectionParameters(**{name: value})
            except TypeError, ValueError:
                # pika's message quotes the value, which may be a secret.
                raise ConfigError(f"client option {name!r} is not what pika expects") from None
        if self.url.scheme != "amqps" and (
            options.ca_file or options.cert_file or options.server_name or options.auth != "plain"
        ):
            raise ConfigError("the URL has TLS options but amqp:// is unencrypted; use amqps://")
        if (options.key_file or options.key_password) and not options.cert_file:
            raise ConfigError("the URL gives a private key but no certificate; add cert_file")

    def _create_parameters(
        self, host: str, port: int | None, heartbeat: int
    ) -> pika.ConnectionParameters:
        url = self.url
        settings: dict[str, Any] = {
            "credentials": ExternalCredentials()
            if self.options.auth == "external"
            else PlainCredentials(url.username or "guest", url.password or "guest"),
            "client_properties": {"connection_name": "mqkit"},
        }
        if url.scheme == "amqps":
            settings["ssl_options"] = pika.SSLOptions(
                self._create_tls_context(), self.options.server_name or host
            )
        if port:
            settings["port"] = port
        return pika.ConnectionParameters(
            host=host,
            virtual_host=url.path or "/",
            heartbeat=heartbeat,
            socket_timeout=self.timeout,
            stack_timeout=self.timeout,
            max_inbound_message_body_size=_MAX_MESSAGE_BYTES,
            **settings | self._client_options,
        )

    def _create_tls_context(self) -> ssl.SSLContext:
        # Read for each connection, so that a renewed certificate takes effect.
        options = self.options
        try:
            context = ssl.create_default_context(cafile=options.ca_file)
            if options.cert_file:
                # With password=None, OpenSSL would prompt on the terminal.
                password = options.key_password or ""
                context.load_cert_chain(options.cert_file, options.key_file, password)
        except OSError as error:
            reason = str(error)
        else:
            return context
        raise ConfigError(f"cannot load ca_file, cert_file or key_file of {self.url}: {reason}")
