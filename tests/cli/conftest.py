import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

import pytest
from typer import testing

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.cli import app


class CliRunner:
    """Runs `mqkit` commands in an empty directory, with MQKIT_URL set."""

    def __init__(self, directory, url):
        self.directory, self.url = directory, url
        self.processes = []

    def __call__(self, *arguments, input=None, code=0):
        result = testing.CliRunner().invoke(
            app, [*map(str, arguments)], input, catch_exceptions=False
        )
        assert code in (None, result.exit_code), result.output
        return result

    def run_json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def start_process(self, *arguments, **options):
        """Run a command in a subprocess, with its output in the file `process.log`."""
        log = self.directory / f"{len(self.processes)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "mqkit.cli", *map(str, arguments)],
                stdout=file,
                stderr=file,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL} | options,
            )
        process.log = log
        self.processes.append(process)
        return process

    def wait_for_output(self, process, text):
        wait_until(lambda: text in process.log.read_text(), process.log.read_text)

    def wait_for_exit(self, process, code=0):
        assert process.wait(TEST_TIMEOUT) == code, process.log.read_text()
        return process.log.read_text()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/queue.db"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MQKIT_")}
    with patch.dict(os.environ, environment | {"MQKIT_URL": url}, clear=True):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        yield (runner := CliRunner(tmp_path, url))
    for module in ("shop", "shop_queues"):
        sys.modules.pop(module, None)
    for process in runner.processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def broker(cli):
    with mqkit.connect(cli.url) as broker:
        yield broker


@pytest.fixture
def jobs(broker):
    broker.declare("jobs")
