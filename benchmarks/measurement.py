"""One run of one library: create a queue, run the timed steps, verify at the broker, clean up."""

import time
from contextlib import closing
from dataclasses import replace

from benchmarks.definitions import CLOUD_BROKERS
from benchmarks.inspectors import Inspector, create_inspector
from benchmarks.libraries import IMPORT_STATEMENTS, Library
from benchmarks.request_counter import RequestCounter
from benchmarks.run_config import STALL_TIMEOUT, BenchmarkError, RunConfig
from benchmarks.runners import Runner
from benchmarks.steps import Metrics

SEND_KINDS = ("send_each", "send_bulk", "send_concurrently")


def measure_run(kind: str, config: RunConfig, runner: Runner, seconds: float) -> Metrics:
    """Measure one run of a `RunSpec.kind`. `seconds` scales the duration of an idle run."""
    if kind == "import":
        return _measure_import(runner.library)
    inspector = create_inspector(config, runner)
    inspector.create_queue()
    try:
        if kind in SEND_KINDS:
            metrics = runner.run_step("send", config, kind)
            wait_for_unacked_count(inspector, config.message_count)
        else:
            metrics = _measure_consumer(kind, config, runner, inspector, seconds)
            wait_for_unacked_count(inspector, 0)
        return metrics
    finally:
        inspector.delete_queue()


def wait_for_unacked_count(
    inspector: Inspector, expected: int, timeout: float = STALL_TIMEOUT
) -> None:
    """Raise `BenchmarkError` unless the count reaches `expected` within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while (actual := inspector.count_unacked()) != expected:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"the broker holds {actual} unacked messages, not {expected}")
        time.sleep(0.05)


def _measure_consumer(
    kind: str, config: RunConfig, runner: Runner, inspector: Inspector, seconds: float
) -> Metrics:
    if kind in ("round_trip", "latency"):
        return runner.run_step(kind, config)
    fill_rate = runner.run_step("send", config, "fill_queue")["rate"]
    if config.broker != "pubsub":  # Counting on Pub/Sub would consume the messages.
        wait_for_unacked_count(inspector, config.message_count)
    if kind == "first_message":
        runner.close()
        start_time = time.monotonic()
        return {"ms": (runner.run_step("drain", config)["first_message_time"] - start_time) * 1000}
    if kind == "idle":
        return _measure_idle(config, runner, seconds)
    return {**runner.run_step("drain", config), "fill_rate": fill_rate}


def _measure_idle(config: RunConfig, runner: Runner, seconds: float) -> Metrics:
    if config.broker not in CLOUD_BROKERS:
        return runner.run_step("idle", config, 5 * seconds)
    with closing(RequestCounter(config.address)) as counter:
        proxied = replace(config, url=config.url.replace(config.address, counter.address))
        metrics = runner.run_step("idle", proxied, 100 * seconds)  # Long polls take up to 20 s.
        return {**metrics, "requests": counter.count_per_minute(metrics["start"], metrics["end"])}


def _measure_import(library: Library) -> Metrics:
    """Return the fastest of seven imports, since the first may read or compile the files."""
    statement = IMPORT_STATEMENTS[library.client_module]
    code = f"import time; start = time.monotonic(); {statement}; print(time.monotonic() - start)"
    return {"ms": min(float(library.run_code(code)) for _ in range(7)) * 1000}
