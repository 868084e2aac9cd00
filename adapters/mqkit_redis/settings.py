"""Validation of the URL and `client_options`, and their conversion to connection arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import redis
from msgspec import Meta, Struct

from mqkit.adapter import URL, ConfigError
from mqkit_redis.entries import RESERVED_FIELDS

type Address = tuple[str, int]

# redis-py's other arguments control retries, timeouts or reply formats, which mqkit must set.
_CLIENT_OPTIONS = {
    "client_name",
    "credential_provider",
    "password",
    "socket_keepalive",
    "socket_keepalive_options",
    "socket_read_size",
    "username",
}
_TLS_CLIENT_OPTIONS = {
    "ssl_ca_data",
    "ssl_ca_path",
    "ssl_cert_reqs",
    "ssl_check_hostname",
    "ssl_ciphers",
    "ssl_min_version",
    "ssl_password",
}


class Options(Struct, frozen=True):
    """The URL's query options."""

    cluster: bool = False
    sentinel: str | None = None
    sentinel_username: str | None = None
    sentinel_password: str | None = None
    replicas: Annotated[int, Meta(ge=0)] = 0
    field: Annotated[str, Meta(min_length=1)] = "body"
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


class Settings:
    """Raises `ConfigError` for an invalid `url` or `client_options`. Does no network I/O."""

    def __init__(self, url: URL, client_options: Mapping[str, Any]) -> None:
        self.url = url
        self.options = options = url.options(Options)
        if options.cluster and options.sentinel:
            raise ConfigError("a Redis URL takes cluster=true or sentinel=NAME, not both")
        if not options.sentinel and (options.sentinel_username or options.sentinel_password):
            raise ConfigError(
                "a login for sentinels needs sentinel=NAME, the service that they monitor"
            )
        if options.field in RESERVED_FIELDS:
            raise ConfigError(f"field={options.field} names a field that mqkit reserves")
        port = 26379 if options.sentinel else 6379
        self.hosts = [(host, given or port) for host, given in url.hosts] or [("localhost", port)]

        for host, _ in self.hosts:
            _check_host(host)

        tls = url.scheme == "rediss"
        _check_client_options(client_options, tls)
        self._connection_type = redis.SSLConnection if tls else redis.Connection
        self._server = {
            "protocol": 2,
            "driver_info": None,
            "db": _parse_database(url.path, options),
            "username": url.username,
            "password": url.password,
            **_get_certificate_arguments(options, tls),
            **client_options,
        }
        self._sentinel = self._server | {
            "db": 0,
            "username": options.sentinel_username,
            "password": options.sentinel_password,
            "credential_provider": None,
        }
        try:
            self.create_connection(self.hosts[0])
            return
        except (redis.RedisError, TypeError, ValueError) as error:
            reason = url.redact(str(error))
        raise ConfigError(f"redis-py refuses the client_options: {reason}")

    def create_connection(self, address: Address, *, sentinel: bool = False) -> redis.Connection:
        """Return an unopened connection to `address`, with the sentinels' login if `sentinel`."""
        arguments: dict[str, Any] = self._sentinel if sentinel else self._server
        return self._connection_type(host=address[0], port=address[1], **arguments)


def _check_host(host: str) -> None:
    try:
        host.encode("idna")
    except UnicodeError:
        raise ConfigError(f"{host!r:.100} is not a host name; check the URL") from None


def _check_client_options(client_options: Mapping[str, Any], tls: bool) -> None:
    known = _CLIENT_OPTIONS | _TLS_CLIENT_OPTIONS
    for name in client_options:
        if name not in known:
            raise ConfigError(
                f"Redis takes no client option {name!r}; it takes {', '.join(sorted(known))}"
            )
        if name in _TLS_CLIENT_OPTIONS and not tls:
            raise ConfigError(f"the client option {name!r} needs TLS: use rediss://")


def _parse_database(path: str, options: Options) -> int:
    if path and not (path.isdecimal() and len(path) < 10):
        raise ConfigError("the path of a Redis URL is a database number, as in redis://host/0")
    number = int(path or 0)
    if number and options.cluster:
        raise ConfigError("a Redis cluster has only database 0; drop the URL's path")
    return number


def _get_certificate_arguments(options: Options, tls: bool) -> dict[str, str | None]:
    files = {
        "ca_file": options.ca_file,
        "cert_file": options.cert_file,
        "key_file": options.key_file,
    }
    for name, path in files.items():
        if path is not None and not tls:
            raise ConfigError(f"the option {name!r} needs TLS: use rediss://")
        if path is not None and not Path(path).is_file():
            raise ConfigError(f"the option {name!r} names {path!r}, which is not a file")
    if options.key_file and not options.cert_file:
        raise ConfigError("the option 'key_file' also needs 'cert_file'")
    arguments = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
    return dict(zip(arguments, files.values(), strict=True)) if tls else {}
