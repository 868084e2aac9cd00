"""The options for failing handlers: the retry policy and the circuit breaker."""

import random
from collections.abc import Sequence
from dataclasses import InitVar, dataclass

from mqkit._option_checks import check_count
from mqkit.clock import Duration, to_seconds
from mqkit.errors import ConfigError

Exceptions = type[BaseException] | Sequence[type[BaseException]]

_DEFAULT_MAX_DELAY = 600


@dataclass(frozen=True, init=False)
class Retry:
    """A retry policy: exponential backoff, or the schedule in `delays`.

    Durations are seconds or `timedelta`s. `copy.replace` and `dataclasses.replace` keep the other
    fields' values, except that a default `max_delay` follows `delay`.

    Args:
        attempts: The maximum number of runs, including the first. Defaults to 5, or to
            `len(delays) + 1`.
        delay: The delay after the first failure. Defaults to 1 s.
        factor: Multiplies the delay after each further failure. Defaults to 2 if `delay` is given,
            and otherwise to 4, so that the default attempts outlast an outage of one minute.
        max_delay: The upper bound of the backoff. Defaults to 600 s, or to `delay` if longer.
        jitter: Lengthens each delay by a random fraction up to this. Defaults to 0.2, or to 0
            with `delays`.
        delays: An explicit schedule in place of `delay`, `factor` and `max_delay`. Its last
            delay repeats.
        on: The exception classes to retry; others are dead-lettered at once. Defaults to all.
        not_on: The exception classes never to retry, even if in `on`. Defaults to none.
        in_place: Whether a message waits under its lease, which needs no extra broker resources.
            Defaults to False.
    """

    attempts: int
    delay: float
    factor: float
    max_delay: float
    jitter: float
    delays: tuple[float, ...]
    on: tuple[type[BaseException], ...]
    not_on: tuple[type[BaseException], ...]
    in_place: bool
    # `replace` reads this like a field, and so passes the instance that it copies to `__init__`.
    _original: InitVar[object] = property(lambda self: self)  # noqa: RUF009

    def __init__(
        self,
        attempts: int | None = None,
        *,
        delay: Duration | None = None,
        factor: float | None = None,
        max_delay: Duration | None = None,
        jitter: float | None = None,
        delays: Sequence[Duration] | None = None,
        on: Exceptions = BaseException,
        not_on: Exceptions = (),
        in_place: bool = False,
        _original: Retry | None = None,
    ) -> None:
        if _original is not None:
            # `replace` passes the fields of both backoff and schedule. Keep whichever it changes.
            same_max_delay = max_delay is _original.max_delay
            if delay is not _original.delay or factor is not _original.factor or not same_max_delay:
                delays = None if delays is _original.delays else delays
            elif delays:
                delay = factor = max_delay = None
            delays = None if delays == () else delays
            if same_max_delay and max_delay == max(_DEFAULT_MAX_DELAY, _original.delay):
                max_delay = None
        if delays is not None:
            if not isinstance(delays, list | tuple) or not delays:
                raise ConfigError(
                    "Retry delays must be a list of one or more durations; "
                    "for no retries, use attempts=1"
                )
            if (delay, factor, max_delay) != (None, None, None):
                raise ConfigError("Retry takes either delays, or delay, factor and max_delay")
        schedule = tuple(to_seconds(duration, "Retry delays") for duration in delays or ())
        if attempts is None:
            attempts = len(schedule) + 1 if schedule else 5
        if type(attempts) is not int or attempts < 1:
            raise ConfigError(
                f"Retry attempts counts every run, so it must be 1 or more, not {attempts!r}"
            )
        if in_place not in (False, True):
            raise ConfigError(f"Retry in_place must be True or False, not {in_place!r}")
        if factor is None:
            factor = 4 if delay is None else 2
        delay = to_seconds(1 if delay is None else delay, "Retry delay")
        if max_delay is None:
            max_delay = max(_DEFAULT_MAX_DELAY, delay)
        if jitter is None:
            jitter = 0 if schedule else 0.2
        vars(self).update(
            attempts=attempts,
            delay=delay,
            factor=_check_range(factor, 1, 1000, "Retry factor"),
            max_delay=to_seconds(max_delay, "Retry max_delay"),
            jitter=_check_range(jitter, 0, 1, "Retry jitter"),
            delays=schedule,
            on=_to_exception_classes(on, "on"),
            not_on=_to_exception_classes(not_on, "not_on"),
            in_place=in_place,
        )

    def compute_delay(self, attempt: int) -> float:
        """Return the delay in seconds after attempt number `attempt` (from 1) has failed."""
        jitter_factor = 1 + self.jitter * random.random()
        if self.delays:
            return self.delays[min(attempt, len(self.delays)) - 1] * jitter_factor
        try:
            return min(self.delay * self.factor ** (attempt - 1) * jitter_factor, self.max_delay)
        except OverflowError:
            return self.max_delay if self.delay else 0

    def is_retryable(self, error: BaseException) -> bool:
        """Return whether `error` is retried: it is in `on` and not in `not_on`."""
        return isinstance(error, self.on) and not isinstance(error, self.not_on)


@dataclass(frozen=True, kw_only=True)
class CircuitBreaker:
    """Stops a consumer from starting messages while most fail, as in an outage of a dependency.

    While it is open, one message runs as a probe at a time, and failures spend no attempts.

    Args:
        failure_ratio: It opens when this fraction of the last `min_calls` messages, and at least
            two of them, have failed. Defaults to 0.5.
        min_calls: How many different messages it considers. Defaults to 20.
        reset_timeout: The seconds, or `timedelta`, between probes. Defaults to 10.
    """

    failure_ratio: float = 0.5
    min_calls: int = 20
    reset_timeout: Duration = 10

    def __post_init__(self) -> None:
        _check_range(self.failure_ratio, 0.001, 1, "CircuitBreaker failure_ratio")
        check_count(self.min_calls, "CircuitBreaker min_calls", maximum=100_000, optional=False)
        to_seconds(self.reset_timeout, "CircuitBreaker reset_timeout", positive=True)


def _check_range(value: object, minimum: float, maximum: float, option: str) -> float:
    if not isinstance(value, int | float) or not minimum <= value <= maximum:
        raise ConfigError(f"{option} must be a number from {minimum} to {maximum}, not {value!r}")
    return float(value)


def _to_exception_classes(value: Exceptions, option: str) -> tuple[type[BaseException], ...]:
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    classes = tuple(i for i in items if isinstance(i, type) and issubclass(i, BaseException))
    if classes != items:
        raise ConfigError(f"Retry {option} takes exception classes, not {value!r}")
    return classes
