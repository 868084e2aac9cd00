"""A process that consumes every destination, and journals its handler runs and dedupe calls."""

import os
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial

import mqkit
from mqkit.adapter import URL, Claim, Store

from .child_context import ChildContext
from .history import HandlerRun, KeysClaimed, KeysCompleted
from .injected_bugs import BUG_INJECTORS, load_adapter_class
from .workload import DESTINATIONS, GROUPS, LEASE, RETRY, HandlerBehavior, Job

_HANDLER_DURATIONS = {HandlerBehavior.SUCCEED_SLOWLY: 0.2, HandlerBehavior.CRASH: 1.0}


class RecordingStore(Store):
    """Wraps the configured store, and journals the keys that this worker claims and completes."""

    def __init__(self, context: ChildContext) -> None:
        url = context.config["store_url"]
        self._store = load_adapter_class(url)(URL.parse(url), LEASE / 2, {}).store()
        self._context = context

    def claim(self, scope: str, keys: Sequence[str], owner: str, ttl: float) -> Sequence[Claim]:
        requested_at = time.time()
        claims = self._store.claim(scope, keys, owner, ttl)
        acquired = [key for key, claim in zip(keys, claims, strict=True) if claim == Claim.ACQUIRED]
        self._context.journal.write_event(KeysClaimed(requested_at, self._context.name, acquired))
        return claims

    def complete(self, scope: str, keys: Sequence[str], window: float) -> None:
        self._store.complete(scope, keys, window)
        self._context.journal.write_event(KeysCompleted(time.time(), list(keys)))

    def release(self, scope: str, keys: Sequence[str], owner: str) -> None:
        self._store.release(scope, keys, owner)

    def put_results(self, scope: str, results: Mapping[str, bytes], ttl: float) -> None:
        self._store.put_results(scope, results, ttl)

    def get_result(self, scope: str, id: str) -> bytes | None:
        return self._store.get_result(scope, id)


def _handle_job(context: ChildContext, message: mqkit.Message[Job]) -> None:
    start_time, job = time.time(), message.payload
    if duration := _HANDLER_DURATIONS.get(job.behavior):
        time.sleep(duration)
    thread_id = threading.get_ident()
    run = HandlerRun(job, message.attempt, start_time, time.time(), context.name, thread_id)
    context.journal.write_event(run)
    if job.behavior is HandlerBehavior.CRASH:
        os.kill(os.getpid(), signal.SIGKILL)
    if job.behavior is HandlerBehavior.REJECT:
        raise mqkit.Reject("rejected")
    if job.fails_on_attempt(message.attempt):
        raise ValueError(f"injected failure (behavior={job.behavior})")


def main() -> None:
    context = ChildContext()
    if injected_bug := context.config["injected_bug"]:
        BUG_INJECTORS[injected_bug](load_adapter_class(context.config["url"]))
    with context.connect_broker(store=RecordingStore(context)) as broker:
        consumers = [
            broker.consumer(
                destination, group=GROUPS[queue], retry=RETRY, lease=LEASE, concurrency=4
            ).start(partial(_handle_job, context))
            for queue, destination in DESTINATIONS.items()
        ]
        context.wait_for_sigterm(*consumers)


if __name__ == "__main__":
    main()
