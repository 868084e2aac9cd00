"""Runs every test that uses the `harness` fixture once for each broker.

MQKIT_TEST_URLS       the broker URLs, separated by spaces; memory:// by default
MQKIT_TEST_STORE      the store URL for brokers that have no built-in store
MQKIT_TEST_NAMESPACE  the prefix of each test's namespace; "contract" by default

Each report carries `user_properties`: "proves" once for each promise or feature, and "narrowed"
if the broker's limits let the test check only part of the guarantee.
"""

import os
from functools import cache
from secrets import token_hex

import pytest

import mqkit

from .broker_harness import BrokerHarness
from .guarantees import get_row_title
from .worker_processes import WorkerProcesses


def pytest_configure(config):
    config.addinivalue_line("markers", "proves(*guarantees): promise numbers and feature names")
    config.addinivalue_line("markers", "processes: needs a broker that other processes can reach")


def pytest_generate_tests(metafunc):
    if "contract_url" in metafunc.fixturenames:
        urls = os.environ.get("MQKIT_TEST_URLS", "").split() or ["memory://"]
        # The test id is only the scheme, because a URL may contain a password.
        metafunc.parametrize("contract_url", urls, ids=[url.partition(":")[0] for url in urls])


def pytest_collection_modifyitems(config, items):
    for item in items:
        for mark in item.iter_markers("proves"):
            item.user_properties += [
                ("proves", get_row_title(guarantee)) for guarantee in mark.args
            ]
    unsupported = {item for item in items if _is_unsupported(item)}
    if unsupported:
        config.hook.pytest_deselected(items=list(unsupported))
        items[:] = [item for item in items if item not in unsupported]


def _is_unsupported(item):
    return (
        "contract_url" in getattr(item, "fixturenames", ())
        and item.get_closest_marker("processes") is not None
        and not _is_shared(item.callspec.params["contract_url"])
    )


@cache
def _is_shared(url):
    with mqkit.connect(url) as broker:
        return broker.limits("jobs").shared


@pytest.fixture
def harness(contract_url, request, tmp_path):
    """A `BrokerHarness` in a new namespace. Its destinations are deleted after the test."""
    prefix = os.environ.get("MQKIT_TEST_NAMESPACE", "contract")
    uses_processes = request.node.get_closest_marker("processes")
    default_store = f"sqlite:///{tmp_path}/store.db" if uses_processes else "memory://"
    harness = BrokerHarness(
        contract_url,
        namespace=f"{prefix}-{token_hex(5)}",
        store=os.environ.get("MQKIT_TEST_STORE") or default_store,
        properties=request.node.user_properties,
    )
    yield harness
    harness.close()


@pytest.fixture
def workers(harness, tmp_path):
    """Child processes on the harness's broker, killed when the test ends."""
    workers = WorkerProcesses(harness, tmp_path / "journal")
    yield workers
    workers.close()
