"""The dead letters of several groups as one collection, and their summary by error."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from mqkit import Broker, DeadLetter, DeadLetters, admin
from mqkit.cli.options import DestinationOptions
from mqkit.cli.output import (
    create_table,
    format_age,
    format_count,
    print_json,
    print_text,
    show_progress,
    stderr_console,
    stdout_console,
)

type Predicate = Callable[[DeadLetter[Any]], bool]

MAX_ERROR_GROUPS = 1000
# Words that contain a digit are mostly ids and amounts, which would make each error unique.
# A status code is captured, so that it is kept.
_VARIABLE_WORDS = re.compile(
    r"(?i)((?:http|status|code|errno|error)\W{1,2}\d{1,3}\b)|\b[^\W\d]*\d[\w.-]*"
)


@dataclass
class ErrorGroup:
    """Dead letters with equivalent errors. `error` and `id` are those of the first."""

    group: str | None
    reason: str
    error: str | None
    type: str | None
    id: str
    count: int = 0
    last: datetime | None = None


class DeadLetterSet:
    """The dead letters of a queue, or of the selected groups of a topic."""

    def __init__(
        self, broker: Broker, name: str, definition: DestinationOptions, *, strict: bool = False
    ) -> None:
        """`strict` is passed to `admin.check_definition`."""
        self._broker = broker
        self.destination = admin.remove_payload_type(definition.resolve_destination(name, broker))
        groups = definition.select_groups(self.destination, broker, strict=strict)
        self._by_group = {group: broker.dead_letters(self.destination, group) for group in groups}

    def find_matches(self, predicate: Predicate) -> Generator[tuple[str | None, DeadLetter[Any]]]:
        """Yield each dead letter that `predicate` accepts, with its group."""
        for group, letters in self._by_group.items():
            yield from ((group, letter) for letter in letters if predicate(letter))

    def group_by_error(self, predicate: Predicate) -> list[ErrorGroup]:
        """Group the dead letters that `predicate` accepts, the largest group first."""
        entries: dict[object, ErrorGroup] = {}
        with self._track_progress("Reading", predicate) as tracked_predicate:
            for group, letter in self.find_matches(tracked_predicate):
                text = f"{letter.reason[:200]}\n{(letter.error or '')[:200]}"
                key: object = (group, letter.type, _VARIABLE_WORDS.sub(r"\1", text))
                if key not in entries:
                    entry = ErrorGroup(group, letter.reason, letter.error, letter.type, letter.id)
                    if len(entries) >= MAX_ERROR_GROUPS:
                        key, entry = group, ErrorGroup(group, "(others)", None, None, letter.id)
                    entries.setdefault(key, entry)
                entry = entries[key]
                entry.count += 1
                if letter.failed_at:
                    entry.last = max(entry.last or letter.failed_at, letter.failed_at)
        return sorted(entries.values(), key=lambda entry: -entry.count)

    def apply_action(
        self,
        description: str,
        predicate: Predicate,
        action: Callable[[DeadLetters[Any], Predicate], int],
    ) -> int:
        """Call `action` for each group, and return the sum. `description` labels the progress."""
        try:
            with self._track_progress(description, predicate) as tracked_predicate:
                return sum(action(each, tracked_predicate) for each in self._by_group.values())
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("The rest are still dead letters. Run it again to resume.")
            raise

    @contextmanager
    def _track_progress(self, description: str, predicate: Predicate) -> Iterator[Predicate]:
        """Yield `predicate`, wrapped so that each call advances a progress bar."""
        if not stderr_console.is_terminal:
            yield predicate
            return
        totals = [self._broker.stats(self.destination, group).dead for group in self._by_group]
        with show_progress(description, sum(total or 0 for total in totals) or None) as advance:

            def tracked_predicate(letter: DeadLetter[Any]) -> bool:
                advance(1)
                return predicate(letter)

            yield tracked_predicate


def print_error_groups(entries: list[ErrorGroup], limit: int, *, as_json: bool) -> None:
    """Print the first `limit` of `entries`, and the total number of dead letters."""
    total = sum(entry.count for entry in entries)
    if as_json:
        print_json({"total": total, "causes": entries[:limit]})
        return
    all_columns: dict[str, Callable[[ErrorGroup], object]] = {
        "Count": lambda entry: entry.count,
        "Group": lambda entry: entry.group or "",
        "Type": lambda entry: (entry.type or "").removeprefix("mqkit.json")[:60],
        "Reason": lambda entry: entry.reason[:100],
        "Error (the first of its kind)": lambda entry: (entry.error or "")[:200],
        "Latest": lambda entry: format_age(entry.last),
    }
    columns = {heading: cell for heading, cell in all_columns.items() if any(map(cell, entries))}
    if entries:
        rows = ([cell(entry) for cell in columns.values()] for entry in entries[:limit])
        stdout_console.print(create_table(columns, rows))
    omitted_count = len(entries[limit:])
    omitted = f", of which {format_count(omitted_count, 'kind')} not shown" if omitted_count else ""
    print_text(f"{format_count(total, 'dead letter')}{omitted}.")
