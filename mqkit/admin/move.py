"""Moves a backlog to another broker. A message leaves the source only once the target has it."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from mqkit._engine.bound_destination import BoundDestination
from mqkit.adapter import Stats
from mqkit.admin.inspection import check_bound_definition, inspect_inlet, list_bound_groups
from mqkit.admin.loop_detector import LoopDetector, check_distinct
from mqkit.admin.move_source import MoveCounts, MoveSource
from mqkit.admin.move_target import MoveTarget
from mqkit.broker import Broker
from mqkit.destinations import Destination
from mqkit.errors import ConfigError


class Move:
    """Moves messages with their ids, keys, order, attempts and due times, and the dead letters.

    The constructor checks both brokers and declares the destination on the target. If the process
    is killed, the batch in flight may arrive twice; no message is lost.

    Args:
        destination: The queue or topic.
        source: The broker to empty. A `url` that the config gives the destination is not used.
        target: The broker to fill, likewise.
        groups: The groups to move. By default, all that the topic lists or the source reports.
    """

    def __init__(
        self,
        destination: Destination[Any] | str,
        source: Broker,
        target: Broker,
        groups: Sequence[str] | None = None,
    ) -> None:
        self._source = old = _bind_to_main_url(source, destination)
        self._target = new = _bind_to_main_url(target, destination)
        if _get_location(old) == _get_location(new):
            raise ConfigError(f"{old.handle.url} is both the source and the target")
        self.counts = [MoveCounts(group) for group in groups or list_bound_groups(old)]
        """One for each group, updated while `run` executes."""
        for counts in self.counts:
            check_bound_definition(old, counts.group, strict=True)
        self._routes = [
            (counts, source_inlet, target_inlet)
            for counts in self.counts
            for source_inlet, target_inlet in zip(
                old.list_group_inlets(old.resolve_group(counts.group)),
                new.list_group_inlets(new.resolve_group(counts.group)),
                strict=True,
            )
        ]
        for _, _, inlet in self._routes:
            if new.create:
                new.handle.adapter.declare(inlet.channel, [inlet])
            else:
                inspect_inlet(new, inlet)
        self._may_loop = not check_distinct(old, new, [route[1:] for route in self._routes])
        self.last_run_started_at = -math.inf
        """The Unix time at which the last completed `run` began."""

    def count_messages(self) -> int | None:
        """Return the number of messages that the source reports, or None if it cannot count."""
        all_stats = [self._get_stats(counts.group) for counts in self.counts]
        if any(stats.ready is None for stats in all_stats):
            return None
        return sum(count or 0 for stats in all_stats for count in vars(stats).values())

    def run(
        self,
        on_progress: Callable[[int], object] = lambda count: None,
        *,
        group_timeout: float = math.inf,
    ) -> None:
        """Move every message that the source delivers now.

        Args:
            on_progress: Called with the size of each moved batch.
            group_timeout: The maximum seconds to receive for one group while messages keep
                arriving. Unlimited by default.
        """
        started_at = time.time()
        for counts, source_inlet, target_inlet in self._routes:
            loop_detector = LoopDetector() if self._may_loop else None
            target = MoveTarget(self._target, target_inlet, loop_detector)
            source = MoveSource(self._source, source_inlet, target, counts, on_progress)
            source.move_messages(group_timeout)
        for counts in self.counts:
            counts.left = self._get_stats(counts.group)
        self.last_run_started_at = started_at

    def is_source_empty(self, stopped_at: float | None = None) -> bool:
        """Return whether the last `run` provably left no message at the source.

        Args:
            stopped_at: The Unix time at which the source's last producer and worker stopped.
                Without it, the result is False if `has_hidden_messages`.
        """
        if any(counts.left is None or any(vars(counts.left).values()) for counts in self.counts):
            return False
        if not self.has_hidden_messages:
            return True
        duration = self.max_hidden_duration
        if stopped_at is None or duration is None:
            return False
        return self.last_run_started_at >= stopped_at + duration

    def has_hidden_groups(self) -> bool:
        """Return whether the source is a topic whose broker cannot list its groups."""
        channel = self._source.channels[0]
        return channel.fanout and self._source.handle.adapter.groups(channel) is None

    @property
    def has_hidden_messages(self) -> bool:
        """Whether the source may hold messages that the last `run` could not count."""
        return any(
            counts.left is None or counts.left.ready is None or counts.left.delayed is None
            for counts in self.counts
        )

    @property
    def max_hidden_duration(self) -> float | None:
        """For how many seconds the source can withhold a message. None if it states no limit."""
        limits = self._source.limits
        # Nothing ordered is delayed, but without `ready` a stopped worker's leases do not show.
        if self._source.destination.ordered and limits.counts_ready:
            return 0
        if limits.delay_steps is None:
            return None
        return 60 * math.ceil(max(limits.delay_steps, default=0) / 60)

    def _get_stats(self, group: str | None) -> Stats:
        return self._source.sum_stats(
            self._source.list_group_inlets(self._source.resolve_group(group))
        )


def _bind_to_main_url(broker: Broker, destination: Destination[Any] | str) -> BoundDestination:
    return dataclasses.replace(broker._bind_destination(destination), handle=broker._handle)


def _get_location(bound: BoundDestination) -> object:
    url = bound.handle.url
    return str(url), url.query, bound.channels
