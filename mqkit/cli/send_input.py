"""Splits the input of `mqkit send` into numbered items, in bounded memory."""

import json
import sys
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from io import BufferedIOBase
from itertools import batched, islice
from pathlib import Path
from typing import NamedTuple, NoReturn, cast

import msgspec

from mqkit import ConfigError, PayloadError

MAX_LINE_BYTES = 16 << 20
"""Raised to the broker's message size limit where that is higher."""
MAX_LINE_BYTES_WITH_BLOBS = 256 << 20

_READ_SIZE = 512 << 10
_BATCH_SIZE = 10_000


class InputFormat(StrEnum):
    LINES = "lines"
    JSON = "json"
    ARRAY = "array"


class Batch(NamedTuple):
    first_number: int
    items: list[bytes]
    """Lines, including blank ones, or array elements."""


@contextmanager
def open_input(file: Path | None) -> Iterator[tuple[BufferedIOBase, int | None]]:
    """Yield `file`, or standard input for None and "-", and its size in bytes if known."""
    if file is None or str(file) == "-":
        if sys.stdin.isatty() and file is None:
            raise ConfigError("nothing to send: give a PAYLOAD or --file, or pipe JSON Lines in")
        yield cast(BufferedIOBase, sys.stdin.buffer), None
        return
    try:
        stream = file.open("rb")
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    with stream:
        yield stream, file.stat().st_size or None


def read_lines(stream: BufferedIOBase, max_bytes: int, start_line: int) -> Iterator[Batch]:
    """Yield lines as soon as they arrive, so that a slow pipe delays none.

    A line of more than `max_bytes` raises `PayloadError`, unless it precedes `start_line`.
    """
    number, pending = 1, bytearray()
    while (data := stream.read1(_READ_SIZE)) or pending:
        if not data:  # The last line has no LF. If no line has one, CR is the separator.
            data = b"\n"
            if number == 1:
                pending = pending.replace(b"\r", b"\n")
        line_end = data.find(b"\n")
        line_size = len(pending) + (len(data) if line_end < 0 else line_end)
        if line_size > max_bytes:
            if number >= start_line:
                raise PayloadError(f"line {number}: it exceeds the limit of {max_bytes:,} bytes")
            pending.clear()
        pending += data
        if number == 1:
            _check_not_utf16(pending)
        if line_end < 0:
            continue
        # Concatenated files have a byte order mark at the start of each.
        text = bytes(pending).removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n")
        *lines, remainder = text.replace(b"\r\n", b"\n").split(b"\n")
        pending = bytearray(remainder)
        for start in range(0, len(lines), _BATCH_SIZE):
            yield Batch(number + start, lines[start : start + _BATCH_SIZE])
        number += len(lines)
    _check_start(start_line, number - 1, "lines")


def refuse_single_array(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield `batches`, unless their only line is a JSON array, which may mean one message or many.

    So a first line that is an array is held until the next line or the end of the input.
    """
    held: list[Batch] = []
    lines: list[bytes] = []
    for batch in batches:
        if new_lines := list(islice(filter(None, map(bytes.strip, batch.items)), 2)):
            held.append(batch)
            lines += new_lines
            if len(lines) > 1 or not (lines[0].startswith(b"[") and lines[0].endswith(b"]")):
                yield from held
                yield from batches
                return
    if lines:
        raise PayloadError(
            "the input is a single JSON array; add --format array to send a message for each "
            "element, or --format json to send the array as one message"
        )


def read_document(stream: BufferedIOBase, max_bytes: int) -> bytes:
    """Return the whole input, or raise `PayloadError` if it has more than `max_bytes`."""
    data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise PayloadError(
            f"the input exceeds the limit of {max_bytes:,} bytes for one JSON document; "
            "convert it to JSON Lines, for example with jq -c '.[]'"
        )
    _check_not_utf16(data)
    return data.removeprefix(BOM_UTF8)


def read_elements(stream: BufferedIOBase, max_bytes: int, start: int) -> Iterator[Batch]:
    """Yield the elements of a JSON array of at most `max_bytes`, numbered from 1."""
    document = read_document(stream, max_bytes)
    try:
        elements = msgspec.json.decode(document, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        cause = describe_syntax_error(document, is_line=False) or error
        raise PayloadError(f"--format array needs one JSON array: {cause}") from None
    _check_start(start, len(elements), "elements")
    for index, batch in enumerate(batched(elements, _BATCH_SIZE, strict=False)):
        yield Batch(index * _BATCH_SIZE + 1, [*map(bytes, batch)])


def describe_syntax_error(data: bytes, *, is_line: bool) -> str | None:
    """Return why `data` is not JSON, or None if it is. Slow, but more specific than msgspec."""
    try:
        text = data.decode()
        json.loads(text, parse_constant=_refuse_constant)
    except json.JSONDecodeError as error:
        location = f"column {error.colno}"
        if error.lineno > 1:
            location = f"line {error.lineno}, {location}"
        description = f"invalid JSON: {error.msg} ({location})"
        if not text.lstrip().startswith(("{", "[")):
            return f"{description}; to send plain text, add --text"
        if is_line and error.pos >= len(text.rstrip()):
            return (
                "the JSON value does not end on this line. For an indented document, add "
                "--format json (one message) or --format array (one for each element); "
                "convert a sequence of documents with jq -c"
            )
        return description
    except UnicodeError as error:
        return f"it is not UTF-8: {error}"
    except ValueError as error:
        return str(error)
    except RecursionError:
        pass
    return None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}; write null or a string")


def _check_not_utf16(data: bytes | bytearray) -> None:
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise PayloadError("the input is UTF-16; save it as UTF-8")


def _check_start(start: int, count: int, unit: str) -> None:
    if start > count + 1:
        raise ConfigError(f"--start-line {start} is past the end; the input has {count:,} {unit}")
