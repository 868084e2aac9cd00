"""`mqkit move`."""

import time
from collections.abc import Callable
from typing import Annotated

import typer

from mqkit import ConfigError, Error, admin
from mqkit.cli.command import ExitCode
from mqkit.cli.options import (
    ConfigOptions,
    DestinationOptions,
    Json,
    Name,
    create_option,
    parse_time,
    require_shared_broker,
)
from mqkit.cli.output import (
    create_table,
    format_count,
    format_duration,
    format_label,
    print_json,
    print_notice,
    show_progress,
    stdout_console,
)

_GROUP_TIMEOUT = 60
"""In a repeating move, the seconds after which a busy group yields to the next."""


def move(
    name: Name,
    source: Annotated[str, create_option("--from", help="The broker to empty.", metavar="URL")],
    target: Annotated[str, create_option("--to", help="The broker to fill.", metavar="URL")],
    to_profile: Annotated[
        str | None, create_option(help="The target's profile, if it differs.", metavar="NAME")
    ] = None,
    follow: Annotated[
        bool,
        create_option("--follow", help="Continue until Ctrl-C, for late and delayed messages."),
    ] = False,
    stopped_since: Annotated[
        str | None,
        create_option(
            help="When the source's last producer and worker stopped: 2h, 0s or an ISO time. "
            "Continues until the source can withhold no message.",
            metavar="WHEN",
        ),
    ] = None,
    json: Json = False,
    *,
    config_options: ConfigOptions,
    definition: DestinationOptions,
) -> None:
    """Move a backlog and its dead letters to another broker. Safe to kill and run again."""
    stopped_at = parse_time(stopped_since, "--stopped-since").timestamp() if stopped_since else None
    if stopped_at is not None and (follow or stopped_at > time.time()):
        raise ConfigError("--stopped-since takes a time in the past, and excludes --follow")
    target_profile = to_profile or config_options.profile
    with (
        config_options.connect_to(source) as source_broker,
        config_options.connect_to(target, profile=target_profile) as target_broker,
    ):
        destination = definition.resolve_destination(name, source_broker)
        require_shared_broker(target_broker)
        job = admin.Move(destination, source_broker, target_broker, groups=definition.group)
        if not definition.group and job.has_hidden_groups():
            print_notice(
                f"{source_broker.url} cannot list the groups of {destination}, so only those that "
                "the app or the config lists are moved."
            )
        try:
            with show_progress("Moving", None if follow else job.count_messages()) as advance:
                while follow:
                    job.run(advance, group_timeout=_GROUP_TIMEOUT)
                job.run(advance)
                if stopped_at is not None:
                    _move_withheld_messages(job, stopped_at, advance)
        except (Error, KeyboardInterrupt) as error:
            _print_counts(name, job, as_json=json)
            error.add_note("What was not moved is still at the source. Run it again to resume.")
            raise
    _print_counts(name, job, as_json=json)
    if not job.is_source_empty(stopped_at):
        _print_remainder(name, job, str(source_broker.url))
        raise typer.Exit(ExitCode.INCOMPLETE)


def _move_withheld_messages(
    job: admin.Move, stopped_at: float, on_progress: Callable[[int], None]
) -> None:
    deadline = stopped_at + (job.max_hidden_duration or 0)
    if not job.is_source_empty(stopped_at) and (remaining := deadline - time.time()) > 0:
        print_notice(f"Waiting up to {format_duration(remaining)} for withheld messages.")
    while not job.is_source_empty(stopped_at) and job.last_run_started_at < deadline:
        job.run(on_progress, group_timeout=_GROUP_TIMEOUT)


def _print_counts(name: str, job: admin.Move, *, as_json: bool) -> None:
    if as_json:
        print_json(job.counts)
        return
    rows = [(format_label(name, c.group), c.ready, c.delayed, c.dead) for c in job.counts]
    stdout_console.print(create_table(("Moved", "Ready", "Delayed", "Dead"), rows))


def _print_remainder(name: str, job: admin.Move, source: str) -> None:
    """Explain what is, or may be, still at the source."""
    duration = job.max_hidden_duration
    wait = f", which waits up to {format_duration(duration)} for them" if duration else ""
    remedy = f"Stop its producers and workers, and run this again with --stopped-since WHEN{wait}."
    for counts in job.counts:
        left, location = counts.left, f'"{format_label(name, counts.group)}" on {source}'
        assert left is not None
        if count := (left.ready or 0) + (left.in_flight or 0) + (left.dead or 0):
            print_notice(f"{location} still has {format_count(count, 'message')}. Is it in use?")
        if left.delayed:
            delayed = format_count(left.delayed, "delayed message")
            print_notice(f"{location} still has {delayed}. {remedy}")
    if job.has_hidden_messages:
        print_notice(
            f"{source} may not be empty: it cannot count delayed messages, or those that workers "
            f"hold. {remedy}"
        )
