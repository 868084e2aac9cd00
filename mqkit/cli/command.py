"""What every command shares: option groups, signals, exit codes and errors without tracebacks."""

import dataclasses
import functools
import importlib
import inspect
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from types import FrameType
from typing import Any

import typer

from mqkit.cli.options import DestinationOptions
from mqkit.cli.output import print_error
from mqkit.errors import ConfigError, Error, MessageTooLarge, NotFound, PayloadError, Unavailable


class ExitCode(IntEnum):
    INCOMPLETE = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    UNAVAILABLE = 4
    INTERRUPTED = 130


def create_command(
    function: Callable[..., None], *, interrupt_on_sigterm: bool
) -> Callable[..., None]:
    """Wrap `function` for typer. Each dataclass parameter is replaced by its fields."""
    option_groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            option_groups[name] = parameter.annotation
            parameters += inspect.signature(option_groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(function)
    def run_command(**arguments: Any) -> None:
        try:
            _check_not_empty(arguments)
            for name, cls in option_groups.items():
                arguments[name] = cls(*(arguments.pop(f.name) for f in dataclasses.fields(cls)))
            with ExitStack() as stack:
                if interrupt_on_sigterm:
                    stack.enter_context(_handle_signal(signal.SIGTERM, signal.default_int_handler))
                function(**arguments)
        except (Error, KeyboardInterrupt) as error:
            for value in arguments.values():
                if isinstance(value, DestinationOptions):
                    value.add_hints(error)
            print_error(error)
            raise typer.Exit(_get_exit_code(error)) from None

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Import `modules`, or raise a `ConfigError` that says `feature` needs the package `extra`."""
    try:
        for module in modules:
            importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f'{feature} needs {error.name}; install mqkit with its extra: "python-mqkit[{extra}]"'
        ) from None


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Delay the first Ctrl-C or SIGTERM until the block ends. A second one is not delayed."""
    is_interrupted = False

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal is_interrupted
        if is_interrupted:
            raise KeyboardInterrupt
        is_interrupted = True

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is signal.default_int_handler:
                stack.enter_context(_handle_signal(number, on_signal))
        yield
    if is_interrupted:
        raise KeyboardInterrupt


@contextmanager
def _handle_signal(
    number: int, handler: Callable[[int, FrameType | None], object]
) -> Iterator[None]:
    previous_handler = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous_handler)


def _check_not_empty(arguments: dict[str, Any]) -> None:
    """An empty value, as from an unset shell variable, must not select the default."""
    for name, value in arguments.items():
        if name != "payload" and "" in (value if isinstance(value, list) else [value]):
            raise ConfigError(
                f"the value of {name.replace('_', '-')} is empty; give one or omit it"
            )


def _get_exit_code(error: BaseException) -> ExitCode:
    match error:
        case KeyboardInterrupt():
            return ExitCode.INTERRUPTED
        case ConfigError() | PayloadError() | MessageTooLarge():
            return ExitCode.BAD_INPUT
        case NotFound():
            return ExitCode.NOT_FOUND
        case Unavailable():
            return ExitCode.UNAVAILABLE
    return ExitCode.INCOMPLETE
