"""The lifecycle of a broker process: start, kill, restart and stop."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from .install import BrokerError
from .ports import Ports

START_TIMEOUT = 170


def wait_until(condition: Callable[[], object], description: str) -> None:
    deadline = time.monotonic() + START_TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise BrokerError(f"timed out after {START_TIMEOUT} s waiting for {description}")
        time.sleep(0.05)


class Service(ABC):
    """A context manager that calls `start` on entry and `stop` on exit."""

    @abstractmethod
    def start(self) -> None:
        """Start the parts that are not running, and block until all are ready."""

    @abstractmethod
    def stop(self) -> None:
        """Stop permanently and delete the data."""

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


class Server(Service):
    """One process on a loopback port, with a temporary directory for its data and its log."""

    ready_line: str
    """The log text that shows that the server is ready."""

    def __init__(self) -> None:
        self.name = type(self).__name__.lower()
        self.directory = Path(tempfile.mkdtemp(prefix=f"mqkit-{self.name}-"))
        self.log = self.directory / "server.log"
        self.ports = Ports()
        self.port = self.ports.reserve_port()
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    @property
    @abstractmethod
    def url(self) -> str: ...

    @abstractmethod
    def prepare_command(self) -> Sequence[str | Path]:
        """Install and configure the program, and return its command. Called for each start."""

    def get_environment(self) -> dict[str, str]:
        """Return the program's complete environment, which excludes the user's own settings."""
        return {"PATH": os.environ["PATH"], "HOME": str(self.directory), "LANG": "C.UTF-8"}

    def get_user(self) -> str | None:
        """Return the user to run as, or None for the current user."""
        return None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def is_ready(self) -> bool:
        return self.ready_line in self.read_log()

    def start(self) -> None:
        self.spawn_process()
        self.wait_until_ready()

    def spawn_process(self) -> None:
        """Start the process without waiting until it is ready."""
        if self.running:
            return
        self.kill()
        command = self.prepare_command()
        # The watchdog leads the server's process group and kills the group when its stdin closes,
        # so that no server outlives a killed test run.
        self._watchdog = subprocess.Popen(
            ["sh", "-c", "read _; kill -9 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=self.get_environment(),
                user=self.get_user(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._watchdog.pid,
            )

    def wait_until_ready(self) -> None:
        try:
            wait_until(self._check_ready, f"{self.name} to start")
        except BrokerError as error:
            raise BrokerError(f"{error}; log tail:\n{self.read_log()[-4000:]}") from None

    def send_signal(self, number: int) -> None:
        """Send signal `number` to the process, such as SIGSTOP to suspend the broker."""
        if self._process:
            self._process.send_signal(number)

    def wait_for_exit(self) -> None:
        """Block until the process exits."""
        if self._process:
            self._process.wait()

    def kill(self) -> None:
        """Send SIGKILL. The data is kept, and `start` restarts the server on the same port."""
        if self._watchdog:
            with suppress(ProcessLookupError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
            self.wait_for_exit()
            self._watchdog = self._process = None

    def stop(self) -> None:
        self.kill()
        self.ports.release()
        shutil.rmtree(self.directory, ignore_errors=True)

    def _check_ready(self) -> bool:
        if not self.running:
            raise BrokerError(f"{self.name} exited while starting")
        return self.is_ready()

    def read_log(self) -> str:
        """Return the process's output since its last start."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")


class Cluster[Node: Server](Service):
    """Servers that run together. Each of `nodes` can be killed and restarted individually."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    @property
    def port(self) -> int:
        return self.nodes[0].port

    def start(self) -> None:
        # No node is ready until it has a quorum, so all are launched first.
        for node in self.nodes:
            node.spawn_process()
        for node in self.nodes:
            node.wait_until_ready()

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()

    def stop(self) -> None:
        for node in self.nodes:
            node.stop()
