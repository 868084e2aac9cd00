"""mqkit's only SIGTERM handler. It is installed only over the default disposition.

Within `handle_sigterm`, the signal calls a callback. Otherwise it terminates the process as usual,
after the buffers given to `flush_on_sigterm` are flushed.
"""

import _thread
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol
from weakref import WeakSet
lazy import ctypes

from mqkit._engine.runtime.fork import after_fork, check_fork
from mqkit._engine.runtime.monkey_patching import find_threading_patcher

_INSTALL_SIGNAL = getattr(signal, "SIGURG", None)
"""Asks the main thread, which alone can set handlers, to install ours. Ignored by default."""
_INSTALL_TIMEOUT = 0.1
_MAIN_THREAD_PAUSE = 1.0
"""The longest that the handler blocks, because the main thread may hold a lock that flush needs."""
_MAIN_THREAD_ID = threading.main_thread().ident


class _Buffer(Protocol):
    count: int

    def flush_before_termination(self) -> None: ...


terminating = False
"""Whether SIGTERM has arrived and the process ends as soon as the buffers are flushed."""

_stop_callbacks: list[Callable[[], object]] = []
"""Of the active `handle_sigterm` blocks, the innermost last."""
_buffers: WeakSet[_Buffer] = WeakSet()
_install_request: threading.Event | None = None
_handlers_run_promptly = True


@contextmanager
def handle_sigterm(callback: Callable[[], object]) -> Iterator[None]:
    """Within the block, call `callback` on SIGTERM instead of terminating the process.

    `callback` runs in a signal handler, so it must not block. Does nothing outside the main
    thread, or if the application has set SIGTERM's disposition. A forked child gets the default.
    """
    check_fork()
    if threading.current_thread() is not threading.main_thread() or not _install_handler():
        yield
        return
    pid = os.getpid()
    _stop_callbacks.append(callback)
    try:
        yield
    finally:
        if os.getpid() == pid:
            _stop_callbacks.pop()
            _uninstall_unused_handler()


def accept_install_requests() -> None:
    """If called on the main thread, make `flush_on_sigterm` work from the other threads too."""
    if _INSTALL_SIGNAL and signal.getsignal(_INSTALL_SIGNAL) is signal.SIG_DFL:
        with suppress(ValueError):  # Not the main thread.
            signal.signal(_INSTALL_SIGNAL, _on_install_request)


def flush_on_sigterm(buffer: _Buffer) -> None:
    """Flush `buffer` before SIGTERM terminates the process. Holds a weak reference."""
    global _install_request
    if not _handlers_run_promptly:
        return
    _buffers.add(buffer)
    if _install_handler() or not _INSTALL_SIGNAL or not _has_default_disposition():
        return
    if signal.getsignal(_INSTALL_SIGNAL) is _on_install_request and not _install_request:
        _install_request = request = threading.Event()
        signal.pthread_kill(threading.main_thread().ident or 0, _INSTALL_SIGNAL)
        request.wait(_INSTALL_TIMEOUT)


def cancel_flush_on_sigterm(buffer: _Buffer) -> None:
    _buffers.discard(buffer)
    _uninstall_unused_handler()


def _has_default_disposition() -> bool:
    if terminating or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return False
    # getsignal does not see a handler that C code has set, as a uWSGI worker does.
    with suppress(ImportError, AttributeError):
        return not ctypes.pythonapi.PyOS_getsig(int(signal.SIGTERM))
    return True


def _install_handler() -> bool:
    """Return whether the handler is installed."""
    if _has_default_disposition():
        with suppress(ValueError):  # Not the main thread.
            signal.signal(signal.SIGTERM, _on_sigterm)
    return signal.getsignal(signal.SIGTERM) is _on_sigterm


def _uninstall_unused_handler() -> None:
    if not _stop_callbacks and not _buffers and signal.getsignal(signal.SIGTERM) is _on_sigterm:
        with suppress(ValueError):  # Not the main thread.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_install_request(*_: object) -> None:
    global _install_request
    if request := _install_request:
        _install_handler()
        _install_request = None
        request.set()


def _on_sigterm(*_: object) -> None:
    global terminating
    check_fork()
    if _stop_callbacks:
        for callback in reversed(_stop_callbacks):
            callback()
        return
    terminating = True
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second SIGTERM terminates at once.
    if not any(buffer.count for buffer in _buffers):
        _terminate_process()
    if find_threading_patcher():  # The handler may be running in the hub, which cannot block.
        _thread.start_new_thread(_flush_and_terminate, ())
    else:
        thread = threading.Thread(target=_flush_and_terminate, name="mqkit-sigterm", daemon=False)
        thread.start()
        thread.join(_MAIN_THREAD_PAUSE)


def _flush_and_terminate() -> None:
    try:
        for buffer in list(_buffers):
            buffer.flush_before_termination()
    finally:
        _terminate_process()


def _terminate_process() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # The default disposition does not terminate pid 1.


def _reset_process_state() -> None:
    global terminating, _install_request, _handlers_run_promptly
    terminating, _install_request = False, None
    # In a child forked outside the main thread, a CPU-bound loop never runs a Python handler.
    _handlers_run_promptly &= threading.get_ident() == _MAIN_THREAD_ID
    _stop_callbacks.clear()
    _buffers.clear()
    _uninstall_unused_handler()


after_fork(_reset_process_state)
