import json
import shutil
import subprocess
import sys
import venv
from functools import partial

import pytest

from benchmarks import measurement, report
from benchmarks.definitions import BENCHMARKS
from benchmarks.handler_counter import HandlerCounter
from benchmarks.libraries import LIBRARIES
from benchmarks.run_config import BenchmarkError, RunConfig
from benchmarks.runners import LocalRunner
from benchmarks.session import Cell, Row
from tests.shell import ROOT


def test_the_command_prints_a_row_for_each_benchmark(tmp_path):
    options = "--broker memory --work send-and-handle pull --only mqkit raw --runs 1 --seconds 0.01"

    run = run_benchmarks(tmp_path, options)

    assert run.returncode == 0, run.stderr
    assert "| memory | send-and-handle | msg/s |" in run.stdout
    assert "| memory | pull | msg/s |" in run.stdout


def run_benchmarks(tmp_path, options, **variables):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", *options.split(), "--results", tmp_path / "out.json"],
        cwd=ROOT,
        env={"MQKIT_TEST_URLS": "memory://", **variables},
        capture_output=True,
        text=True,
    )


def test_the_baseline_runs_the_mqkit_of_its_own_interpreter(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (site_packages,) = tmp_path.glob("env/lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(sys.path))
    package = shutil.copytree(ROOT / "mqkit", site_packages / "mqkit")
    with (package / "__init__.py").open("a") as module:
        module.write(f"print('imported', file=open({str(tmp_path / 'imports')!r}, 'a'))\n")
    options = "--broker memory --work pull --only mqkit baseline --runs 1 --seconds 0.01"

    run = run_benchmarks(
        tmp_path, f"{options} --baseline {tmp_path}/env/bin/python", PYTHONPATH=str(ROOT)
    )

    assert run.returncode == 0, run.stderr
    assert f"The baseline is {package}" in run.stderr
    # Once for the check at start, and once in the process that runs the steps.
    assert (tmp_path / "imports").read_text().split() == ["imported", "imported"]
    header, _, row = (line.strip("| ").split(" | ") for line in run.stdout.splitlines())
    assert header[3:5] == ["mqkit", "baseline"]
    assert header[-1] == "Ratio to baseline"
    assert float(row[-1].removesuffix(report.TIMES)) > 0


@pytest.mark.parametrize(("name", "expected"), [("drain", 2.0), ("latency", 0.5)])
def test_the_ratio_to_the_baseline_is_above_one_when_mqkit_is_faster(name, expected):
    benchmark = BENCHMARKS[name]
    cells = {
        "mqkit": Cell(runs=[{benchmark.metric: 10}]),
        "baseline": Cell(runs=[{benchmark.metric: 5}]),
    }

    assert Row("redis", benchmark, cells, None, None).baseline_ratio == expected


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ("--only baseline", "requires --baseline PYTHON"),
        ("--baseline missing/python", "missing/python is not an executable file"),
        ("--broker pubsub", "require Google's emulator"),
    ],
)
def test_an_unusable_option_is_an_error(tmp_path, options, error):
    urls = "memory:// pubsub://test?emulator=127.0.0.1:1"

    run = run_benchmarks(tmp_path, options, MQKIT_TEST_URLS=urls, MQKIT_PUBSUB_SERVER="pstest")

    assert run.returncode != 0
    assert error in run.stderr


def test_a_partial_run_replaces_only_its_own_results(tmp_path):
    path = tmp_path / "results.json"
    for broker, ratio in [("redis", 2.0), ("kafka", 3.0), ("redis", 4.0)]:
        report.save_results([Row(broker, BENCHMARKS["drain"], {}, "kombu", ratio)], path)

    assert json.loads(path.read_text()) == [
        {"broker": "redis", "work": "drain", "ratio": 4.0, "target": 10},
        {"broker": "kafka", "work": "drain", "ratio": 3.0, "target": 5},
    ]


def test_a_run_fails_if_the_broker_still_holds_messages(monkeypatch):
    class NoOpRunner(LocalRunner):
        def run_step(self, step, config, *arguments):
            return {"rate": 1.0} if step == "drain" else super().run_step(step, config, *arguments)

    monkeypatch.setattr(
        measurement,
        "wait_for_unacked_count",
        partial(measurement.wait_for_unacked_count, timeout=0),
    )
    config = RunConfig("memory://benchmarks", "skipped", message_count=20)

    with pytest.raises(BenchmarkError, match="holds 20 unacked messages, not 0"):
        measurement.measure_run("drain", config, NoOpRunner(LIBRARIES["mqkit"]), seconds=0.01)


def test_duplicates_do_not_hide_unhandled_messages():
    counter = HandlerCounter(3)
    counter.record_batch([0, 1, 1])
    counter.wait_until_done()

    with pytest.raises(BenchmarkError, match="never handled 1 of 3"):
        counter.check_all_handled(3)
