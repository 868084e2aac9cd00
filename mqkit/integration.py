"""The parts of the engine that integrations, such as `mqkit.sql`, need besides the user API."""

from typing import Protocol

from mqkit._engine.adapter_handle import AdapterHandle
from mqkit._engine.observers import Observers
from mqkit._engine.runtime.signals import handle_sigterm
from mqkit._engine.runtime.threads import AutoResetEvent, start_thread
from mqkit._option_checks import check_count
from mqkit._wire.names import format_channel_name, join
from mqkit.broker import Broker
from mqkit.url import URL

__all__ = [
    "AsyncBroker",
    "AutoResetEvent",
    "Observers",
    "check_count",
    "get_scope_name",
    "get_sync_broker",
    "handle_sigterm",
    "parse_url",
    "start_thread",
]


class AsyncBroker(Protocol):
    """Annotates an `mqkit.aio.Broker` without importing the async API."""

    def redact(self, text: str) -> str: ...

    async def close(self) -> None: ...


def get_scope_name(namespace: str | None, destination: str, group: str | None) -> str:
    """Return the stored name that separates one queue's or group's records from all others."""
    return join(format_channel_name(namespace, destination), group or "")


def get_sync_broker(broker: object) -> Broker | None:
    """Return the `mqkit.Broker` that `broker` is or, if it is async, wraps. Otherwise None."""
    inner = getattr(broker, "_inner", broker)
    return inner if isinstance(inner, Broker) else None


def parse_url(text: str) -> tuple[URL, float]:
    """Return the URL without its `timeout` option, and that timeout in seconds (default 10)."""
    handle = AdapterHandle(text)
    return handle.url, handle.timeout
