"""The state of a consumer's circuit breaker. The policy feeds it, and the dispatcher obeys it."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable

from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.runtime.backoff import log
from mqkit.clock import Clock, to_seconds
from mqkit.retry import CircuitBreaker

_MAX_FREE_DURATION = 3600.0
"""After this many seconds open, failed probes spend attempts, so that attempts stay finite."""


class Circuit:
    """Counts each message once, so that one bad message cannot open it."""

    def __init__(self, options: CircuitBreaker, description: str, clock: Clock) -> None:
        """`description` names the destination in logs."""
        self._window_size = max(options.min_calls, 2)
        self._threshold = max(math.ceil(options.failure_ratio * self._window_size), 2)
        self._reset_timeout = to_seconds(options.reset_timeout, "reset_timeout")
        self._description = description
        self._clock = clock
        self._lock = threading.Lock()  # Protects what follows.
        self._has_failed: OrderedDict[str, bool] = OrderedDict()
        """The latest result of each recent message, by id."""
        self._failure_count = 0
        self._opened_at = 0.0
        self._probe: InFlightMessage | None = None
        self.is_open = False
        self.next_probe_at = 0.0
        self.on_change: Callable[[], None] = lambda: None
        """Called when a message may have become able to start. Set by the dispatcher."""

    @property
    def can_probe(self) -> bool:
        return self._probe is None and self._clock.time() >= self.next_probe_at

    def start_probe(self, take_message: Callable[[], InFlightMessage]) -> InFlightMessage:
        """Return `take_message()` as the probe. Raises `IndexError` if none may start."""
        with self._lock:
            if not self.can_probe:
                raise IndexError
            self._probe = probe = take_message()
            return probe

    def record_success(self, message: InFlightMessage) -> None:
        with self._lock:
            if not self.is_open:
                self._add_result(message.event.id, has_failed=False)
                return
            if message is not self._probe:  # It started before the circuit opened.
                return
            self.is_open, self._probe, self._failure_count = False, None, 0
            self._has_failed.clear()
        log.info("the circuit breaker of %s has closed", self._description)
        self.on_change()

    def record_failure(self, message: InFlightMessage) -> bool:
        """Return whether the failure is attributed to an outage, and so spends no attempt."""
        now = self._clock.time()
        with self._lock:
            if self.is_open:
                if message is self._probe:
                    self.next_probe_at = now + self._reset_timeout
                return now - self._opened_at < _MAX_FREE_DURATION
            self._add_result(message.event.id, has_failed=True)
            if len(self._has_failed) < self._window_size or self._failure_count < self._threshold:
                return False
            self._opened_at, self.next_probe_at = now, now + self._reset_timeout
            self.is_open, failure_count = True, self._failure_count
        template = "the circuit breaker of %s has opened, because %d of the last %d messages failed"
        log.warning(template, self._description, failure_count, self._window_size)
        return True

    def end_probe(self, message: InFlightMessage) -> None:
        """Call for each settled message. After an inconclusive probe, another can start."""
        if message is self._probe:
            self._probe = None
            self.on_change()

    def _add_result(self, id: str, *, has_failed: bool) -> None:
        results = self._has_failed
        self._failure_count += has_failed - results.pop(id, False)
        results[id] = has_failed
        if len(results) > self._window_size:
            self._failure_count -= results.popitem(last=False)[1]
