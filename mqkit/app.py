"""Collects a worker's handlers, for `mqkit run module:app`."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, Self
lazy import asyncio

from msgspec import Struct, field

from mqkit._typing import with_options_of
from mqkit.broker import Broker, connect
from mqkit.clock import Duration
from mqkit.consumer import Consumer, run_until_stopped, stop_all
from mqkit.destinations import Destination, Topic, as_destination, as_group
from mqkit.errors import ConfigError
from mqkit.options import ConsumerOptions, Handler
lazy from mqkit._engine.consume.routing import create_router, map_handlers
lazy from mqkit._engine.consume.runner import ConsumerRunner


class Binding(Struct):
    """The handlers of one queue or group. They share a consumer, and so its options."""

    declared: Destination[Any]
    options: dict[str, Any] = field(default_factory=dict)
    handlers: list[Handler] = field(default_factory=list)

    @property
    def group(self) -> str | None:
        group = self.options.get("group")
        return None if group is None else as_group(group).name

    @property
    def destination(self) -> Destination[Any]:
        """`declared`. If that is untyped, a copy with the payload types of the handlers."""
        by_type = map_handlers(self.declared, self.handlers)
        types = [member for member in by_type if member is not object]
        if self.declared.payload_type is not None or not types:
            return self.declared
        if object in by_type:
            raise ConfigError(f"{self.declared} needs a payload_type, to distinguish its handlers")
        return dataclasses.replace(self.declared, payload_type=reduce(operator.or_, types))

    @property
    def handler(self) -> Handler:
        """Calls the handler whose annotation matches the payload."""
        has_middleware = bool(self.options.get("middleware"))
        return create_router(self.declared, self.handlers, has_middleware=has_middleware)


class App:
    """Handlers by destination and group. Each group gets one consumer."""

    def __init__(self) -> None:
        self._bindings: list[Binding] = []

    @property
    def bindings(self) -> list[Binding]:
        """One for each queue or group. Raises `ConfigError` if the app has no handlers."""
        if not self._bindings:
            raise ConfigError("the app has no handlers; add one with @app.handler(destination)")
        return self._bindings

    @with_options_of(ConsumerOptions)
    def handler[H: Handler](
        self, destination: Destination[Any] | str, /, **options: Any
    ) -> Callable[[H], H]:
        """Return a decorator that registers a handler of `destination`.

        The handler gets the payload types in its `Message[...]` annotation, or all if it has
        none. `options` are those of `Broker.consumer`.
        """
        ConsumerOptions.from_mapping(options)
        binding = Binding(as_destination(destination), options)

        def register_handler(handler: H) -> H:
            self._add_binding(binding).handlers.append(handler)
            return handler

        return register_handler

    @property
    def destinations(self) -> list[Destination[Any]]:
        """What the app consumes. Each topic lists the app's groups as well as its own."""
        by_name: dict[str, Destination[Any]] = {}
        for binding in self.bindings:
            known = by_name.setdefault(binding.declared.name, binding.declared)
            if isinstance(known, Topic) and binding.group:
                groups = {binding.group: binding.options["group"]}
                groups |= {group.name: group for group in known.listed_groups}
                by_name[known.name] = dataclasses.replace(known, groups=list(groups.values()))
        return list(by_name.values())

    def start(self, broker: Broker) -> Workers:
        """Handle messages from `broker` in the background, until the returned `Workers` stop."""
        workers = Workers(self, broker)
        try:
            workers._start_and_wait()
        except BaseException:
            workers.stop(0)
            raise
        return workers

    def run(self, broker: Broker | None = None, *, grace: Duration | None = None) -> None:
        """Handle messages from `broker` (default: `connect()`) until SIGTERM or Ctrl-C.

        Running handlers then get `grace` seconds to finish (default 30).
        """
        if broker is None:
            with connect() as broker:
                self.run(broker, grace=grace)
        else:
            Workers(self, broker).run(grace=grace)

    def _add_binding(self, new: Binding) -> Binding:
        for binding in self._bindings:
            if (binding.declared.name, binding.group) == (new.declared.name, new.group):
                if binding.declared != new.declared:
                    raise ConfigError(f"{new.declared} is defined in two ways; share one object")
                _merge_options(binding.options, new.options, new.declared)
                return binding
        self._bindings.append(new)
        return new


class Workers:
    """An app's consumers on one broker."""

    def __init__(self, app: App, broker: Broker) -> None:
        self._handlers = [binding.handler for binding in app.bindings]
        self.consumers: list[Consumer[Any]] = [
            broker.consumer(binding.destination, **binding.options) for binding in app.bindings
        ]

    def run(self, *, grace: Duration | None = None) -> None:
        """Block until SIGTERM or Ctrl-C, then give handlers `grace` seconds (default 30)."""
        run_until_stopped(self.consumers, self._start_and_wait, grace)

    def stop(self, grace: Duration | None = None) -> None:
        """Stop all the consumers. Running handlers get `grace` seconds (default 30)."""
        stop_all(self.consumers, grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _start_runners(self, loop: asyncio.AbstractEventLoop | None = None) -> list[ConsumerRunner]:
        return [
            consumer._runner or consumer._start_handler(handler, None, loop)
            for consumer, handler in zip(self.consumers, self._handlers, strict=True)
        ]

    def _start_and_wait(self) -> None:
        for runner in self._start_runners():
            runner.wait_until_started()


def _merge_options(options: dict[str, Any], added: Mapping[str, Any], destination: object) -> None:
    for name, value in added.items():
        if name != "group" and options.setdefault(name, value) != value:
            raise ConfigError(f"handlers of {destination} share a consumer, but differ in {name}")
