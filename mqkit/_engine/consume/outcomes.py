"""What the settler must do with a message. Only `policy.py` chooses an outcome."""

from enum import Enum

from msgspec import Struct

from mqkit._wire.metadata import EMPTY_METADATA, DeliveryMetadata


class OutcomeKind(Enum):
    """The values are the outcome names that observers receive."""

    HANDLED = "handled"
    DUPLICATE = "duplicate"
    SKIPPED = "skipped"
    DISCARD = "discarded"
    RETRY = "retried"
    DEFER = "deferred"
    DEAD_LETTER = "dead_lettered"
    RELEASE = "released"


class Outcome(Struct, frozen=True):
    kind: OutcomeKind
    metadata: DeliveryMetadata = EMPTY_METADATA
    """For the message's next delivery, or for its dead letter."""
    in_place: bool = False
    """Whether a retry or deferral waits under its lease, instead of as a copy in the broker."""
    error: BaseException | None = None
    """The `HandlerTimeout` of a retry or deferral, or the exception that caused a dead letter."""


HANDLED = Outcome(OutcomeKind.HANDLED)
DUPLICATE = Outcome(OutcomeKind.DUPLICATE)
SKIPPED = Outcome(OutcomeKind.SKIPPED)
RELEASE = Outcome(OutcomeKind.RELEASE)
