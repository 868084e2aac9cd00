"""The `mqkit` command. A command takes its function's name, and a flag its parameter's."""

import sys
from collections.abc import Callable
from io import TextIOWrapper

import typer

from mqkit.cli import blobs, dlq, move, outbox, receive, resources, run, send, stats, verify
from mqkit.cli.command import create_command

_SERVICES = (run.run, outbox.relay)
"""These stop gracefully on SIGTERM. It interrupts every other command, as Ctrl-C does."""


def _create_group(help: str, *functions: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        help=help,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for function in functions:
        command = create_command(function, interrupt_on_sigterm=function not in _SERVICES)
        group.command(function.__name__.rstrip("_"))(command)
    return group


app = _create_group(
    "Run workers, and manage their queues and topics on any broker.",
    run.run,
    send.send,
    receive.receive,
    stats.stats,
    resources.plan,
    resources.declare,
    move.move,
    verify.verify,
)
app.add_typer(
    _create_group(
        "Inspect, redrive and purge dead letters.", dlq.list_, dlq.show, dlq.redrive, dlq.purge
    ),
    name="dlq",
)
app.add_typer(
    _create_group(
        "Relay and manage the transactional outbox.",
        outbox.relay,
        outbox.status,
        outbox.retry,
        outbox.discard,
    ),
    name="outbox",
)
app.add_typer(_create_group("Manage the blob store of large payloads.", blobs.prune), name="blobs")


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # A message may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="mqkit")
