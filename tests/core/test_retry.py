import copy
import dataclasses
import pickle
from datetime import timedelta

import pytest

from mqkit import ConfigError, Group, Queue, Retry, Topic


def test_delays_grow_by_the_factor_up_to_the_maximum():
    retry = Retry(delay=2, factor=3, max_delay=timedelta(minutes=1), jitter=0)
    assert [retry.compute_delay(attempt) for attempt in (1, 2, 3, 4, 5, 10_000)] == [
        2,
        6,
        18,
        54,
        60,
        60,
    ]


def test_jitter_only_lengthens_a_delay():
    delays = {Retry(delay=10, jitter=0.5).compute_delay(1) for _ in range(100)}
    assert len(delays) > 1 and all(10 <= delay <= 15 for delay in delays)


def test_a_schedule_sets_the_attempts_and_its_last_delay_repeats():
    assert Retry(delays=[1, 5, 60]).attempts == 4
    assert [Retry(6, delays=[1, 5]).compute_delay(attempt) for attempt in (1, 2, 3)] == [1, 5, 5]


def test_a_long_delay_is_not_capped_by_the_default_maximum():
    assert Retry(delay=timedelta(hours=2)).compute_delay(1) == 7200


def test_not_on_overrides_on():
    retry = Retry(on=OSError, not_on=[PermissionError])
    errors = (TimeoutError(), PermissionError(), KeyError())
    assert [retry.is_retryable(error) for error in errors] == [True, False, False]


@pytest.mark.parametrize("replace", [copy.replace, dataclasses.replace])
@pytest.mark.parametrize(
    ("original", "changes", "expected"),
    [
        (Retry(), {"attempts": 3}, Retry(3)),
        (Retry(delay=2, on=OSError), {"in_place": True}, Retry(delay=2, on=OSError, in_place=True)),
        (Retry(delay=700, max_delay=600), {"attempts": 2}, Retry(2, delay=700, max_delay=600)),
        (Retry(delays=[1, 5]), {"attempts": 6}, Retry(6, delays=[1, 5])),
        (Retry(delays=[1, 5]), {"delays": [2]}, Retry(3, delays=[2])),
        (Retry(delay=2), {"delays": [1, 5]}, Retry(5, delays=[1, 5], jitter=0.2)),
        (Retry(), {"delays": [1, 5], "attempts": None, "jitter": None}, Retry(delays=[1, 5])),
        (Retry(delays=[9]), {"delay": 1.0}, Retry(2, jitter=0)),
        (Retry(delays=[9]), {"delays": None}, Retry(2, jitter=0)),
        (Retry(), {"delay": timedelta(hours=2)}, Retry(delay=7200, factor=4)),
        (Retry(max_delay=60), {"delay": 10}, Retry(delay=10, factor=4, max_delay=60)),
        (Retry(delay=7200), {"max_delay": 3600}, Retry(delay=7200, max_delay=3600)),
    ],
)
def test_replace_changes_only_the_given_fields(replace, original, changes, expected):
    assert replace(original, **changes) == expected
    assert replace(original) == pickle.loads(pickle.dumps(original)) == original


@pytest.mark.parametrize("replace", [copy.replace, dataclasses.replace])
def test_replace_validates_the_changes(replace):
    with pytest.raises(ConfigError, match="counts every run"):
        replace(Retry(), attempts=0)
    with pytest.raises(ConfigError, match="either delays"):
        replace(Retry(), delay=2, delays=[1])
    with pytest.raises(ConfigError, match="one or more"):
        replace(Retry(), delays=[])


@pytest.mark.parametrize("replace", [copy.replace, dataclasses.replace])
def test_replace_works_on_destinations_and_groups(replace):
    assert replace(Queue[int]("a", int, dedupe=True), name="b") == Queue("b", int, dedupe=True)
    assert replace(Topic("t", groups=["a"]), groups=["b"]) == Topic("t", groups=["b"])
    assert replace(Group("g", address="x"), start="latest") == Group(
        "g", address="x", start="latest"
    )
    with pytest.raises(ConfigError, match="ordered and have priorities"):
        replace(Queue("q", ordered=True), priorities=2)
