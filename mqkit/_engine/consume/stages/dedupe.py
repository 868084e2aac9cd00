"""Claims each message's idempotency key in the store before the message may run."""

import os
import threading
from time import monotonic

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import Blocked, Status, Undecodable
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.leases import USABLE_LEASE_FRACTION
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.threads import Batcher, StartThread
from mqkit._wire.envelope import get_idempotency_key, has_stable_key
from mqkit.adapter import Claim, Store
from mqkit.errors import Error, PayloadError

_BUSY_KEY_DELAY = 0.25


class Claims:
    """The keys that one consumer has claimed. Its methods raise the store's errors.

    The dedupe thread acquires and extends claims. The settler thread ends them.
    """

    def __init__(self, store: Store, scope: str, lease: float, window: float) -> None:
        """A claim lasts `lease` seconds unless extended, and a done record `window` seconds."""
        self.lease = lease
        self._store = store
        self._scope = scope
        self._window = window
        self._owner = os.urandom(16).hex()
        self._holders: dict[str, InFlightMessage] = {}
        self._release_lock = threading.Lock()  # Or an extension could reclaim a released key.
        self._extended_at = monotonic()

    def acquire_keys(self, messages: dict[str, InFlightMessage]) -> set[str]:
        """Claim each key for its message, which gets `claimed_key`. Returns the keys done."""
        requested_at, done_keys = monotonic(), set()
        self._extend_claims(requested_at)
        keys = [key for key in messages if key not in self._holders]
        for key, claim in zip(keys, self._claim_keys(keys), strict=True):
            if claim == Claim.ACQUIRED:
                self._holders[key] = message = messages[key]
                message.claimed_key = key
                self._set_start_deadline(message, requested_at)
            elif claim == Claim.DONE:
                done_keys.add(key)
        return done_keys

    def complete_keys(self, messages: list[InFlightMessage]) -> None:
        """Record the claimed keys of `messages` as done."""
        if keys := _get_claimed_keys(messages):
            self._store.complete(self._scope, keys, self._window)
            self._forget_claims(messages, keys)

    def release_keys(self, messages: list[InFlightMessage]) -> None:
        if keys := _get_claimed_keys(messages):
            with self._release_lock:
                self._store.release(self._scope, keys, self._owner)
                self._forget_claims(messages, keys)

    def _claim_keys(self, keys: list[str]) -> list[Claim]:
        return [*self._store.claim(self._scope, keys, self._owner, self.lease)] if keys else []

    def _extend_claims(self, now: float) -> None:
        if now - self._extended_at > self.lease / 3:
            with self._release_lock:
                holders = self._holders.copy()
                claims = self._claim_keys([*holders])
            for message, claim in zip(holders.values(), claims, strict=True):
                if claim == Claim.ACQUIRED:
                    self._set_start_deadline(message, now)
            self._extended_at = now

    def _set_start_deadline(self, message: InFlightMessage, claimed_at: float) -> None:
        claim_end = claimed_at + self.lease * USABLE_LEASE_FRACTION
        message.start_by = claim_end if claim_end < message.expires_at else message.expires_at

    def _forget_claims(self, messages: list[InFlightMessage], keys: list[str]) -> None:
        for key in keys:
            self._holders.pop(key, None)
        for message in messages:
            message.claimed_key = None


class DedupeStage(Stage):
    def __init__(
        self,
        links: StageLinks,
        bound: BoundDestination,
        claims: Claims,
        start_thread: StartThread,
        *,
        at_most_once: bool,
    ) -> None:
        super().__init__(links)
        self._clock = bound.handle.adapter.clock
        self._claims = claims
        self._at_most_once = at_most_once
        interval = claims.lease / 6
        self._backoff = Backoff(f"reach the store of {bound.destination}", bound.redact, interval)
        self._batcher = Batcher("dedupe", self._claim_messages, start_thread, interval=interval)

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        self._batcher.add_items(messages)

    def close(self) -> None:
        self._batcher.close()

    def _claim_messages(self, messages: list[InFlightMessage]) -> None:
        messages = self._reject_unstable_keys(self._in_flight.take_waiting(messages))
        keys = list(map(self._get_key, messages))
        first_by_key: dict[str, InFlightMessage] = {}
        for key, message in zip(keys, messages, strict=True):
            first_by_key.setdefault(key, message)
        try:
            delay, done_keys = _BUSY_KEY_DELAY, self._claims.acquire_keys(first_by_key)
            self._backoff.record_success()
        except Error as error:
            delay, done_keys = self._backoff.record_failure(error), set()
        claimed = [message for message in messages if message.claimed_key is not None]
        if len(claimed) < len(messages):
            blocked = Blocked(self._clock.time() + delay)
            for key, message in zip(keys, messages, strict=True):
                if message.claimed_key is None:
                    self._settle([message], Status.DUPLICATE if key in done_keys else blocked)
        self._forward_owned(claimed)

    def _reject_unstable_keys(self, messages: list[InFlightMessage]) -> list[InFlightMessage]:
        stable = []
        for message in messages:
            event = message.event
            if event.mqkitversion or has_stable_key(event, message.delivery, message.metadata):
                stable.append(message)
            else:
                error = PayloadError(
                    "the message has no id, so dedupe cannot recognize a redelivery; pass "
                    "idempotency_key=FUNCTION to the consumer"
                )
                self._settle([message], Undecodable(error))
        return stable

    def _get_key(self, message: InFlightMessage) -> str:
        key, redriven = get_idempotency_key(message.event), message.metadata.redriven
        # At most once, a key is done before its run, so a redrive needs a key of its own.
        return f"{key} {redriven}" if redriven and self._at_most_once else key


def _get_claimed_keys(messages: list[InFlightMessage]) -> list[str]:
    return [message.claimed_key for message in messages if message.claimed_key is not None]
