"""How many messages to prefetch: many for fast handlers, none for slow ones. No I/O, no clock."""

from typing import NamedTuple

from mqkit._engine.consume.circuit import Circuit
from mqkit.options import ConsumerOptions

_MAX_HELD = 10_000
"""The most unsettled deliveries of a subscription, unless `prefetch` or `concurrency` is higher."""
_MAX_PULLED = 100_000
"""The same limit for a pulling caller, who decides how many to keep."""
_BUFFER_SECONDS = 0.1
"""How much handler time to keep buffered."""
_MAX_BUFFERED = 2000
"""A larger buffer slows a drain, through cache misses and garbage collections."""
_MAX_GROWTH_FACTOR = 8
_MIN_SUSTAINED_COUNT = 32
"""How many recent pulls or bypassed messages justify a buffer for more of them."""


class PrefetchUsage(NamedTuple):
    """What one subscription holds."""

    held_count: int
    held_bytes: int
    mean_size: int
    blocked_count: int
    """How many wait for their key or their due time, and so occupy no worker."""
    pulled_count: int
    """How many a pulling caller has received and not settled."""


class PrefetchController:
    def __init__(
        self,
        options: ConsumerOptions,
        slots: int,
        priorities: int = 1,
        circuit: Circuit | None = None,
    ) -> None:
        """`slots` is how many messages can run at once. For a pulling caller it varies."""
        self.slots = slots
        self._circuit = circuit
        self._buffer_size = self._bypass_buffer_size = 0
        self._fixed_window = options.prefetch and max(options.prefetch // priorities, 1)
        self._max_bytes = options.prefetch_bytes // priorities
        # At most once, a crash would lose every buffered message.
        self._max_buffer_size = 0 if options.at_most_once else _MAX_BUFFERED
        if options.rate_limit:
            per_buffer = int(options.rate_limit * _BUFFER_SECONDS)
            self._max_buffer_size = min(self._max_buffer_size, per_buffer)
        # With priorities, an urgent message must be available as soon as a worker is free.
        self._keeps_spare = priorities > 1 and not options.at_most_once
        self._mean_runtime: float | None = None

    @property
    def is_probing(self) -> bool:
        """Whether the circuit breaker is open, so that one message is enough."""
        return self._circuit is not None and self._circuit.is_open

    @property
    def window(self) -> int:
        """How many deliveries to hold that are running or able to run."""
        if self.is_probing:
            return 1
        if self._fixed_window:
            return max(self._fixed_window, self.slots)
        return self.slots + max(self._buffer_size, self._bypass_buffer_size)

    def compute_quota(self, usage: PrefetchUsage) -> tuple[int, int]:
        """Return how many a subscription should hold in all, and how many to receive now."""
        window = self.window
        slots = min(self.slots, window)
        spare = slots if self._keeps_spare else 0
        target = window + usage.blocked_count + usage.pulled_count + spare
        fitting = usage.held_count + (self._max_bytes - usage.held_bytes) // usage.mean_size
        limit = min(max(self._fixed_window or _MAX_HELD, window), fitting)
        total = min(target, max(limit, min(slots + usage.pulled_count, _MAX_PULLED)))
        # While the buffer is three quarters full, wait until a larger batch fits.
        is_low = target - usage.held_count > (window - slots) // 4
        return total, total - usage.held_count if is_low else 0

    def record_runtime(self, runtime: float) -> None:
        """Record that handlers recently took `runtime` seconds a message."""
        mean = runtime if self._mean_runtime is None else (self._mean_runtime + runtime) / 2
        self._mean_runtime = mean
        # A slow handler gets no buffer, because another worker may be free sooner.
        target = (
            int(self.slots * _BUFFER_SECONDS / max(mean, 1e-9)) if mean < _BUFFER_SECONDS else 0
        )
        growth_limit = (self.slots + self._buffer_size) * _MAX_GROWTH_FACTOR
        self._buffer_size = min(target, self._max_buffer_size, growth_limit)

    def record_pulls(self, recent_count: int, demand: int) -> None:
        """Callers recently pulled `recent_count` messages, and now wait for `demand`."""
        self._buffer_size = self._size_buffer(recent_count)
        self.slots = demand or min(self._buffer_size, 1)  # A busy caller will soon pull again.

    def record_bypassed(self, recent_count: int) -> None:
        """Record how many recent messages needed no handler, such as duplicates."""
        self._bypass_buffer_size = self._size_buffer(recent_count)

    def count_surplus(self, buffered_count: int) -> int:
        """Return how many buffered messages should be released to other workers."""
        if self.is_probing:
            return max(buffered_count - 1, 0)
        if self._fixed_window or buffered_count <= 2 * self._buffer_size + self.slots:
            return 0
        return buffered_count - self._buffer_size

    def _size_buffer(self, recent_count: int) -> int:
        is_sustained = recent_count >= _MIN_SUSTAINED_COUNT
        return min(recent_count, self._max_buffer_size) if is_sustained else 0
