"""`mqkit blobs`."""

import logging
from typing import Annotated

import typer

from mqkit import ConfigError, admin
from mqkit.cli.command import ExitCode
from mqkit.cli.options import (
    BrokerOptions,
    DestinationOptions,
    Json,
    Names,
    create_option,
    require_shared_broker,
)
from mqkit.cli.output import format_count, print_json, print_notice, print_text
from mqkit.clock import parse_duration


def prune(
    names: Names = None,
    older_than: Annotated[
        str, typer.Option(help="Keep younger blobs.", metavar="DURATION")
    ] = "24h",
    dry_run: Annotated[bool, create_option("--dry-run", help="Count, and delete none.")] = False,
    force: Annotated[
        bool,
        create_option(
            "--force", help="Assume that no unfinished message is as old as --older-than."
        ),
    ] = False,
    json: Json = False,
    *,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Delete the blobs that no message or dead letter needs."""
    min_age = parse_duration(older_than, "--older-than")
    counts: dict[str, int] = {}
    logger, warnings = logging.getLogger("mqkit"), _WarningPrinter(logging.WARNING)
    with broker_options.connect_broker() as broker:
        if not admin.get_settings(broker).blobs:
            raise ConfigError("no blob store: set MQKIT_BLOBS, or blobs in the config file")
        destinations = definition.resolve_destinations(names, broker)
        for destination in destinations:
            require_shared_broker(broker, destination)
            # With a wrong definition, some messages would not be counted.
            definition.select_groups(destination, broker)
        logger.addHandler(warnings)  # `prune_blobs` logs a warning when it must keep blobs.
        try:
            for destination in destinations:
                count = counts[destination.name] = broker.prune_blobs(
                    destination, older_than=min_age, dry_run=dry_run, force=force
                )
                if not json:
                    verb = "Would delete" if dry_run else "Deleted"
                    print_text(f"{verb} {format_count(count, 'blob')} of {destination}.")
        finally:
            logger.removeHandler(warnings)
    if json:
        print_json(counts)
    if warnings.count:
        if not force:
            print_notice("If no unfinished message is as old as --older-than, add --force.")
        raise typer.Exit(ExitCode.INCOMPLETE)


class _WarningPrinter(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1
        print_notice(f"Warning: {record.getMessage()}")
