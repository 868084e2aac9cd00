"""Derive the keys of a TOML table from the annotations that declare options, and convert values.

An option is a key if TOML can express any member of its type: a string, number, boolean, `Literal`,
duration, mapping, dataclass (as a table) or a sequence of those.
"""

import dataclasses
import os
import re
from annotationlib import Format, get_annotations
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

import msgspec

from mqkit._wire.names import check_name
from mqkit.clock import parse_duration
from mqkit.errors import ConfigError

type Schema = Mapping[str, Any]
"""Maps each key of a table to its annotation, or to `NamedTables`."""


class NamedTables(NamedTuple):
    """A table whose keys are names that the user chooses, such as `[destinations.NAME]`."""

    name_kind: str
    schema: Schema


@cache
def derive_schema(cls: type, exclude: tuple[str, ...] = ()) -> Schema:
    """Return the options of the dataclass or TypedDict `cls` that TOML can express."""
    annotations = get_annotations(cls, format=Format.FORWARDREF)
    if dataclasses.is_dataclass(cls):
        # A constructor may accept more than its fields store, such as a timedelta for a float.
        accepted = get_annotations(cls.__init__, format=Format.FORWARDREF)
        annotations = {f.name: accepted[f.name] for f in dataclasses.fields(cls) if f.init}
    return {
        name: annotation
        for name, annotation in annotations.items()
        if name not in exclude and _get_toml_types(annotation)
    }


def is_scalar(annotation: Any) -> bool:
    """Return whether a single string, such as an environment variable, can hold the option."""
    return any(kind not in (list, dict) for kind in _get_toml_types(annotation))


def check_keys(table: Any, schema: Schema, path: str = "") -> None:
    """Raise `ConfigError` for an unknown key or an invalid name at any depth of `table`."""
    for name, value in table.items() if isinstance(table, dict) else ():
        key = _join_key(path, name)
        if name not in schema:
            raise ConfigError(f"unknown key {key}; use {', '.join(schema)}")
        annotation = schema[name]
        if isinstance(annotation, NamedTables):
            for table_name, named_table in value.items() if isinstance(value, dict) else ():
                with prefix_errors(key):
                    check_name(table_name, annotation.name_kind)
                check_keys(named_table, annotation.schema, f"{key}.{table_name}")
        elif cls := _get_toml_types(annotation).get(dict):
            check_keys(value, derive_schema(cls), key)


def convert_table(table: Any, schema: Schema, path: str = "") -> dict[str, Any]:
    """Convert the values of `table`, whose keys have passed `check_keys`."""
    return {
        name: convert_value(value, schema[name], _join_key(path, name))
        for name, value in convert_value(table, dict, path).items()
    }


def convert_value(value: Any, annotation: Any, key: str) -> Any:
    """Convert a TOML value or a string to `annotation`. `key` names it in a `ConfigError`."""
    if isinstance(annotation, NamedTables):
        return {
            name: convert_table(table, annotation.schema, f"{key}.{name}")
            for name, table in convert_value(value, dict, key).items()
        }
    toml_types = _get_toml_types(annotation)
    if isinstance(value, str):
        check_not_empty(value, key)
        if timedelta in _get_union_members(annotation):
            return parse_duration(value, key)
    if isinstance(value, list) and list in toml_types:
        return [convert_value(item, toml_types[list], key) for item in value]
    if isinstance(value, dict) and (cls := toml_types.get(dict)):
        arguments = convert_table(value, derive_schema(cls), key)
        with prefix_errors(key.rpartition(".")[0]):
            return cls(**arguments)
    try:
        return msgspec.convert(value, Union[*toml_types], strict=False)
    except msgspec.ValidationError as error:
        choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        problem = f"{error}; use {', '.join(map(repr, choices))}" if choices else str(error)
    raise ConfigError(f"{key}: {problem}")


def check_not_empty(value: object, key: str) -> None:
    """Refuse an empty string, which is usually a variable that was not set."""
    if isinstance(value, str) and not value.strip():
        raise ConfigError(f"{key} must not be empty; give it a value or omit it")


def expand_variables(value: Any, key: str = "") -> Any:
    """Replace `${NAME}` with that environment variable, and `$$` with `$`, in every string."""

    def get_replacement(match: re.Match[str]) -> str:
        name, closing_brace = match.groups()
        if name is None:
            return "$"
        if not closing_brace:
            raise ConfigError(f"{key}: `${{` is not closed; write ${{NAME}}, or $$ for a dollar")
        if not os.environ.get(name):
            raise ConfigError(f"{key}: the environment variable {name} is not set, or is empty")
        return os.environ[name]

    if isinstance(value, dict):
        return {name: expand_variables(item, _join_key(key, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [expand_variables(item, key) for item in value]
    if isinstance(value, str):
        return re.sub(r"\$\$|\$\{(\w*)(\}?)", get_replacement, value)
    return value


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Add `prefix` to the message of a `ConfigError` that is raised in the block."""
    try:
        yield
    except ConfigError as error:
        error.args = ConfigError(f"{prefix}: {error}").args
        raise


def _join_key(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _get_union_members(annotation: Any) -> list[Any]:
    if isinstance(annotation, TypeAliasType):
        return _get_union_members(annotation.__value__)
    if get_origin(annotation) is Union:
        return [member for arg in get_args(annotation) for member in _get_union_members(arg)]
    return [annotation]


def _get_toml_types(annotation: Any) -> dict[Any, Any]:
    """Map each TOML type that can express `annotation` to its item type, dataclass or None."""
    toml_types: dict[Any, Any] = {}
    for member in _get_union_members(annotation):
        origin = get_origin(member) or member
        if origin in (str, int, float, bool, Literal):
            toml_types[member] = None
        elif origin is timedelta:
            toml_types[float] = None
        elif origin in (Mapping, dict):
            toml_types[dict] = None
        elif dataclasses.is_dataclass(origin):
            toml_types[dict] = origin
        elif origin in (Sequence, list, tuple) and _get_toml_types(get_args(member)[0]):
            toml_types[list] = get_args(member)[0]
    return toml_types
