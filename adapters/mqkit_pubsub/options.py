"""Validation of a Pub/Sub URL and its client options."""

import os
from collections.abc import Mapping
from typing import Any

from google.auth.credentials import Credentials
from grpc import ChannelCredentials
from msgspec import Struct

from mqkit.adapter import URL, ConfigError

_CLIENT_OPTIONS: dict[str, type] = {
    "credentials": Credentials,
    "quota_project_id": str,
    "ssl_credentials": ChannelCredentials,
}


class Options(Struct):
    emulator: str | None = None
    endpoint: str | None = None
    project_number: int | None = None
    grant: bool = True


def read_options(url: URL, client_options: Mapping[str, Any]) -> Options:
    options = url.options(Options)
    if len(url.hosts) != 1 or url.hosts[0][1] or url.path or url.username or url.password:
        raise ConfigError(
            "a Pub/Sub URL is pubsub://PROJECT, with no login; give a server as "
            "?endpoint=HOST:PORT or ?emulator=HOST:PORT"
        )
    if unknown := sorted(client_options.keys() - _CLIENT_OPTIONS.keys()):
        raise ConfigError(
            f"Pub/Sub takes no client option {unknown[0]!r}; it takes {', '.join(_CLIENT_OPTIONS)}"
        )
    for name, value in client_options.items():
        if not isinstance(value, kind := _CLIENT_OPTIONS[name]):
            raise ConfigError(f"client option {name!r} must be a {kind.__module__}.{kind.__name__}")
    if "" in (options.emulator, options.endpoint):
        raise ConfigError("emulator and endpoint are HOST:PORT, and cannot be empty")
    if options.emulator and options.endpoint:
        raise ConfigError("the URL gives both emulator and endpoint; keep one of them")
    if not options.emulator and not options.endpoint:
        options.emulator = os.environ.get("PUBSUB_EMULATOR_HOST")
    return options
