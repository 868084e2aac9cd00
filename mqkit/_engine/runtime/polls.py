"""Long polls that continue across `receive` calls, for brokers that charge per request."""

from collections.abc import Callable
from functools import partial
from threading import Condition

from mqkit._engine.runtime.pool import Pool


class Polls[P, D]:
    """Runs long polls on background threads, and buffers their results briefly for `take`.

    `P` describes one poll, such as a message count. `D` is a delivery. `_changed` guards all state.

    Args:
        name: The name of the threads.
        lease: The lease of a delivery, in seconds. Results are buffered for a quarter of it, and
            for one second at most.
        fetch: Makes one poll and returns its deliveries.
        release: Releases the deliveries of a poll that were not taken in time.
    """

    def __init__(
        self,
        name: str,
        lease: float,
        fetch: Callable[[P], list[D]],
        release: Callable[[P, list[D]], object],
    ) -> None:
        self._pool = Pool(name)
        self._buffer_seconds = min(1.0, lease / 4)
        self._fetch = fetch
        self._release = release
        self._changed = Condition()
        self._in_flight: list[P] = []
        self._batches: list[list[D]] = []
        self._buffering_count = 0  # Threads that may still have to release their batch.
        self._error: Exception | None = None
        self._is_enabled = True
        self._is_woken = False

    def take(self, limit: int, timeout: float, next_poll: Callable[[list[P]], P | None]) -> list[D]:
        """Return buffered deliveries, or raise the error of a failed poll if there are none.

        Args:
            limit: The maximum number of deliveries.
            timeout: How long to wait for one, in seconds.
            next_poll: Called while the buffer is empty, with the polls in flight. Returns another
                poll to start, or None.
        """

        def is_ready() -> bool:
            if self._error or self._is_woken or any(self._batches):
                return True
            while (poll := next_poll(self._in_flight)) is not None:
                self._pool.start(partial(self._run_poll, poll))
                self._in_flight.append(poll)
            return False

        with self._changed:
            self._changed.wait_for(is_ready, timeout)
            self._is_woken = False
            taken: list[D] = []
            for batch in self._batches:
                free_slots = limit - len(taken)
                taken += batch[:free_slots]
                del batch[:free_slots]
            if taken:
                self._changed.notify_all()
            elif self._error:
                error, self._error = self._error, None
                raise error
            return taken

    def want(self, enabled: bool) -> None:
        """Enable or disable buffering. While `enabled` is False, results are released at once."""
        with self._changed:
            self._is_enabled = enabled
            self._changed.notify_all()

    def wake(self) -> None:
        """Make a blocked `take` return."""
        with self._changed:
            self._is_woken = True
            self._changed.notify_all()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the polls in flight, and release their results.

        A poll is never cancelled, because the broker may lease a message to a disconnected client.
        """
        self.want(False)
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight, timeout)
            self._changed.wait_for(lambda: not self._buffering_count, 2.0)

    def _run_poll(self, poll: P) -> None:
        batch, error = [], None
        try:
            batch = self._fetch(poll)
        except Exception as failure:  # Also a bug, which must not leave the poll in flight.
            error = failure
        with self._changed:
            self._in_flight.remove(poll)
            self._error = error or self._error
            self._batches.append(batch)
            self._buffering_count += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not batch or not self._is_enabled, self._buffer_seconds)
            self._batches = [other for other in self._batches if other is not batch]
        try:
            if batch:
                self._release(poll, batch)  # If this fails, their leases expire.
        finally:
            with self._changed:
                self._buffering_count -= 1
                self._changed.notify_all()
