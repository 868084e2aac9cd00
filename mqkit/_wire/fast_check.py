"""Predicates that prove, without decoding, that a value will arrive equal.

A false result is not an error: the value then gets the full round trip.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum, Flag
from inspect import getattr_static
from math import isfinite
from types import MemberDescriptorType, NoneType
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

import msgspec

from mqkit._wire.annotations import flatten_union, get_runtime_class, is_typed_dict, split_annotated
from mqkit._wire.fields import get_field_types, is_pydantic_dataclass, is_pydantic_model
from mqkit._wire.nesting import MAX_NESTING_DEPTH
from mqkit._wire.pydantic_support import get_pydantic_metadata, has_passive_schema

MAX_INTEGER_BITS = 4096
"""Far below the 4,300 digits that the JSON parsers accept."""

_MAX_DEPTH = 8
_MAX_SOURCE_LENGTH = 50_000
_MAX_SAMPLE_DEPTH = 4
_MAX_SAMPLE_KEYS = 100
_MINUTE = timedelta(minutes=1)
_LOSSLESS_CLASSES = frozenset({NoneType, bool, date, UUID})
_SCALAR_CHECKS: dict[Any, str] = {
    NoneType: "{0} is None",
    str: "type({0}) is str",
    bool: "type({0}) is bool",
    int: f"(type({{0}}) is int and {{0}}.bit_length() < {MAX_INTEGER_BITS})",
    float: "(isfinite({0}) if type({0}) is float else type({0}) is int and {0}.bit_length() < 53)",
    date: "type({0}) is date",
    datetime: "(type({0}) is datetime and has_minute_offset({0}))",
    Decimal: "(type({0}) is Decimal and {0}.is_finite())",
    UUID: "type({0}) is UUID",
}
_UNAMBIGUOUS_CLASSES = (str, int, float, bool)


def is_json_value(value: Any, depth: int = 0) -> bool:
    """Whether `value`, inside `depth` containers, consists of JSON values and their forms."""
    cls = type(value)
    if cls is dict:
        for key in value:
            if type(key) is not str:
                return False
        items = value.values()
    elif cls is list or cls is tuple:
        items = value
    else:
        items, depth = (value,), depth - 1
    if depth >= MAX_NESTING_DEPTH:
        return False
    for item in items:
        cls = type(item)
        if cls is str:
            continue
        if cls is int:
            if item.bit_length() >= MAX_INTEGER_BITS:
                return False
        elif cls is float:
            if not isfinite(item):
                return False
        elif cls is dict or cls is list or cls is tuple:
            if not is_json_value(item, depth + 1):
                return False
        elif cls is datetime:
            if not has_minute_offset(item):
                return False
        elif cls not in _LOSSLESS_CLASSES and not (cls is Decimal and item.is_finite()):
            return False
    return True


def has_minute_offset(value: datetime) -> bool:
    """Whether RFC 3339, whose offsets have no seconds, can represent `value`."""
    offset = value.utcoffset()
    return not offset or not offset % _MINUTE


def compile_check(annotation: Any, *, uses_pydantic: bool) -> Callable[[Any], bool]:
    """Return the predicate for `annotation`, which pydantic decodes if `uses_pydantic`.

    It is generated as one expression, which is several times as fast as nested closures. The
    source holds only field names that are identifiers; every other constant is passed by name.
    """
    compiler = _Compiler()
    expression = compiler.compile_union(annotation, "value", 0, uses_pydantic)
    return compiler.create_function(expression)


def compile_sample_check(sample: Any) -> Callable[[Any], bool]:
    """Return `is_json_value`, specialised for values with the keys and classes of `sample`.

    The result raises `KeyError` for a dict that has the same size but other keys.
    """
    compiler = _Compiler()
    return compiler.create_function(compiler.compile_sample(sample, "value", 0))


class _Compiler:
    """Each method returns an expression that checks the value of the expression `value`."""

    def __init__(self) -> None:
        constants = (date, datetime, Decimal, UUID, isfinite, has_minute_offset, is_json_value)
        self.namespace: dict[str, Any] = {constant.__name__: constant for constant in constants}
        self._source_length = 0

    def create_function(self, expression: str) -> Callable[[Any], bool]:
        function: Callable[[Any], bool] = eval(f"lambda value: {expression}", self.namespace)
        return function

    def compile_sample(self, sample: Any, value: str, depth: int) -> str:
        cls, general_check = type(sample), f"is_json_value({value}, {depth})"
        has_capacity = depth < _MAX_SAMPLE_DEPTH and len(self.namespace) < _MAX_SAMPLE_KEYS
        if cls is float:
            check = f"type({value}) is float and isfinite({value})"
        elif cls in _SCALAR_CHECKS:
            check = _SCALAR_CHECKS[cls].format(value)
        elif cls is list and sample and has_capacity:
            item_check = self.compile_sample(sample[0], f"item{depth}", depth + 1)
            check = f"type({value}) is list and all({item_check} for item{depth} in {value})"
        elif cls is dict and len(sample) < _MAX_SAMPLE_KEYS and has_capacity:
            checks = [f"type({value}) is dict", f"len({value}) == {len(sample)}"]
            for key, item in sample.items():
                field = f"{value}[{self._add_constant(key)}]"
                checks.append(self.compile_sample(item, field, depth + 1))
            check = " and ".join(checks)
        else:
            return general_check
        return f"({check} or {general_check})"

    def compile_union(self, annotation: Any, value: str, depth: int, uses_pydantic: bool) -> str:
        members = flatten_union(annotation)
        if depth > _MAX_DEPTH or self._source_length > _MAX_SOURCE_LENGTH or not members:
            return "False"
        options = [member for member in members if member is not NoneType]
        # msgspec refuses an ambiguous union unless the overlap is with `Any` or `float`.
        has_overlap = not {object, float}.isdisjoint(map(get_runtime_class, options))
        may_be_ambiguous = len(options) > 1 and (uses_pydantic or has_overlap)
        if may_be_ambiguous and not all(option in _UNAMBIGUOUS_CLASSES for option in options):
            return "False"
        checks = [self._compile_member(member, value, depth, uses_pydantic) for member in members]
        self._source_length += len(value) + 20 * len(checks)
        return f"({' or '.join(checks)})"

    def _compile_member(self, member: Any, value: str, depth: int, uses_pydantic: bool) -> str:
        base, metadata = split_annotated(member)
        if get_pydantic_metadata(member) or any(type(item) is msgspec.Meta for item in metadata):
            return "False"
        cls, arguments = get_origin(base) or base, get_args(base)
        if cls in (Any, object):
            return f"is_json_value({value}, {depth})"
        if cls is Literal:
            texts = frozenset(argument for argument in arguments if type(argument) is str)
            return f"(type({value}) is str and {value} in {self._add_constant(texts)})"
        if not isinstance(cls, type):
            return "False"
        if cls in _SCALAR_CHECKS:
            return _SCALAR_CHECKS[cls].format(value)
        if cls is bytes and not uses_pydantic:
            return f"type({value}) is bytes"
        if issubclass(cls, Enum):
            is_simple = not issubclass(cls, Flag) and all(type(m.value) in (str, int) for m in cls)
            return f"type({value}) is {self._add_constant(cls)}" if is_simple else "False"
        item = f"item{depth}"
        if cls in (list, Sequence) or (cls is tuple and ... in arguments):
            check = self.compile_union((*arguments, Any)[0], item, depth + 1, uses_pydantic)
            name = "tuple" if cls is tuple else "list"
            return f"(type({value}) is {name} and all({check} for {item} in {value}))"
        if cls in (dict, Mapping):
            key_type, item_type = arguments if len(arguments) == 2 else (Any, Any)
            if key_type not in (str, Any):
                return "False"
            if item_type is Any:
                return f"(type({value}) is dict and is_json_value({value}, {depth}))"
            check = self.compile_union(item_type, item, depth + 1, uses_pydantic)
            loop = f"type(key) is str and {check} for key, {item} in {value}.items()"
            return f"(type({value}) is dict and all({loop}))"
        return self._compile_fields(base, cls, value, depth, uses_pydantic)

    def _compile_fields(
        self, annotation: Any, cls: type, value: str, depth: int, uses_pydantic: bool
    ) -> str:
        try:
            fields = get_field_types(annotation)
        except NameError:
            return "False"
        is_unparametrised = annotation is cls and bool(getattr(cls, "__parameters__", None))
        if fields is None or is_unparametrised or not _is_passive_class(cls, fields, uses_pydantic):
            return "False"
        uses_pydantic = uses_pydantic or is_pydantic_model(cls)
        if is_typed_dict(cls):
            checks = [
                f"type({value}) is dict",
                f"{value}.keys() == {self._add_constant({*fields})}",
            ]
        else:
            checks = [f"type({value}) is {self._add_constant(cls)}"]
        if cls is tuple:
            checks.append(f"len({value}) == {len(fields)}")
        for name, field_type in fields.items():
            if cls is tuple or is_typed_dict(cls):
                field = f"{value}[{self._add_constant(name)}]"
            elif is_pydantic_model(cls):
                field = f"{value}.__dict__[{self._add_constant(name)}]"
            elif name.isidentifier() and not name.startswith("_"):
                field = f"{value}.{name}"
            else:
                return "False"
            checks.append(self.compile_union(field_type, field, depth + 1, uses_pydantic))
        return f"({' and '.join(checks)})"

    def _add_constant(self, constant: Any) -> str:
        name = f"constant{len(self.namespace)}"
        self.namespace[name] = constant
        return name


def _is_passive_class(cls: type, fields: Mapping[Any, Any], uses_pydantic: bool) -> bool:
    """Whether decoding `cls` stores its fields and runs none of its code."""
    if issubclass(cls, dict | list | set | str | int) and not is_typed_dict(cls):
        return False  # msgspec encodes the built-in base, not the fields.
    if (
        is_pydantic_model(cls)
        or is_pydantic_dataclass(cls)
        or (uses_pydantic and is_dataclass(cls))
    ):
        return has_passive_schema(cls)
    hooks = ("__post_init__", "__attrs_attrs__", "__pydantic_config__")
    if any(hasattr(cls, name) for name in (*hooks, "__get_pydantic_core_schema__")):
        return False
    if issubclass(cls, tuple):
        return cls is tuple or cls.__bases__[0] is tuple
    attributes = (type(getattr_static(cls, name, None)) for name in fields)
    return all(each is MemberDescriptorType or not hasattr(each, "__set__") for each in attributes)
