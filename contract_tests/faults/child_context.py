"""The configuration, journal and signal handling of a child process."""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import mqkit

from .history import Journal


class ChildContext:
    """Reads `config` as one JSON line from stdin, and exits the process when stdin closes."""

    def __init__(self) -> None:
        self.stopping = False
        signal.signal(signal.SIGTERM, self._handle_sigterm)
        self.config = json.loads(sys.stdin.readline())
        self.name = self.config["name"]
        self.journal = Journal(Path(self.config["directory"]), self.name)
        logging.basicConfig(level=logging.INFO, format="%(created).3f %(name)s %(message)s")
        faulthandler.enable(all_threads=False)
        threading.excepthook = _exit_on_thread_error
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()

    def connect_broker(self, **options: object) -> mqkit.Broker:
        """Connect to the configured URL and namespace. `options` go to `mqkit.connect`."""
        return mqkit.connect(self.config["url"], namespace=self.config["namespace"], **options)

    def wait_for_sigterm(self, *consumers: mqkit.Consumer) -> None:
        """Block until SIGTERM. Exit with status 1 if one of `consumers` reports `stuck`."""
        while not self.stopping:
            if any(consumer.stuck for consumer in consumers):
                sys.exit("a consumer has stopped or is stuck")
            time.sleep(0.1)

    def _handle_sigterm(self, *_: object) -> None:
        self.stopping = True


def _exit_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _exit_on_thread_error(hook_args: threading.ExceptHookArgs) -> None:
    traceback.print_exception(hook_args.exc_value)
    os._exit(1)
