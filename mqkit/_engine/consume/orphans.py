"""The handler calls that continue after their messages have timed out or lost their leases."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from mqkit._engine.consume.in_flight import InFlightMessage


@dataclass(eq=False)
class HandlerCall:
    messages: list[InFlightMessage]
    is_running: Callable[[], bool]
    overdue_since: float | None = None
    """When it exceeded `max_runtime`, on the monotonic clock."""
    blocked_since: dict[int, float] = field(default_factory=dict)
    """By attempt, when a redelivery first had to wait for this call."""


class OrphanedCalls:
    """Needs no lock: each method makes single dict operations, which are atomic."""

    def __init__(self) -> None:
        self.by_id: dict[str, HandlerCall] = {}

    def add_call(self, call: HandlerCall) -> None:
        self.by_id.update(dict.fromkeys((message.event.id for message in call.messages), call))

    def remove_ended(self) -> None:
        """Only for the timer thread."""
        for id, call in list(self.by_id.items()):
            if not call.is_running() and self.by_id.get(id) is call:
                del self.by_id[id]

    def list_overdue(self, min_seconds: float) -> list[InFlightMessage]:
        """Return the messages of the calls that exceed `max_runtime` by `min_seconds` or more."""
        cutoff = monotonic() - min_seconds
        return [
            message
            for call in set(self.by_id.values())
            if call.overdue_since is not None and call.overdue_since <= cutoff and call.is_running()
            for message in call.messages
        ]
