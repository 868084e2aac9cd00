"""Why a message leaves the pipeline. Stages and workers report a cause; `policy.py` decides."""

from enum import Enum, auto

from msgspec import Struct

from mqkit.errors import PayloadError


class Status(Enum):
    """The causes that carry no data."""

    SUCCEEDED = auto()
    DUPLICATE = auto()
    """The idempotency key is recorded as done."""
    NOT_STARTED = auto()
    """The consumer no longer needs the message, or has lost its lease."""
    INTERRUPTED = auto()
    """The consumer ended the run, through no fault of the message."""
    EXPIRED = auto()
    CRASHED = auto()
    """The message has spent its attempts on crashes of the worker process."""


class Failed(Struct, frozen=True):
    """The handler raised `error`, or requested it through `retry` or `dead_letter`."""

    error: BaseException


class BatchFailed(Struct, frozen=True):
    """A handler raised `error` for several messages, which must run again in smaller batches."""

    error: BaseException
    batch_limit: int


class Undecodable(Struct, frozen=True):
    error: PayloadError


class NotDue(Struct, frozen=True):
    """The message must not run before `due`, in Unix seconds."""

    due: float


class Blocked(Struct, frozen=True):
    """This consumer should try again at `due`, in Unix seconds, under the same lease."""

    due: float


class HandlerTimeout(Exception):
    """A handler ran for longer than `max_runtime`."""


type Cause = Status | Failed | BatchFailed | Undecodable | NotDue | Blocked

SUCCEEDED = Status.SUCCEEDED
