"""Resets per-process state in a forked child, which inherits sockets but no threads."""

import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import RLock
from typing import Protocol
from weakref import WeakSet
lazy import ctypes


class _Resettable(Protocol):
    def _reset_process_state(self) -> None: ...


_owners: WeakSet[_Resettable] = WeakSet()
_callbacks: list[Callable[[], object]] = []
_inherited_state: list[object] = []
_reset_locks: dict[int, RLock] = {}
"""By pid, because an inherited lock may be held by a thread that the child does not have."""
_current_pid = _resetting_pid = os.getpid()
_runs_hooks = False
"""Whether Python's hooks are running for the current fork."""
_MADV_WIPEONFORK = 18


def _create_fork_flag() -> mmap.mmap | None:
    """Return a byte that Linux zeroes in a forked child. Reading it is cheaper than `getpid`."""
    if sys.platform == "linux":
        with suppress(OSError):
            flag = mmap.mmap(-1, 1, mmap.MAP_PRIVATE)
            flag.madvise(_MADV_WIPEONFORK)
            flag[0] = 1
            return flag
    return None


_not_forked = _create_fork_flag()


def after_fork(callback: Callable[[], object]) -> None:
    """Call `callback` in each forked child: at the fork, or else in the first `check_fork`."""
    _callbacks.append(callback)


def reset_after_fork(owner: _Resettable) -> None:
    """Call `owner._reset_process_state` in each forked child. Holds a weak reference."""
    _owners.add(owner)


def check_fork() -> None:
    """Run the resets if the pid has changed. Call it before using any per-process state.

    A host that forks in C, such as uWSGI, runs none of Python's fork hooks.
    """
    if not (_not_forked[0] if _not_forked else os.getpid() == _current_pid):
        if not _runs_hooks and _resetting_pid != os.getpid():
            _repair_interpreter()
        _reset_process()


def _repair_interpreter() -> None:
    """Make the calls that CPython requires after a fork, and that the host has omitted.

    Without them, the GIL and the locks still list the parent's threads as waiters, and the child's
    threads can deadlock or crash. The calls discard all other threads, so there must be none.
    """
    with suppress(OSError):  # Not Linux.
        if len(os.listdir("/proc/self/task")) == 1:
            ctypes.pythonapi.PyOS_BeforeFork()
            ctypes.pythonapi.PyOS_AfterFork_Child()


def _reset_process() -> None:
    global _current_pid, _resetting_pid
    pid = os.getpid()
    with _reset_locks.setdefault(pid, RLock()):
        if _resetting_pid == pid:  # Another thread has finished, or a reset called check_fork.
            return
        _resetting_pid = pid
        _set_runs_hooks(False)
        for callback in _callbacks:
            callback()
        for owner in list(_owners):
            # Kept alive, because a client's finalizer could close the parent's connection.
            _inherited_state.append(dict(vars(owner)))
            owner._reset_process_state()
        _current_pid = pid
        if _not_forked:
            _not_forked[0] = 1


def _set_runs_hooks(value: bool) -> None:
    global _runs_hooks
    _runs_hooks = value


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _set_runs_hooks(True),
        after_in_parent=lambda: _set_runs_hooks(False),
        after_in_child=_reset_process,
    )
