"""The shared brokers as plain processes.

Each broker has a supervisor: a detached process that runs it and holds a lock on its pid file.
The lock is released when the supervisor exits, so a stale pid is never signalled.
"""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from .emulators import SQS, PubSub, select_emulator_jar
from .install import BrokerError
from .kafka import Kafka
from .postgres import Postgres
from .rabbitmq import RabbitMQ
from .redis import Redis
from .server import Server, wait_until

SERVERS: dict[str, Callable[[], Server]] = {
    "redis": Redis,
    "kafka": Kafka,
    "rabbitmq": RabbitMQ,
    "sqs": SQS,
    "pubsub": PubSub,
    "postgres": Postgres,
}


class Processes:
    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory
        self._pstest_marker = state_directory / "pubsub.pstest"

    def list_running(self) -> set[str]:
        return {name for name in SERVERS if self._get_supervisor_pid(name)}

    def start(self) -> dict[str, str]:
        """Start the brokers that are not running, and return every broker's URL by name."""
        with ThreadPoolExecutor(len(SERVERS)) as pool:
            return dict(zip(SERVERS, pool.map(self._start_supervisor, SERVERS), strict=True))

    def get_variables(self) -> dict[str, str]:
        """Return the variables that describe the servers that are running."""
        return {"MQKIT_PUBSUB_SERVER": "pstest" if self._pstest_marker.exists() else "emulator"}

    def stop(self, names: Iterable[str]) -> None:
        supervisor_pids = {name: pid for name in names if (pid := self._get_supervisor_pid(name))}
        for pid in supervisor_pids.values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        wait_until(lambda: self.list_running().isdisjoint(supervisor_pids), "the brokers to stop")

    def supervise_server(self, name: str) -> None:
        """Run the broker `name` in this process until it exits or SIGTERM arrives."""
        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS reports no hard limit but has one.
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(limit, 65_536), limit))
        if name == "pubsub":
            self._pstest_marker.unlink(missing_ok=True)
            if select_emulator_jar() is None:
                self._pstest_marker.touch()
        with SERVERS[name]() as server:
            print(f"The log of {name} is {server.log}", flush=True)
            temporary_path = self._state_directory / f"{name}.tmp"
            temporary_path.write_text(server.url)
            temporary_path.replace(self._state_directory / f"{name}.url")
            server.wait_for_exit()
            sys.exit(f"{name} exited; log tail:\n{server.read_log()[-4000:]}")

    def _start_supervisor(self, name: str) -> str:
        url_path, log_path = (
            self._state_directory / f"{name}.url",
            self._state_directory / f"{name}.log",
        )
        if not self._get_supervisor_pid(name):
            url_path.unlink(missing_ok=True)
            with (
                (self._state_directory / f"{name}.pid").open("w") as pid_file,
                log_path.open("w") as output,
            ):
                fcntl.flock(pid_file, fcntl.LOCK_EX)
                supervisor = subprocess.Popen(
                    [sys.executable, "-m", __package__, "supervise", name],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[pid_file.fileno()],
                    start_new_session=True,
                )
                pid_file.write(str(supervisor.pid))
        # No timeout here: the supervisor limits startup, and a first download is unbounded.
        while self._get_supervisor_pid(name):
            if url_path.exists():
                return url_path.read_text()
            time.sleep(0.1)
        raise BrokerError(f"{name} did not start:\n{log_path.read_text()}")

    def _get_supervisor_pid(self, name: str) -> int | None:
        with (self._state_directory / f"{name}.pid").open("a+") as pid_file:
            try:
                fcntl.flock(pid_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                pid_file.seek(0)
                return int(pid_file.read())
        return None
