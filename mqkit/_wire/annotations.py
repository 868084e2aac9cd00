"""Reduces type annotations to their members: resolves aliases, unions and type parameters."""

import operator
from collections.abc import Iterable, Mapping
from functools import reduce
from types import NoneType
from typing import (
    Annotated,
    Any,
    Final,
    Literal,
    NewType,
    NoDefault,
    NotRequired,
    ReadOnly,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

from mqkit.errors import ConfigError

_QUALIFIERS = (Final, NotRequired, ReadOnly, Required)


def get_union_members(annotation: Any) -> tuple[Any, ...]:
    """Return the members of `annotation`, or `()` if it accepts every payload (None, `Any`).

    See `flatten_union` for the form of a member.
    """
    members = () if annotation is None else flatten_union(annotation)
    return () if members in ((Any,), (object,)) else members


def get_runtime_class(member: Any) -> type:
    """Return the class of the instances that the union member `member` is decoded to.

    Aliases, `Annotated` and type parameters are removed, except that pydantic's `Box[int]` is a
    class itself. A `TypedDict` gives `dict`, and a member with several classes gives `object`.
    """
    classes: set[type] = set()
    for flattened in flatten_union(member):
        base = split_annotated(flattened)[0]
        if get_origin(base) is Literal:
            classes.update(map(type, get_args(base)))
        elif is_typed_dict(cls := get_origin(base) or base):
            classes.add(dict)
        else:
            classes.add(cls if isinstance(cls, type) and cls is not Any else object)
    return classes.pop() if len(classes) == 1 else object


def flatten_union(annotation: Any, aliases: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    """Return the distinct members of `annotation`, which need not be a union.

    No member is a union, an alias, a `NewType` or a type variable. Each keeps its type parameters,
    and is `Annotated` with all the metadata that applies to it. `aliases` are being expanded.
    """
    base, metadata = split_annotated(annotation)
    origin = get_origin(base)
    parts: Iterable[Any]
    if is_alias(base):
        if base in aliases:
            return ()
        parts, aliases = [expand_alias(base)], (*aliases, base)
    elif origin is Union or origin in _QUALIFIERS:
        parts = get_args(base)
    elif isinstance(base, NewType):
        parts = [base.__supertype__]
    elif isinstance(base, TypeVar):
        parts = base.__constraints__ or [base.__bound__ or Any]
    elif base is Final:
        parts = [Any]
    else:
        return (NoneType if base is None else annotation,)
    members: list[Any] = []  # Not a set: metadata may be unhashable.
    for part in parts:
        for member in flatten_union(part, aliases):
            if metadata and member is not NoneType:
                member = Annotated[member, *metadata]
            if member not in members:
                members.append(member)
    return tuple(members)


def create_union(members: Iterable[Any]) -> Any:
    return reduce(operator.or_, members)


def split_annotated(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the type and the metadata of an `Annotated`. Other annotations have no metadata."""
    if get_origin(annotation) is Annotated:
        return annotation.__origin__, annotation.__metadata__
    return annotation, ()


def get_generic_origin(annotation: Any) -> Any:
    """Return `annotation` without its type parameters, which pydantic stores in a subclass."""
    pydantic_metadata = getattr(annotation, "__pydantic_generic_metadata__", {})
    return get_origin(annotation) or pydantic_metadata.get("origin") or annotation


def is_alias(annotation: Any) -> bool:
    # By name, because typing_extensions may have a class of its own.
    return type(get_origin(annotation) or annotation).__name__ == "TypeAliasType"


def is_typed_dict(cls: Any) -> bool:
    # `typing.is_typeddict` does not recognise the TypedDict of typing_extensions.
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def expand_alias(alias: Any) -> Any:
    """Return the value of a `type` statement, with the arguments of `alias` substituted."""
    try:
        value = alias.__value__
    except NameError as error:
        raise ConfigError(f"the type alias {alias!r} cannot be resolved: {error}") from None
    return substitute_parameters(value, get_type_arguments(alias, alias.__type_params__))


def get_type_arguments(annotation: Any, parameters: tuple[Any, ...]) -> dict[Any, Any]:
    """Map each of `parameters` to its argument in `annotation`, or else to its default."""
    defaults = {
        parameter: parameter.__default__
        for parameter in parameters
        if getattr(parameter, "__default__", NoDefault) is not NoDefault
    }
    return defaults | dict(zip(parameters, get_args(annotation), strict=False))


def substitute_parameters(annotation: Any, arguments: Mapping[Any, Any]) -> Any:
    """Replace the type variables in `annotation` that are keys of `arguments`."""
    if isinstance(annotation, TypeVar):
        return arguments.get(annotation, annotation)
    if get_origin(annotation):
        parameters = getattr(annotation, "__parameters__", ())
    else:
        parameters = getattr(annotation, "__pydantic_generic_metadata__", {}).get("parameters", ())
    if not any(parameter in arguments for parameter in parameters):
        return annotation
    return annotation[tuple(arguments.get(parameter, parameter) for parameter in parameters)]
