"""The parent of `mqkit run` with `--processes`, `--reload`, `--max-messages` or `--max-memory`."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy from prometheus_client import multiprocess

from mqkit import ConfigError, Error, NotFound
from mqkit.cli.logs import log
from mqkit.cli.output import print_error
from mqkit.cli.recycling import FinalAction
from mqkit.cli.worker import Health, RunResult, Worker, WorkerConfig

# Not forked: the app's module may have started threads or opened connections.
_CONTEXT = multiprocessing.get_context("spawn")
_POLL_INTERVAL = 0.2
_HEARTBEAT_TIMEOUT = 120.0
"""A child that sends no heartbeat for this many seconds is stuck."""
_EXIT_TIMEOUT = 15.0
"""The seconds that a child may take to exit, after its grace period."""
_CONFIG_EXIT_CODE = 78
"""The exit code of a child that a restart would not help."""


class Supervisor:
    """Restarts worker processes. Only `get_health` may be called outside the main thread."""

    def __init__(self, config: WorkerConfig, count: int, *, reload: bool) -> None:
        self._grace = config.grace
        self._children = [_ChildProcess(config) for _ in range(count)]
        self._reload = reload
        self._signal_count = 0

    def run(self) -> RunResult:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        modification_times = _get_modification_times() if self._reload else None
        try:
            while not self._signal_count:
                for child in self._children:
                    child.check_process(restart=not self._reload)
                time.sleep(2 * _POLL_INTERVAL if self._reload else _POLL_INTERVAL)
                if self._reload and modification_times != (
                    modification_times := _get_modification_times()
                ):
                    log.info("a file has changed; restarting")
                    self._stop_children()
        finally:
            result = self._stop_children()
        return result

    def get_health(self) -> Health:
        """Return STUCK if any child is stuck, and otherwise the best child's health."""
        if self._signal_count:
            return Health.WAITING
        states = [child.get_health() for child in self._children]
        return Health.STUCK if Health.STUCK in states else max(states)

    def _on_signal(self, *_: object) -> None:
        self._signal_count += 1

    def _stop_children(self) -> RunResult:
        """Stop gracefully. Kill the children at the deadline, or on a second signal."""
        for child in self._children:
            child.request_stop()
        deadline = time.monotonic() + self._grace + _EXIT_TIMEOUT
        while self._signal_count < 2 and time.monotonic() < deadline:
            if not any(child.alive for child in self._children):
                break
            time.sleep(_POLL_INTERVAL / 4)
        is_interrupted = any(child.was_interrupted for child in self._children)
        for child in self._children:
            if child.alive:
                log.warning("killing a process that has not stopped; its messages will run again")
            child.kill_process()
        return RunResult.INTERRUPTED if is_interrupted else RunResult.STOPPED


class _ChildProcess:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        # [health, monotonic time]. It has no lock, which a killed child could leave held.
        self._heartbeat = _CONTEXT.RawArray("d", 2)
        self._process: Any = None
        self._started_at = self._restart_at = self._backoff = 0.0

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.is_alive()

    @property
    def was_interrupted(self) -> bool:
        """After a stop request: whether a handler has outlasted the grace period."""
        return self._process is not None and self._process.exitcode in (None, RunResult.INTERRUPTED)

    def get_health(self) -> Health:
        if self._process is None:
            return Health.WAITING
        is_expired = time.monotonic() - self._heartbeat[1] > _HEARTBEAT_TIMEOUT
        return Health.STUCK if is_expired else Health(int(self._heartbeat[0]))

    def check_process(self, *, restart: bool) -> None:
        now = time.monotonic()
        if self._process is None:
            if now >= self._restart_at:
                self._started_at = now
                self._heartbeat[:] = [Health.WAITING, now]
                self._process = self._start_process()
            return
        pid, code = self._process.pid, self._process.exitcode
        if code is None:
            return
        self.kill_process()
        if code == RunResult.RECYCLE:
            return
        outcome = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        if not restart:
            self._restart_at = float("inf")
            log.error("process %d %s; it starts again when a file changes", pid, outcome)
        elif code == _CONFIG_EXIT_CODE:
            raise ConfigError("a worker cannot start, for the reason above")
        else:
            was_stable = now - self._started_at > 30
            self._backoff = 0 if was_stable else min(2 * self._backoff or 0.25, 8)
            self._restart_at = now + self._backoff
            log.error("process %d %s; starting another", pid, outcome)

    def _start_process(self) -> Any:
        process = _CONTEXT.Process(target=_run_worker, args=(self._config, self._heartbeat))
        # The child inherits this, so a Ctrl-C while it is still importing prints no traceback.
        previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            process.start()
        finally:
            signal.signal(signal.SIGINT, previous_handler)
        return process

    def request_stop(self) -> None:
        if self._process:
            self._process.terminate()

    def kill_process(self) -> None:
        process, self._process, self._restart_at = self._process, None, 0
        if process is None:
            return
        process.kill()
        process.join()
        if self._config.metrics:
            multiprocess.mark_process_dead(process.pid)  # type: ignore[no-untyped-call]


def _run_worker(config: WorkerConfig, heartbeat: Any) -> None:
    # Ctrl-C reaches the whole process group, and the parent forwards it as SIGTERM.
    # Not SIG_IGN, which a handler's subprocesses would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    final_action = FinalAction()
    try:
        with Worker(config) as worker:
            threading.Thread(
                target=_send_heartbeats,
                args=(worker, heartbeat),
                name="mqkit-heartbeat",
                daemon=True,
            ).start()
            result = worker.run()
    except Error as error:
        print_error(error)
        sys.exit(_CONFIG_EXIT_CODE if isinstance(error, ConfigError | NotFound) else 1)
    # Without abandoned handlers, a slow exit is usually a flush of buffered sends.
    timeout = 5 if worker.has_abandoned_handlers else _HEARTBEAT_TIMEOUT
    final_action.exit_process(result, lambda: os._exit(result), timeout)


def _send_heartbeats(worker: Worker, heartbeat: Any) -> None:
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        heartbeat[:] = [worker.get_health(), time.monotonic()]
        time.sleep(_POLL_INTERVAL)
    os.kill(os.getpid(), signal.SIGTERM)  # The parent has exited.


def _get_modification_times() -> dict[Path, int]:
    """Return the mtime of the config file and of each Python file under the working directory."""
    config = os.environ.get("MQKIT_CONFIG")
    times = {}
    for path in (*_find_python_files(), *([Path(config)] if config else ())):
        with suppress(OSError):  # An editor is replacing it.
            times[path] = path.stat().st_mtime_ns
    return times


def _find_python_files() -> Iterator[Path]:
    for directory, directories, files in os.walk("."):
        if "pyvenv.cfg" in files:
            directories.clear()
        directories[:] = [name for name in directories if name[0] != "." and name != "node_modules"]
        yield from (Path(directory, name) for name in files if name.endswith(".py"))
