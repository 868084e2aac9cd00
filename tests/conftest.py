"""Fixtures for the per-broker test directories, each of which defines the `url` fixture."""

import signal
from contextlib import ExitStack
from secrets import token_hex

import pytest

import mqkit


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, and subprocesses would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def broker(url, cleanup):
    return cleanup.enter_context(mqkit.connect(url, namespace=f"test-{token_hex(5)}"))


@pytest.fixture
def declare_destination(broker, cleanup):
    """A function that declares a destination, and deletes it after the test."""

    def declare(destination):
        cleanup.callback(broker.delete, destination)
        broker.declare(destination)
        return destination

    return declare
