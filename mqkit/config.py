"""Settings from arguments, environment variables and a TOML file, in that order of precedence."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import cache
from types import NoneType
from typing import Any, TypedDict
lazy import tomllib

from mqkit._option_checks import check_known
from mqkit._wire.names import check_name
from mqkit.destinations import Destination, Group, Queue, Topic
from mqkit.errors import ConfigError
from mqkit.observer import Observer
from mqkit.options import ConsumerOptions
from mqkit.store import Store
from mqkit.url import URL
lazy from mqkit._option_schema import (
    NamedTables,
    Schema,
    check_keys,
    check_not_empty,
    convert_table,
    convert_value,
    derive_schema,
    expand_variables,
    is_scalar,
    prefix_errors,
)

_MAX_FILE_BYTES = 1 << 20

type _Table = dict[str, Any]


class ConnectOptions(TypedDict, total=False):
    """The options of `connect`. None means that the option is not given."""

    config: str | os.PathLike[str] | None
    """The path of a TOML file. Defaults to `MQKIT_CONFIG`."""
    profile: str | None
    """One of the file's `[profiles.*]`. Defaults to `MQKIT_PROFILE`."""
    namespace: str | None
    """A prefix for every resource name and store key. Defaults to `MQKIT_NAMESPACE`."""
    store: str | Store | None
    """Stores dedupe records and results. Defaults to `MQKIT_STORE`, or else to a memory, SQLite
    or Redis broker itself."""
    blobs: str | os.PathLike[str] | None
    """A directory or fsspec URL for payloads over the size limit. Defaults to `MQKIT_BLOBS`."""
    create: bool | None
    """Whether to create missing resources. Defaults to `MQKIT_CREATE`, or else to True."""
    client_options: Mapping[str, Any] | None
    """Passed to the broker's client library."""
    store_options: Mapping[str, Any] | None
    """Passed to the client library of a `store` that is given as a URL."""
    observers: Sequence[Observer]
    """Notified of sends, handler calls and settlements. Empty by default."""


class Settings:
    """The validated options of one `connect` call."""

    def __init__(
        self, url: str | None, options: ConnectOptions, environ: Mapping[str, str] = os.environ
    ) -> None:
        """Merge `url` and `options` with the `MQKIT_*` variables in `environ` and the file."""
        check_known(options, ConnectOptions.__annotations__, "connect")
        values: _Table = {"url": url, **options}
        values = {name: value for name, value in values.items() if value is not None}
        for name, value in values.items():
            check_not_empty(value, name)
        for name, annotation in {"url": str, **derive_schema(ConnectOptions)}.items():
            variable = f"MQKIT_{name.upper()}"
            if name not in values and environ.get(variable) and is_scalar(annotation):
                values[name] = convert_value(environ[variable], annotation, variable)
        path = _get_option(values, "config", str, os.PathLike)
        profile = _get_option(values, "profile", str)
        if path is not None:
            values = _load_file(os.fspath(path), profile) | values
        elif profile:
            raise ConfigError(f'profile "{profile}" needs a file; pass config= or set MQKIT_CONFIG')
        if "url" not in values:
            raise ConfigError(
                'no broker URL: pass one, such as "redis://localhost" or "memory://", '
                "or set MQKIT_URL, or name a config file that has url"
            )
        self.url: str = values["url"]
        self.namespace: str | None = values.get("namespace")
        self.store: str | Store | None = _get_option(values, "store", str, Store)
        self.blobs: str | os.PathLike[str] | None = _get_option(values, "blobs", str, os.PathLike)
        self.create: bool = _get_option(values, "create", bool) is not False
        self.client_options: Mapping[str, Any] | None = _get_option(
            values, "client_options", Mapping
        )
        self.store_options: Mapping[str, Any] | None = _get_option(values, "store_options", Mapping)
        self.observers: Sequence[Observer] = _get_option(values, "observers", Sequence) or ()
        self._destinations: Mapping[str, _Table] = values.get("destinations", {})
        if self.namespace is not None:
            check_name(self.namespace, "namespace")
        for observer in self.observers:
            if not isinstance(observer, Observer):
                raise ConfigError(f"observers must be mqkit.Observer instances, not {observer!r}")

    @property
    def destination_names(self) -> list[str]:
        """The destinations that the config file lists, in file order."""
        return list(self._destinations)

    def has_groups(self, name: str) -> bool:
        """Return whether the config file lists any group for destination `name`."""
        return bool(self.get_group_names(name))

    def get_group_names(self, name: str) -> list[str]:
        """Return the groups that the config file lists for destination `name`, in file order."""
        return list(self._destinations.get(name, {}).get("groups", ()))

    def get_url(self, destination: Destination[Any]) -> str:
        """Return the URL of the broker that hosts `destination`."""
        url: str = self._destinations.get(destination.name, {}).get("url", self.url)
        return url

    def configure_destination[T](self, destination: Destination[T]) -> Destination[T]:
        """Return `destination` with the file's groups, and its addresses where code gives none."""
        table = self._destinations.get(destination.name)
        if table is None:
            return destination
        group_tables = table.get("groups", {})
        invalid_key = "groups" if isinstance(destination, Queue) else "dead_letter"
        if table.get(invalid_key):
            raise ConfigError(
                f"the config gives {invalid_key} for {destination}, which cannot have it"
            )
        changes = _get_unset_fields(destination, table, ("address", "dead_letter"))
        if isinstance(destination, Topic):
            groups = {name: Group(name) for name in group_tables}
            groups.update((group.name, group) for group in destination.listed_groups)
            changes["groups"] = [
                _configure_group(group, group_tables.get(name, {}))
                for name, group in groups.items()
            ]
        return dataclasses.replace(destination, **changes)

    def build_consumer_options(self, name: str, given: Mapping[str, Any]) -> ConsumerOptions:
        """Return the file's consumer options for destination `name`, overridden by `given`."""
        table, group = self._destinations.get(name, {}), given.get("group")
        group_name = group.name if isinstance(group, Group) else group
        group_table = table["groups"].get(group_name, {}) if "groups" in table else {}
        return ConsumerOptions.from_mapping(
            _select_consumer_options(table | group_table) | dict(given)
        )


