"""pika's event loop, run by the connection's thread or by a caller that waits for a reply."""

import logging
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from pika.adapters.select_connection import IOLoop


class _ThreadState(threading.local):
    is_in_loop = False


_thread_state = _ThreadState()

# pika logs several tracebacks for each failed connection, and frames at debug level. The core
# reports outages itself. The filter does not affect the application's own use of pika.
for _name in list(logging.root.manager.loggerDict):
    if _name.startswith("pika."):
        logging.getLogger(_name).addFilter(lambda _: not _thread_state.is_in_loop)


class EventLoop(IOLoop):
    """Only the thread that has acquired ownership of the loop may use its connection."""

    def __init__(self) -> None:
        super().__init__()
        self._owner_lock = threading.Lock()
        self._socket: int | None = None
        self._input_selector = selectors.DefaultSelector()
        self.activate_poller()

    def acquire_ownership(self, *, wait: bool = True) -> bool:
        _thread_state.is_in_loop = self._owner_lock.acquire(wait)
        return _thread_state.is_in_loop

    def release_ownership(self) -> None:
        _thread_state.is_in_loop = False
        self._owner_lock.release()

    def run_once(self, *, wait: bool = True) -> None:
        """Process I/O and timers once. With `wait`, block until there is an event."""
        if not wait:
            self.call_later(0, lambda: None)
        self.poll()
        self.process_timeouts()

    def process_pending_input(self) -> None:
        """Run the loop only if the socket is readable. That check is much cheaper than a run."""
        if self._input_selector.select(0):
            self.run_once(wait=False)

    def close(self) -> None:
        self._input_selector.close()
        super().close()

    def shut_down_socket(self) -> None:
        """Close without pika's handshake, which an unresponsive peer never completes."""
        if self._socket is not None:
            with suppress(OSError), socket.socket(fileno=socket.dup(self._socket)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def add_handler(self, fd: int, handler: Callable[..., None], events: int) -> None:
        super().add_handler(fd, handler, events)
        self._input_selector.register(fd, selectors.EVENT_READ)
        self._socket = fd

    def remove_handler(self, fd: int) -> None:
        super().remove_handler(fd)
        self._input_selector.unregister(fd)
        self._socket = None
