"""What a process manager needs to know about the consumers in its process."""

from typing import Any

from mqkit.consumer import BaseConsumer


def count_overdue(consumer: BaseConsumer[Any], min_seconds: float) -> int:
    """Return how many messages have a handler that runs `min_seconds` past `max_runtime`."""
    runner = consumer._runner
    return len(runner.watchdog.orphans.list_overdue(min_seconds)) if runner else 0


def count_interrupted(consumer: BaseConsumer[Any]) -> int:
    """Return how many messages were still in their handlers when a stop's grace ended."""
    return consumer._runner.interrupted_count if consumer._runner else 0
