"""The thread primitives that the engine is built from."""

import heapq
import itertools
import threading
from collections.abc import Callable, Iterable
from contextvars import Context
from time import monotonic

from mqkit.clock import Clock

type StartThread = Callable[[str, Callable[[], object]], threading.Thread]
type _Timer = tuple[float, int, Callable[[], object]]

_MAX_TIMER_WAIT = 60.0


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread. It never inherits the caller's context, which may be a handler's."""
    thread = threading.Thread(target=target, name=f"mqkit-{name}", daemon=True, context=Context())
    thread.start()
    return thread


class AutoResetEvent:
    """Wakes one thread. A `set` before the `wait` is kept, and several count as one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        if self._lock.locked():
            try:  # noqa: SIM105 - suppress() is several times slower
                self._lock.release()
            except RuntimeError:
                pass

    def wait(self, timeout: float | None = None) -> bool:
        return self._lock.acquire(True, -1 if timeout is None else max(timeout, 0))


class Batcher[T]:
    """A thread that processes all queued items at once. Batches grow with load, not by waiting.

    The thread starts with the first item.
    """

    def __init__(
        self,
        name: str,
        process_batch: Callable[[list[T]], None],
        start_thread: StartThread,
        *,
        interval: float | None = None,
        after_batch: Callable[[], None] = lambda: None,
    ) -> None:
        """With `interval`, in seconds, `process_batch` runs at least that often, even with []."""
        self._name = name
        self._process_batch = process_batch
        self._start_thread = start_thread
        self._interval = interval
        self._after_batch = after_batch
        self._items: list[T] = []
        self._event = AutoResetEvent()
        self._start_lock = threading.Lock()  # Acquired once, by the caller that starts the thread.
        self._is_woken = False
        """Whether the thread will check for items again without another wake."""
        self._is_processing = self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return not self._items and not self._is_processing

    def add_items(self, items: Iterable[T]) -> None:
        self._items.extend(items)
        if self._items:
            self._wake_thread()

    def add_item(self, item: T) -> None:
        self._items.append(item)
        if not self._is_woken:
            self._wake_thread()

    def take_items(self) -> list[T]:
        """Only for the batcher's own thread. Adding needs no lock, because only this removes."""
        batch = self._items[:]
        del self._items[: len(batch)]
        return batch

    def close(self) -> None:
        self._is_closed = True
        self._event.set()

    def _wake_thread(self) -> None:
        self._is_woken = True
        if not self._is_closed and self._start_lock.acquire(False):
            self._start_thread(self._name, self._run_batches)
        self._event.set()

    def _run_batches(self) -> None:
        while not self._is_closed:
            self._event.wait(self._interval)
            self._is_woken = False
            if self._items or self._interval:
                self._is_processing = True
                self._process_batch(self.take_items())
                self._is_processing = False
                self._after_batch()


class Timers:
    """Makes short calls on the thread that calls `run`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()  # Protects the two heaps.
        self._monotonic_heap: list[_Timer] = []
        self._clock_heap: list[_Timer] = []
        self._sequence = itertools.count()
        self._event = AutoResetEvent()
        self._is_closed = False

    def call_at(self, due: float, callback: Callable[[], object]) -> None:
        """Call `callback` when the clock, which may be virtual, reaches `due`."""
        self._add_timer(self._clock_heap, due, callback)

    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        """Call `callback` after `delay` seconds of real time."""
        self._add_timer(self._monotonic_heap, monotonic() + delay, callback)

    def run(self) -> None:
        unwatch = self._clock.watch(self._event.set)
        heaps = ((self._monotonic_heap, monotonic), (self._clock_heap, self._clock.time))
        while not self._is_closed:
            for heap, get_time in heaps:
                self._call_due(heap, get_time())
            delays = [heap[0][0] - get_time() for heap, get_time in heaps if heap]
            self._event.wait(min([_MAX_TIMER_WAIT, *delays]))
        unwatch()

    def close(self) -> None:
        self._is_closed = True
        self._event.set()

    def _add_timer(self, heap: list[_Timer], due: float, callback: Callable[[], object]) -> None:
        with self._lock:
            heapq.heappush(heap, (due, next(self._sequence), callback))
        self._event.set()

    def _call_due(self, heap: list[_Timer], now: float) -> None:
        while heap and heap[0][0] <= now:
            with self._lock:
                callback = heapq.heappop(heap)[2]
            callback()
