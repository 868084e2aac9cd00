"""Fixtures for the core tests, which run on `memory://`."""

import itertools
import subprocess
import sys
import textwrap
import time

import pytest

import mqkit

_broker_ids = itertools.count()


@pytest.fixture
def url():
    return f"memory://core-{next(_broker_ids)}"


@pytest.fixture
def broker(url):
    with mqkit.connect(url) as broker:
        yield broker


@pytest.fixture
def wait_until():
    """A function that polls `condition()` for up to 60 s and returns its first true value."""

    def poll_condition(condition):
        deadline = time.monotonic() + 60
        while not (value := condition()):
            assert time.monotonic() < deadline, "timed out waiting for the condition"
            time.sleep(0.005)
        return value

    return poll_condition


@pytest.fixture
def send_raw_record():
    """A function that sends a raw record through the adapter, as a non-mqkit client would."""

    def send_record(broker, destination, body, **fields):
        broker.declare(destination)
        bound = broker._bind_destination(destination)
        bound.handle.adapter.send(bound.channels[0], [mqkit.adapter.Record(body, **fields)], 1)

    return send_record


class Proxy:
    """Delegates every attribute to `inner`, except those overridden by `methods`."""

    def __init__(self, inner, **methods):
        self._inner = inner
        vars(self).update(methods)

    def __getattr__(self, name):
        return getattr(self._inner, name)


@pytest.fixture
def proxy():
    return Proxy


@pytest.fixture
def wait_until_empty(wait_until):
    """A function that waits until `queue` has no messages and exactly `dead` dead letters."""

    def poll_stats(broker, queue, dead=0):
        wait_until(lambda: broker.stats(queue) == mqkit.Stats(0, 0, 0, dead))

    return poll_stats


@pytest.fixture
def python():
    """A function that runs `script` with `args` in a subprocess, with a 90 s timeout."""

    def run_script(script, *args):
        command = [sys.executable, "-c", textwrap.dedent(script), *args]
        return subprocess.run(command, capture_output=True, text=True, timeout=90)

    return run_script
