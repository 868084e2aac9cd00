"""`mqkit outbox`."""

from typing import Annotated

import typer

from mqkit import NotFound
from mqkit.cli import logs
from mqkit.cli.command import ExitCode, require_extra
from mqkit.cli.logs import LogLevelOption
from mqkit.cli.options import BrokerOptions, Json, create_option, require_shared_broker
from mqkit.cli.output import (
    create_table,
    format_age,
    format_count,
    print_json,
    print_notice,
    print_result,
    print_text,
    stdout_console,
)
from mqkit.clock import parse_duration
lazy from mqkit.sql import Relay, Unsent

Database = Annotated[
    str, create_option(help="The outbox's SQLAlchemy URL.", metavar="URL", envvar="MQKIT_DATABASE")
]
Schema = Annotated[str | None, create_option(help="The outbox's schema.", metavar="NAME")]
Rows = Annotated[list[int], typer.Argument(metavar="ROW...", help="As shown by `outbox status`.")]


def relay(
    database: Database,
    schema: Schema = None,
    once: Annotated[bool, create_option("--once", help="Send the waiting rows, and exit.")] = False,
    batch_size: Annotated[int, typer.Option(help="Rows in each batch.", min=1)] = 1000,
    poll: Annotated[str, typer.Option(help="The polling interval.", metavar="DURATION")] = "100ms",
    log_level: LogLevelOption = None,
    json: Json = False,
    *,
    broker_options: BrokerOptions,
) -> None:
    """Send the outbox's committed messages to the broker, until SIGTERM or Ctrl-C."""
    require_extra("sql", "the outbox", "mqkit.sql")
    logs.configure_logging(log_level, as_json=json)
    interval = parse_duration(poll, "--poll")
    with broker_options.connect_broker() as broker:
        require_shared_broker(broker)
        outbox_relay = Relay(broker, database, batch_size=batch_size, poll=interval, schema=schema)
        if not once:
            logs.log.info("relaying the outbox to %s", broker.url)
            outbox_relay.run()
            return
        with _open_unsent(database, schema) as unsent:
            initial_count = unsent.stats().set_aside
            sent_count = outbox_relay.drain()
            set_aside_count = unsent.stats().set_aside - initial_count
    print_result({"sent": sent_count}, f"Sent {format_count(sent_count, 'message')}.", as_json=json)
    if set_aside_count > 0:
        rows = format_count(set_aside_count, "row")
        print_notice(f"Set aside {rows} that cannot be sent; see mqkit outbox status.")
        raise typer.Exit(ExitCode.INCOMPLETE)


def status(database: Database, schema: Schema = None, json: Json = False) -> None:
    """Count the waiting rows, and list those set aside because they cannot be sent."""
    with _open_unsent(database, schema) as unsent:
        stats, entries = unsent.stats(), unsent.set_aside()
    names = ("row", "id", "destination", "reason")
    rows = [{name: getattr(entry, name) for name in names} for entry in entries]
    if json:
        counts = {name: getattr(stats, name) for name in ("waiting", "set_aside", "oldest")}
        print_json(counts | {"rows": rows})
        return
    if rows:
        stdout_console.print(create_table(map(str.capitalize, names), map(dict.values, rows)))
    oldest = f" The oldest was added {format_age(stats.oldest)}." if stats.oldest else ""
    print_text(f"{stats.waiting:,} waiting, {stats.set_aside:,} set aside.{oldest}")


def retry(rows: Rows, database: Database, schema: Schema = None, json: Json = False) -> None:
    """Requeue rows that were set aside."""
    with _open_unsent(database, schema) as unsent:
        count = unsent.retry(rows)
    print_result({"retried": count}, f"Requeued {format_count(count, 'row')}.", as_json=json)
    _check_rows_found(rows, count)


def discard(rows: Rows, database: Database, schema: Schema = None, json: Json = False) -> None:
    """Delete rows that were set aside."""
    with _open_unsent(database, schema) as unsent:
        count = unsent.discard(rows)
    print_result({"discarded": count}, f"Discarded {format_count(count, 'row')}.", as_json=json)
    _check_rows_found(rows, count)


def _check_rows_found(rows: list[int], found_count: int) -> None:
    if missing_count := len(set(rows)) - found_count:
        missing = format_count(missing_count, "row")
        raise NotFound(f"found no set-aside entry for {missing}; see mqkit outbox status")


def _open_unsent(database: str, schema: str | None) -> Unsent:
    require_extra("sql", "the outbox", "mqkit.sql")
    return Unsent(database, schema=schema)
