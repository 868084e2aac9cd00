"""Reports messages that make no progress, to the log and to observers."""

import math
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from itertools import islice
from time import monotonic

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.runtime.backoff import log

_LOG_INTERVAL = 60.0
_MAX_LOGGED_IDS = 10
_MAX_TRACKED_IDS = 10_000


class StallReason(StrEnum):
    """The values are the reasons that observers receive."""

    LOOP_BLOCKED = auto()
    HANDLER_OVERDUE = auto()
    BUFFER_FULL = auto()
    LEASE_LOST = auto()
    UNKNOWN_SCHEMA = auto()
    CIRCUIT_OPEN = auto()


@dataclass
class _Stall:
    detail: str = ""
    end_times: dict[str, float] = field(default_factory=dict)
    """By message id, the monotonic time at which it no longer counts as stalled."""
    reported_count: int = 0
    logged_at: float = -math.inf


class StallLog:
    """Logs each reason at most once a minute, for as long as it lasts."""

    def __init__(self, bound: BoundDestination, group: str | None) -> None:
        self._bound = bound
        self._group = group
        self._lock = threading.Lock()  # Protects each stall's `detail` and `end_times`.
        self._stalls = {reason: _Stall() for reason in StallReason}

    def add_messages(
        self, reason: StallReason, messages: Iterable[InFlightMessage], duration: float, detail: str
    ) -> None:
        """Count `messages` as stalled for `duration` seconds. `detail` states the cause."""
        stall, end_time = self._stalls[reason], monotonic() + duration
        with self._lock:
            stall.detail = detail
            for message in messages:
                if len(stall.end_times) < _MAX_TRACKED_IDS or message.event.id in stall.end_times:
                    stall.end_times[message.event.id] = end_time

    def report_stalls(self, *, is_final: bool = False) -> None:
        """Log and publish the current stalls. With `is_final`, publish that they have ended."""
        now = monotonic()
        for reason, stall in self._stalls.items():
            if not (stall.end_times or stall.reported_count):
                continue
            with self._lock:
                ids = [*stall.end_times]
                stall.end_times = {id: end for id, end in stall.end_times.items() if end > now}
                count, detail = 0 if is_final else len(stall.end_times), stall.detail
            if ids and now - stall.logged_at >= _LOG_INTERVAL:
                stall.logged_at = now
                self._log_stall(reason, ids, detail)
            if count != stall.reported_count and (observers := self._bound.observers):
                observers.stalled(self._bound.destination.name, self._group, reason.value, count)
            stall.reported_count = count

    def _log_stall(self, reason: StallReason, ids: list[str], detail: str) -> None:
        destination, group = self._bound.destination, self._group
        source = f'group "{group}" of {destination}' if group else str(destination)
        fields = {"destination": destination.name, "group": group}
        template = "%s is stalled (%s): %s. Messages: %s"
        log.warning(template, source, reason.value, detail, format_ids(ids), extra=fields)


def format_ids(ids: Collection[str]) -> str:
    """Return the first message ids, escaped, and the number of the others."""
    text = ", ".join(repr(id[:100]) for id in islice(ids, _MAX_LOGGED_IDS))
    return text if len(ids) <= _MAX_LOGGED_IDS else f"{text} and {len(ids) - _MAX_LOGGED_IDS} more"
