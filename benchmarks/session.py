"""Runs benchmarks on one broker: selects the libraries, interleaves their runs and sizes each."""

import secrets
import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from benchmarks import measurement
from benchmarks.definitions import BENCHMARKS, NO_BROKER, PEERS, Benchmark, RunSpec
from benchmarks.libraries import BASELINE, IMPORT_STATEMENTS, Library
from benchmarks.runners import Runner
from benchmarks.steps import Metrics

MAX_RUN_BYTES = 200_000_000
MIN_DRAIN_COUNT = 3000
"""The untimed first fifth of this many messages exceeds what any peer leaves unacked."""
MAX_FILL_FACTOR = 3
"""The longest fill, as a multiple of `--seconds`. It limits the drains of slow senders."""


@dataclass
class Cell:
    """One library's runs of one `RunSpec`, or the reason that there are none."""

    message_count: int = 0
    runs: list[Metrics] = field(default_factory=list)
    skip_reason: str | None = None
    error: str | None = None

    def get_values(self, metric: str) -> list[float]:
        return [] if self.error else [run[metric] for run in self.runs]

    def get_median(self, metric: str) -> float | None:
        return statistics.median(values) if (values := self.get_values(metric)) else None


@dataclass(frozen=True)
class Row:
    broker: str
    benchmark: Benchmark
    cells: Mapping[str, Cell]
    reference: str | None
    """The peer, benchmark or ideal that `ratio` compares mqkit with."""
    ratio: float | None

    @property
    def target(self) -> float | None:
        return self.benchmark.targets.get(self.broker)

    @property
    def baseline_ratio(self) -> float | None:
        value, baseline_value = (
            self.cells.get(name, Cell()).get_median(self.benchmark.metric)
            for name in ("mqkit", BASELINE)
        )
        return self.benchmark.compute_ratio(value, baseline_value)


