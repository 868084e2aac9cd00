"""Results go to standard output; progress, notices and errors to standard error.

Text from a message is never interpreted as markup or as terminal escape sequences.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime

import msgspec
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)

# Control characters, bidirectional overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NON_ASCII = re.compile("[^\x00-\x7e]+")


def escape_controls(text: str) -> str:
    """Replace unsafe characters with JSON escapes, so that JSON text stays valid."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_line(text: str) -> str:
    return escape_controls(text).replace("\n", "\\n")


def escape_non_ascii(json_text: str) -> str:
    """Return equivalent JSON in ASCII. Unlike parsing and encoding it, this keeps every digit."""
    return _NON_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], json_text)


def print_text(text: str) -> None:
    print(escape_controls(text))


def print_notice(text: str, style: str = "yellow") -> None:
    stderr_console.print(Text(escape_controls(text), style), soft_wrap=True)


def print_error(error: BaseException) -> None:
    is_interrupt = isinstance(error, KeyboardInterrupt)
    print_notice("Interrupted." if is_interrupt else f"Error: {error}", "red")
    for line in getattr(error, "__notes__", ()):
        print_notice(line, "")


def print_json(value: object) -> None:
    """Print one line of JSON in ASCII, which a terminal cannot interpret."""
    print(json.dumps(value, default=msgspec.to_builtins))


def print_message_json(fields: Mapping[str, object]) -> None:
    """Like `print_json`, for an object whose "payload" field, if it has one, is JSON text."""
    others = {name: value for name, value in fields.items() if name != "payload"}
    text = json.dumps(others, default=msgspec.to_builtins)
    if "payload" in fields:
        text = f'{text[:-1]}, "payload": {escape_non_ascii(str(fields["payload"]))}}}'
    print(text)


def print_result(value: object, text: str, *, as_json: bool) -> None:
    """Print `value` if `as_json`, and otherwise `text`."""
    if as_json:
        print_json(value)
    else:
        print_text(text)


def create_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """Integers are right-aligned. None, a count that the broker cannot give, shows as a dash."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        cells = list(row)
        for column, cell in zip(table.columns, cells, strict=True):
            if cell is None or isinstance(cell, int):
                column.justify, column.no_wrap = "right", True
        table.add_row(*map(_format_cell, cells))
    return table


def format_label(destination: str, group: str | None) -> str:
    return f"{destination}/{group}" if group else destination


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f}{unit}"
    return f"{seconds:.0f}s"


def format_age(time: datetime | None) -> str:
    if time is None:
        return ""
    return f"{format_duration(max(datetime.now().timestamp() - time.timestamp(), 0))} ago"


@contextmanager
def show_progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar. The bar shows only on a terminal."""
    if not stderr_console.is_terminal:
        yield lambda count: None
        return
    with progress.Progress(
        progress.TextColumn(description, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}"),
        progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn(),
        console=stderr_console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda count: bar.advance(task, count)


def _format_cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if value is None:
        return Text("-", "dim")
    return Text(f"{value:,}" if isinstance(value, int) else escape_line(str(value)))
