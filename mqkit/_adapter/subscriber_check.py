"""Detects a topic without subscribers, on brokers that confirm a send to it regardless."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from time import monotonic

from mqkit.errors import ConfigError, Error, NotFound, Unavailable


class SubscriberCheck(ABC):
    """A periodic check of the subscribers of the topic named `topic`, to run before each send."""

    interval: float = 30
    """The minimum time between two checks, in seconds."""
    permission_error: type[Error] = ConfigError
    """What `find_subscribers` raises without the permission to list. It skips the check."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._expected: set[str] = set()
        self._checked_at = -math.inf

    @abstractmethod
    def find_subscribers(self, expected: set[str], timeout: float) -> tuple[set[str], set[str]]:
        """Return the names of the current subscribers, and of those that were removed.

        Args:
            expected: The names given to `add_expected`, except those already reported as removed.
            timeout: The limit for each request, in seconds.
        """

    def add_expected(self, name: str, *, verified: bool = False) -> None:
        """Record a subscriber that this process declared, so that its removal is reported.

        With `verified`, this counts as a check, for a broker that lists new subscribers late.
        """
        self._expected.add(name)
        if verified:
            self._checked_at = monotonic()

    def verify_subscribers(self, timeout: float) -> None:
        """Check the subscribers, unless the last check passed less than `interval` seconds ago.

        Args:
            timeout: The limit for each request, in seconds.

        Raises:
            NotFound: The topic has no subscriber, or one was removed. A removal is reported once.
            Unavailable: The broker is unreachable, and no check has passed yet.
        """
        if monotonic() - self._checked_at < self.interval:
            return
        # Listing has its own permission and a low quota, and neither may stop sends.
        transient_errors = (Unavailable,) if math.isfinite(self._checked_at) else ()
        with suppress(self.permission_error, *transient_errors):
            current, removed = self.find_subscribers(set(self._expected), timeout)
            self._expected -= removed
            if not current:
                raise NotFound(
                    f'topic "{self._topic}" has no subscription, so no group would receive the '
                    "message; declare a group first"
                )
            if removed:
                raise NotFound(
                    f'"{min(removed)}" was deleted, or unsubscribed from topic "{self._topic}"; '
                    "declare its group again"
                )
        self._checked_at = monotonic()
