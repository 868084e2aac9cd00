"""Enforces `max_depth` without asking the broker on every send."""

import threading
import time

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.runtime.fork import reset_after_fork
from mqkit.errors import ConfigError

_COUNT_TTL = 0.25
"""Seconds for which a count is reused. Other producers can exceed the limit in that time."""


class DepthLimiter:
    """Estimates a destination's depth from a recent count and the sends since."""

    def __init__(self, bound: BoundDestination, limit: int) -> None:
        if not bound.limits.counts_ready:
            raise ConfigError(f"{bound.handle.url} cannot count messages, so max_depth cannot work")
        self._bound = bound
        self._limit = limit
        self.fullest_group = ""
        self._reset_process_state()
        reset_after_fork(self)

    def _reset_process_state(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._count_time = -_COUNT_TTL
        self._count_duration = 0.0

    def reserve_slots(self, count: int) -> int:
        """Reserve up to `count` slots below the limit, and return the number reserved."""
        with self._lock:
            start_time = time.monotonic()
            age = start_time - self._count_time
            # Before refusing, count again, but spend at most half of the time counting.
            if age > _COUNT_TTL or (
                self._depth + count > self._limit and age > self._count_duration
            ):
                self._depth = self._fetch_depth()
                self._count_time = time.monotonic()
                self._count_duration = self._count_time - start_time
            reserved_count = max(min(count, self._limit - self._depth), 0)
            self._depth += reserved_count
            return reserved_count

    def _fetch_depth(self) -> int:
        """Return the largest backlog of any group."""
        bound = self._bound
        backlogs: dict[str, int] = {}
        for channel in bound.channels:
            for inlet in bound.discover_inlets(channel):
                stats = bound.handle.adapter.stats(inlet)
                waiting = (stats.ready or 0) + (stats.delayed or 0)
                backlogs[inlet.group] = backlogs.get(inlet.group, 0) + waiting
        self.fullest_group = max(backlogs, key=backlogs.__getitem__, default="")
        return backlogs.get(self.fullest_group, 0)
