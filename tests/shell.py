"""Runs shell scripts in a clean environment, for tests of the commands in the docs."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from contract_tests.waiting import TEST_TIMEOUT

ROOT = Path(__file__).parent.parent


class Shell:
    """Runs scripts in `directory`, with this Python first on PATH and no inherited MQKIT_*.

    `variables` are added to the environment. Leaving the `with` block kills running scripts.
    """

    def __init__(self, directory, **variables):
        self.directory = directory
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("MQKIT_", "PYTEST_", "PYTHONPATH", "DATABASE_URL"))
        }
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = inherited | {"PATH": path, "COLUMNS": "200"} | variables
        self._processes = []

    def run(self, script, **variables):
        """Run `script`, assert that it exits with status 0, and return its standard output."""
        __tracebackhide__ = True
        process = self.start(script, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **variables)
        output, errors = process.communicate(timeout=TEST_TIMEOUT)
        assert process.returncode == 0, f"{script}\n{output}{errors}"
        return output

    def start(self, script, stdout=None, stderr=None, **variables):
        """Start `script` in its own process group, and return its `Popen`."""
        process = subprocess.Popen(
            ["sh", "-ec", script],
            cwd=self.directory,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for process in self._processes:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
