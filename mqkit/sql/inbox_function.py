"""Check the function that an inbox wraps, and run it to its end whatever wraps it in turn."""

import asyncio
import functools
import inspect
from annotationlib import Format
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from mqkit.errors import ConfigError

type Function = Callable[[Any, Any], Any]

_MESSAGE_PARAMETER = inspect.Parameter("message", inspect.Parameter.POSITIONAL_OR_KEYWORD)


def check_function(function: Function, *, is_async_engine: bool) -> None:
    """Raise `ConfigError` for the mistakes that show before `function` is called."""
    if not callable(function):
        raise ConfigError(f"an inbox handler must be a function, not {function!r}")
    if _is_generator_function(function):
        raise ConfigError(f"the handler {function!r} is a generator, so its body would never run")
    # The reverse shows only in a call, since a plain wrapper may return a coroutine.
    if not is_async_engine and any(
        map(inspect.iscoroutinefunction, (function, type(function).__call__))
    ):
        raise ConfigError(f"the handler {function!r} must be a plain def, to match the engine")
    try:
        # Not the wrapped function's signature, since a decorator may supply arguments.
        _get_signature(function, follow_wrapped=False).bind(None, None)
    except TypeError as error:
        raise ConfigError(
            f"the handler {function!r} must take (message, session): {error}"
        ) from None


def copy_metadata(handler: Any, function: Function) -> None:
    """Give `handler` the name of `function`, and its signature without the session."""
    signature = _get_signature(function, follow_wrapped=True)
    first = next(iter(signature.parameters.values()), _MESSAGE_PARAMETER)
    parameter = _MESSAGE_PARAMETER.replace(annotation=first.annotation)
    functools.update_wrapper(handler, function)
    handler.__signature__ = signature.replace(parameters=[parameter])
    annotations = {"message": first.annotation, "return": signature.return_annotation}
    handler.__annotations__ = {k: v for k, v in annotations.items() if v is not signature.empty}


def resolve_result(function: Function, result: Any) -> Any:
    """Wait for the `result` of `function`, and raise if the function's body has not run."""
    while isinstance(result, Future):
        result = result.result()
    if result is None:
        return None
    if inspect.isawaitable(result):
        if inspect.iscoroutine(result):
            result.close()
        # What `message.ack()` returns is an awaitable that is already complete.
        elif not inspect.isgenerator(result) and not any(True for _ in result.__await__()):
            return None
        raise ConfigError("the handler returned an awaitable, so needs an inbox on an async engine")
    return _refuse_generator(function, result)


async def resolve_async_result(function: Function, result: Any, *, is_settled: bool) -> Any:
    """Like `resolve_result`, on an async engine. `is_settled`: every message has an outcome."""
    # A plain function cannot await the session's methods, and a wrapper may drop a coroutine.
    if not (is_settled or inspect.isawaitable(result) or isinstance(result, Future)):
        _refuse_generator(function, result)
        raise ConfigError(
            f"the handler {function!r} must be an async def or return an awaitable, to match the "
            "engine; to skip a message, call message.ack()"
        )
    while inspect.isawaitable(result) or isinstance(result, Future):
        result = await (asyncio.wrap_future(result) if isinstance(result, Future) else result)
    return _refuse_generator(function, result)


def _refuse_generator(function: Function, result: Any) -> Any:
    # `contextlib.contextmanager` hides the generator in another object.
    if isinstance(result, Generator | AsyncGenerator) or (
        isinstance(result, AbstractContextManager | AbstractAsyncContextManager)
        and _is_generator_function(inspect.unwrap(function))
    ):
        raise ConfigError(f"the handler {function!r} returned a generator, whose body never ran")
    return result


def _is_generator_function(function: Any) -> bool:
    return any(
        inspect.isgeneratorfunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


def _get_signature(function: Function, *, follow_wrapped: bool) -> inspect.Signature:
    try:
        # FORWARDREF tolerates names that are imported only under TYPE_CHECKING.
        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    except ValueError:  # Callables that are implemented in C may have no signature.
        return inspect.Signature([inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)])
