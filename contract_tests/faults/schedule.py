"""Builds seeded fault schedules. No I/O."""

import random
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from .workload import LEASE

_DURATION_RANGES = {
    "worker frozen": (LEASE * 0.5, LEASE * 2),
    "producer frozen": (1, LEASE),
    "worker joins and leaves": (2, LEASE),
    "link cut": (0.1, 2),
    "link stalled": (1, LEASE * 1.5),
    "link silent": (0.5, 2),
    "broker killed": (0, 1),
    "leader killed": (LEASE * 2, LEASE * 3),
    "store killed": (1, LEASE * 1.5),
    "out of memory": (1, LEASE),
    "memory alarm": (1, LEASE),
}
"""Each fault's minimum and maximum duration in seconds. An unlisted fault is instantaneous."""


class ScheduledFault(NamedTuple):
    delay: float
    """Seconds between the end of the previous fault and the start of this one."""
    name: str
    duration: float
    seed: float
    """Seeds the choice of the affected process or proxies."""


type Schedule = Sequence[ScheduledFault]


def build_schedule(
    seed: int, fault_names: Sequence[str], count: int, mean_delay: float
) -> list[ScheduledFault]:
    """Return `count` sequential faults, separated by `mean_delay` seconds on average.

    All of `fault_names` occur equally often, within one. The names are part of the random seed, so
    renaming a fault changes the schedule.
    """
    rng = random.Random(f"{seed}-{sorted(fault_names)}")
    names = list(islice(cycle(rng.sample(fault_names, len(fault_names))), count))
    rng.shuffle(names)
    return [
        ScheduledFault(
            mean_delay * rng.uniform(0.5, 1.5),
            name,
            rng.uniform(*_DURATION_RANGES.get(name, (0, 0))),
            rng.random(),
        )
        for name in names
    ]


def compute_duration(schedule: Schedule) -> float:
    """Return the total seconds of the delays and faults in `schedule`."""
    return sum(fault.delay + fault.duration for fault in schedule)
