"""`mqkit dlq`."""

import sys
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

import msgspec
import typer

from mqkit import ConfigError, DeadLetter
from mqkit.cli.command import ExitCode
from mqkit.cli.dead_letter_set import MAX_ERROR_GROUPS, DeadLetterSet, Predicate, print_error_groups
from mqkit.cli.options import (
    BrokerOptions,
    DestinationOptions,
    Json,
    Name,
    create_option,
    parse_time,
)
from mqkit.cli.output import (
    create_table,
    escape_line,
    format_age,
    format_count,
    print_json,
    print_message_json,
    print_notice,
    print_result,
    print_text,
    stdout_console,
)
from mqkit.cli.receive import describe_message

All = Annotated[bool, create_option("--all", help="Every dead letter, instead of a filter.")]
DryRun = Annotated[bool, create_option("--dry-run", help="Show what matches, and change nothing.")]


def _filter_option(help: str, **settings: Any) -> Any:
    return create_option(help=help, panel="Filters", **settings)


@dataclass
class Filters:
    id: Annotated[list[str] | None, _filter_option("A message id. May be repeated.")] = None
    reason: Annotated[str | None, _filter_option("Such as failed, invalid or expired.")] = None
    error: Annotated[str | None, _filter_option("Text that the error contains.")] = None
    type: Annotated[str | None, _filter_option("The message's type.")] = None
    since: Annotated[
        str | None, _filter_option("Failed after: 2h, or an ISO time.", metavar="WHEN")
    ] = None
    until: Annotated[str | None, _filter_option("Failed before.", metavar="WHEN")] = None

    def __post_init__(self) -> None:
        self._is_empty = all(value is None for value in vars(self).values())
        self._matched_ids: set[str] = set()

    def create_predicate(self) -> Predicate:
        """Return a predicate for all the filters. It records the ids for `check_ids_matched`."""
        ids = set(self.id or ())
        since = parse_time(self.since, "--since") if self.since else None
        until = parse_time(self.until, "--until") if self.until else None

        def is_match(letter: DeadLetter[Any]) -> bool:
            failed_at = letter.failed_at
            result = (
                (not ids or letter.id in ids)
                and self.reason in (None, letter.reason)
                and self.type in (None, letter.type)
                and (self.error is None or self.error in (letter.error or ""))
                and (since is None or (failed_at is not None and failed_at >= since))
                and (until is None or (failed_at is not None and failed_at < until))
            )
            if result and ids:
                self._matched_ids.add(letter.id)
            return result

        return is_match

    def create_required_predicate(self, *, select_all: bool) -> Predicate:
        if select_all != self._is_empty:
            raise ConfigError("give either --all, or filters such as --id, --reason or --error")
        return self.create_predicate()

    def check_ids_matched(self, name: str) -> None:
        """Exit with `NOT_FOUND` if an `--id` matched no dead letter of destination `name`."""
        if missing := [id for id in self.id or () if id not in self._matched_ids]:
            print_notice(f'No dead letter of "{name}" matches --id {", ".join(missing)}.', "red")
            raise typer.Exit(ExitCode.NOT_FOUND)


