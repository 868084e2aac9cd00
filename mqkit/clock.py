"""The clock for message times, and the validation and parsing of durations."""

import math
import re
import time
from collections.abc import Callable
from datetime import timedelta

from mqkit.errors import ConfigError

Duration = float | timedelta

_MAX_SECONDS = 100 * 365 * 86400
_SECONDS_PER_UNIT = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Clock:
    """The time source for delays, TTLs and dedupe windows. Leases always use real time.

    A subclass may jump forward, but must keep advancing between jumps.
    """

    def time(self) -> float:
        """Return the current time in seconds since the epoch."""
        return time.time()

    def watch(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback` after each jump, until the returned function is called."""
        return lambda: None


def to_seconds(value: object, option: str, *, positive: bool = False) -> float:
    """Return `value`, a number of seconds or a `timedelta`, in seconds.

    Raises a `ConfigError` that names `option` if it is negative, over 100 years or, with `positive`
    (default False), zero.
    """
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise ConfigError(f"{option} must be seconds or a timedelta, not {value!r}")
    if number < 0 or number > _MAX_SECONDS or math.isnan(number) or (positive and number == 0):
        lower_bound = "above zero" if positive else "zero or more"
        raise ConfigError(f"{option} must be {lower_bound} and under 100 years, not {value!r}")
    return float(number)


def parse_duration(text: str, option: str) -> float:
    """Return the seconds in `text`, such as "30", "250ms", "30s", "5m", "2h" or "7d".

    Raises a `ConfigError` that names `option` for any other text.
    """
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|)\s*", text)
    if match is None:
        raise ConfigError(f'{option} must be a duration such as "30s" or "5m", not {text!r:.40}')
    return to_seconds(float(match[1]) * _SECONDS_PER_UNIT[match[2]], option)
