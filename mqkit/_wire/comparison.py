"""Compares a payload with its decoded copy, and names the first field that differs.

`==` is not sufficient: a class can disable it, override it, or leave fields out of it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from math import isfinite
from types import NoneType
from typing import Any
from uuid import UUID

import msgspec

from mqkit._wire.annotations import get_generic_origin
from mqkit._wire.fields import (
    FieldPath,
    create_field_error,
    get_field_names,
    get_field_values,
    is_excluded,
    is_secret,
)
from mqkit._wire.nesting import MAX_NESTING_DEPTH, create_nesting_error
from mqkit._wire.type_graph import TypeNode
from mqkit.errors import PayloadError

type Restore = Callable[[Any, type, FieldPath], Any]
"""Decodes a JSON value as the given class. Returns `UNSET` if the class has no decoder."""

_SCALAR_CLASSES = frozenset({str, int, float, bool, NoneType})
_JSON_CLASSES = _SCALAR_CLASSES | {list, dict}
_JSON_FORM_CLASSES = (date, time, timedelta, Decimal, UUID)
_SEQUENCE_CLASSES = (list, tuple, deque)
_UNTYPED = TypeNode((Any,))


class Comparator:
    """`restore` decodes the JSON form of a model that is held in an untyped value."""

    def __init__(self, restore: Restore) -> None:
        self._restore = restore

    def check_equal(self, sent: Any, received: Any, node: TypeNode, path: FieldPath = ()) -> None:
        """Raise `PayloadError` unless `received` is equal to `sent`, or is its JSON form.

        `node` is the type that is declared for both, and `path` their location in the payload.
        """
        if type(sent) is msgspec.Raw and type(received) is not msgspec.Raw:
            sent = msgspec.json.decode(sent)
        if node.is_untyped and type(received) in _JSON_CLASSES and type(sent) not in _JSON_CLASSES:
            sent, received = self._convert_json_form(sent, received, path)
        if type(sent) is list and isinstance(received, Iterator):
            received = list(received)
        cls: type = type(received)
        if get_field_names(cls) is not None:
            if type(sent) is not cls and get_generic_origin(type(sent)) != get_generic_origin(cls):
                raise _create_mismatch_error(sent, received, path)
            pairs = _pair_fields(sent, received, path)
        elif isinstance(sent, Mapping) and isinstance(received, Mapping):
            pairs = _pair_items(sent, received, path)
        elif isinstance(sent, _SEQUENCE_CLASSES) and isinstance(received, _SEQUENCE_CLASSES):
            pairs = _pair_elements(sent, received, path)
        elif isinstance(sent, Set) and isinstance(received, (Set, *_SEQUENCE_CLASSES)):
            return self._check_set(sent, received, node.get_child_nodes(cls)[1], path)
        else:
            return self._check_scalar(sent, received, path)
        if len(path) >= MAX_NESTING_DEPTH:
            raise create_nesting_error()
        field_nodes, item_node = node.get_child_nodes(cls)
        for key, left, right in pairs:
            if type(left) is not type(right) or type(left) not in _SCALAR_CLASSES or left != right:
                self.check_equal(left, right, field_nodes.get(key, item_node), (*path, key))

    def _convert_json_form(self, sent: Any, received: Any, path: FieldPath) -> tuple[Any, Any]:
        """Make an untyped value comparable with the JSON form in which it arrives."""
        cls: type = type(sent)
        if isinstance(sent, Enum):
            return self._convert_json_form(sent.value, received, path)
        if isinstance(sent, _JSON_FORM_CLASSES) and type(received) is str:
            with suppress(msgspec.ValidationError):
                return sent, msgspec.convert(received, cls)
        elif get_field_names(cls) is not None:
            restored = self._restore(received, cls, path)
            if restored is not msgspec.UNSET:
                return sent, restored
            return _convert_to_json_fields(sent, received), received
        return sent, received

    def _check_set(self, sent: Set[Any], received: Any, node: TypeNode, path: FieldPath) -> None:
        if len(sent) != len(received):
            raise create_field_error(path, "would arrive with a different number of items")
        with suppress(TypeError):  # The JSON form of an item may be unhashable.
            if _SCALAR_CLASSES.issuperset(map(type, sent)) and sent == set(received):
                return
        # Pair equal items first, which keeps the search below linear.
        unmatched = deque(received)
        if isinstance(received, Set):
            indexes = {item: index for index, item in enumerate(sent)}
            unmatched = deque(sorted(received, key=lambda item: indexes.get(item, 0)))
        for index, item in enumerate(sent):
            for attempts_left in reversed(range(len(unmatched))):
                try:
                    self.check_equal(item, unmatched[0], node, (*path, index))
                except PayloadError:
                    if not attempts_left:
                        raise
                    unmatched.rotate(-1)
                else:
                    unmatched.popleft()
                    break

    def _check_scalar(self, sent: Any, received: Any, path: FieldPath) -> None:
        if sent is received:
            return
        if is_secret(sent) and is_secret(received):
            sent, received = sent.get_secret_value(), received.get_secret_value()
            return self.check_equal(sent, received, _UNTYPED, path)
        cls: Any = type(sent)
        if cls is type(received) is msgspec.Raw:
            sent, received = bytes(sent).strip(), bytes(received).strip()
        elif cls is type(received) and _needs_state_comparison(cls):
            # This is the state that `copy.copy` copies.
            states = (value.__reduce_ex__(2)[1:3] for value in (sent, received))
            return self.check_equal(next(states), next(states), _UNTYPED, path)
        if not _is_equal(sent, received):
            raise _create_mismatch_error(sent, received, path)


type _Pairs = list[tuple[Any, Any, Any]]
"""A key, and the sent and the received value for that key."""


def _pair_fields(sent: Any, received: Any, path: FieldPath) -> _Pairs:
    cls = type(sent)
    pairs = _pair_items(get_field_values(sent), get_field_values(received), path)
    return [pair for pair in pairs if not is_excluded(cls, pair[0], pair[1])]


def _pair_items(sent: Mapping[Any, Any], received: Mapping[Any, Any], path: FieldPath) -> _Pairs:
    """Pair the values of each key, omitting equal scalars."""
    if sent.keys() == received.keys():
        return [
            (key, value, copy)
            for key, value in sent.items()
            if type(copy := received[key]) is not type(value)
            or type(value) not in _SCALAR_CLASSES
            or copy != value
        ]
    for key in sent:
        if key in received:
            continue
        if isinstance(key, str):
            raise create_field_error((*path, key), "would not arrive")
        problem = f"has a key of type {type(key).__name__}, which would not arrive as one"
        raise create_field_error(path, f"{problem}; use str keys, or declare the key type")
    added_key = next(key for key in received if key not in sent)
    raise create_field_error((*path, added_key), "was not sent, but would arrive")


def _pair_elements(sent: Any, received: Any, path: FieldPath) -> _Pairs:
    names = getattr(received, "_fields", None)
    if names and hasattr(sent, "_fields") and type(sent) is not type(received):
        raise _create_mismatch_error(sent, received, path)
    if len(sent) != len(received):
        raise create_field_error(path, "would arrive with a different number of items")
    return list(zip(names or range(len(sent)), sent, received, strict=True))


def _convert_to_json_fields(model: Any, received: Any) -> Any:
    """Return the fields of `model` in the layout of `received`, its encoded form."""
    fields = get_field_values(model)
    if not isinstance(model, msgspec.Struct):
        return {name: value for name, value in fields.items() if value is not msgspec.UNSET}
    config = model.__struct_config__
    tag: dict[Any, Any] = {} if config.tag is None else {config.tag_field: config.tag}
    fields = tag | dict(zip(model.__struct_encode_fields__, fields.values(), strict=True))
    if config.array_like:  # `omit_defaults` and UNSET omit fields on purpose.
        return list(fields.values())[: len(received)]
    return {name: value for name, value in fields.items() if name in received}


def _needs_state_comparison(cls: Any) -> bool:
    """Whether `cls` compares by identity although its instances are values."""
    return cls.__eq__ is object.__eq__ and not issubclass(cls, Enum | Iterator | type)


def _is_equal(sent: Any, received: Any) -> bool:
    if isinstance(sent, Enum) and isinstance(received, Enum):
        return sent is received
    if isinstance(sent, datetime) and isinstance(received, datetime):
        # During a repeated hour, `==` is false for the same instant in two time zones.
        return (sent.utcoffset() is None) == (received.utcoffset() is None) and not sent - received
    if isinstance(sent, float | Decimal) and type(sent) is type(received):
        return str(sent) == str(received) or sent == received  # NaN is not equal to itself.
    result = sent == received
    return bool(result.all() if hasattr(result, "all") else result)  # Arrays compare by element.


def _create_mismatch_error(sent: Any, received: Any, path: FieldPath) -> PayloadError:
    if isinstance(sent, float) and not isfinite(sent):
        problem = f"is not finite, and JSON cannot hold the number {float(sent)}"
    elif isinstance(sent, Iterator):
        problem = "is an iterator, which encoding consumes; use a list"
    elif type(sent) is type(received):
        problem = (
            "would arrive with a different value; its serializer must not lose data, and a "
            "validator or __post_init__, which runs again in the consumer, must be idempotent"
        )
    else:
        problem = f"is of type {type(sent).__name__}, but would arrive as {type(received).__name__}"
    return create_field_error(path, problem)
