"""Distinguishes an outage of a service that a codec or upcaster calls from an invalid payload."""

import errno
lazy import socket

from mqkit.errors import PayloadError, Unavailable

_NETWORK_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)


def is_transient(error: BaseException, outer_error: BaseException | None) -> bool:
    """Return whether `error`, or an exception that led to it, is a network failure.

    `outer_error` was already being handled when decoding began, so it is not a cause.
    """
    pending: list[BaseException | None] = [error]
    visited = {id(None), id(outer_error)}
    while pending:
        if id(current := pending.pop()) in visited or isinstance(current, PayloadError):
            continue
        assert current is not None
        visited.add(id(current))
        if isinstance(current, ConnectionError | TimeoutError | Unavailable):
            return True
        if isinstance(current, OSError) and (
            current.errno in _NETWORK_ERRNOS or isinstance(current, socket.gaierror)
        ):
            return True
        # Even a suppressed context: HTTP clients re-raise socket errors with `from None`.
        pending += current.__cause__, current.__context__
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions
    return False
