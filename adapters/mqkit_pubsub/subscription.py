"""Long pulls on a group's subscription and on its retry subscription."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic, time
from typing import Any

from mqkit.adapter import Delivery, Failures, Polls, Subscription, Terms
from mqkit_pubsub.connection import Connection
from mqkit_pubsub.encoding import decode_messages, get_due_time
from mqkit_pubsub.leases import MAX_DEADLINE, ack_deliveries, pull_messages, set_deadlines

_RESPONSE_SECONDS = 0.25
"""The usual upper bound for the response to a pull of a subscription that is not empty."""
_BACKLOG_COUNT = 100
"""A pull that returns this many messages suggests a backlog, even if it is below its limit."""
_BATCH_SECONDS = 0.02


@dataclass(eq=False)
class _Source:
    """A Pub/Sub subscription, with at most one pull in flight."""

    path: str
    has_delays: bool
    count: int = 1
    """The `max_messages` of its pull."""
    delayed_count: int = 0
    """The number of messages in the last pull that were not yet due."""


class PubSubSubscription(Subscription):
    def __init__(self, connection: Connection, main: str, retry: str | None, terms: Terms) -> None:
        self._connection = connection
        self._sources = [_Source(main, False), *([_Source(retry, True)] if retry else [])]
        self._lease = math.ceil(terms.lease)
        # A dead connection shows only when a pull times out. A dead worker's pull must also end
        # before its leases expire, or it could receive the same messages again and raise their
        # delivery counts.
        self._pull_seconds = max(2.0, min(2 * connection.timeout, terms.lease * 2 / 3, 60.0))
        self._polls = Polls(
            "mqkit-pubsub-pull", terms.lease, self._receive_from, self._release_unused
        )
        self._pulled_at = -math.inf
        self._released_source: _Source | None = None

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        # Prefer the source whose messages were last released. Otherwise they could be released
        # until they reach the delivery limit.
        first, self._released_source = self._released_source, None
        sources = [first] if first else self._sources
        return self._polls.take(limit, timeout, partial(self._get_next_pull, sources, limit))

    def resize(self, prefetch: int) -> None:
        self._polls.want(prefetch > 0)

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        return ack_deliveries(self._connection, deliveries)

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        # The emulator reorders a nacked message within its key, but not an expired one.
        return set_deadlines(self._connection, deliveries, [1 if d.key else 0 for d in deliveries])

    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        return set_deadlines(self._connection, deliveries, self._lease)

    def wake(self) -> None:
        self._polls.wake()

    def close(self) -> None:
        self._polls.close(max(0.0, self._pulled_at + _RESPONSE_SECONDS - monotonic()))

    def _get_next_pull(
        self, sources: list[_Source], limit: int, in_flight: list[_Source]
    ) -> _Source | None:
        for source in sources:
            if source not in in_flight:
                # Double the pull size while the messages are not yet due.
                source.count = max(limit, 2 * source.delayed_count)
                self._pulled_at = monotonic()
                return source
        return None

    def _release_unused(self, source: _Source, deliveries: list[Delivery]) -> None:
        self._released_source = source
        self.release(deliveries)

    def _receive_from(self, source: _Source) -> list[Delivery]:
        received = self._pull_batch(source.path, source.count)
        deliveries = decode_messages(received, source.path)
        delays = (
            _get_retry_delays(deliveries, received) if source.has_delays else [0] * len(deliveries)
        )
        # A pull leases for the subscription's ack deadline, which is not this consumer's lease.
        for error in set_deadlines(
            self._connection, deliveries, [delay or self._lease for delay in delays]
        ).values():
            raise error
        due = [delivery for delivery, delay in zip(deliveries, delays, strict=True) if not delay]
        source.delayed_count = len(deliveries) - len(due)
        return due

    def _pull_batch(self, path: str, count: int) -> list[Any]:
        """Pull, and repeat briefly under a backlog, so that one lease request covers more."""
        received = batch = pull_messages(self._connection, path, count, self._pull_seconds)
        deadline = monotonic() + _BATCH_SECONDS
        while len(batch) >= _BACKLOG_COUNT and len(received) < count and monotonic() < deadline:
            batch = pull_messages(self._connection, path, count - len(received), 0)
            received += batch
        return received


def _get_retry_delays(retries: list[Delivery], received: Sequence[Any]) -> list[int]:
    """Return the seconds until each retry is due, to be set as its ack deadline.

    Pub/Sub counts the expiry of that deadline as a delivery. No delay exceeds the maximum deadline,
    so this happens at most once, and is subtracted from `redeliveries`.
    """
    now, delays = time(), []
    for delivery, each in zip(retries, received, strict=True):
        delay, due = 0, get_due_time(each.message)
        if due and delivery.redeliveries:
            delivery.redeliveries -= 1
        elif due and due > now:
            delay = math.ceil(min(due - now, MAX_DEADLINE))
        delays.append(delay)
    return delays
