"""A process that sends to every destination at a constant rate, using all three send methods."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice

import mqkit
from mqkit.errors import SendOutcome

from .child_context import ChildContext
from .history import Journal, SendFinished, SendStarted, SendStatus
from .workload import DESTINATIONS, Job, generate_jobs

_SEND_INTERVAL = 0.2

type SendMethod = Callable[[mqkit.Producer, list[Job]], list[SendStatus]]


def send_as_batch(producer: mqkit.Producer, batch: list[Job]) -> list[SendStatus]:
    try:
        producer.send_batch(mqkit.Outgoing(job, **job.build_send_options()) for job in batch)
    except mqkit.BatchError as error:
        return [outcome.status for outcome in error.outcomes]
    return ["sent"] * len(batch)


def send_single_job(producer: mqkit.Producer, batch: list[Job]) -> list[SendStatus]:
    (job,) = batch
    try:
        producer.send(job, **job.build_send_options())
    except mqkit.Error as error:
        return [SendOutcome.from_error(job.id, error).status]
    return ["sent"]


def send_in_background(producer: mqkit.Producer, batch: list[Job]) -> list[SendStatus]:
    futures = [producer.send_nowait(job, **job.build_send_options()) for job in batch]
    with suppress(mqkit.Error):
        producer.flush()
    return [SendOutcome.from_error(None, future.exception()).status for future in futures]


def send_and_record(
    journal: Journal, producer: mqkit.Producer, batch: list[Job], send_method: SendMethod
) -> None:
    """Send `batch` with `send_method`, and write each job's status to `journal`.

    A failed send is never retried, so every duplicate comes from mqkit or the broker.
    """
    journal.write_event(SendStarted(time.time(), batch))
    statuses = zip(batch, send_method(producer, batch), strict=True)
    journal.write_event(SendFinished({job.id: status for job, status in statuses}))


def _send_until_stopped(context: ChildContext, producer: mqkit.Producer, queue: str) -> None:
    jobs = generate_jobs(context.config["seed"], context.name, queue)
    batch_size = max(round(context.config["rate"] / len(DESTINATIONS) * _SEND_INTERVAL), 1)
    for send_method in cycle([send_as_batch, send_in_background]):
        if context.stopping:
            return
        next_send_time = time.monotonic() + _SEND_INTERVAL
        send_and_record(context.journal, producer, list(islice(jobs, batch_size)), send_method)
        send_and_record(context.journal, producer, [next(jobs)], send_single_job)
        time.sleep(max(next_send_time - time.monotonic(), 0))


def main() -> None:
    context = ChildContext()
    with context.connect_broker() as broker:
        threads = [
            threading.Thread(
                target=_send_until_stopped, args=(context, broker.producer(destination), queue)
            )
            for queue, destination in DESTINATIONS.items()
        ]
        for thread in threads:
            thread.start()
        context.wait_for_sigterm()  # `join` can miss a signal that another thread receives.
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    main()
