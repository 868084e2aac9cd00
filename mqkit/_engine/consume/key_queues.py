"""One FIFO queue for each ordering key that has a message in flight."""

import threading
from collections import deque
from collections.abc import Callable, Iterable


class KeyQueues[T]:
    """A key's head is not stored, only the items behind it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Protects `_queues` and `queued_count`.
        self._queues: dict[str, deque[T]] = {}
        self.queued_count = 0

    def add_items(self, items: Iterable[tuple[str | None, T]]) -> list[T]:
        """Enqueue (key, item) pairs. Returns the new heads, and the items whose key is None."""
        heads, queues = [], self._queues
        with self._lock:
            for key, item in items:
                if key is None:
                    heads.append(item)
                elif key in queues:
                    queues[key].append(item)
                    self.queued_count += 1
                else:
                    queues[key] = deque()
                    heads.append(item)
        return heads

    def advance_head(self, key: str) -> T | None:
        """Remove the head of `key`, and return the next head if there is one."""
        with self._lock:
            if queue := self._queues[key]:
                self.queued_count -= 1
                return queue.popleft()
            del self._queues[key]
            return None

    def take_while(self, key: str, predicate: Callable[[T], bool]) -> list[T]:
        """Remove the items behind the head of `key`, up to the first that fails `predicate`."""
        taken = []
        with self._lock:
            queue = self._queues.get(key)
            while queue and predicate(queue[0]):
                taken.append(queue.popleft())
            self.queued_count -= len(taken)
        return taken
