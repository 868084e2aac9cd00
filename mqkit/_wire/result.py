"""A stored result, format version 1: a handler's return value, or the cause of a dead letter."""

from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from mqkit._wire.envelope import DECODE_ERRORS
from mqkit._wire.models import Model, encode_untyped
from mqkit._wire.payloads import describe_error
from mqkit.errors import PayloadError, TaskFailed

VERSION = 1
PENDING = b'{"v":1}'
"""Replaces a failure when its message is redriven."""

_BY_SEND_SUFFIX = b',"by_send":true}'


class _Result(Struct, omit_defaults=True):
    v: int
    data: Raw | UnsetType = UNSET
    data_base64: bytes | None = None
    reason: str | None = None
    error: str | None = None
    traceback: str | None = None


def encode_result(value: Any) -> bytes:
    """Encode a return value. One that cannot be encoded becomes a failure."""
    if isinstance(value, bytes):
        return msgspec.json.encode(_Result(VERSION, data_base64=value))
    try:
        return msgspec.json.encode(_Result(VERSION, Raw(encode_untyped(value))))
    except Exception as error:
        text = f"the handler succeeded, but its result cannot be stored: {describe_error(error)}"
        return encode_failure("invalid result", text, None)


def encode_failure(reason: str, error: str | None, traceback: str | None) -> bytes:
    return msgspec.json.encode(_Result(VERSION, reason=reason, error=error, traceback=traceback))


def is_success(data: bytes | None) -> bool:
    return data is not None and data.startswith((b'{"v":1,"data"', b'{"v":1,"data_base64"'))


def mark_by_send(data: bytes) -> bytes:
    """State that the writer also stores each result under its `mqkitsendid`, if it has one."""
    return data if data == PENDING or is_by_send(data) else data[:-1] + _BY_SEND_SUFFIX


def is_by_send(data: bytes) -> bool:
    return data.endswith(_BY_SEND_SUFFIX)


def decode_result(data: bytes, id: str, result_type: Any) -> Any:
    """Return the value as `result_type`, or raise `TaskFailed`."""
    try:
        result = msgspec.json.decode(data, type=_Result)
        if result.v > VERSION:
            raise PayloadError(f"the result of {id!r} is of format {result.v}; upgrade mqkit")
        if result.reason is not None:
            raise TaskFailed(
                f"message {id!r} has no result: {result.error or result.reason}",
                reason=result.reason,
                traceback=result.traceback,
            )
        if result.data is UNSET:
            return result.data_base64
        return Model(result_type).decode(result.data)
    except (*DECODE_ERRORS, ValueError) as error:
        raise PayloadError(f"the result of {id!r} cannot be read: {error}") from None
