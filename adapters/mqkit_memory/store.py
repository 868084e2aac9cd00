"""Dedupe records and results, in dicts."""

import threading
from collections.abc import Mapping, Sequence
from time import monotonic

from mqkit.adapter import Claim, Clock, Store

type Key = tuple[str, str]


class MemoryStore(Store):
    """Claims are leases, so they use real time. Dedupe records and results use `clock`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._claims: dict[Key, tuple[float, str]] = {}
        self._done: dict[Key, float] = {}
        self._results: dict[Key, tuple[float, bytes]] = {}
        self._writes_until_cleanup = 1024

    def claim(self, scope: str, keys: Sequence[str], owner: str, ttl: float) -> list[Claim]:
        found, now, real_now = [], self._clock.time(), monotonic()
        with self._lock:
            for key in keys:
                expires, holder = self._claims.get((scope, key), (0, owner))
                if self._done.get((scope, key), 0) > now:
                    found.append(Claim.DONE)
                elif holder != owner and expires > real_now:
                    found.append(Claim.BUSY)
                else:
                    self._claims[scope, key] = (real_now + ttl, owner)
                    found.append(Claim.ACQUIRED)
        return found

    def complete(self, scope: str, keys: Sequence[str], window: float) -> None:
        expires = self._clock.time() + window
        with self._lock:
            for key in keys:
                self._claims.pop((scope, key), None)
                self._done[scope, key] = expires
            self._delete_expired(len(keys))

    def release(self, scope: str, keys: Sequence[str], owner: str) -> None:
        with self._lock:
            for key in keys:
                if self._claims.get((scope, key), (0, None))[1] == owner:
                    del self._claims[scope, key]

    def put_results(self, scope: str, results: Mapping[str, bytes], ttl: float) -> None:
        expires = self._clock.time() + ttl
        with self._lock:
            self._results.update(((scope, id), (expires, data)) for id, data in results.items())
            self._delete_expired(len(results))

    def get_result(self, scope: str, id: str) -> bytes | None:
        expires, data = self._results.get((scope, id), (0, None))
        return data if expires > self._clock.time() else None

    def _delete_expired(self, writes: int) -> None:
        """Delete expired records, rarely enough that the amortized cost of a write is constant."""
        self._writes_until_cleanup -= writes
        if self._writes_until_cleanup <= 0:
            now = self._clock.time()
            self._claims = {k: v for k, v in self._claims.items() if v[0] > monotonic()}
            self._done = {k: expires for k, expires in self._done.items() if expires > now}
            self._results = {k: v for k, v in self._results.items() if v[0] > now}
            self._writes_until_cleanup = 1024 + len(self._done) + len(self._results)
