"""Starts, signals and restarts the child processes of a scenario."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

from ..brokers import LOOPBACK_GUARDS
from ..waiting import TEST_TIMEOUT
from .checker import Violation


@dataclass(eq=False)
class ChildProcess:
    name: str
    module: str
    process: subprocess.Popen[bytes]
    stopping: bool = False


class ProcessGroup:
    """Runs modules of this package as child processes.

    Each child receives `config` and one of `urls`, assigned round-robin. It writes its log and its
    journal to `directory`.
    """

    def __init__(self, directory: Path, urls: Sequence[str], **config: object) -> None:
        self._directory = directory
        self._urls = urls
        self._config = config | {"directory": str(directory)}
        self._indexes = count()
        self._lock = threading.RLock()
        self._children: list[ChildProcess] = []
        self.violations: list[Violation] = []
        """One for each child that exited with an error or ignored SIGTERM."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for child in self._children:
            child.process.kill()
            child.process.communicate()

    def start_child(self, module: str) -> ChildProcess:
        """Run `module`, a name relative to this package, in a new process."""
        with self._lock:
            index = next(self._indexes)
            name = f"{module}{index}"
            with (self._directory / f"{name}.log").open("wb") as log_file:
                process = subprocess.Popen(
                    [sys.executable, "-m", f"{__package__}.{module}"],
                    stdin=subprocess.PIPE,
                    stdout=log_file,
                    stderr=log_file,
                    env=os.environ | LOOPBACK_GUARDS,
                    bufsize=0,
                )
            config = self._config | {"name": name, "url": self._urls[index % len(self._urls)]}
            process.stdin.write(json.dumps(config).encode() + b"\n")
            self._children.append(child := ChildProcess(name, module, process))
            return child

    def get_active_children(self, module: str) -> list[ChildProcess]:
        """Return the children that run `module` and have not been signalled to stop."""
        with self._lock:
            return [c for c in self._children if c.module == module and not c.stopping]

    def terminate_child(self, child: ChildProcess, signal_number: int = signal.SIGTERM) -> None:
        """Send `signal_number` to `child`, without waiting for its exit or restarting it."""
        child.stopping = True
        child.process.send_signal(signal_number)

    def replace_child(self, child: ChildProcess, signal_number: int) -> None:
        """Send `signal_number` to `child`, and start another process with the same module."""
        with self._lock:
            if not child.stopping:
                self.terminate_child(child, signal_number)
                self.start_child(child.module)

    def reap_children(self) -> None:
        """Remove the children that have exited, and restart those not signalled to stop."""
        with self._lock:
            for child in [c for c in self._children if c.process.poll() is not None]:
                self._children.remove(child)
                child.process.stdin.close()
                if child.process.returncode not in (0, -signal.SIGKILL, -signal.SIGTERM):
                    self._add_violation(child, f"exited with status {child.process.returncode}")
                if not child.stopping:
                    self.start_child(child.module)

    def stop_children(self, module: str) -> None:
        """Send SIGTERM to every child that runs `module`, and wait for them to exit."""
        for child in self.get_active_children(module):
            self.terminate_child(child)
        deadline = time.monotonic() + TEST_TIMEOUT
        for child in [c for c in self._children if c.module == module]:
            try:
                child.process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                self._add_violation(child, f"still running {TEST_TIMEOUT:g} s after SIGTERM")
                child.process.kill()
                child.process.wait()
        self.reap_children()

    def _add_violation(self, child: ChildProcess, detail: str) -> None:
        log = (self._directory / f"{child.name}.log").read_text(errors="replace")
        self.violations.append(Violation("process", child.name, f"{detail}:\n{log[-1500:]}"))
