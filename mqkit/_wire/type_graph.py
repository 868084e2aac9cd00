"""The types that are declared inside a payload type, resolved on first use."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, Literal, get_args, get_origin

from mqkit._wire.annotations import flatten_union, get_runtime_class, split_annotated
from mqkit._wire.fields import get_field_names, get_field_types, is_pydantic_model


class TypeNode:
    """The declared type of one value in a payload."""

    def __init__(self, members: tuple[Any, ...], graph: list[TypeNode] | None = None) -> None:
        """`graph` holds the nodes of one payload type, so that recursive types reuse them."""
        self.members = members
        self.is_untyped = any(split_annotated(member)[0] in (Any, object) for member in members)
        self._graph = [] if graph is None else graph
        self._graph.append(self)
        self._children: dict[type, tuple[dict[Any, TypeNode], TypeNode]] = {}

    def get_child_nodes(self, cls: type) -> tuple[dict[Any, TypeNode], TypeNode]:
        """For a decoded value of class `cls`, return the nodes by field and that of other items."""
        if cls not in self._children:
            self._children[cls] = self._create_child_nodes(cls)
        return self._children[cls]

    def get_key_node(self) -> TypeNode:
        """Return the node of the keys of a decoded mapping."""
        bases = [split_annotated(member)[0] for member in self.members]
        mappings = [base for base in bases if get_origin(base) in (dict, Mapping, MutableMapping)]
        return self._get_node([key for base in mappings for key in get_args(base)[:1]])

    def _create_child_nodes(self, cls: type) -> tuple[dict[Any, TypeNode], TypeNode]:
        bases = [split_annotated(member)[0] for member in self.members]
        if get_field_names(cls) is None:
            bases = [base for base in bases if issubclass(cls, get_runtime_class(base))]
        else:
            bases = [base for base in bases if get_origin(base) is cls] or [cls]
        field_types: dict[Any, list[Any]] = defaultdict(list)
        item_types = [Any] if is_pydantic_model(cls) else []  # The type of extra fields.
        for base in bases:
            fields = _get_resolved_field_types(base)
            if fields is None:
                arguments = get_args(base) or (Any,)
                item_types.append(arguments[-1 if issubclass(cls, Mapping) else 0])
            for name, field_type in (fields or {}).items():
                field_types[name].append(field_type)
        field_nodes = {name: self._get_node(types) for name, types in field_types.items()}
        return field_nodes, self._get_node(item_types)

    def _get_node(self, annotations: list[Any]) -> TypeNode:
        members = tuple(member for each in annotations for member in flatten_union(each))
        existing = next((node for node in self._graph if node.members == members), None)
        return existing or TypeNode(members, self._graph)


def iterate_types(annotation: Any, visited: list[Any] | None = None) -> Iterator[Any]:
    """Yield each union member in `annotation` at any depth, except inside pydantic models."""
    visited = [] if visited is None else visited
    for member in flatten_union(annotation):
        if member in visited:
            continue
        visited.append(member)
        yield member
        base = split_annotated(member)[0]
        if is_pydantic_model(base) or get_origin(base) is Literal:
            continue
        fields = _get_resolved_field_types(base)
        for child in get_args(base) if fields is None else fields.values():
            yield from iterate_types(child, visited)


def _get_resolved_field_types(annotation: Any) -> dict[Any, Any] | None:
    try:
        return get_field_types(annotation)
    except NameError:  # pydantic also resolves names in the scope that defined a model.
        return {}
