"""Benchmark mqkit, its peers and raw client loops on the brokers in MQKIT_TEST_URLS."""

import argparse
import fnmatch
import os
import pstats
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import chart, report
from benchmarks.definitions import (
    BENCHMARKS,
    CLOUD_BROKERS,
    HEADLINE,
    NO_BROKER,
    PEERS,
    WIDTH,
    Benchmark,
)
from benchmarks.libraries import (
    BASELINE,
    LIBRARIES,
    PACKAGE_DIRECTORY,
    Library,
    create_baseline,
    install_environment,
)
from benchmarks.measurement import SEND_KINDS
from benchmarks.run_config import RunConfig, get_broker_name
from benchmarks.runners import LOG_DIRECTORY, LocalRunner, ProfilingRunner, Runner
from benchmarks.session import Row, Session

SUITES = {"headline": HEADLINE, "width": WIDTH, "all": [*HEADLINE, *WIDTH]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"Names for --work: {', '.join(BENCHMARKS)}",
    )
    add = parser.add_argument
    add("--broker", nargs="+", choices=[*LIBRARIES["mqkit"].brokers.split(), NO_BROKER])
    add("--work", nargs="+", default=["headline"], help="headline, width, all, names or patterns")
    add("--only", nargs="+", choices=[*LIBRARIES, BASELINE], default=list(LIBRARIES))
    add("--baseline", metavar="PYTHON", help="also run the mqkit installed in this interpreter")
    add("--runs", type=int, default=3, help="runs for each library; default: 3")
    add("--seconds", type=float, default=0.6, help="the duration of a run; default: 0.6")
    add("--results", type=Path, default=PACKAGE_DIRECTORY / "results.json")
    add("--chart", type=Path, default=PACKAGE_DIRECTORY.parent / "docs" / "speed.svg")
    add("--in-process", action="store_true", help="run only mqkit, in this process")
    add("--profile", action="store_true", help="as --in-process, and print each profile")
    options = parser.parse_args()
    if options.runs < 1 or options.seconds <= 0:
        parser.error(f"--runs {options.runs} and --seconds {options.seconds} must be positive")
    for pattern in options.work:
        if pattern not in SUITES and not fnmatch.filter(BENCHMARKS, pattern):
            parser.error(f"--work {pattern!r} matches no benchmark; --help lists the names")
    if options.in_process or options.profile:
        if options.baseline:
            parser.error("--baseline cannot be combined with --in-process or --profile")
        options.only = ["mqkit"]
    if BASELINE in options.only and not options.baseline:
        parser.error("--only baseline requires --baseline PYTHON")
    options.libraries = {name: LIBRARIES[name] for name in options.only if name != BASELINE}
    if options.baseline:
        options.libraries[BASELINE] = load_baseline(options.baseline)
    return options


def load_baseline(python: str) -> Library:
    """Return the baseline, and print the directory of the mqkit package that it imports."""
    if not (executable := shutil.which(python)):
        sys.exit(f"--baseline {python} is not an executable file")
    # Not resolved: the python of a virtual environment is a symlink to the base interpreter.
    baseline = create_baseline(os.path.abspath(executable))
    try:
        directory = baseline.run_code("import mqkit; print(*mqkit.__path__)")
    except subprocess.CalledProcessError:
        sys.exit(f"--baseline {python} cannot import mqkit")
    print(f"The baseline is {directory}", file=sys.stderr)
    return baseline


def get_broker_urls(requested: list[str] | None) -> dict[str, str]:
    """Return the URL of each `requested` broker by name, or of every broker if it is None."""
    test_urls = os.environ.get("MQKIT_TEST_URLS", "memory://").split()
    urls = {get_broker_name(url): url for url in test_urls} | {NO_BROKER: ""}
    if "pubsub" in urls and os.environ.get("MQKIT_PUBSUB_SERVER") == "pstest":
        # The check for unacked messages calls Seek, after which pstest crashes.
        reason = "the Pub/Sub benchmarks require Google's emulator, and the server is pstest"
        if "pubsub" in (requested or ()):
            sys.exit(f"--broker pubsub: {reason}")
        if not requested:
            print(f"Skipping pubsub: {reason}", file=sys.stderr)
        del urls["pubsub"]
    if missing := set(requested or ()) - urls.keys():
        sys.exit(f"MQKIT_TEST_URLS has no URL for {', '.join(missing)}; use `make bench`")
    return {broker: url for broker, url in urls.items() if not requested or broker in requested}