def list_(
    name: Name,
    each: Annotated[bool, create_option("--each", help="A row for each message.")] = False,
    limit: Annotated[int, typer.Option(help="The maximum number of rows.", min=1)] = 50,
    json: Json = False,
    *,
    filters: Filters,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Count dead letters by their error. Nothing is consumed."""
    predicate = filters.create_predicate()
    with broker_options.connect_broker() as broker:
        letters = DeadLetterSet(broker, name, definition)
        if not each:
            print_error_groups(letters.group_by_error(predicate), limit, as_json=json)
        else:
            with closing(letters.find_matches(predicate)) as matches:
                rows = []
                for group, letter in islice(matches, limit):
                    if json:
                        print_json(_summarize_letter(group, letter))
                    else:
                        age, error = format_age(letter.failed_at), letter.error or ""
                        rows.append((letter.id, age, letter.attempts, letter.reason, error))
                is_truncated = next(matches, None) is not None
            if not json:
                headings = ("Id", "Failed", "Attempts", "Reason", "Error")
                stdout_console.print(create_table(headings, rows))
            if is_truncated:
                print_notice(f"More than {limit:,} dead letters match; raise --limit to list all.")
                return
    filters.check_ids_matched(name)


def show(
    name: Name,
    message_id: Annotated[
        str | None, typer.Argument(metavar="ID", help="By default, the first that matches.")
    ] = None,
    json: Json = False,
    *,
    filters: Filters,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Show one dead letter in full, with its payload and traceback."""
    if message_id:
        filters.id = [message_id, *(filters.id or ())]
    if len(set(filters.id or ())) > 1:
        raise ConfigError("dlq show prints one dead letter, so give one id")
    with broker_options.connect_broker() as broker:
        letters = DeadLetterSet(broker, name, definition)
        with closing(letters.find_matches(filters.create_predicate())) as matches:
            first_match = next(matches, None)
        if first_match is None:
            print_notice(f'No dead letter of "{name}" matches.')
            raise typer.Exit(ExitCode.NOT_FOUND)
        group, letter = first_match
        fields = describe_message(letter.message) if letter.message else {}
    fields.pop("attempt", None)
    fields |= _summarize_letter(group, letter)
    if json:
        print_message_json(fields | {"traceback": letter.traceback, "body_base64": letter.body})
        return
    if not letter.message:
        fields["body"] = letter.body.decode(errors="backslashreplace")
    for field, value in msgspec.to_builtins(fields).items():
        if value not in (None, {}):
            print_text(f"{field:<16}{escape_line(str(value))}")
    if letter.traceback:
        print_text(f"\n{letter.traceback.rstrip()}")


def redrive(
    name: Name,
    all: All = False,
    rate: Annotated[float | None, create_option(help="The maximum messages a second.")] = None,
    dry_run: DryRun = False,
    json: Json = False,
    *,
    filters: Filters,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Return dead letters to their group, with attempts reset. Safe to interrupt."""
    predicate = filters.create_required_predicate(select_all=all)
    with broker_options.connect_broker() as broker:
        letters = DeadLetterSet(broker, name, definition, strict=not dry_run)
        if dry_run:
            _print_dry_run(letters, predicate, "redriven", as_json=json)
        else:
            count = letters.apply_action(
                "Redriving", predicate, lambda each, where: each.redrive(where=where, rate=rate)
            )
            text = f"Redrove {format_count(count, 'dead letter')}."
            print_result({"redriven": count}, text, as_json=json)
    filters.check_ids_matched(name)


def purge(
    name: Name,
    all: All = False,
    yes: Annotated[bool, create_option("--yes", "-y", help="Do not ask to confirm.")] = False,
    dry_run: DryRun = False,
    json: Json = False,
    *,
    filters: Filters,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Delete dead letters permanently."""
    predicate = filters.create_required_predicate(select_all=all)
    with broker_options.connect_broker() as broker:
        letters = DeadLetterSet(broker, name, definition)
        if dry_run:
            _print_dry_run(letters, predicate, "purged", as_json=json)
        else:
            if not yes:
                predicate = _confirm_purge(letters, predicate, as_json=json)
            count = letters.apply_action(
                "Purging", predicate, lambda each, where: each.purge(where=where)
            )
            text = f"Purged {format_count(count, 'dead letter')}."
            print_result({"purged": count}, text, as_json=json)
    filters.check_ids_matched(name)


def _confirm_purge(letters: DeadLetterSet, predicate: Predicate, *, as_json: bool) -> Predicate:
    """Prompt the user. Return a predicate that excludes messages dead-lettered since the prompt."""
    if not sys.stdin.isatty():
        raise ConfigError("purge asks for confirmation, and there is no terminal; add --yes")
    prompted_at = datetime.now(UTC)

    def is_confirmed(letter: DeadLetter[Any]) -> bool:
        return (letter.failed_at or prompted_at) <= prompted_at and predicate(letter)

    if not (error_groups := letters.group_by_error(is_confirmed)):
        return lambda letter: False
    if not as_json:
        print_error_groups(error_groups, 10, as_json=False)
    count = format_count(sum(each.count for each in error_groups), "dead letter")
    if not typer.confirm(f"Delete {count} of {letters.destination} permanently?", err=True):
        print_notice("Nothing was deleted.")
        raise typer.Exit(ExitCode.INCOMPLETE)
    return is_confirmed


def _print_dry_run(
    letters: DeadLetterSet, predicate: Predicate, verb: str, *, as_json: bool
) -> None:
    print_error_groups(letters.group_by_error(predicate), MAX_ERROR_GROUPS, as_json=as_json)
    print_notice(f"A dry run: nothing was {verb}.")


def _summarize_letter(group: str | None, letter: DeadLetter[Any]) -> dict[str, Any]:
    names = ("id", "type", "reason", "error", "attempts", "failed_at")
    return {"group": group} | {name: getattr(letter, name) for name in names}
