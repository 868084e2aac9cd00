"""Threads for parallel requests. `concurrent.futures` refuses work during the flush at exit."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

_Call = Callable[[], object]

_IDLE_TIMEOUT = 0.25


class Pool:
    """Starts threads named `name` on demand. They end after 0.25 s idle, so it has no `close`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle_queues: list[SimpleQueue[_Call]] = []

    def start(self, call: _Call) -> None:
        """Run `call` on another thread, without queueing."""
        try:
            self._idle_queues.pop().put(call)
        except IndexError:
            call_queue: SimpleQueue[_Call] = SimpleQueue()
            call_queue.put(call)
            Thread(target=self._run_thread, args=[call_queue], name=self._name, daemon=True).start()

    def map[T, R](self, function: Callable[[T], R], items: Sequence[T], width: int) -> list[R]:
        """Return `function(item)` for each of `items`, in order. `function` must not raise.

        Up to `width` calls run at a time, some on the caller's thread.
        """
        remaining = deque(enumerate(items))
        results: dict[int, R] = {}
        finished: SimpleQueue[None] = SimpleQueue()

        def run_items() -> None:
            try:
                while True:
                    try:
                        index, item = remaining.popleft()
                    except IndexError:
                        return
                    results[index] = function(item)
            finally:
                finished.put(None)

        worker_count = 1
        with suppress(RuntimeError):  # If no thread can be started, this one does the work.
            while worker_count < min(width, len(items)) and remaining:
                self.start(run_items)
                worker_count += 1
        run_items()
        for _ in range(worker_count):
            finished.get()
        return [results[index] for index in range(len(items))]

    def _run_thread(self, call_queue: SimpleQueue[_Call]) -> None:
        while True:
            try:
                call = call_queue.get(timeout=_IDLE_TIMEOUT)
            except Empty:
                with suppress(ValueError):  # `start` has just taken this queue, to add a call.
                    self._idle_queues.remove(call_queue)
                    return
            else:
                call()
                del call
                self._idle_queues.append(call_queue)