def restrict_to_emulators(urls: dict[str, str]) -> None:
    """Set the variables that keep cloud clients from contacting metadata or real services."""
    try:
        addresses = {name: RunConfig(urls[name]).address for name in CLOUD_BROKERS if name in urls}
    except KeyError as option:
        sys.exit(f"SQS and Pub/Sub are benchmarked only on emulators; add {option} to the URL")
    os.environ.pop("AWS_PROFILE", None)
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        NO_GCE_CHECK="true",
    )
    if "sqs" in addresses:
        os.environ["AWS_ENDPOINT_URL"] = f"http://{addresses['sqs']}"
    if "pubsub" in addresses:
        os.environ["PUBSUB_EMULATOR_HOST"] = addresses["pubsub"]


def select_benchmarks(broker: str, options: argparse.Namespace) -> list[Benchmark]:
    """Return the benchmarks to run on `broker`.

    A benchmark runs on its default brokers, or on any broker if both are requested by name.
    """
    selected: dict[str, Benchmark] = {}
    for pattern in options.work:
        is_explicit = options.broker and pattern not in SUITES and broker != NO_BROKER
        matches = [BENCHMARKS[name] for name in fnmatch.filter(BENCHMARKS, pattern)]
        for benchmark in SUITES.get(pattern, matches):
            if broker in benchmark.targets or (is_explicit and NO_BROKER not in benchmark.targets):
                selected[benchmark.name] = benchmark
    return list(selected.values())


def profile_benchmark(broker: str, url: str, benchmark: Benchmark, seconds: float) -> None:
    kind = benchmark.spec.kind
    step = "send" if kind in SEND_KINDS or benchmark.metric == "fill_rate" else kind
    runner = ProfilingRunner(LIBRARIES["mqkit"], step)
    session = Session(broker, url, {"mqkit": runner}, 1, seconds)
    print(report.format_progress(session.run_benchmark(replace(benchmark, reference=None))))
    pstats.Stats(runner.profile).sort_stats("tottime").print_stats(35)


def run_benchmarks(
    broker: str, url: str, benchmarks: list[Benchmark], options: argparse.Namespace
) -> list[Row]:
    if any(benchmark.reference == PEERS for benchmark in benchmarks):
        for environment in {library.environment for library in options.libraries.values()} - {None}:
            install_environment(environment)
    runner_type = LocalRunner if options.in_process else Runner
    runners = {name: runner_type(library) for name, library in options.libraries.items()}
    session = Session(broker, url, runners, options.runs, options.seconds)
    rows = []
    try:
        for benchmark in benchmarks:
            start_time = time.monotonic()
            if (row := session.run_benchmark(benchmark)).cells:
                rows.append(row)
                elapsed = time.monotonic() - start_time
                print(f"{report.format_progress(row)} ({elapsed:.0f} s)", file=sys.stderr)
    finally:
        for runner in runners.values():
            runner.close()
    return rows


def main() -> None:
    options = parse_arguments()
    urls = get_broker_urls(options.broker)
    restrict_to_emulators(urls)
    rows: list[Row] = []
    for broker, url in urls.items():
        benchmarks = select_benchmarks(broker, options)
        if options.profile:
            for benchmark in benchmarks:
                profile_benchmark(broker, url, benchmark, options.seconds)
        else:
            rows += run_benchmarks(broker, url, benchmarks, options)
    print(report.format_tables(rows))
    # A ratio to the best peer is valid only if every peer ran.
    all_peers_ran = all(name in options.only for name in LIBRARIES if LIBRARIES[name].is_peer)
    valid_rows = [row for row in rows if all_peers_ran or row.benchmark.reference != PEERS]
    results = report.save_results(valid_rows, options.results)
    if any(row.benchmark in HEADLINE for row in valid_rows) and (svg := chart.render_svg(results)):
        options.chart.write_text(svg)
    if any(cell.error for row in rows for cell in row.cells.values()):
        sys.exit(f"Some runs failed. The libraries' logs are in {LOG_DIRECTORY}")


if __name__ == "__main__":
    main()
