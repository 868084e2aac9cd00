"""Merges the sends of all callers into rounds, and retries them until their deadlines."""

import threading
import time
from collections import deque
from contextlib import suppress

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.produce.blob_uploader import BlobUploader
from mqkit._engine.produce.depth_limiter import DepthLimiter
from mqkit._engine.produce.send_request import SendRequest, TimedOut, release_frames
from mqkit._engine.produce.transport import DeadlineExceeded, Transport
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.fork import reset_after_fork
from mqkit._engine.runtime.pool import Pool
from mqkit._engine.runtime.threads import AutoResetEvent, start_thread
from mqkit.adapter import Channel, Failures, Record
from mqkit.errors import Closed, Error, Unavailable

_TIMEOUT_GRACE = 0.25
"""Seconds past its deadline in which an in-flight request may still report its own outcome."""
_REQUESTS_PER_CONNECTION = 4
"""In one round of parallel requests, which lasts as long as its slowest request."""
_BATCH_DELAY = 0.005
"""Seconds from the start of one round until an extra thread may start a partial one."""
_IDLE_TIMEOUT = 60.0


class Sender:
    """Sends to one channel. A round is the set of requests given to the transport in one call.

    One thread sends the rounds. Another enforces the deadlines, so that a blocked client library
    cannot block a caller. A record is retried only if it was certainly not stored.

    If order is not required and the broker allows parallel sends, extra threads send further
    rounds, so that one caller does not wait for another's round trip.
    """

    def __init__(
        self, bound: BoundDestination, channel: Channel, depth: DepthLimiter | None
    ) -> None:
        self._bound = bound
        self._channel = channel
        self._depth = depth
        limits = bound.limits
        is_sequential = channel.ordered or depth is not None
        self.parallel_rounds = 1 if is_sequential else limits.parallel_sends
        self._parallel_requests = limits.parallel_sends // self.parallel_rounds
        requests = (
            self._parallel_requests * _REQUESTS_PER_CONNECTION if self._parallel_requests > 1 else 1
        )
        self.round_size = requests * limits.batch_count
        self.round_bytes = requests * limits.batch_bytes
        self._closed = False
        self.allows_direct_send = bound.blobs is None
        """Whether `send_now` may call the adapter on the caller's thread."""
        self._reset_process_state()
        reset_after_fork(self)

    def _reset_process_state(self) -> None:
        bound = self._bound
        self._transport = Transport(bound, self._channel, self._depth, self._parallel_requests)
        self._pool = Pool("mqkit-sender")
        self._transport_lock = (
            threading.Lock()
        )  # Held to use the transport, except by extra threads.
        self._lock = threading.Lock()  # Protects the fields below.
        self._queued: deque[SendRequest] = deque()
        self._in_flight: dict[SendRequest, float] = {}
        """Each with its deadline, which the progress of other rounds must not extend."""
        self._round_start_time = self._progress_time = 0.0
        self._last_error: Error | None = None
        self._next_check_time = 0.0
        self._deadline_thread: threading.Thread | None = None
        self._callback_count = self._extra_thread_count = 0
        self._extra_thread_starting = False
        self._work_event, self._deadline_event = AutoResetEvent(), AutoResetEvent()
        self._backoff = Backoff(f"send to {bound.destination}", bound.redact, 0.5)
        self._uploader: BlobUploader | None = None
        if bound.blobs and self._channel.envelope:
            self._uploader = BlobUploader(
                bound, bound.blobs, self._channel, self._lock, self._enqueue_request
            )

    @property
    def is_closed(self) -> bool:
        return self._closed

    def send_now(self, record: Record, timeout: float) -> Error | None:
        """Send one record, wait up to `timeout` seconds, and return the error if there is one.

        If the sender is idle, the adapter is called on the caller's thread.
        """
        transport = self._transport
        is_allowed = self.allows_direct_send and not record.delay
        if (
            transport.can_send_directly
            and is_allowed
            and not self._queued
            and self._transport_lock.acquire(False)
        ):
            start_time = time.monotonic()
            try:
                error = transport.send_one(record, timeout)
            finally:
                self._transport_lock.release()
            timeout -= time.monotonic() - start_time
            if error is None or timeout <= 0 or not _is_retryable(error):
                return error
        done_event = AutoResetEvent()
        request = SendRequest([record], len(record.body), timeout, lambda _: done_event.set())
        self.submit_request(request)
        done_event.wait()
        return request.failures.get(0)

    def submit_request(self, request: SendRequest) -> None:
        """Queue `request`, starting the threads if necessary. Raises `Closed`."""
        with self._lock:
            if self._closed:
                raise Closed(f"cannot send to {self._bound.destination}: the broker is closed")
            if not self._deadline_thread:
                self._deadline_thread = start_thread("send-deadlines", self._enforce_deadlines)
                start_thread("sender", self._run_rounds)
            if request.deadline < self._next_check_time:
                self._deadline_event.set()
            if not (self._uploader and self._uploader.hold_request(request)):
                self._enqueue_request(request)

    def _enqueue_request(self, request: SendRequest) -> None:
        """Call with the lock held."""
        self._queued.append(request)
        if self.parallel_rounds > 1 and self._transport_lock.locked():
            self._start_extra_thread()
        self._work_event.set()

    @property
    def _is_uploading(self) -> bool:
        return self._uploader is not None and not self._uploader.is_idle

    def close(self) -> None:
        """Refuse further requests, and wait until the submitted ones have finished."""
        with self._lock:
            self._closed = True
            self.allows_direct_send = False
            deadline_thread = self._deadline_thread
        self._work_event.set()
        self._deadline_event.set()
        if deadline_thread and deadline_thread is not threading.current_thread():
            deadline_thread.join()

    def _run_rounds(self) -> None:
        while self._wait_for_work():
            with self._transport_lock:
                prepare_error = (
                    None if self._transport.is_prepared else self._transport.prepare_destination()
                )
                is_permanent = prepare_error is not None and not _is_retryable(prepare_error)
                error = self._send_round(self._take_round(take_all=is_permanent), prepare_error)
            if error:
                time.sleep(self._backoff.record_failure(error))
            else:
                self._backoff.record_success()

    def _start_extra_thread(self) -> None:
        """Call with the lock held. While sends fail, only `_run_rounds` retries them."""
        if self._extra_thread_starting or self._extra_thread_count + 1 >= self.parallel_rounds:
            return
        if self._transport.is_prepared and not self._last_error:
            with suppress(RuntimeError):  # No thread can be started; the queue is still served.
                self._pool.start(self._run_extra_thread)
                self._extra_thread_count += 1
                self._extra_thread_starting = True

    def _run_extra_thread(self) -> None:
        self._wait_for_batch()
        with self._lock:
            self._extra_thread_starting = False
        error = None
        while not error and self._transport.is_prepared and (requests := self._take_round()):
            error = self._send_round(requests, None)
            self._wait_for_batch()
        with self._lock:
            self._extra_thread_count -= 1
            if self._queued and not error:  # A request arrived after the last check.
                self._start_extra_thread()
        if self._queued or self._closed:
            self._work_event.set()

    def _wait_for_batch(self) -> None:
        """Wait up to `_BATCH_DELAY` to batch single sends: each request costs CPU, or money."""
        while True:
            with self._lock:
                is_partial = (
                    0 < len(self._queued) < self.round_size and len(self._queued[0].records) == 1
                )
                remaining_time = self._round_start_time + _BATCH_DELAY - time.monotonic()
            if not is_partial or remaining_time <= 0:
                return
            time.sleep(remaining_time)

    def _wait_for_work(self) -> bool:
        """Return False if the threads must end: after `close`, or after `_IDLE_TIMEOUT`."""
        while not self._queued:
            is_busy = self._extra_thread_count or self._is_uploading
            if (self._closed and not is_busy) or not self._work_event.wait(_IDLE_TIMEOUT):
                with self._transport_lock, self._lock:
                    if not (self._queued or self._extra_thread_count or self._is_uploading):
                        self._deadline_thread = None
                        self._deadline_event.set()
                        return False
        return True

    def _take_round(self, *, take_all: bool = False) -> list[SendRequest]:
        requests: list[SendRequest] = []
        count, size, now = 0, 0, time.monotonic()
        with self._lock:
            while self._queued:
                request = self._queued[0]
                count += len(request.pending)
                size += request.size
                is_full = count > self.round_size or size > self.round_bytes
                if is_full and requests and not take_all:
                    self._start_extra_thread()
                    break
                requests.append(self._queued.popleft())
                self._in_flight[request] = request.get_deadline(self._progress_time)
                self._round_start_time = now
        return requests

    def _send_round(self, requests: list[SendRequest], prepare_error: Error | None) -> Error | None:
        """Send `requests` once. If any record is queued again, return the error that caused it."""
        if not requests:
            return None
        records: list[Record] = []
        for request in requests:
            request.refuse_stopped_keys()
            is_complete = len(request.pending) == len(request.records)
            records += (
                request.records if is_complete else [request.records[i] for i in request.pending]
            )
        timeout = max([self._in_flight.get(request, 0) for request in requests]) - time.monotonic()
        if prepare_error or not records:
            failures = dict.fromkeys(range(len(records)), prepare_error) if prepare_error else {}
        else:
            failures = self._transport.send(records, timeout)
        with self._lock:
            if len(failures) < len(records):
                self._progress_time, self._last_error = time.monotonic(), None
            # The deadline thread may have failed some of the requests meanwhile.
            active = {request for request in requests if self._in_flight.pop(request, None)}
            retries = self._assign_failures(requests, active, failures) if failures else []
            self._queued.extendleft(reversed(retries))
            self._callback_count += 1
        active.difference_update(retries)
        for request in requests:
            if request in active:
                request.on_done(request)
        with self._lock:
            self._callback_count -= 1
        if self._closed:
            self._deadline_event.set()
        return (self._last_error or failures[min(failures)]) if retries else None

    def _assign_failures(
        self, requests: list[SendRequest], active: set[SendRequest], failures: Failures
    ) -> list[SendRequest]:
        """Record the final failures in their requests, and return the requests to retry."""
        retries, offset = [], 0
        for request in requests:
            errors = [failures.get(offset + n) for n in range(len(request.pending))]
            offset += len(errors)
            if request not in active:
                continue
            pending = []
            for index, error in zip(request.pending, errors, strict=True):
                if error and _is_retryable(error):
                    pending.append(index)
                    if not isinstance(error, DeadlineExceeded):
                        self._last_error = error
                elif error:
                    self._fail_record(request, index, error)
            request.pending = pending
            if pending:
                retries.append(request)
        return retries

    def _fail_record(self, request: SendRequest, index: int, error: Error) -> None:
        request.failures[index] = error
        if request.stopped_keys is not None:  # A stream keeps its errors until it ends.
            release_frames(error)
        if self._channel.ordered and request.stopped_keys is not None:
            request.stopped_keys.setdefault(request.records[index].key, error)

    def _enforce_deadlines(self) -> None:
        while True:
            with self._lock:
                is_busy = (
                    self._queued or self._in_flight or self._callback_count or self._is_uploading
                )
                if (
                    self._closed and not is_busy
                ) or self._deadline_thread is not threading.current_thread():
                    return
                now = time.monotonic()
                deadlines = {
                    r: deadline + _TIMEOUT_GRACE for r, deadline in self._in_flight.items()
                }
                deadlines.update((r, r.get_deadline(self._progress_time)) for r in self._queued)
                if self._uploader:
                    deadlines.update(self._uploader.get_deadlines())
                expired = [request for request, deadline in deadlines.items() if deadline <= now]
                self._next_check_time = min(
                    (d for d in deadlines.values() if d > now), default=now + 1
                )
                if expired:
                    self._fail_expired(expired)
            for request in expired:
                request.on_done(request)
            self._deadline_event.wait(
                0.01 if expired else max(self._next_check_time - time.monotonic(), 0.01)
            )

    def _fail_expired(self, requests: list[SendRequest]) -> None:
        bound = self._bound
        cause = f": {self._last_error}" if self._last_error else ""
        uploading = self._uploader.get_deadlines() if self._uploader else {}
        for request in requests:
            maybe_sent = self._in_flight.pop(request, None) is not None
            error = TimedOut(
                f"{bound.handle.url} did not confirm a send to {bound.destination} within "
                f"{request.timeout:.3g} s, and {'may have' if maybe_sent else 'has not'} stored it"
                f"{cause}; check that the broker is up and the URL is right",
                maybe_sent=maybe_sent,
            )
            if self._uploader and request in uploading:
                error = TimedOut(
                    f"a send to {bound.destination} was not stored within {request.timeout:.3g} s, "
                    f"waiting for a blob upload: {self._uploader.last_error or 'raise timeout='}"
                )
            for index in request.pending:
                self._fail_record(request, index, error)
        removed = set(requests)
        self._queued = deque(request for request in self._queued if request not in removed)
        if self._uploader:
            self._uploader.remove_requests(removed)
            self._work_event.set()  # A closed sender may have been waiting only for these.


def _is_retryable(error: Error) -> bool:
    return isinstance(error, Unavailable) and not error.maybe_sent
