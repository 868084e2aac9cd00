"""Routes each payload of a group to the handler whose annotation names its type."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args, get_origin, get_type_hints

from mqkit._engine.consume.handlers import check_handler, is_async
from mqkit._wire.annotations import get_runtime_class, split_annotated
from mqkit._wire.metadata import UnhandledType
from mqkit._wire.models import is_model
from mqkit._wire.payloads import get_union_members
from mqkit.destinations import Destination
from mqkit.errors import ConfigError
from mqkit.message import Message
from mqkit.options import Handler


def map_handlers(destination: Destination[Any], handlers: Sequence[Handler]) -> dict[Any, Handler]:
    """Return the handler of each annotated payload type. `object` stands for any type."""
    allowed = list(map(_get_base_type, get_union_members(destination.payload_type)))
    by_type: dict[Any, Handler] = {}
    by_class: dict[Any, Handler] = {}
    for handler in handlers:
        for member in _get_payload_types(handler, allowed) or [object]:
            cls = get_runtime_class(member)
            name = getattr(cls, "__name__", cls)
            if allowed and cls is not object and _get_base_type(member) not in allowed:
                raise ConfigError(f"{handler!r} takes {name}, which {destination} lacks")
            if by_class.setdefault(cls, handler) is not handler:
                raise ConfigError(f"{destination} has two handlers for {name} in one group")
            by_type[member] = handler
    return by_type


def create_router(
    destination: Destination[Any], handlers: Sequence[Handler], *, has_middleware: bool
) -> Handler:
    """Return one handler that calls the right one of `handlers`."""
    by_type = map_handlers(destination, handlers)
    by_class = {get_runtime_class(member): handler for member, handler in by_type.items()}
    declared = set(map(get_runtime_class, get_union_members(destination.payload_type)))
    if len(handlers) == 1 and (object in by_class or declared <= by_class.keys()):
        return handlers[0]
    for handler in handlers:
        check_handler(handler)

    def route_message(message: Message[Any]) -> Any:
        for cls in type(message.payload).__mro__:
            if cls in by_class:
                return by_class[cls](message)
        raise UnhandledType(f"this group has no handler for {type(message.payload).__name__}")

    async def route_message_async(message: Message[Any]) -> Any:
        return await route_message(message)

    async_flags = set(map(is_async, handlers))
    if len(async_flags) > 1 and has_middleware:
        raise ConfigError(f"to share middleware, {destination} needs all handlers async or none")
    return route_message_async if async_flags == {True} else route_message


def _get_base_type(member: Any) -> Any:
    """Remove `Annotated`, and a model's type parameters, which do not change its schema."""
    cls = get_runtime_class(member)
    return cls if is_model(cls) else split_annotated(member)[0]


def _get_payload_types(handler: Handler, known_classes: list[Any]) -> list[Any]:
    """Return the members of `T` in the first parameter's `Message[T]`. Empty means any type."""
    payload_types: list[Any] = []
    for member in get_union_members(_get_first_annotation(handler, known_classes)):
        member = split_annotated(member)[0]
        if member is Message:
            return []
        if get_origin(member) is not Message:
            raise ConfigError(f"{handler!r} is given a message; annotate it as mqkit.Message[...]")
        if not (members := get_union_members(get_args(member)[0])):
            return []
        payload_types += members
    return payload_types


def _get_first_annotation(handler: Handler, known_classes: list[Any]) -> Any:
    check_handler(handler, check_signature=False)
    try:
        parameters = inspect.signature(handler, annotation_format=Format.FORWARDREF).parameters
    except ValueError:  # Some builtins have no signature.
        return None
    first = next(iter(parameters.values()), None)
    if first is None:
        raise ConfigError(f"the handler {handler!r} must take a message")
    if first.annotation is first.empty:
        return None
    function = inspect.unwrap(handler.func if isinstance(handler, partial) else handler)
    module_names = getattr(
        function if inspect.isroutine(function) else type(function).__call__, "__globals__", {}
    )
    # For names that the handler's module imports only under TYPE_CHECKING.
    known_names = (*known_classes, Message, sys.modules["mqkit"])
    fallbacks = {getattr(value, "__name__", ""): value for value in known_names}
    fallbacks = {name: value for name, value in fallbacks.items() if name not in module_names}
    holder = type("Holder", (), {"__annotations__": {"message": first.annotation}})
    try:
        return get_type_hints(holder, module_names, fallbacks, include_extras=True)["message"]
    except NameError as error:
        raise ConfigError(
            f"the annotation of {handler!r} selects its messages, but {error}; "
            "import that name at the top of the module"
        ) from None
