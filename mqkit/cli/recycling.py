"""Measures a worker process against its limits, and replaces it."""

import atexit
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn

lazy import psutil

from mqkit import ConfigError, Consumer, Message, Observer

_BYTES_PER_UNIT = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


class MessageLimit(Observer):
    """Pauses `consumers` as the last allowed message starts."""

    def __init__(self, max_count: int) -> None:
        self._lock = threading.Lock()  # Protects `remaining_count`.
        self.remaining_count = max_count
        self.consumers: Sequence[Consumer[Any]] = ()

    def handling(self, messages: Sequence[Message[Any]]) -> AbstractContextManager[object]:
        with self._lock:
            self.remaining_count -= len(messages)
        for consumer in self.consumers if self.remaining_count <= 0 else ():
            consumer.pause()
        return nullcontext()


def get_resident_memory() -> int:
    """Return this process's resident memory in bytes."""
    return int(psutil.Process().memory_info().rss)


def parse_size(text: str, flag: str) -> int:
    """Return the bytes in a size such as "512M" or "1.5GiB". Units are powers of 1,024."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([kmg])(?:i?b?)\s*", text.lower())
    if match is None or not float(match[1]):
        raise ConfigError(f"{flag} must be a size such as 512M or 2G, not {text!r:.40}")
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2]])


class FinalAction:
    """Runs an action after the app's exit handlers, so create it before the app is imported."""

    def __init__(self) -> None:
        self._action: Callable[[], object] | None = None
        atexit.register(self._run_action)

    def exit_process(self, code: int, action: Callable[[], object], timeout: float = 5) -> NoReturn:
        """Exit with `code`, and call `action` last, or after `timeout` seconds at most."""
        self._action = action
        timer = threading.Timer(timeout, self._run_action)
        timer.daemon = True
        timer.start()
        sys.exit(code)

    def _run_action(self) -> None:
        if self._action:
            logging.shutdown()
            with suppress(OSError, ValueError):  # Its reader may have exited.
                sys.stdout.flush()
            self._action()


def create_restart_action() -> Callable[[], object]:
    """Return a function that runs this command again, in this process and as it was started."""
    directory, environment = os.getcwd(), dict(os.environ)

    def restart_process() -> None:
        os.chdir(directory)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    return restart_process
