"""Receives from a stream whose entries go to whichever consumer reads first."""

from contextlib import suppress
from time import monotonic

from mqkit.adapter import Delivery, Error, Inlet, Terms
from mqkit_redis import scripts
from mqkit_redis.client import Client, ReadInterrupted, to_milliseconds
from mqkit_redis.session import CLOSE_TIMEOUT, EntryKey, Session

_UNLIMITED = 2**31
_MAX_READ_COUNT = 500  # With larger reads, Redis and the consumer no longer work in parallel.
_ORPHAN_CHECK_INTERVAL = 5.0


class UnorderedSubscription(Session):
    """Gets new entries with a blocking read, and retries and reclaimed entries with a script.

    The script runs when the wakeup stream has an entry or a retry is due, and otherwise once a
    second.
    """

    def __init__(self, client: Client, inlet: Inlet, terms: Terms, body_field: bytes) -> None:
        super().__init__(client, inlet, terms, body_field)
        self._sources = [*self._streams, *self._retries]
        watched = [self._streams[0].key, *([self._keys.wakeup] if self._retries else [])]
        self._watched = ("STREAMS", *watched, *[">"] * len(watched))
        self._collect_at = 0.0
        self._new_first = False
        self._orphan_check_at = monotonic() + _ORPHAN_CHECK_INTERVAL

    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        try:
            self.idle()
            return self._track_deliveries(self._fetch_entries(limit, monotonic() + timeout))
        except ReadInterrupted:
            self._orphan_check_at = 0.0
            return []
        except BaseException:
            self._orphan_check_at = 0.0
            raise
        finally:
            self._wake_event.clear()

    def idle(self) -> None:
        if monotonic() >= self._orphan_check_at:
            self._release_orphans(self._client.timeout)

    def close(self) -> None:
        with suppress(Error):
            if not self._orphan_check_at:
                self._release_orphans(min(self._client.timeout, CLOSE_TIMEOUT) / 2)
        super().close()

    def _fetch_entries(self, limit: int, deadline: float) -> list[Delivery]:
        # Alternate between new and collected entries, so that neither kind starves.
        new_first, self._new_first = self._new_first, False
        if not new_first and (found := self._collect_pending(limit)):
            return found
        while True:
            found = self._read_new_entries(limit, min(deadline, self._collect_at) - monotonic())
            found = found or self._collect_pending(limit)
            if found or monotonic() >= deadline or self._wake_event.is_set():
                return found

    def _read_new_entries(self, limit: int, wait: float) -> list[Delivery]:
        count = min(limit, _MAX_READ_COUNT)
        block = ("BLOCK", to_milliseconds(wait)) if wait > 0 else ()
        command = ("XREADGROUP", "GROUP", self._keys.group, self._name, "COUNT", count, *block)
        found = dict(self._run_blocking_read((*command, *self._watched), max(wait, 0)) or ())
        if self._keys.wakeup in found:
            self._collect_at = 0.0
        stream = self._streams[0]
        return stream.decode_entries(found.get(stream.key, ()))

    def _collect_pending(self, limit: int) -> list[Delivery]:
        if monotonic() < self._collect_at:
            return []
        keys = [self._keys.delayed, self._keys.due, *(source.key for source in self._sources)]
        wait, *batches = self._run_script(scripts.COLLECT, keys, [limit])
        self._collect_at = monotonic() + wait / 1000
        found = [
            delivery
            for source, (entries, counts) in zip(self._sources, batches, strict=True)
            for delivery in source.decode_entries(entries, counts)
        ]
        self._new_first = bool(found)
        return found

    def _release_orphans(self, timeout: float) -> None:
        """Release entries that are pending for this consumer but whose reply never arrived.

        A read can reach Redis long after its timeout, so this also runs every few seconds.
        """
        pending: set[EntryKey] = set()
        for source in self._sources:
            command = ("XPENDING", source.key, self._keys.group, "-", "+", _UNLIMITED, self._name)
            pending |= {
                (source, row[0]) for row in self._client.run_command(source.key, command, timeout)
            }
        if orphans := pending - {
            (delivery.source, delivery.handle) for delivery in self._in_flight.copy()
        }:
            self._run_settle_script(
                "release", [Delivery(b"", id, source=source) for source, id in orphans], timeout
            )
            self._collect_at = 0.0
        self._orphan_check_at = monotonic() + _ORPHAN_CHECK_INTERVAL
