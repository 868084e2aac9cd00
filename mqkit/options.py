"""The options of consumers and of sends, declared once for every interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, TypedDict

from mqkit._option_checks import check_choice, check_count, check_known, check_not_async
from mqkit.clock import Duration, to_seconds
from mqkit.destinations import Group
from mqkit.errors import ConfigError
from mqkit.retry import CircuitBreaker, Retry

Handler = Callable[[Any], Any]
Middleware = Callable[[Handler], Handler]
KeyFunction = Callable[[Any], str]


class SendOptions(TypedDict, total=False):
    id: str | None
    """The message's id. By default, 32 random hex digits."""
    key: str | None
    """The ordering and partitioning key. Required on an ordered destination."""
    headers: Mapping[str, str] | None
    idempotency_key: str | None
    """What `dedupe` compares, instead of the id."""
    delay: Duration | None
    at: datetime | None
    """The earliest time of delivery, with its time zone. An alternative to `delay`."""
    ttl: Duration | None
    """A message not started this long after it was sent is dead-lettered as expired."""
    priority: int | None


@dataclass(frozen=True, kw_only=True)
class ConsumerOptions:
    group: Group | str | None = None
    """Required on a topic."""
    retry: Retry = field(default_factory=Retry)
    circuit_breaker: CircuitBreaker | None = None
    """Stops starting messages while most of them fail. Off by default."""
    concurrency: int = 1
    """How many handlers run at once."""
    prefetch: int | None = None
    """The most messages held at once, including running ones. By default it adapts."""
    prefetch_bytes: int = 16 << 20
    """No more messages are requested while this many bytes are held."""
    lease: Duration = 30
    """Seconds until a dead worker's messages go to another. A live worker extends its leases."""
    max_runtime: Duration = 1800
    """Seconds after which a running handler has failed its attempt."""
    rate_limit: float | None = None
    """The most messages that this consumer starts in a second."""
    delivery: Literal["at_least_once", "at_most_once"] = "at_least_once"
    on_unknown: Literal["wait", "dead_letter", "skip"] = "wait"
    """For an unknown type or newer version. "wait" gives a newer worker an hour to take it."""
    on_expired: Literal["dead_letter", "discard"] = "dead_letter"
    """For a message whose TTL has ended."""
    middleware: Sequence[Middleware] | None = None
    """Functions from a handler to a handler. The first is outermost."""
    idempotency_key: KeyFunction | None = None
    """Returns a message's idempotency key, for other services' messages that have no stable id."""

    def __post_init__(self) -> None:
        if not isinstance(self.retry, Retry):
            raise ConfigError(f"retry must be a mqkit.Retry(attempts=...), not {self.retry!r}")
        check_count(self.concurrency, "concurrency", maximum=10_000, optional=False)
        check_count(self.prefetch, "prefetch")
        check_count(self.prefetch_bytes, "prefetch_bytes", optional=False)
        to_seconds(self.lease, "lease", positive=True)
        to_seconds(self.max_runtime, "max_runtime", positive=True)
        rate = self.rate_limit
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate < 1e9):
            raise ConfigError(f"rate_limit is messages a second, above zero, not {rate!r}")
        check_choice(self.delivery, "delivery", ("at_least_once", "at_most_once"))
        check_choice(self.on_unknown, "on_unknown", ("wait", "dead_letter", "skip"))
        check_choice(self.on_expired, "on_expired", ("dead_letter", "discard"))
        if not isinstance(breaker := self.circuit_breaker, CircuitBreaker | None):
            raise ConfigError(f"circuit_breaker must be a mqkit.CircuitBreaker(), not {breaker!r}")
        if breaker and self.at_most_once:
            raise ConfigError(
                'circuit_breaker runs a failed message again, which "at_most_once" forbids'
            )
        middleware = () if self.middleware is None else self.middleware
        if not isinstance(middleware, Sequence) or not all(map(callable, middleware)):
            raise ConfigError("middleware must be a list of functions from a handler to a handler")
        if self.idempotency_key is not None and not callable(self.idempotency_key):
            raise ConfigError(
                "a consumer's idempotency_key must be a function from a message to a str"
            )
        check_not_async(self.idempotency_key, "a consumer's idempotency_key")

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any]) -> ConsumerOptions:
        check_known(options, [option.name for option in fields(cls)], "a consumer")
        built = cls(**options)
        if built.at_most_once and "retry" in options and built.retry.attempts > 1:
            raise ConfigError('delivery="at_most_once" never retries; drop retry=')
        return built

    @property
    def at_most_once(self) -> bool:
        return self.delivery == "at_most_once"

    @property
    def max_attempts(self) -> int:
        return 1 if self.at_most_once else self.retry.attempts
