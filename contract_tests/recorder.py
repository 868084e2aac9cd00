"""A handler wrapper that records each call, and handlers that fail."""

import time
from dataclasses import dataclass
from typing import Any

from .waiting import wait_until


@dataclass(frozen=True)
class Run:
    message: Any
    attempt: int
    timestamp: float
    """The start of the call, in seconds since the epoch."""


class Recorder:
    """Wraps a handler. `runs` has every call, and `succeeded_messages` those that returned."""

    def __init__(self, handler=None):
        self.handler = handler
        self.runs = []
        self.succeeded_messages = []

    def handle_message(self, message):
        self.runs.append(Run(message, message.attempt, time.time()))
        result = self.handler(message) if self.handler else None
        self.succeeded_messages.append(message)
        return result

    @property
    def started_payloads(self):
        return [run.message.payload for run in self.runs]

    @property
    def succeeded_payloads(self):
        return [message.payload for message in self.succeeded_messages]

    def get_runs(self, payload):
        return [run for run in self.runs if run.message.payload == payload]

    def get_attempts(self, payload):
        return [run.attempt for run in self.get_runs(payload)]

    def wait_for_runs(self, count=1):
        """Wait until the handler has been called `count` times."""
        wait_until(lambda: len(self.runs) >= count, lambda: self._format_timeout(f"{count} runs"))

    def wait_for_successes(self, count=1):
        """Wait until `count` calls have succeeded, and return the payloads of all successes."""
        wait_until(
            lambda: len(self.succeeded_messages) >= count,
            lambda: self._format_timeout(f"{count} successes"),
        )
        return self.succeeded_payloads

    def _format_timeout(self, expected):
        return (
            f"expected {expected}, got {len(self.runs)} runs and "
            f"{len(self.succeeded_messages)} successes: {self.started_payloads!r:.500}"
        )


def raise_error(message):
    raise ValueError("boom")


def raise_on_first_attempt(message):
    if message.attempt == 1:
        raise_error(message)
