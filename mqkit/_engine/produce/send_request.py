"""The unit of work of a `Sender`."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from mqkit.adapter import Failures, Record
from mqkit.errors import Error, Unavailable

StoppedKeys = dict[str | None, Error]
"""The first error of each key that has failed in one stream of ordered sends."""


class TimedOut(Unavailable):
    """A send was not confirmed by its deadline."""


class SendRequest:
    """Records from one caller. `on_done` is called once, on one of the sender's threads."""

    __slots__ = (
        "deadline",
        "failures",
        "on_done",
        "pending",
        "records",
        "size",
        "stopped_keys",
        "timeout",
    )

    def __init__(
        self,
        records: list[Record],
        size: int,
        timeout: float,
        on_done: Callable[[Self], object],
        stopped_keys: StoppedKeys | None = None,
    ) -> None:
        """`size` is in bytes and `timeout` in seconds.

        With `stopped_keys` the request is part of a stream (one batch, or one producer's
        `send_nowait` calls), whose timeout restarts whenever the broker confirms a record.
        """
        self.records = records
        self.size = size
        self.pending: Sequence[int] = range(len(records))
        self.failures: Failures = {}
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.on_done: Callable[[Any], object] = on_done
        self.stopped_keys = stopped_keys

    def get_deadline(self, progress_time: float) -> float:
        """Return the monotonic deadline. That of a stream counts from the last progress."""
        if self.stopped_keys is None:
            return self.deadline
        return max(self.deadline, progress_time + self.timeout)

    def refuse_stopped_keys(self) -> None:
        """Fail the pending records whose key has failed earlier in the stream."""
        if not self.stopped_keys:
            return
        for index in self.pending:
            if cause := self.stopped_keys.get(self.records[index].key):
                self.failures[index] = create_stopped_key_error(cause)
        self.pending = [index for index in self.pending if index not in self.failures]


def release_frames(error: BaseException) -> None:
    """Drop the traceback and the chained exceptions, whose frames refer to payloads."""
    error.__traceback__ = error.__cause__ = error.__context__ = None


def create_stopped_key_error(cause: Error) -> Error:
    return Unavailable(f"not sent, to keep its key in order after an earlier failure: {cause}")
