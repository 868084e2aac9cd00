"""The pytest plugin, which pytest finds by itself once mqkit is installed."""

from collections.abc import Iterator

import pytest

from mqkit.testing import TestBroker


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--mqkit-hostile",
        type=int,
        metavar="SEED",
        help="make every mqkit_broker duplicate, reorder and redeliver messages",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "mqkit_hostile(seed=0): mqkit_broker duplicates, reorders and redelivers"
    )


@pytest.fixture
def mqkit_broker(request: pytest.FixtureRequest) -> Iterator[TestBroker]:
    """A `mqkit.testing.TestBroker` of this test's own."""
    seed = request.config.getoption("--mqkit-hostile")
    if seed is None and (marker := request.node.get_closest_marker("mqkit_hostile")):
        seed = marker.args[0] if marker.args else marker.kwargs.get("seed", 0)
    with TestBroker(hostile=seed) as broker:
        yield broker
