"""Counts handler calls. Peers' environments import this, so it uses no third-party module."""

import sys
import threading
import time
from array import array
from typing import NamedTuple

from benchmarks.run_config import STALL_TIMEOUT, BenchmarkError


class Checkpoint(NamedTuple):
    """The clocks, in seconds, when `handled_count` messages had been handled."""

    handled_count: int
    wall_time: float
    cpu_time: float


class HandlerCounter:
    """Records the index of each handled message.

    It takes a checkpoint at the first message, at `warmup_count` and at `expected_count`.
    """

    def __init__(self, expected_count: int, warmup_count: int = 0) -> None:
        # The garbage collector would traverse a list, at a cost proportional to its length.
        self.indexes = array("q")
        self.checkpoints: list[Checkpoint] = []
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._warmup_count = warmup_count
        self._expected_count = expected_count
        self._next_checkpoint = 1

    def set_expected_count(self, expected_count: int) -> None:
        self._expected_count = self._next_checkpoint = expected_count
        self._done.clear()

    def record_message(self, index: int) -> None:
        self.indexes.append(index)
        if len(self.indexes) >= self._next_checkpoint:
            self._add_checkpoint()

    def record_batch(self, indexes: list[int]) -> None:
        self.indexes.fromlist(indexes)
        if len(self.indexes) >= self._next_checkpoint:
            self._add_checkpoint()

    def wait_until_done(self) -> Checkpoint:
        """Block until the expected count is reached, and return that checkpoint."""
        previous_count = len(self.indexes)
        while not self._done.wait(STALL_TIMEOUT):
            if len(self.indexes) == previous_count:
                raise BenchmarkError(
                    f"stalled for {STALL_TIMEOUT:g} s after handling "
                    f"{previous_count} of {self._expected_count} messages"
                )
            previous_count = len(self.indexes)
        return self.checkpoints[-1]

    def check_all_handled(self, message_count: int) -> None:
        """Raise `BenchmarkError` unless every index below `message_count` was recorded."""
        if missing_count := len(set(range(message_count)).difference(self.indexes)):
            raise BenchmarkError(f"never handled {missing_count} of {message_count} messages")

    def _add_checkpoint(self) -> None:
        with self._lock:
            if (count := len(self.indexes)) < self._next_checkpoint:
                return
            self.checkpoints.append(Checkpoint(count, time.monotonic(), time.process_time()))
            if count >= self._expected_count:
                self._next_checkpoint = sys.maxsize
                self._done.set()
            elif count < self._warmup_count:
                self._next_checkpoint = self._warmup_count
            else:
                self._next_checkpoint = self._expected_count
