"""Detects the libraries that replace threads with greenlets."""

import sys


def find_threading_patcher() -> str | None:
    """Return "gevent" or "eventlet" if that library has patched `threading`."""
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        return "gevent"
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("thread"):
        return "eventlet"
    return None
