"""Loads the app that `module:app` names, and compares it with the config file."""

import importlib
import os
import sys
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from types import LazyImportType, ModuleType
from typing import Any

from mqkit import App, ConfigError, Destination, Topic
from mqkit.cli.output import print_notice
from mqkit.config import Settings


def load_app(path: str) -> App:
    """Import the app at `path`, `module:app`. The working directory is searched first."""
    module, attribute = _import_module(path)
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = f'try "{module.__name__}:{apps[0]}"' if apps else "add app = mqkit.App() to it"
        raise ConfigError(f'"{attribute}" in {module.__name__} is not a mqkit.App; {hint}')
    return app


def load_destinations(path: str) -> dict[str, Destination[Any]]:
    """Return, by name, the destinations that the app consumes or its module has as variables."""
    destinations = {destination.name: destination for destination in load_app(path).destinations}
    module, _ = _import_module(path)
    for name, value in list(vars(module).items()):
        if isinstance(value, LazyImportType):
            value = _resolve_lazy_import(module, name)
        if isinstance(value, Destination):
            destinations.setdefault(value.name, value)
    return destinations


def find_similar_name(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate of which `name` may be a misspelling, if there is one."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[matches[0]] if matches else None


def check_config_tables(path: str, settings: Settings, *, shared: bool) -> None:
    """Raise `ConfigError` for a destination or group table that matches nothing in the app.

    Args:
        path: The app, as `module:app`.
        settings: Holds the tables of the config file.
        shared: Whether the file also has other services' tables. Then a table is refused only if
            its name resembles one of the app's that has no table.
    """
    if not (table_names := settings.destination_names):
        return
    consumed = load_app(path).destinations
    defined = [*consumed, *_find_loaded_destinations()]
    if not {*table_names} <= {destination.name for destination in defined}:
        defined += load_destinations(path).values()  # Executes the module's lazy imports.
    _check_table_names("destinations", table_names, {each.name for each in defined}, shared)
    for name in table_names:
        topics = [each for each in defined if each.name == name and isinstance(each, Topic)]
        group_names = {group.name for topic in topics for group in topic.listed_groups}
        # A service that only sends to a topic may list the consumers' groups in the file.
        is_consumed = any(destination.name == name for destination in consumed)
        _check_table_names(
            f"destinations.{name}.groups",
            settings.get_group_names(name),
            group_names,
            shared or not is_consumed,
        )


def _check_table_names(
    prefix: str, table_names: Collection[str], app_names: set[str], shared: bool
) -> None:
    for name in table_names:
        if name in app_names:
            continue
        problem = f"the config's table [{prefix}.{name}] matches nothing in the app"
        if similar_name := find_similar_name(name, app_names.difference(table_names)):
            hint = "" if shared else ", and pass --shared-config"
            raise ConfigError(
                f'{problem}; did you mean "{similar_name}"? If it belongs to another service, '
                f"add an empty table [{prefix}.{similar_name}]{hint}"
            )
        if not shared:
            raise ConfigError(
                f"{problem}, which has {', '.join(sorted(app_names))}; correct or remove it, or "
                "pass --shared-config if it belongs to another service"
            )


def _find_loaded_destinations() -> list[Destination[Any]]:
    """Return the destinations that are variables of any module, to which the app may send."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    # Not `isinstance`, which would evaluate lazy proxies such as Django's settings.
    return [
        value
        for module in modules
        for value in list(vars(module).values())
        if issubclass(type(value), Destination)
    ]


def _resolve_lazy_import(module: ModuleType, name: str) -> object:
    try:
        return getattr(module, name)
    except ModuleNotFoundError as error:  # An optional dependency, or one for type checking.
        print_notice(f'Skipped the lazy import of "{name}" in {module.__name__}: {error}.')
        return None


def _import_module(path: str) -> tuple[ModuleType, str]:
    """Return the module of `path`, and the name of its app."""
    name, _, attribute = path.partition(":")
    name = name.removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f'"{path}" is not of the form module:app')
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name), attribute or "app"
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # An import inside the user's module failed; its traceback shows where.
        raise ConfigError(f'there is no module "{name}" in {os.getcwd()}, or installed') from None
