"""Lets the first log records of each kind through, and summarises the rest."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from time import monotonic

from mqkit._engine.runtime.backoff import log

_INTERVAL = 60.0
_MAX_RECORDS = 10
"""For each kind, in each interval."""
_MAX_KINDS = 1000


@dataclass
class _Kind:
    level: int
    description: str
    count: int = 0
    last_id: str = ""


class LogLimiter:
    def __init__(self, destination: str) -> None:
        self._destination = destination
        self._lock = threading.Lock()  # Protects what follows.
        self._kinds: dict[Hashable, _Kind] = {}
        self._started_at = 0.0

    def allow_record(self, key: Hashable, level: int, description: str, message_id: str) -> bool:
        """Count a record of the kind `key`, and return whether to log it.

        `description` completes the summary "N more messages ...".
        """
        with self._lock:
            if not self._kinds:
                self._started_at = monotonic()
            if key not in self._kinds and len(self._kinds) >= _MAX_KINDS:
                key, description = None, "failed in other ways"
            kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind(level, description))
            kind.count += 1
            kind.last_id = message_id
            return kind.count <= _MAX_RECORDS

    def log_summaries(self, *, force: bool = False) -> None:
        """If the interval has ended, or with `force`, log what was withheld and start another."""
        with self._lock:
            elapsed = monotonic() - self._started_at
            if elapsed < _INTERVAL and not force:
                return
            kinds, self._kinds = self._kinds, {}
        for kind in kinds.values():
            if (count := kind.count - _MAX_RECORDS) > 0:
                template = "in %.0f s, %d more messages from %s %s; the last was %r"
                arguments = (elapsed, count, self._destination, kind.description, kind.last_id)
                log.log(kind.level, template, *arguments)