def _get_option(values: _Table, name: str, *types: type) -> Any:
    value = values.get(name)
    if not isinstance(value, (*types, NoneType)):
        expected = " or ".join(kind.__name__ for kind in types)
        raise ConfigError(f"{name} must be of type {expected}, not {type(value).__name__}")
    return value


def _get_unset_fields(target: object, table: _Table, names: Schema | Sequence[str]) -> _Table:
    """Return the values in `table` for those of `names` that are None in `target`."""
    return {name: table[name] for name in names if name in table and getattr(target, name) is None}


def _configure_group(group: Group, table: _Table) -> Group:
    return dataclasses.replace(group, **_get_unset_fields(group, table, derive_schema(Group)))


def _select_consumer_options(table: _Table) -> _Table:
    return {name: table[name] for name in derive_schema(ConsumerOptions) if name in table}


@cache
def _build_file_schema() -> Schema:
    consumer_schema = derive_schema(ConsumerOptions, exclude=("group",))
    group_schema = {**derive_schema(Group, exclude=("name",)), **consumer_schema}
    destination_schema = {
        **dict.fromkeys(("url", "address", "dead_letter"), str),
        **consumer_schema,
        "groups": NamedTables("group", group_schema),
    }
    return {
        "url": str,
        **derive_schema(ConnectOptions, exclude=("config", "profile")),
        "destinations": NamedTables("destination", destination_schema),
    }


def _load_file(path: str, profile: str | None) -> _Table:
    """Return the validated contents of the file at `path`, overlaid with `profile`."""
    with prefix_errors(path):
        document = _read_toml(path)
    with prefix_errors(f'{path}, profile "{profile}"' if profile else path):
        schema = _build_file_schema()
        profiles = convert_value(document.pop("profiles", {}), dict, "profiles")
        if profile and profile not in profiles:
            raise ConfigError(f"no such profile; there is {', '.join(profiles) or 'none'}")
        # Every profile is checked, so that a typo in the production profile fails in development.
        check_keys(document, schema)
        for name, table in profiles.items():
            check_keys(convert_value(table, dict, f"profiles.{name}"), schema, f"profiles.{name}")
        merged = _merge_tables(document, profiles[profile]) if profile else document
        values = convert_table(expand_variables(merged), schema)
        _check_values(values)
    return values


def _read_toml(path: str) -> _Table:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError("it is over 1 MiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        problem = "save it as UTF-8"
    except (OSError, ValueError, RecursionError) as error:
        problem = str(error)
    # Not chained, because decoding errors hold the file's contents, passwords included.
    raise ConfigError(f"cannot be read as TOML: {problem}")


def _check_values(values: _Table) -> None:
    if "namespace" in values:
        with prefix_errors("namespace"):
            check_name(values["namespace"], "namespace")
    urls: _Table = {key: values[key] for key in ("url", "store") if key in values}
    for name, table in values.get("destinations", {}).items():
        key = f"destinations.{name}"
        if "url" in table:
            urls[f"{key}.url"] = table["url"]
        with prefix_errors(key):
            ConsumerOptions.from_mapping(_select_consumer_options(table))
        for group_name, group_table in table.get("groups", {}).items():
            with prefix_errors(f"{key}.groups.{group_name}"):
                ConsumerOptions.from_mapping(_select_consumer_options(table | group_table))
    for key, url in urls.items():
        with prefix_errors(key):
            URL.parse(url)


def _merge_tables(base: _Table, overlay: _Table) -> _Table:
    merged = dict(base)
    for key, value in overlay.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_tables(base[key], value) if both_tables else value
    return merged
