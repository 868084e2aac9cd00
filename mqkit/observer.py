"""The hooks that metrics and tracing are built on."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mqkit.message import Message


class Observer:
    """Receives a broker's events. Pass instances to `connect(observers=[...])`.

    Methods are called from many threads and must not block. Their exceptions are only logged.
    """

    def sending(self, destination: str) -> Mapping[str, str]:
        """Return headers to add to a message for `destination`. Runs in the sender's context."""
        return {}

    def sent(self, destination: str, count: int) -> None:
        """Called when the broker has confirmed `count` messages for `destination`."""

    def handling(self, messages: Sequence[Message[Any]]) -> AbstractContextManager[object]:
        """Return a context manager for the handler call on `messages`. Runs in its context."""
        return nullcontext()

    def settled(self, outcome: str, messages: Sequence[Message[Any]]) -> None:
        """Called when `messages` of one consumer have been settled with `outcome`.

        `outcome` is "handled", "retried", "dead_lettered", "duplicate", "skipped", "discarded",
        "deferred" (postponed without spending an attempt) or "released". A message that could not
        be decoded has None as its payload.
        """

    def stalled(self, destination: str, group: str | None, reason: str, count: int) -> None:
        """Called when the `count` of a consumer's messages that are stalled for `reason` changes.

        `reason` is "loop_blocked", "handler_overdue", "buffer_full", "lease_lost", "unknown_schema"
        or "circuit_open". A `count` of 0 ends the stall.
        """
