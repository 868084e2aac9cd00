"""Prometheus metrics."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from mqkit.adapter import Stats
from mqkit.message import Message
from mqkit.observer import Observer

_LABELS = ("destination", "group")
_OUTCOMES = {
    "handled": ("mqkit_handled", "Messages handled with success."),
    "retried": ("mqkit_retried", "Failed attempts that will be retried."),
    "dead_lettered": ("mqkit_dead_lettered", "Messages moved to the dead-letter queue."),
    "deferred": ("mqkit_deferred", "Messages postponed without spending an attempt."),
    "discarded": ("mqkit_discarded", "Expired messages that were discarded."),
    "skipped": ("mqkit_skipped", "Messages acked without a run, because of their type."),
    "duplicate": ("mqkit_duplicates", "Messages skipped because their key was already done."),
}
_BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600, 21600)


class Metrics(Observer):
    """Counts and times a broker's traffic. Instances on one registry share their metrics."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        """Register the metrics in `registry`, which defaults to the global one."""
        self._families = _get_families(registry)
        self._series: dict[tuple[str, str | None], _Series] = {}

    def initialize_series(self, destination: str, group: str | None = None) -> None:
        """Export zeros for `destination` and `group`, so that `increase()` sees the first event."""
        self._get_series(destination, group)

    def sent(self, destination: str, count: int) -> None:
        self._families.sent.labels(destination).inc(count)

    def handling(self, messages: Sequence[Message[Any]]) -> AbstractContextManager[object]:
        series, now = self._get_series(messages[0].destination, messages[0].group), time.time()
        for message in messages:
            if sent_at := message.sent_at:
                series.age.observe(max(now - sent_at.timestamp(), 0))
        return series.handler.time()

    def settled(self, outcome: str, messages: Sequence[Message[Any]]) -> None:
        series = self._get_series(messages[0].destination, messages[0].group)
        if counter := series.outcomes.get(outcome):
            counter.inc(len(messages))

    def stalled(self, destination: str, group: str | None, reason: str, count: int) -> None:
        self._families.stalled.labels(destination, group or "", reason).set(count)

    def _get_series(self, destination: str, group: str | None) -> _Series:
        key = (destination, group)
        if key not in self._series:
            self._series[key] = _Series(self._families, destination, group or "")
        return self._series[key]


class Depth(Collector):
    """Exports the `mqkit_depth` gauge."""

    def __init__(self, read: Callable[[], Mapping[tuple[str, str | None], Stats]]) -> None:
        """`read` is called at each scrape, and returns stats by (destination, group)."""
        self._read_stats = read

    def collect(self) -> Iterator[GaugeMetricFamily]:
        depth = GaugeMetricFamily(
            "mqkit_depth", "Messages at the broker, by state.", labels=(*_LABELS, "state")
        )
        for (destination, group), stats in self._read_stats().items():
            for state, count in vars(stats).items():
                if count is not None:
                    depth.add_metric((destination, group or "", state), count)
        yield depth


class _Families:
    def __init__(self, registry: CollectorRegistry) -> None:
        def create_histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, _LABELS, registry=registry, buckets=_BUCKET_SECONDS)

        self.sent = Counter(
            "mqkit_sent", "Messages that the broker confirmed.", ["destination"], registry=registry
        )
        self.outcomes = {
            outcome: Counter(name, text, _LABELS, registry=registry)
            for outcome, (name, text) in _OUTCOMES.items()
        }
        self.stalled = Gauge(
            "mqkit_stalled_messages",
            "Messages that make no progress, by reason.",
            (*_LABELS, "reason"),
            registry=registry,
            multiprocess_mode="livesum",
        )
        self.handler = create_histogram("mqkit_handler_seconds", "How long a handler call took.")
        self.age = create_histogram(
            "mqkit_message_age_seconds", "From a send to the start of a handler."
        )


_get_families = cache(_Families)


class _Series:
    """One consumer's metrics, with their label values bound."""

    def __init__(self, families: _Families, *labels: str) -> None:
        self.outcomes = {name: family.labels(*labels) for name, family in families.outcomes.items()}
        self.handler = families.handler.labels(*labels)
        self.age = families.age.labels(*labels)
