"""`mqkit stats`."""

import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated

from rich.console import Group
from rich.live import Live
from rich.text import Text

from mqkit import ConfigError, Stats, Unavailable
from mqkit.cli.options import BrokerOptions, DestinationOptions, Json, Names, create_option
from mqkit.cli.output import (
    create_table,
    escape_controls,
    format_duration,
    format_label,
    print_json,
    print_notice,
    stdout_console,
)
from mqkit.clock import parse_duration

type Snapshot = dict[tuple[str, str | None], Stats]
"""Keyed by destination and group."""

_HEADINGS = ("Name", "Ready", "In flight", "Delayed", "Dead")
_WATCH_HEADINGS = (*_HEADINGS, "Net/s", "Dead/s", "Trend", "Empty in")
_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
_SPARKLINE_SAMPLES = 12
_RATE_SAMPLES = 5
_MIN_INTERVAL = 0.1


def stats(
    names: Names = None,
    watch: Annotated[bool, create_option("--watch", "-w", help="Repeat, with rates.")] = False,
    interval: Annotated[
        str | None, create_option(help="For --watch. Default: 1s.", metavar="DURATION")
    ] = None,
    json: Json = False,
    *,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Count the messages of queues, and of each group of topics."""
    interval_seconds = parse_duration(interval or "1s", "--interval")
    if interval and (not watch or interval_seconds < _MIN_INTERVAL):
        raise ConfigError("--interval needs --watch, and must be at least 100ms")
    with broker_options.connect_broker() as broker:
        targets = [
            (destination, group)
            for destination in definition.resolve_destinations(names, broker)
            for group in definition.select_groups(destination, broker)
        ]

        def read_snapshot() -> Snapshot:
            return {(each.name, group): broker.stats(each, group) for each, group in targets}

        if watch:
            print_snapshots = _watch_json if json else _watch_table
            with suppress(KeyboardInterrupt):
                print_snapshots(_poll_snapshots(read_snapshot, interval_seconds))
        elif json:
            print_json(describe_snapshot(read_snapshot()))
        else:
            rows = [(format_label(*key), *vars(s).values()) for key, s in read_snapshot().items()]
            stdout_console.print(create_table(_HEADINGS, rows))


def describe_snapshot(snapshot: Snapshot) -> dict[str, dict[str, int | None]]:
    """Return `snapshot` in its JSON form."""
    return {
        format_label(*key): {**vars(counts), "backlog": _get_backlog(counts)}
        for key, counts in snapshot.items()
    }


def _get_backlog(counts: Stats) -> int | None:
    """Return the number of messages that need a worker now."""
    return None if counts.ready is None else counts.ready + (counts.in_flight or 0)


def _poll_snapshots(
    read_snapshot: Callable[[], Snapshot], interval: float
) -> Iterator[Snapshot | Unavailable]:
    """`Unavailable` is raised for the first snapshot, and yielded for later ones."""
    yield read_snapshot()
    while True:
        time.sleep(interval)
        try:
            yield read_snapshot()
        except Unavailable as error:
            yield error


def _watch_json(snapshots: Iterator[Snapshot | Unavailable]) -> None:
    for snapshot in snapshots:
        if isinstance(snapshot, Unavailable):
            print_notice(str(snapshot))
        else:
            print_json(describe_snapshot(snapshot))
        sys.stdout.flush()


def _watch_table(snapshots: Iterator[Snapshot | Unavailable]) -> None:
    trends: dict[str, Trend] = defaultdict(Trend)
    with Live(console=stdout_console, auto_refresh=False) as live:
        for snapshot in snapshots:
            footer = Text("Ctrl-C to stop.", "dim")
            if isinstance(snapshot, Unavailable):
                footer = Text(escape_controls(str(snapshot)), "red")
            else:
                for key, counts in snapshot.items():
                    trends[format_label(*key)].add_sample(time.monotonic(), counts)
            rows = [(name, *trend.get_cells()) for name, trend in trends.items()]
            table = create_table(_WATCH_HEADINGS, rows)
            if stdout_console.is_terminal:
                live.update(Group(table, footer), refresh=True)
            else:
                stdout_console.print(table)


class Trend:
    """Derives rates from successive counts, which are all that brokers report."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Stats]] = deque(maxlen=_SPARKLINE_SAMPLES)

    def add_sample(self, timestamp: float, counts: Stats) -> None:
        """Record `counts`, read at `timestamp` seconds on a monotonic clock."""
        self._samples.append((timestamp, counts))

    def get_cells(self) -> tuple[object, ...]:
        """Return the row for `_WATCH_HEADINGS`, without the name."""
        counts = self._samples[-1][1]
        backlog, net_rate = _get_backlog(counts), self._get_rate(_get_backlog)
        rates = map(_format_rate, (net_rate, self._get_rate(lambda sample: sample.dead)))
        empty_in = ""
        if backlog and net_rate and net_rate < 0:
            empty_in = format_duration(backlog / -net_rate)
        return (*vars(counts).values(), *rates, self._format_sparkline(), empty_in)

    def _get_rate(self, get_count: Callable[[Stats], int | None]) -> float | None:
        samples = list(self._samples)[-_RATE_SAMPLES:]
        (first_time, first), (last_time, last) = samples[0], samples[-1]
        first_count, last_count = get_count(first), get_count(last)
        if first_count is None or last_count is None or last_time == first_time:
            return None
        return (last_count - first_count) / (last_time - first_time)

    def _format_sparkline(self) -> Text:
        depths = [depth for _, each in self._samples if (depth := _get_backlog(each)) is not None]
        max_depth = max(depths, default=0) or 1
        levels = (_SPARKLINE_LEVELS[round(7 * depth / max_depth)] for depth in depths)
        return Text("".join(levels), "cyan")


def _format_rate(rate: float | None) -> Text | None:
    if rate is None:
        return None
    if not rate:
        return Text("0")
    return Text(f"{rate:+,.{int(abs(rate) < 10)}f}", "red" if rate > 0 else "green")
