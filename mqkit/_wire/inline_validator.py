"""Runs pydantic's validation inside a payload that pydantic did not decode."""

from functools import partial
from importlib import import_module
from itertools import starmap
from typing import Annotated, Any

import msgspec

from mqkit._wire.annotations import get_runtime_class
from mqkit._wire.fields import (
    get_children,
    get_field_names,
    get_field_values,
    is_pydantic_dataclass,
    is_pydantic_model,
)
from mqkit._wire.pydantic_support import (
    create_adapter,
    get_adapter,
    get_pydantic_metadata,
    run_validator,
)
from mqkit._wire.type_graph import TypeNode

_SCALAR_MODULES = ("builtins", "datetime", "decimal", "uuid")


class InlineValidator:
    """Applies pydantic's validation to a value that msgspec or a codec has decoded.

    Both ignore pydantic's `Annotated` metadata, and treat its dataclasses as standard ones.
    """

    def __init__(self, members: list[Any], root: TypeNode) -> None:
        """`members` are the annotations in the payload type, and `root` is its node."""
        self._root = root
        self._annotated = [
            (member, create_adapter(Annotated[_get_scalar_class(member), *metadata]))
            for member in members
            if (metadata := get_pydantic_metadata(member))
        ]

    def validate_value(self, value: Any) -> Any:
        return self._validate_node(value, self._root, "$")

    def _validate_node(self, value: Any, node: TypeNode, path: str) -> Any:
        cls: type = type(value)
        member = next((m for m in node.members if issubclass(cls, get_runtime_class(m))), None)
        steps = [adapter.validate_python for m, adapter in self._annotated if m == member][:1]
        if is_pydantic_dataclass(cls):
            value = {  # msgspec assigns the `FieldInfo` to a field that the data lacks.
                name: item
                for name, item in get_field_values(value).items()
                if not isinstance(item, import_module("pydantic.fields").FieldInfo)
            }
            steps.insert(0, partial(get_adapter(cls).validate_python, strict=False, by_name=True))
        elif not node.is_untyped and not is_pydantic_model(cls):
            value = self._validate_children(value, node, path)
        try:
            for step in steps:
                value = run_validator(step, value)
        except ValueError as error:
            raise msgspec.ValidationError(f"{error} - at `{path}`") from None
        return value

    def _validate_children(self, value: Any, node: TypeNode, path: str) -> Any:
        cls: type = type(value)
        is_model = get_field_names(cls) is not None
        if not is_model and not isinstance(value, dict | list | tuple | set | frozenset):
            return value
        field_nodes, item_node = node.get_child_nodes(cls)

        def validate_child(key: Any, child: Any) -> Any:
            suffix = f".{key}" if isinstance(key, str) and key in field_nodes else "[...]"
            return self._validate_node(child, field_nodes.get(key, item_node), path + suffix)

        if is_model:
            assign: Any = object.__setattr__
            if isinstance(value, msgspec.Struct):
                assign = msgspec.structs.force_setattr
            for name, child in get_field_values(value).items():
                assign(value, name, validate_child(name, child))
            return value
        if isinstance(value, dict):
            key_node = node.get_key_node()
            return {
                self._validate_node(key, key_node, path): validate_child(key, child)
                for key, child in value.items()
            }
        return getattr(cls, "_make", cls)(starmap(validate_child, get_children(value) or ()))


def _get_scalar_class(member: Any) -> Any:
    """Return the class that the metadata of `member` applies to, without its children's types."""
    cls = get_runtime_class(member)
    return cls if cls.__module__ in _SCALAR_MODULES and cls is not object else Any
