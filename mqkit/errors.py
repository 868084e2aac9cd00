"""The errors that mqkit raises, and the exceptions that handlers raise to settle a message."""

from collections import Counter
from datetime import timedelta
from typing import Literal, NamedTuple

from mqkit._redaction import redact_secrets


class Error(Exception):
    """The base of every mqkit error. No client library's exception reaches the caller."""


class ConfigError(Error):
    """An option, name, login or permission is invalid. Retrying will not help."""

    def __init__(self, *args: object) -> None:
        # The message often quotes the invalid value, which may be a misplaced URL.
        super().__init__(*(redact_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class DefinitionMismatch(ConfigError):
    """A destination exists with options that differ from the given definition."""


class Unavailable(Error):
    """The broker or store could not be reached in time. Retrying may help.

    `maybe_sent` is true if the broker may have stored the message despite the error.
    """

    def __init__(self, message: str, *, maybe_sent: bool = False) -> None:
        super().__init__(message)
        self.maybe_sent = maybe_sent


class NotFound(Error):
    """A queue, topic or group does not exist."""


class QueueFull(Error):
    """The destination or the producer's buffer is full. Nothing was sent."""


class MessageTooLarge(Error):
    """The encoded message is over the broker's limit. Nothing was sent."""


class PayloadError(Error):
    """A payload cannot be encoded or decoded, or is not of the destination's type."""


class Closed(Error):
    """The broker, producer or consumer was used after it was closed."""


class LeaseLost(Error):
    """The consumer's lease on a message has ended, and the broker will redeliver it."""


class TaskFailed(Error):
    """The message whose result was requested was dead-lettered with `reason` and `traceback`."""

    def __init__(self, message: str, *, reason: str = "", traceback: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.traceback = traceback


class ResultTimeout(Error, TimeoutError):
    """No result was recorded in time. The message may still be waiting or running."""


class SendOutcome(NamedTuple):
    """The outcome of one item of a batch. `id` is None if it could not be encoded."""

    status: Literal["sent", "refused", "unknown"]
    id: str | None
    error: Error | None = None

    @classmethod
    def from_error(cls, id: str | None, error: Error | None) -> SendOutcome:
        """Return the outcome of the message `id`, whose send failed with `error` unless None."""
        if error is None:
            return cls("sent", id)
        unknown = isinstance(error, Unavailable) and error.maybe_sent
        return cls("unknown" if unknown else "refused", id, error)


class BatchError(Error):
    """Part of a batch was not confirmed. `outcomes` has one entry for each item, in order."""

    def __init__(self, outcomes: list[SendOutcome]) -> None:
        super().__init__(outcomes)
        self.outcomes = outcomes

    def __str__(self) -> str:
        counts = Counter(outcome.status for outcome in self.outcomes)
        first = next(((i, o.error) for i, o in enumerate(self.outcomes) if o.error), None)
        return (
            f"of {len(self.outcomes)} messages, {counts['sent']} were sent, {counts['refused']} "
            f"refused and {counts['unknown']} unknown"
            + (f"; item {first[0]}: {first[1]}" if first else "")
        )


class Reject(Exception):
    """Raise from a handler to dead-letter the message at once, with `reason` (default none)."""

    reason = ""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason


class RetryLater(Exception):
    """Raise from a handler to fail this attempt and retry after `delay`.

    `delay` is in seconds or a `timedelta`, and defaults to the retry policy's backoff.
    """

    delay: float | timedelta | None = None

    def __init__(self, delay: float | timedelta | None = None) -> None:
        super().__init__(delay)
        self.delay = delay


class Defer(Exception):
    """Raise from a handler to run the message again after `delay`, without spending an attempt.

    `delay` is in seconds or a `timedelta`. The message's TTL still applies.
    """

    def __init__(self, delay: float | timedelta) -> None:
        super().__init__(delay)
        self.delay = delay


type SettleRequest = Reject | RetryLater | Defer
"""How a handler asks for an outcome other than an ack."""
