"""Checks of option names and values, which raise `ConfigError`."""

import inspect
from collections.abc import Collection, Sequence

from mqkit.errors import ConfigError


def check_known(names: Collection[str], known_names: Collection[str], owner: str) -> None:
    for name in names:
        if name not in known_names:
            raise ConfigError(f"{owner} has no option {name!r}; it has {', '.join(known_names)}")


def check_count(value: object, option: str, *, maximum: int = 0, optional: bool = True) -> None:
    if value is None and optional:
        return
    if type(value) is not int or value < 1 or 0 < maximum < value:
        span = f"from 1 to {maximum}" if maximum else "above zero"
        raise ConfigError(f"{option} must be a whole number {span}, not {value!r}")


def check_not_async(function: object, option: str) -> None:
    """Nothing would await its result, and a coroutine is true whatever it would return."""
    if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise ConfigError(f"{option} must be a plain function, not async def")


def check_choice(value: object, option: str, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ConfigError(f"{option} must be one of {', '.join(map(repr, choices))}, not {value!r}")
