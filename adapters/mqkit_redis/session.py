"""A consumer's membership of a group, and the settlement of its deliveries.

Redis has no leases, so each consumer records one lease for all its pending entries in the group's
sorted set of members. Its entries can be claimed only after it is removed from that set, and it
never rejoins. One membership check therefore proves that it still owns a whole batch.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from threading import Event
from time import monotonic
from typing import Any

from mqkit.adapter import Delivery, Error, Failures, Inlet, LeaseLost, Place, Subscription, Terms
from mqkit_redis import scripts
from mqkit_redis.client import Client, to_milliseconds
from mqkit_redis.entries import StreamSource
from mqkit_redis.keys import InletKeys

type EntryKey = tuple[StreamSource, bytes]

CLOSE_TIMEOUT = 2.0


class Session(Subscription):
    """The part of `mqkit.adapter.Subscription` that ordered and unordered channels share."""

    def __init__(self, client: Client, inlet: Inlet, terms: Terms, body_field: bytes) -> None:
        self._client = client
        self._terms = terms
        self._keys = keys = InletKeys(inlet)
        self._name = f"mqkit-{os.urandom(8).hex()}".encode()
        external, envelope = bool(inlet.channel.address), inlet.channel.envelope
        self._streams = [
            StreamSource(key, body_field, external=external, envelope=envelope)
            for key in keys.streams
        ]
        has_retry = Place.RETRY in terms.facilities.places
        self._retries = [StreamSource(key, envelope=envelope) for key in keys.retries if has_retry]
        self._is_shared_group = bool(inlet.address)
        """Whether the group may include other clients, which ignore mqkit's leases."""
        self._in_flight: set[Delivery] = set()
        """Several threads change this set, each with one atomic operation."""
        self._wake_event = Event()
        self._extended_at = 0.0
        self._run_script(scripts.JOIN, keys.streams)

    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        return self._settle_deliveries("ack", deliveries, durable=confirm)

    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        return self._settle_deliveries("release", deliveries)

    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        # If the connection hangs, there must be time to try another before the lease expires.
        timeout = min(self._client.timeout, max(self._terms.lease / 3, 1))
        lost = self._run_settle_script(
            "extend", deliveries if self._is_shared_group else (), timeout
        )
        failures = self._to_failures(deliveries, lost)
        self._in_flight.difference_update([deliveries[index] for index in failures])
        return failures

    def wake(self) -> None:
        self._wake_event.set()

    def close(self) -> None:
        streams = [source.key for source in (*self._streams, *self._retries)]
        timeout = min(self._client.timeout, CLOSE_TIMEOUT)
        with suppress(Error):
            self._run_script(scripts.LEAVE, [self._keys.owners, *streams], (), timeout)

    def _run_script(
        self,
        script: scripts.Script,
        keys: Sequence[bytes],
        args: Sequence[Any] = (),
        timeout: float | None = None,
        *,
        durable: bool = False,
    ) -> Any:
        """Run a script that starts with `session.lua`, which also extends the lease."""
        started = monotonic()
        reply = self._client.run_script(
            script,
            [self._keys.members, self._keys.wakeup, *keys],
            [self._keys.group, self._name, to_milliseconds(self._terms.lease), *args],
            timeout,
            durable=durable,
        )
        self._extended_at = started
        return reply

    def _run_blocking_read(self, command: tuple[Any, ...], wait: float) -> Any:
        """Run a read that blocks for up to `wait` seconds. Raises `ReadInterrupted`."""
        timeout = wait + self._client.timeout
        return self._client.run_command(
            self._keys.members, command, timeout, wake_event=self._wake_event
        )

    def _track_deliveries(self, deliveries: list[Delivery]) -> list[Delivery]:
        if deliveries and monotonic() - self._extended_at > self._terms.lease:
            self.extend(())  # This process was suspended, so the lease may have expired.
        self._in_flight.update(deliveries)
        return deliveries

    def _settle_deliveries(
        self, action: str, deliveries: Sequence[Delivery], *, durable: bool = False
    ) -> Failures:
        # Skip deliveries that were already settled: another consumer may now own them.
        in_flight = self._in_flight
        lost = self._run_settle_script(
            action, filter(in_flight.__contains__, deliveries), durable=durable
        )
        in_flight.difference_update(deliveries)
        return self._to_failures(deliveries, lost)

    def _run_settle_script(
        self,
        action: str,
        deliveries: Iterable[Delivery],
        timeout: float | None = None,
        *,
        durable: bool = False,
    ) -> set[EntryKey]:
        """Apply `action` to `deliveries`, and return the entries that another consumer owns."""
        by_source: defaultdict[StreamSource, list[bytes]] = defaultdict(list)
        for delivery in deliveries:
            by_source[delivery.source].append(delivery.handle)
        args: list[Any] = [action, int(self._is_shared_group)]
        for source, ids in by_source.items():
            args += int(not source.external), len(ids)
            args += ids
        streams = [source.key for source in by_source]
        lost = self._run_script(scripts.SETTLE, streams, args, timeout, durable=durable)
        return {(source, id) for source, ids in zip(by_source, lost, strict=True) for id in ids}

    @staticmethod
    def _to_failures(deliveries: Sequence[Delivery], lost: set[EntryKey]) -> Failures:
        if not lost:
            return {}
        error = LeaseLost("another consumer of the Redis group has claimed the message")
        return {
            index: error
            for index, delivery in enumerate(deliveries)
            if (delivery.source, delivery.handle) in lost
        }
