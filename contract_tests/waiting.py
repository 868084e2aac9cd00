"""Polling helpers, with a timeout that is long enough for a heavily loaded machine."""

import asyncio
import time

TEST_TIMEOUT = 90.0


def wait_until(condition, error_message="timed out waiting for the condition"):
    """Poll `condition()` for up to `TEST_TIMEOUT` seconds, and return its first true value.

    On timeout, raises `AssertionError` with `error_message`, a string or a function returning one.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + TEST_TIMEOUT
    poll_interval = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(error_message() if callable(error_message) else error_message)
        time.sleep(poll_interval)
        poll_interval = min(poll_interval * 1.5, 0.5)
    return value


async def wait_until_async(condition):
    """Run `wait_until(condition)` in a thread, so that the event loop is not blocked."""
    await asyncio.to_thread(wait_until, condition)


def stays_true(condition, seconds=1.0):
    """Return whether every poll of `condition()` is true for `seconds`. Load cannot fail it."""
    deadline = time.monotonic() + seconds
    while condition():
        if time.monotonic() > deadline:
            return True
        time.sleep(0.2)
    return False
