"""The events of a scenario. Each process appends them to its own JSON Lines journal.

Timestamps come from `time.time()`, so they are comparable across the processes of one machine.
"""

import os
from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from .workload import Job

SendStatus = Literal["sent", "refused", "unknown"]


class _Event(Struct, tag=True, array_like=True, frozen=True, gc=False):
    pass


class SendStarted(_Event):
    """Written before the send. If the producer is then killed, `jobs` have an unknown status."""

    timestamp: float
    jobs: list[Job]


class SendFinished(_Event):
    statuses: dict[str, SendStatus]


class HandlerRun(_Event):
    """Written just before the handler returns or raises. It represents the handler's effect."""

    job: Job
    attempt: int
    start: float
    end: float
    worker: str
    thread_id: int


class KeysClaimed(_Event):
    """`worker` acquired `keys` in the dedupe store, with a request that began at `timestamp`."""

    timestamp: float
    worker: str
    keys: list[str]


class KeysCompleted(_Event):
    """The dedupe store confirmed `keys` as completed no later than `timestamp`."""

    timestamp: float
    keys: list[str]


class Fault(_Event):
    name: str
    start: float
    end: float


class Resumed(_Event):
    """Written just before a suspended process is sent SIGCONT."""

    timestamp: float
    worker: str


class Progress(_Event):
    handled_count: int


class CreditHandled(_Event):
    """The inbox handler returned for a transfer: it applied the credit or skipped a duplicate."""

    message_id: str


Event = (
    SendStarted
    | SendFinished
    | HandlerRun
    | KeysClaimed
    | KeysCompleted
    | Fault
    | Resumed
    | Progress
    | CreditHandled
)

_decode_event = msgspec.json.Decoder(Event).decode


class Journal:
    """One process's event file. Unbuffered, so an event survives SIGKILL once it is written."""

    def __init__(self, directory: Path, name: str) -> None:
        self._file = (directory / f"{name}.jsonl").open("ab", buffering=0)

    def write_event(self, event: Event) -> None:
        os.write(self._file.fileno(), msgspec.json.encode(event) + b"\n")

    def close(self) -> None:
        self._file.close()


class History:
    """The events of all journals, indexed for the checker."""

    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        """Jobs by id. Each producer's jobs are in send order."""
        self.sent_at: dict[str, float] = {}
        self.send_statuses: dict[str, SendStatus] = {}
        self.confirmed_count = 0
        self.runs: list[HandlerRun] = []
        self.runs_by_id: dict[str, list[HandlerRun]] = {}
        self.succeeded_keys: set[str] = set()
        """The `Job.dedupe_key` of every successful run."""
        self.claims: list[KeysClaimed] = []
        self.completed_at: dict[str, float] = {}
        self.faults: list[Fault] = []
        self.resumes: list[Resumed] = []
        self.handled_count = 0
        self.credit_counts: Counter[str] = Counter()
        self._offsets: dict[Path, int] = {}

    def read_journals(self, directory: Path) -> None:
        """Add the complete lines written to the journals in `directory` since the last call."""
        for path in directory.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                *lines, partial_line = file.read().split(b"\n")
                self._offsets[path] = file.tell() - len(partial_line)
            for line in lines:
                self.add_event(_decode_event(line))

    def add_event(self, event: Event) -> None:
        match event:
            case HandlerRun(job, attempt):
                self.runs.append(event)
                self.runs_by_id.setdefault(job.id, []).append(event)
                if not job.fails_on_attempt(attempt):
                    self.succeeded_keys.add(job.dedupe_key)
            case SendStarted(timestamp, jobs):
                for job in jobs:
                    self.jobs[job.id], self.sent_at[job.id] = job, timestamp
            case SendFinished(statuses):
                self.send_statuses.update(statuses)
                self.confirmed_count += sum(status == "sent" for status in statuses.values())
            case KeysClaimed():
                self.claims.append(event)
            case KeysCompleted(timestamp, keys):
                for key in keys:
                    self.completed_at[key] = min(timestamp, self.completed_at.get(key, timestamp))
            case Fault():
                self.faults.append(event)
            case Resumed():
                self.resumes.append(event)
            case Progress(handled_count):
                self.handled_count = handled_count
            case CreditHandled(message_id):
                self.credit_counts[message_id] += 1

    def get_confirmed_jobs(self) -> list[Job]:
        return [job for id, job in self.jobs.items() if self.send_statuses.get(id) == "sent"]
