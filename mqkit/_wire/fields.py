"""Uniform access to the fields of dataclasses, Structs, attrs classes and pydantic models."""

import dataclasses
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import get_original_bases
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from mqkit._wire.annotations import get_type_arguments, is_typed_dict, substitute_parameters
from mqkit.errors import PayloadError

type FieldPath = tuple[Any, ...]
"""The field names, keys and indexes that lead from a payload to one of its values."""

_MAX_KEY_LENGTH = 60
_MAX_PATH_LENGTH = 300


def is_pydantic_model(cls: Any) -> bool:
    # By attribute, so that pydantic is imported only by programs that use it.
    return isinstance(cls, type) and hasattr(cls, "model_validate_json")


def is_pydantic_dataclass(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls) and hasattr(cls, "__pydantic_validator__")


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


@lru_cache(1024)
def get_field_names(cls: type) -> tuple[str, ...] | None:
    """Return the names of the fields of `cls`, or None if it is not a model class."""
    if is_pydantic_model(cls):
        return tuple(get_pydantic_fields(cls))
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if issubclass(cls, msgspec.Struct):
        return cls.__struct_fields__
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(attribute.name for attribute in cls.__attrs_attrs__)
    return None


def get_pydantic_fields(cls: type) -> dict[str, Any]:
    """Return the `FieldInfo` of each field of a pydantic model or pydantic dataclass."""
    return getattr(cls, "__pydantic_fields__", {})


def get_field_values(model: Any) -> dict[str, Any]:
    """Return the value of each field of `model`. A field that was never assigned is `UNSET`."""
    cls: type = type(model)
    names = get_field_names(cls) or ()
    if is_pydantic_model(cls):  # Attribute access would warn about deprecated fields.
        attributes = model.__dict__
        values = {name: attributes.get(name, msgspec.UNSET) for name in names}
        return values | extra if (extra := model.__pydantic_extra__) else values
    return {name: getattr(model, name, msgspec.UNSET) for name in names}


def is_excluded(cls: type, name: str, value: Any) -> bool:
    """Whether `cls` omits the field `name` on purpose when it holds `value`."""
    field = get_pydantic_fields(cls).get(name)
    return bool(field and (field.exclude or (field.exclude_if and field.exclude_if(value))))


def get_children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the (key, child) pairs that are sent for `value`, or None if it is a scalar."""
    cls: type = type(value)
    if get_field_names(cls) is not None:
        fields = get_field_values(value).items()
        return [(name, child) for name, child in fields if not is_excluded(cls, name, child)]
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | set | frozenset):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return None


def get_field_types(annotation: Any) -> dict[Any, Any] | None:
    """Return the type of each field or tuple index of `annotation`, or None if it has neither.

    Type parameters are substituted. Raises `NameError` for an unresolved forward reference.
    """
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if not isinstance(origin, type):
        return None
    cls: Any = origin
    if cls is tuple:
        return dict(enumerate(arguments)) if arguments and ... not in arguments else None
    if is_pydantic_model(cls):
        return {name: field.annotation for name, field in get_pydantic_fields(cls).items()}
    if is_typed_dict(cls):
        return _resolve_type_hints(annotation)
    names = getattr(cls, "_fields", None) if issubclass(cls, tuple) else get_field_names(cls)
    if names is None:
        return None
    hints = _resolve_type_hints(annotation)
    return {name: hints.get(name, Any) for name in names}


def _resolve_type_hints(annotation: Any) -> dict[str, Any]:
    cls = get_origin(annotation) or annotation
    arguments = get_type_arguments(annotation, getattr(cls, "__parameters__", ()))
    hints = get_type_hints(cls, include_extras=True)
    resolved = {name: substitute_parameters(hint, arguments) for name, hint in hints.items()}
    for base in get_original_bases(cls):
        base_class = get_origin(base) or base
        if not isinstance(base_class, type) or not hasattr(base_class, "__parameters__"):
            continue
        base_hints = get_type_hints(base_class, include_extras=True)
        for name, hint in _resolve_type_hints(substitute_parameters(base, arguments)).items():
            if hints.get(name) == base_hints[name]:  # Inherited, not redeclared.
                resolved[name] = hint
    return resolved


def create_field_error(path: FieldPath, problem: str) -> PayloadError:
    """Return the error "field `a.b[0]` PROBLEM". `problem` must not quote the field's value."""
    if not path:
        return PayloadError(f"the payload {problem}")
    name = "".join(map(_format_key, path)).removeprefix(".")
    return PayloadError(f"field `{name[-_MAX_PATH_LENGTH:]}` {problem}")


def _format_key(key: Any) -> str:
    if isinstance(key, str):
        text = key[:_MAX_KEY_LENGTH]
        return f".{text}" if text.isidentifier() else f"[{text!r}]"
    return f"[{key}]" if type(key) is int and key.bit_length() < 64 else "[...]"
