"""Checks a handler, applies its middleware, and runs what it returns to completion."""

import inspect
from annotationlib import Format
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any
lazy import asyncio

from mqkit.errors import ConfigError
from mqkit.message import CompletedAwaitable
from mqkit.options import Handler, Middleware

_MAX_WRAPPERS = 100


def is_async(handler: Any) -> bool:
    """Whether the outermost function of `handler` is an `async def`."""
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def check_handler(handler: Any, *, check_signature: bool = True) -> None:
    """Raise `ConfigError` unless calling `handler` with one argument runs its body."""
    if not callable(handler):
        raise ConfigError(f"a handler must be a function that takes a message, not {handler!r}")
    for function in (handler, type(handler).__call__):
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(
                f"the handler {handler!r} is a generator, so its body would never run"
            )
    if not check_signature:
        return
    try:  # A decorator may supply the wrapped function's other arguments.
        signature = inspect.signature(
            handler, follow_wrapped=False, annotation_format=Format.FORWARDREF
        )
    except ValueError:  # Some builtins have no signature.
        return
    try:
        signature.bind(None)
    except TypeError as error:
        raise ConfigError(
            f"the handler {handler!r} must take a message as its only required argument: {error}"
        ) from None


def apply_middleware(handler: Handler, middleware: Sequence[Middleware]) -> Handler:
    """Return `handler` inside `middleware`, whose first item is outermost."""
    check_handler(handler, check_signature=not middleware)
    for index, wrap in reversed(list(enumerate(middleware))):
        inner, handler = handler, wrap(handler)
        if not callable(handler):
            raise ConfigError(f"the middleware {wrap!r} must return a handler")
        check_handler(handler, check_signature=index == 0)
        # A plain wrapper of an async handler would end before the handler has run.
        if is_async(handler) not in map(is_async, _iterate_wrapped(inner)) or (
            is_async(inner) and not is_async(handler)
        ):
            kind = "an async def" if is_async(inner) else "a plain"
            raise ConfigError(f"around {kind} handler, {wrap!r} must return {kind} one")
    return handler


def is_pending(result: object) -> bool:
    """Whether a handler has returned work that is still to run, instead of a value."""
    if hasattr(type(result), "__await__"):
        return not isinstance(result, CompletedAwaitable)
    return isinstance(result, Future)


async def await_result(result: Any) -> Any:
    """Await `result`, and what that returns, until there is a value."""
    while is_pending(result):
        result = await (asyncio.wrap_future(result) if isinstance(result, Future) else result)
    return result


def check_completed(result: object) -> None:
    """Raise `TypeError` if `result` shows that the body of a wrapped generator has not run."""
    generator = getattr(result, "__dict__", {}).get("gen", result)  # From `contextmanager`.
    if not isinstance(generator, GeneratorType | AsyncGeneratorType):
        return
    frame = generator.gi_frame if isinstance(generator, GeneratorType) else generator.ag_frame
    if frame is not None and generator.__name__ != "<genexpr>":
        raise TypeError(
            f"the handler returned the generator {generator.__qualname__} without running it"
        )


def _iterate_wrapped(handler: Any) -> Iterator[Any]:
    for _ in range(_MAX_WRAPPERS):
        yield handler
        wrapped = handler.func if isinstance(handler, partial) else None
        if (handler := getattr(handler, "__wrapped__", wrapped)) is None:
            return
