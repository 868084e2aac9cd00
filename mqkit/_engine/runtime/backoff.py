"""Exponential backoff for a task that keeps failing, with at most one warning a minute."""

import logging
import random
import time
from collections.abc import Callable

log = logging.getLogger("mqkit")

_FIRST_DELAY = 0.05
_LOG_INTERVAL = 60.0
_MAX_TEXT_LENGTH = 2000


class Backoff:
    """Tracks the consecutive failures of one task."""

    def __init__(self, task: str, redact: Callable[[str], str], max_delay: float = 2.0) -> None:
        """`task` completes the log line "cannot ...". `max_delay` is in seconds."""
        self._task = task
        self._redact = redact
        self._max_delay = max_delay
        self._failure_count = 0
        self._logged_at = -_LOG_INTERVAL
        self._is_reported = False

    def record_failure(self, error: BaseException) -> float:
        """Count a failure, and return the delay before the next attempt, in seconds."""
        self._failure_count += 1
        now = time.monotonic()
        if now - self._logged_at >= _LOG_INTERVAL:
            self._logged_at, self._is_reported = now, True
            text = self._redact(f"{type(error).__name__}: {error}"[: 8 * _MAX_TEXT_LENGTH])
            template = "cannot %s (attempt %d), will retry: %s"
            log.warning(template, self._task, self._failure_count, text[:_MAX_TEXT_LENGTH])
        delay = min(_FIRST_DELAY * (1 << min(self._failure_count - 1, 16)), self._max_delay)
        return delay * random.uniform(0.5, 1)

    def record_success(self) -> None:
        """Reset the delay, and log the recovery if a failure was logged."""
        if self._is_reported:
            log.info("can %s again, after %d failures", self._task, self._failure_count)
            self._is_reported = False
        self._failure_count = 0
