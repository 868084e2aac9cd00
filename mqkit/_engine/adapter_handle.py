"""Loads and owns the adapter or store that a URL names."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from copy import copy
from functools import cache
from typing import Any, Self
lazy from importlib.metadata import entry_points

from mqkit._engine.runtime.fork import check_fork, reset_after_fork
from mqkit._engine.runtime.monkey_patching import find_threading_patcher
from mqkit.adapter import URL, Adapter, Store
from mqkit.clock import to_seconds
from mqkit.errors import ConfigError

DEFAULT_TIMEOUT = 10.0

adapter_modules: set[str] = set()
"""Of each loaded adapter, its package if that is dedicated to it, or else its module."""


class AdapterHandle:
    """Creates the adapter on first use, and again in a forked child."""

    group = "mqkit.adapters"

    def __init__(self, url: str, client_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(url, str):
            raise ConfigError(f"a URL must be a str, not {type(url).__name__}")
        self._client_options = dict(client_options or {})
        parsed = URL.parse(url, self._client_options)
        query = dict(parsed.query)
        self.timeout = _parse_timeout(query.pop("timeout", DEFAULT_TIMEOUT))
        self.url = dataclasses.replace(parsed, query=query)
        self._reset_process_state()
        reset_after_fork(self)

    def _reset_process_state(self) -> None:
        self._lock = threading.Lock()
        self._instance: Any = None

    @property
    def adapter(self) -> Adapter:
        check_fork()
        adapter: Adapter = self._instance or self._create_instance()
        return adapter

    @property
    def store(self) -> Store | None:
        return self.adapter.store()

    def wrap_adapter[W](self, wrapper: Callable[[Adapter], W]) -> W:
        """Replace the adapter with `wrapper(adapter)`, and return the replacement."""
        self._instance = wrapped = wrapper(self.adapter)
        return wrapped

    def create_copy(self) -> Self:
        """Return a handle to the same broker, with an adapter and connections of its own."""
        handle = copy(self)
        handle._reset_process_state()
        reset_after_fork(handle)
        return handle

    def close(self) -> None:
        check_fork()
        if self._instance:
            self._instance.close()

    def _create_instance(self) -> Any:
        with self._lock:
            if not self._instance:
                factory = _load_factory(self.group, self.url.scheme)
                if getattr(factory, "blocks_in_c", False) and (patcher := find_threading_patcher()):
                    raise ConfigError(
                        f"{patcher} has patched threading, and the client of {self.url.scheme}:// "
                        "blocks in C, which would freeze the process; use native threads (such as "
                        "gunicorn's gthread worker), mqkit.aio, or another broker"
                    )
                package = factory.__module__.partition(".")[0]
                adapter_modules.add(package if package.startswith("mqkit_") else factory.__module__)
                self._instance = factory(self.url, self.timeout, self._client_options)
        return self._instance


class StoreHandle(AdapterHandle):
    """The handle of a store that is not a broker."""

    group = "mqkit.stores"

    @property
    def store(self) -> Store:
        check_fork()
        store: Store = self._instance or self._create_instance()
        return store


def create_store_handle(url: str, client_options: Mapping[str, Any] | None = None) -> AdapterHandle:
    """Return a handle to the store at `url`: a dedicated store, or a broker that offers one."""
    handle: AdapterHandle = StoreHandle(url, client_options)
    if _get_base_scheme(handle.url.scheme) not in _get_entry_points(StoreHandle.group):
        handle = AdapterHandle(url, client_options)
    if handle.store is None:
        raise ConfigError(
            f"{handle.url.scheme}:// cannot be a store; use Redis, SQLite or PostgreSQL"
        )
    return handle


def _parse_timeout(value: str | float) -> float:
    try:
        return to_seconds(float(value), "the URL's timeout", positive=True)
    except ValueError:
        raise ConfigError("the URL's timeout must be a number of seconds") from None


def _get_base_scheme(scheme: str) -> str:
    return scheme.partition("+")[0]


@cache
def _get_entry_points(group: str) -> dict[str, Any]:
    return {point.name: point for point in entry_points(group=group)}


def _load_factory(group: str, scheme: str) -> Any:
    points_by_name = _get_entry_points(group)
    point = points_by_name.get(_get_base_scheme(scheme) if group == StoreHandle.group else scheme)
    if point is None:
        known = ", ".join(f"{name}://" for name in sorted(points_by_name))
        raise ConfigError(
            f"no adapter is installed for {scheme}://; the installed schemes are {known}"
        )
    try:
        return point.load()
    except ImportError as error:
        extra = point.module.removeprefix("mqkit")[1:].partition(".")[0]
        raise ConfigError(
            f"{scheme}:// needs the module {error.name!r}, which cannot be imported; "
            f'install mqkit with its extra: "python-mqkit[{extra}]"'
        ) from None
