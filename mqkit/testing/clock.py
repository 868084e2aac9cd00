"""A clock that tests can move."""

import time
from collections.abc import Callable
from functools import partial

from mqkit.clock import Clock, Duration, to_seconds


class VirtualClock(Clock):
    """Runs with real time, plus the total of the `advance` calls."""

    def __init__(self) -> None:
        self.advanced = 0.0
        """Seconds skipped so far."""
        self._watchers: dict[object, Callable[[], object]] = {}

    def time(self) -> float:
        return time.time() + self.advanced

    def advance(self, by: Duration) -> None:
        """Skip `by` seconds, and run the delays and retries that become due."""
        self.advanced += to_seconds(by, "the time to advance by")
        for callback in list(self._watchers.values()):
            callback()

    def watch(self, callback: Callable[[], object]) -> Callable[[], None]:
        self._watchers[token := object()] = callback
        return partial(self._remove_watcher, token)

    def _remove_watcher(self, token: object) -> None:
        self._watchers.pop(token, None)