class Session:
    """Gives each of `runners` `run_count` runs of about `seconds` for each benchmark."""

    def __init__(
        self, broker: str, url: str, runners: Mapping[str, Runner], run_count: int, seconds: float
    ) -> None:
        self._broker, self._url, self._runners = broker, url, runners
        self._run_count, self._seconds = run_count, seconds
        self._cells: dict[tuple[str | RunSpec, RunSpec], Cell] = {}

    def run_benchmark(self, benchmark: Benchmark) -> Row:
        cells, entries = {}, []
        for name, runner in self._runners.items():
            if self._is_applicable(runner.library, benchmark):
                spec = _adapt_spec(runner.library, benchmark.spec)
                cells[name] = self._cells.setdefault((name, spec), Cell())
                cells[name].skip_reason = self._get_skip_reason(runner.library, spec)
                entries.append((name, spec, cells[name]))
        if control := BENCHMARKS.get(str(benchmark.reference)):
            # The control is rerun with each feature, because the machine's speed drifts.
            control_cell = self._cells.setdefault((control.spec, benchmark.spec), Cell())
            if "mqkit" in cells:
                entries.append(("mqkit", control.spec, control_cell))
        self._run_interleaved(entries)
        if control:
            reference, reference_value = control.name, control_cell.get_median(control.metric)
        else:
            reference, reference_value = self._select_reference(benchmark, cells)
        value = cells.get("mqkit", Cell()).get_median(benchmark.metric)
        ratio = benchmark.compute_ratio(value, reference_value)
        return Row(self._broker, benchmark, cells, reference, ratio)

    def _select_reference(
        self, benchmark: Benchmark, cells: Mapping[str, Cell]
    ) -> tuple[str | None, float | None]:
        """Return the name and value of the best peer or of the ideal, if there is one."""
        if benchmark.reference is None:
            return None, None
        if benchmark.reference != PEERS:
            return "the ideal", float(benchmark.reference)
        peers = {
            name: cell
            for name, cell in cells.items()
            if self._runners[name].library.is_peer and name != benchmark.excluded_peer
        }
        if any(cell.error for cell in peers.values()):
            return None, None  # The peer that failed may be the best.
        medians = [
            (name, median)
            for name, cell in peers.items()
            if (median := cell.get_median(benchmark.metric))
        ]
        select_best = max if benchmark.higher_is_better else min
        return select_best(medians, key=lambda item: item[1], default=(None, None))

    def _is_applicable(self, library: Library, benchmark: Benchmark) -> bool:
        if benchmark.reference != PEERS:
            return library.is_mqkit
        if self._broker == NO_BROKER:
            return library.client_module in IMPORT_STATEMENTS
        if library.name == "raw" and benchmark.spec.kind in ("send_concurrently", "first_message"):
            return False
        return self._broker in library.brokers.split()

    def _get_skip_reason(self, library: Library, spec: RunSpec) -> str | None:
        if spec.config.batches and self._broker not in library.batch_brokers.split():
            return "no batch handler"
        direction = "send" if spec.kind in measurement.SEND_KINDS else "receive"
        return library.skip_reasons.get((self._broker, direction))

    def _run_interleaved(self, entries: list[tuple[str, RunSpec, Cell]]) -> None:
        """Run the entries round-robin, so that a slowdown of the machine affects them equally."""
        for run_index in range(self._run_count):
            for name, spec, cell in entries:
                is_due = len(cell.runs) == run_index and not (spec.single_run and cell.runs)
                if is_due and not cell.skip_reason and not cell.error:
                    try:
                        cell.runs.append(self._run_calibrated(self._runners[name], spec, cell))
                    except Exception as error:
                        cell.error = str(error) or repr(error)
                        print(f"  {name} failed: {cell.error}", file=sys.stderr)

    def _run_calibrated(self, runner: Runner, spec: RunSpec, cell: Cell) -> Metrics:
        """Measure one run. A first run under half the right size is discarded and repeated."""
        url = self._url
        if self._broker == "sqlite" and runner.library.name == BASELINE:
            # An older release may be unable to open a database file that this one wrote.
            path, separator, query = url.partition("?")
            url = f"{path}.{BASELINE}{separator}{query}"
        while True:
            count = spec.config.message_count or self._clamp_count(spec, cell.message_count)
            name = f"bench{secrets.token_hex(6)}"
            config = replace(spec.config, url=url, name=name, message_count=count)
            metrics = measurement.measure_run(spec.kind, config, runner, self._seconds)
            if spec.config.message_count or spec.kind == "import":
                return metrics
            # Growth is capped, because the rate of a short run is unreliable.
            cell.message_count = min(self._estimate_count(spec, metrics), 50 * count)
            if cell.runs or self._clamp_count(spec, cell.message_count) < 2 * count:
                return metrics

    def _estimate_count(self, spec: RunSpec, metrics: Metrics) -> int:
        count = metrics["rate"] * self._seconds
        if spec.kind != "drain":
            return int(count)
        max_fill_count = metrics["fill_rate"] * MAX_FILL_FACTOR * self._seconds
        return int(max(min(count, max_fill_count), min(4 * count, MIN_DRAIN_COUNT)))

    def _clamp_count(self, spec: RunSpec, count: int) -> int:
        # The SQS emulator slows down as a queue grows, which would penalize faster libraries.
        if self._broker == "sqs" and spec.kind == "drain":
            count = MIN_DRAIN_COUNT
        broker_limit = 5000 if self._broker == "sqs" else 500_000
        max_count = min(MAX_RUN_BYTES // spec.config.payload_bytes, broker_limit)
        min_count = 50 if spec.kind in ("send_each", "latency") else 200
        return min(max_count, max(count, min(min_count, max_count // 10)))


def _adapt_spec(library: Library, spec: RunSpec) -> RunSpec:
    """Drop the variant for libraries other than mqkit, so that all variants share their runs."""
    return spec if library.is_mqkit else replace(spec, config=replace(spec.config, variant=""))
