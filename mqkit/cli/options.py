"""The options that select a broker, and a queue or topic."""

import dataclasses
import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from mqkit import Broker, Destination, Queue, Topic, admin, connect
from mqkit.cli.apps import find_similar_name, load_destinations
from mqkit.clock import parse_duration
from mqkit.config import ConnectOptions
from mqkit.errors import ConfigError, DefinitionMismatch, NotFound

Name = Annotated[str, Argument(metavar="NAME", help="A queue or topic.", show_default=False)]
Names = Annotated[
    list[str] | None, Argument(metavar="NAME", help="By default, all in the app or the config.")
]
AppPath = Annotated[
    str, Argument(metavar="MODULE:APP", help="The mqkit.App to import.", show_default=False)
]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


def create_option(*flags: str, help: str, panel: str | None = None, **settings: Any) -> Any:
    """Return a `typer.Option` whose help, in `panel`, shows no default."""
    return Option(*flags, help=help, rich_help_panel=panel, show_default=False, **settings)


def _broker_option(*flags: str, help: str, metavar: str) -> Any:
    return create_option(*flags, help=help, metavar=metavar, panel="Broker")


def _destination_option(*flags: str, help: str, **settings: Any) -> Any:
    panel = "Destination (as the code defines it)"
    return create_option(*flags, help=help, panel=panel, **settings)


@dataclass
class ConfigOptions:
    config: Annotated[
        Path | None, _broker_option(help="A TOML file, or MQKIT_CONFIG.", metavar="FILE")
    ] = None
    profile: Annotated[
        str | None, _broker_option(help="Its profile, or MQKIT_PROFILE.", metavar="NAME")
    ] = None
    namespace: Annotated[
        str | None, _broker_option(help="A prefix, or MQKIT_NAMESPACE.", metavar="NAME")
    ] = None

    def connect_to(self, url: str | None, **overrides: Any) -> Broker:
        """Return the broker at `url`, or the default one. `overrides` are `ConnectOptions`."""
        if not (url or self.config or os.getenv("MQKIT_URL") or os.getenv("MQKIT_CONFIG")):
            raise ConfigError(
                "no broker: pass --url (such as sqlite:///queue.db) or --config, or set MQKIT_URL"
            )
        options = {"config": self.config, "profile": self.profile, "namespace": self.namespace}
        return connect(url, **cast(ConnectOptions, options | overrides))


@dataclass
class BrokerOptions(ConfigOptions):
    url: Annotated[
        str | None, _broker_option("--url", "-u", help="The broker, or MQKIT_URL.", metavar="URL")
    ] = None

    def connect_broker(self, **overrides: Any) -> Broker:
        return self.connect_to(self.url, **overrides)

    def export_environment(self) -> None:
        """Make a bare `mqkit.connect()`, here or in a child process, reach the same broker."""
        for name, value in vars(self).items():
            if value:
                os.environ[f"MQKIT_{name.upper()}"] = str(value)


@dataclass
class DestinationOptions:
    """A destination's definition, which a broker does not record in full."""

    app: Annotated[
        str | None,
        _destination_option(
            help="Take the definition from this app.", metavar="MODULE:APP", envvar="MQKIT_APP"
        ),
    ] = None
    topic: Annotated[bool, _destination_option("--topic", help="It is a topic.")] = False
    group: Annotated[
        list[str] | None,
        _destination_option("--group", "-g", help="A topic's group. May be repeated."),
    ] = None
    ordered: Annotated[bool, _destination_option("--ordered", help="It has ordered=True.")] = False
    partitions: Annotated[int | None, _destination_option(help="If not the default of 8.")] = None
    priorities: Annotated[int | None, _destination_option(help="Its number of priorities.")] = None
    bare: Annotated[bool, _destination_option("--bare", help="It has envelope=False.")] = False

    def __post_init__(self) -> None:
        self.group = self.group and [*dict.fromkeys(self.group)]
        self._undefined_names: dict[str, str | None] = {}
        """Each resolved name that the app does not define, with a similar known name."""

    @cached_property
    def app_destinations(self) -> dict[str, Destination[Any]]:
        return load_destinations(self.app) if self.app else {}

    def resolve_destination(self, name: str, broker: Broker) -> Destination[Any]:
        """Return the definition of `name` from the flags, the app and the config, or a queue."""
        settings = admin.get_settings(broker)
        destination = self.app_destinations.get(name)
        if destination is None:
            known_names = {*self.app_destinations, *settings.destination_names}
            similar_name = None if name in known_names else find_similar_name(name, known_names)
            self._undefined_names[name] = similar_name
            is_topic = self.topic or self.group or settings.has_groups(name)
            destination = Topic(name) if is_topic else Queue(name)
        elif isinstance(destination, Queue) and (self.topic or self.group):
            raise ConfigError(f"{self.app} defines {destination}, which has no groups")
        overrides: dict[str, Any] = {
            "ordered": self.ordered or None,
            "partitions": self.partitions,
            "priorities": self.priorities,
            "envelope": False if self.bare else None,
        }
        if isinstance(destination, Topic):
            listed = {group.name for group in destination.listed_groups}
            added = [group for group in self.group or () if group not in listed]
            overrides["groups"] = [*destination.groups, *added]
        changes = {field: value for field, value in overrides.items() if value is not None}
        return dataclasses.replace(destination, **changes)

    def resolve_destinations(
        self, names: list[str] | None, broker: Broker
    ) -> list[Destination[Any]]:
        """Resolve `names`, or by default every destination of the app, or else of the config."""
        names = names or [*(self.app_destinations or admin.get_settings(broker).destination_names)]
        if not names:
            raise ConfigError("name a queue or topic, or give --app or a config that has some")
        return [self.resolve_destination(name, broker) for name in dict.fromkeys(names)]

    def select_groups(
        self, destination: Destination[Any], broker: Broker, *, strict: bool = False
    ) -> list[str | None]:
        """Return the `--group` names, or else all groups, after `admin.check_definition`."""
        groups: list[str | None] = [*(self.group or admin.list_groups(broker, destination))]
        for group in groups:
            admin.check_definition(broker, destination, group, strict=strict)
        return groups

    def add_hints(self, error: BaseException) -> None:
        """Add the remedy to an `error` that a mistyped name or a missing flag may have caused."""
        if not self._undefined_names or not isinstance(error, DefinitionMismatch | NotFound):
            return
        for name, similar_name in self._undefined_names.items():
            if similar_name:
                error.add_note(f'Did you mean "{similar_name}" instead of "{name}"?')
        error.add_note(
            "Unless it is a plain queue, give the --app that defines it, or describe it with "
            "--topic, --group, --ordered, --partitions or --priorities."
        )


def require_shared_broker(broker: Broker, destination: Destination[Any] | None = None) -> None:
    """Refuse an in-memory broker: `destination`'s, or by default the main one."""
    if not broker.limits(destination or "any").shared:
        url = admin.get_broker_url(broker, destination) if destination else broker.url
        raise ConfigError(
            f"{url} exists only in this process, so everything written to it would be lost"
        )


def parse_time(text: str, flag: str) -> datetime:
    """Parse an age such as "2h", or an ISO 8601 time, which is local unless it has a zone.

    A bare number is refused, because it could be a duration, a year or a date.
    """
    try:
        if text[-1] in "smhd":
            return datetime.now(UTC) - timedelta(seconds=parse_duration(text, flag))
        return datetime.fromisoformat(text).astimezone(UTC)
    except ValueError, OverflowError:
        raise ConfigError(
            f"{flag} takes an age such as 90m, 2h or 7d, or a time such as 2025-01-31T09:00"
        ) from None
