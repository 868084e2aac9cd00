"""Finds the field that made encoding or validation fail, without quoting its value."""

import re
from collections.abc import Callable, Iterator, Mapping
from math import isfinite
from typing import Any

import msgspec

from mqkit._wire.fields import FieldPath, create_field_error, get_children
from mqkit._wire.nesting import MAX_NESTING_DEPTH, create_nesting_error
from mqkit.errors import PayloadError

_MAX_INTEGER = 10**4299
"""The JSON parsers accept 4,300 characters, including the sign."""
_LOCATION = re.compile(r"(.*) - at (?:`key` in )?`\$(.*)`", re.DOTALL)
_LOCATION_STEP = re.compile(r"\.([^.[]+)|\[(\d+|\.\.\.)\]")
_QUOTED_VALUE = re.compile(r"^(Invalid (?:enum )?value) .*", re.DOTALL)


def describe_error(error: BaseException) -> str:
    """Return the cause of an encoding or decoding `error`, for use in another message."""
    if isinstance(error, RecursionError):
        return "it is nested more deeply than Python's recursion limit"
    if isinstance(error, msgspec.DecodeError | PayloadError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def check_json_scalars(payload: Any) -> None:
    """Raise `PayloadError` for the first scalar in `payload` that JSON cannot represent."""
    for path, value in _iterate_scalars(payload, ()):
        if isinstance(value, float) and not isfinite(value):
            problem = f"is not finite, and JSON cannot hold the number {float(value)}"
        elif isinstance(value, int) and not -_MAX_INTEGER < value < 10 * _MAX_INTEGER:
            problem = "is an integer of more than 4,300 characters"
        elif isinstance(value, str) and not _is_accepted(str.encode, value):
            problem = "contains surrogates, which UTF-8 cannot encode"
        elif type(value) is msgspec.Raw and not _is_accepted(msgspec.json.decode, value):
            problem = "is a msgspec.Raw that does not hold one JSON value"
        else:
            continue
        raise create_field_error(path, problem)


def explain_encode_error(
    payload: Any, error: Exception, encode: Callable[[Any], Any]
) -> PayloadError:
    """Return the error for the first field of `payload` for which `encode` also raises `error`."""
    reason = error.reason if isinstance(error, UnicodeEncodeError) else str(error)
    for path, value in _iterate_scalars(payload, (), keys_as_items=True):
        try:
            encode(value)
        except Exception as field_error:
            if str(field_error) in str(error):
                return create_field_error(path, f"cannot be encoded: {reason}")
    return create_field_error((), f"cannot be encoded: {reason}")


def explain_decode_error(payload: Any, error: Exception, path: FieldPath = ()) -> PayloadError:
    """Return the error for `payload`, located at `path`, whose encoded form raised `error`."""
    reason = str(error) if type(error) is ValueError else describe_error(error)
    if isinstance(error, msgspec.ValidationError):
        if location := _LOCATION.fullmatch(reason):
            reason, path = location[1], path + _resolve_location(payload, location[2])
        reason = _QUOTED_VALUE.sub(r"\1", reason)
    return create_field_error(path, f"would fail validation in the consumer: {reason}")


def _resolve_location(value: Any, location: str) -> FieldPath:
    """Convert a location in msgspec's encoded form, such as `[0].dryRun`, to field names."""
    path: list[Any] = []
    for name, index in _LOCATION_STEP.findall(location):
        key = name or (int(index) if index.isdigit() else ...)
        children = dict(get_children(value) or ())
        if isinstance(value, msgspec.Struct):
            config = value.__struct_config__
            first_index = 0 if config.tag is None else 1
            indexes = range(first_index, first_index + len(children))
            encoded_keys = indexes if config.array_like else value.__struct_encode_fields__
            key = dict(zip(encoded_keys, children, strict=True)).get(key, key)
        elif type(key) is int and key < len(children):
            key = list(children)[key]
        elif key is ... and len(children) == 1:  # msgspec does not report a dict's key.
            (key,) = children
        path.append(key)
        value = children.get(key)
    return tuple(path)


def _iterate_scalars(
    value: Any, path: FieldPath, *, keys_as_items: bool = False
) -> Iterator[tuple[FieldPath, Any]]:
    """Yield each scalar and mapping key in `value`; with `keys_as_items`, a key in a dict."""
    children = get_children(value)
    if children is None:
        yield path, value
        return
    if len(path) >= MAX_NESTING_DEPTH:
        raise create_nesting_error()
    for key, child in children:
        if isinstance(value, Mapping):
            yield path, {key: None} if keys_as_items else key
        yield from _iterate_scalars(child, (*path, key), keys_as_items=keys_as_items)


def _is_accepted(function: Callable[[Any], Any], value: Any) -> bool:
    try:
        function(value)
    except ValueError, msgspec.DecodeError, RecursionError:
        return False
    return True
