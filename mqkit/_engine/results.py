"""Stores handlers' results, and waits for them."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Any

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.runtime.waiters import Waiter
from mqkit._wire import result
from mqkit._wire.envelope import Event, get_idempotency_key
from mqkit._wire.metadata import DeliveryMetadata
from mqkit.clock import Duration, to_seconds
from mqkit.destinations import Group, Topic
from mqkit.errors import ConfigError, ResultTimeout, Unavailable

_NONE_RESULT = result.encode_result(None)


class ResultStore:
    """One group's results. Its methods are safe to repeat, and raise the store's errors.

    A result is stored by message id. It is also stored by send id, because a sender may reuse an
    id, and by idempotency key, for the duplicates that will not run.
    """

    def __init__(self, bound: BoundDestination, group: Group | None) -> None:
        destination = bound.destination
        if not destination.result_ttl:
            raise ConfigError(f"{destination} keeps no results; give it results=True")
        self._ttl = destination.result_ttl
        self._dedupe_window = destination.dedupe_window
        self._store = bound.require_store("results")
        self._id_scope = scope = bound.get_store_scope(group)
        self._send_scope, self._key_scope = f"{scope}---sends", f"{scope}---keys"

    def write_successes(
        self, handled: Sequence[tuple[Event, bytes | None]], duplicates: Sequence[Event]
    ) -> None:
        """`handled` has encoded return values. Each duplicate gets the result of its key."""
        results = [(event, data or _NONE_RESULT) for event, data in handled]
        if results and self._dedupe_window:
            by_key = {get_idempotency_key(event): data for event, data in results}
            self._store.put_results(self._key_scope, by_key, max(self._ttl, self._dedupe_window))
        for event in duplicates:
            if data := self._store.get_result(self._key_scope, get_idempotency_key(event)):
                results.append((event, data))
        self._write_results(results, keep_successes=False)

    def write_failures(self, dead: Sequence[tuple[Event, DeliveryMetadata]]) -> None:
        failures = [
            (
                event,
                result.encode_failure(metadata.reason or "", metadata.error, metadata.traceback),
            )
            for event, metadata in dead
        ]
        # A copy that expired, for example, does not undo the success of the first.
        self._write_results(failures, keep_successes=True)

    def reset_failures(self, events: Sequence[Event]) -> None:
        """Make `result()` wait again, for messages that are about to be redriven."""
        self._write_results([(event, result.PENDING) for event in events], keep_successes=True)

    def read_result(self, id: str, send_id: str | None) -> bytes | None:
        """Return the result of one send or, without `send_id`, the latest one for `id`."""
        data = send_id and self._store.get_result(self._send_scope, send_id)
        if not data:
            data = self._store.get_result(self._id_scope, id)
            if data and send_id and result.is_by_send(data):  # It belongs to another send.
                return None
        return None if data == result.PENDING else data

    def _write_results(self, results: Sequence[tuple[Event, bytes]], keep_successes: bool) -> None:
        for scope, values in self._group_by_scope(results):
            if keep_successes:
                get_stored = partial(self._store.get_result, scope)
                values = {
                    k: data for k, data in values.items() if not result.is_success(get_stored(k))
                }
            if values:
                self._store.put_results(scope, values, self._ttl)

    def _group_by_scope(
        self, results: Sequence[tuple[Event, bytes]]
    ) -> Iterator[tuple[str, dict[str, bytes]]]:
        yield self._send_scope, {e.mqkitsendid: data for e, data in results if e.mqkitsendid}
        yield self._id_scope, {event.id: result.mark_by_send(data) for event, data in results}


async def wait_for_result(
    waiter: Waiter,
    bound: BoundDestination,
    id: str,
    group: str | None,
    timeout: Duration | None,
    result_type: Any,
    send_id: str | None = None,
) -> Any:
    """Poll the store until the message has a result. See `Receipt.result`."""
    destination = bound.destination
    if group is None and isinstance(destination, Topic) and len(destination.groups) == 1:
        group = destination.listed_groups[0].name
    results = ResultStore(bound, bound.resolve_group(group) if destination.results else None)
    started_at = monotonic()
    max_wait = math.inf if timeout is None else to_seconds(timeout, "timeout")
    while True:
        try:
            if data := await waiter.call_blocking(partial(results.read_result, id, send_id)):
                return result.decode_result(data, id, result_type)
        except Unavailable:
            if monotonic() - started_at >= max_wait:
                raise
        elapsed = monotonic() - started_at
        if elapsed >= max_wait:
            raise ResultTimeout(f"message {id!r} on {destination} has no result yet")
        await waiter.wait_for_wake(min(max(elapsed / 10, 0.002), 0.5, max_wait - elapsed))
