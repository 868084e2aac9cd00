"""The destinations, the jobs that producers send, and how the handler behaves for each job."""

import random
from collections import deque
from collections.abc import Iterator
from enum import StrEnum, auto
from itertools import count

from msgspec import Struct

import mqkit

LEASE = 4.0
RETRY = mqkit.Retry(delays=[1.2, 0.2, 0.2, 0.2])

_ORDERING_KEY_COUNT = 12
_DELAYS = (0.3, 1.5, 5.0)


class HandlerBehavior(StrEnum):
    SUCCEED = auto()
    SUCCEED_SLOWLY = auto()
    FAIL_ONCE = auto()
    FAIL_ALWAYS = auto()
    REJECT = auto()
    CRASH = auto()
    """Kills the worker process with SIGKILL."""


_BEHAVIOR_WEIGHTS = {
    HandlerBehavior.SUCCEED: 9850,
    HandlerBehavior.SUCCEED_SLOWLY: 20,
    HandlerBehavior.FAIL_ONCE: 120,
    HandlerBehavior.FAIL_ALWAYS: 5,
    HandlerBehavior.REJECT: 5,
}


class Job(Struct, frozen=True, array_like=True, gc=False):
    id: str
    queue: str
    behavior: HandlerBehavior = HandlerBehavior.SUCCEED
    key: str | None = None
    """The ordering key on the "ordered" queue, and the idempotency key on the "dedupe" topic."""
    delay: float = 0.0

    @property
    def dedupe_key(self) -> str:
        """Jobs with the same value are duplicates: only one of them needs to succeed."""
        return self.key if self.queue == "dedupe" else self.id

    def fails_on_attempt(self, attempt: int) -> bool:
        if self.behavior is HandlerBehavior.FAIL_ONCE:
            return attempt == 1
        return self.behavior not in (HandlerBehavior.SUCCEED, HandlerBehavior.SUCCEED_SLOWLY)

    def build_send_options(self) -> dict[str, object]:
        key_option = "idempotency_key" if self.queue == "dedupe" else "key"
        return {"id": self.id, key_option: self.key, "delay": self.delay or None}


DESTINATIONS = {
    "plain": mqkit.Queue("plain", Job, partitions=4),
    "ordered": mqkit.Queue("ordered", Job, partitions=4, ordered=True),
    "dedupe": mqkit.Topic("dedupe", Job, partitions=4, dedupe=True, groups=["workers"]),
}
GROUPS = {"plain": None, "ordered": None, "dedupe": "workers"}


def generate_jobs(seed: int, producer_name: str, queue: str) -> Iterator[Job]:
    """Yield jobs for `queue` indefinitely. The same arguments give the same sequence."""
    prefix = f"{producer_name}-{queue}"
    rng = random.Random(f"{seed}-{prefix}")
    recent_jobs: deque[Job] = deque(maxlen=500)
    for index in count():
        id = f"{prefix}-{index}"
        (behavior,) = rng.choices(list(_BEHAVIOR_WEIGHTS), list(_BEHAVIOR_WEIGHTS.values()))
        delay = rng.choice(_DELAYS) if rng.random() < 0.02 else 0.0
        if queue == "plain":
            yield Job(id, queue, behavior, delay=delay)
        elif queue == "ordered":
            yield Job(id, queue, behavior, f"{prefix}-key{rng.randrange(_ORDERING_KEY_COUNT)}")
        elif recent_jobs and rng.random() < 0.1:
            original = rng.choice(recent_jobs)
            yield Job(id, queue, original.behavior, original.key, delay)
        else:
            recent_jobs.append(Job(id, queue, behavior, f"{prefix}-work{index}", delay))
            yield recent_jobs[-1]
