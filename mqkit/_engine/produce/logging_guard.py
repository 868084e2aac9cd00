"""Makes it safe for a `logging.Handler` to send messages.

A handler holds its lock while it sends, so a thread that logs on the way to the broker would wait
for that lock. If the handler sends every record, each send would also cause another. A handler
that calls mqkit therefore gets a filter, which runs before the lock is taken and withholds the
records of broker I/O from it. Other handlers are not affected.
"""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from mqkit._engine.adapter_handle import adapter_modules
from mqkit._engine.runtime.pool import Pool
from mqkit.errors import Error

_IO_THREAD_PREFIXES = ("mqkit-send", "mqkit-amqp", "fsspecIO")
_IO_MODULES = {
    "mqkit._engine.blob_store",
    "mqkit._engine.produce.blob_uploader",
    "mqkit._engine.produce.sender",
    "mqkit._engine.produce.transport",
    "grpc._plugin_wrapping",  # Refreshes credentials, on a thread of gRPC's.
    "pika.adapters.utils.selector_ioloop_adapter",  # Resolves host names, on a thread of its own.
}
_PRODUCE_DIRECTORY = os.path.dirname(__file__)
_HANDLE_CODE = logging.Handler.handle.__code__

# logging has no public list of handlers, and reading the stack on each send would be slow.
_handler_references: list[Any] = logging._handlerList  # type: ignore[attr-defined]


def guard_active_handlers() -> bool:
    """Add the filter to the handlers that this thread is running. Return whether there is one."""
    for reference in _handler_references:
        if (handler := reference()) is not None:
            try:
                if handler.lock._is_owned():
                    break
            except AttributeError:  # It has no RLock, so only the stack can tell.
                if not isinstance(handler, logging.NullHandler):
                    break
    else:
        return False
    handlers = set(_find_handlers(sys._getframe()))
    for handler in handlers:
        if not any(isinstance(each, _BrokerIOFilter) for each in handler.filters):
            handler.addFilter(_BrokerIOFilter(handler))
            _unblock_io_threads(handler)
    return bool(handlers)


def is_in_broker_io(frame: FrameType | None = None) -> bool:
    """Whether the stack that ends at `frame`, by default the caller's, is doing broker I/O."""
    for each in _walk_stack(frame or sys._getframe()):
        module = each.f_globals.get("__name__", "")
        if module in _IO_MODULES or adapter_modules & {module, module.partition(".")[0]}:
            return True
    return False


class _BrokerIOFilter(logging.Filter):
    def __init__(self, handler: logging.Handler) -> None:
        super().__init__()
        self._handler = handler

    def filter(self, record: logging.LogRecord) -> bool:
        if getattr(record, "_mqkit_deferred", False):
            return True
        if not (
            # The thread name also identifies a record that has come through a QueueHandler.
            (record.threadName or "").startswith(_IO_THREAD_PREFIXES)
            or record.pathname.startswith(_PRODUCE_DIRECTORY)
            or is_in_broker_io()
        ):
            return True
        if record.name == "mqkit":  # These are rate-limited, so they cannot form a loop.
            deferred = logging.makeLogRecord(vars(record) | {"_mqkit_deferred": True})
            Pool("mqkit-log").start(partial(self._handle_deferred, deferred))
        return False

    def _handle_deferred(self, record: logging.LogRecord) -> None:
        with suppress(Error):  # The record usually reports an outage, which fails its own send.
            self._handler.handle(record)


def _unblock_io_threads(handler: logging.Handler) -> None:
    """Release the handler's lock for the I/O threads that were waiting before the filter came."""
    lock: Any = handler.lock
    while hasattr(lock, "_release_save") and any(
        frame.f_code is _HANDLE_CODE
        and frame.f_locals["self"] is handler
        and is_in_broker_io(frame)
        for frame in sys._current_frames().values()
    ):
        state = lock._release_save()
        time.sleep(0.001)
        lock._acquire_restore(state)


def _find_handlers(frame: FrameType) -> Iterator[logging.Handler]:
    for each in _walk_stack(frame):
        if each.f_code.co_name in ("handle", "emit", "flush"):
            owner = each.f_locals.get("self")
            if isinstance(owner, logging.Handler):
                yield owner


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
