"""Uploads blobs before their requests are queued, so that an upload delays no other send."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from mqkit._engine.blob_store import BlobStore, find_blob_reference
from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.produce.send_request import SendRequest
from mqkit._engine.produce.transport import offload_record
from mqkit._engine.records import get_record_size
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.pool import Pool
from mqkit.adapter import NOTE_ROOM, Channel
from mqkit.errors import Error, Unavailable

_MAX_UPLOAD_THREADS = 8


class BlobUploader:
    """Holds requests that have large records and, on an ordered channel, those behind their keys.

    The sender's `lock` protects all state. The public methods are called with it held, and so is
    `enqueue`, which receives the requests that are no longer held.
    """

    def __init__(
        self,
        bound: BoundDestination,
        blobs: BlobStore,
        channel: Channel,
        lock: threading.Lock,
        enqueue: Callable[[SendRequest], None],
    ) -> None:
        self._blobs, self._channel, self._lock, self._enqueue = blobs, channel, lock, enqueue
        self._max_size = bound.limits.max_bytes - NOTE_ROOM
        self._pool = Pool("mqkit-send-blob")
        self._held: dict[SendRequest, int] = {}
        """In submission order, each with its number of unfinished uploads."""
        self._held_keys: set[str | None] = set()
        self._uploads: deque[tuple[SendRequest, int]] = deque()
        self._thread_count = 0
        self._progress_time = 0.0
        self._backoff = Backoff(f"upload a blob for {bound.destination}", bound.redact, 0.5)
        self.last_error: Error | None = None

    @property
    def is_idle(self) -> bool:
        return not self._held

    def hold_request(self, request: SendRequest) -> bool:
        """Start the request's uploads. Return False if it need not wait for any."""
        large = [i for i, r in enumerate(request.records) if get_record_size(r) > self._max_size]
        if not self._hold_if_blocked(request, len(large)):
            return False
        for index in large:
            self._uploads.append((request, index))
            if self._thread_count < _MAX_UPLOAD_THREADS:
                self._pool.start(self._run_uploads)
                self._thread_count += 1
        return True

    def get_deadlines(self) -> dict[SendRequest, float]:
        return {request: request.get_deadline(self._progress_time) for request in self._held}

    def remove_requests(self, requests: set[SendRequest]) -> None:
        """Abandon requests that have timed out."""
        if self._held.keys() & requests:
            self._held = {r: count for r, count in self._held.items() if r not in requests}
            self._release_unblocked()

    def _hold_if_blocked(self, request: SendRequest, upload_count: int) -> bool:
        keys = {record.key for record in request.records} if self._channel.ordered else set()
        if not upload_count and self._held_keys.isdisjoint(keys):
            return False
        self._held[request] = upload_count
        self._held_keys |= keys
        return True

    def _release_unblocked(self) -> None:
        held, self._held, self._held_keys = self._held, {}, set()
        for request, upload_count in held.items():
            if not self._hold_if_blocked(request, upload_count):
                request.deadline = request.get_deadline(self._progress_time)
                self._enqueue(request)

    def _run_uploads(self) -> None:
        while True:
            with self._lock:
                if not self._uploads:
                    self._thread_count -= 1
                    return
                request, index = self._uploads.popleft()
                if request not in self._held:
                    continue
            self._upload_record(request, index)

    def _upload_record(self, request: SendRequest, index: int) -> None:
        record = copy(request.records[index])  # The caller may keep and resend the original.
        try:
            offload_record(self._blobs, self._channel, record, self._max_size)
        except Unavailable as error:
            self.last_error = error
            time.sleep(self._backoff.record_failure(error))
            self._uploads.appendleft((request, index))
            return
        except Error:
            pass  # The transport meets the same error, and fails the record in its key's order.
        self._backoff.record_success()
        with self._lock:
            self._progress_time, self.last_error = time.monotonic(), None
            if request in self._held:
                request.records[index] = record
                self._held[request] -= 1
                if not self._held[request]:
                    self._release_unblocked()
                return
        if record.body is not request.records[index].body:
            with suppress(Error):  # The request timed out, so no message will refer to the blob.
                self._blobs.delete_blobs([find_blob_reference(record.body) or ""])
