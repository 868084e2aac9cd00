"""Runs a library's steps in a child process, or in this process for profiling."""

import json
import select
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path
from profiling import tracing
from typing import Any

from benchmarks import steps
from benchmarks.libraries import ENVIRONMENTS_DIRECTORY, PACKAGE_DIRECTORY, Library
from benchmarks.run_config import BenchmarkError, RunConfig

LOG_DIRECTORY = ENVIRONMENTS_DIRECTORY / "logs"


class Runner:
    """Reuses one child process for a library's steps, and replaces it after a failure."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._process: subprocess.Popen[str] | None = None
        self._log_mode = "w"

    def run_step(self, step: str, config: RunConfig, *arguments: Any) -> Any:
        try:
            process = self._process or self._start_process(config.broker)
            return self._send_request(process, step, config, arguments)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._temporary_directory.cleanup()
            self._process = None

    def _send_request(
        self, process: subprocess.Popen[str], step: str, config: RunConfig, arguments: Any
    ) -> Any:
        assert process.stdin and process.stdout
        request = [self.library.client_module, step, asdict(config), arguments]
        print(json.dumps(request), file=process.stdin, flush=True)
        timeout = 90 + config.message_count / 5000
        if not select.select([process.stdout], [], [], timeout)[0]:
            raise BenchmarkError(f"step {step} timed out after {timeout:.0f} s")
        response = json.loads(process.stdout.readline() or '{"error": "the child process exited"}')
        if "error" in response:
            raise BenchmarkError(response["error"])
        return response["result"]

    def _start_process(self, broker: str) -> subprocess.Popen[str]:
        LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
        self._temporary_directory = tempfile.TemporaryDirectory()
        working_directory = PACKAGE_DIRECTORY.parent
        if self.library.interpreter:
            # The working directory is first on sys.path, so it holds the harness and no mqkit.
            working_directory = Path(self._temporary_directory.name)
            (working_directory / PACKAGE_DIRECTORY.name).symlink_to(PACKAGE_DIRECTORY)
        with (LOG_DIRECTORY / f"{self.library.name}-{broker}.log").open(self._log_mode) as log:
            self._process = subprocess.Popen(
                [self.library.python, "-m", "benchmarks.steps"],
                cwd=working_directory,
                env=self.library.environment_variables | {"TMPDIR": self._temporary_directory.name},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._log_mode = "a"
        return self._process


class LocalRunner(Runner):
    """Runs steps in this process, so that an external profiler can sample them."""

    def run_step(self, step: str, config: RunConfig, *arguments: Any) -> Any:
        return steps.run_step(self.library.client_module, step, config, *arguments)


class ProfilingRunner(LocalRunner):
    """Profiles the step named `step` on all threads. `profile` holds its last run."""

    def __init__(self, library: Library, step: str) -> None:
        super().__init__(library)
        self._step = step
        self.profile = tracing.Profile()

    def run_step(self, step: str, config: RunConfig, *arguments: Any) -> Any:
        if step != self._step:
            return super().run_step(step, config, *arguments)
        with tracing.Profile() as self.profile:
            return super().run_step(step, config, *arguments)
