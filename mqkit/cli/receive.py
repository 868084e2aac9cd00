"""`mqkit receive`."""

import sys
from typing import Annotated, Any

import typer

from mqkit import ConfigError, Message, Topic, admin
from mqkit.cli.command import ExitCode
from mqkit.cli.options import BrokerOptions, DestinationOptions, Json, Name, create_option
from mqkit.cli.output import escape_controls, escape_non_ascii, print_message_json, print_notice
from mqkit.clock import parse_duration

_BATCH_SIZE = 500


def receive(
    name: Name,
    count: Annotated[
        int | None, create_option("--count", "-n", help="The maximum number. Default: 1.", min=1)
    ] = None,
    follow: Annotated[bool, create_option("--follow", help="Continue until Ctrl-C.")] = False,
    timeout: Annotated[
        str | None,
        create_option(
            help="Stop when none arrives for this long. Default: 10s.", metavar="DURATION"
        ),
    ] = None,
    keep: Annotated[bool, create_option("--keep", help="Release them instead of acking.")] = False,
    json: Json = False,
    *,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Print each message's payload, and then ack it. With --json, print the whole message."""
    if keep and follow:
        raise ConfigError("--keep holds every printed message, so it needs --count, not --follow")
    if follow and (count or timeout):
        raise ConfigError("--follow continues until Ctrl-C, so it takes no --count or --timeout")
    count, timeout = count or 1, timeout or "10s"
    timeout_seconds = None if follow else parse_duration(timeout, "--timeout")
    # A mistyped group must not be created: it would accumulate messages indefinitely.
    with broker_options.connect_broker(create=False) as broker:
        destination = definition.resolve_destination(name, broker)
        if isinstance(destination, Topic) and len(definition.group or ()) != 1:
            raise ConfigError(f"give exactly one --group of {destination} to receive from")
        (group,) = definition.select_groups(destination, broker)
        prefetch = None if follow else count
        consumer = admin.create_untyped_consumer(broker, destination, group, prefetch)
        received_count = 0
        while follow or received_count < count:
            batch_size = _BATCH_SIZE if follow else min(count - received_count, _BATCH_SIZE)
            if not (messages := consumer.receive(batch_size, timeout_seconds)):
                break
            for message in messages:
                print_message_json(describe_message(message)) if json else _print_payload(message)
            sys.stdout.flush()  # If this raises, the messages are released.
            for message in () if keep else messages:
                message.ack()
            received_count += len(messages)
    if not received_count:
        print_notice(f"No message arrived in {timeout}.")
        raise typer.Exit(ExitCode.INCOMPLETE)


def describe_message(message: Message[Any]) -> dict[str, Any]:
    """Return the fields of `message` for `print_message_json`."""
    fields = {
        "id": message.id,
        "type": message.type,
        "version": message.version,
        "key": message.key,
        "idempotency_key": message.idempotency_key,
        "headers": message.headers,
        "sent_at": message.sent_at,
        "attempt": message.attempt,
    }
    if isinstance(message.payload, bytes):
        return fields | {"payload_base64": message.payload}
    return fields | {"payload": admin.get_payload_json(message).decode()}


def _print_payload(message: Message[Any]) -> None:
    escape = escape_controls if sys.stdout.encoding.lower() == "utf-8" else escape_non_ascii
    print(escape(admin.get_payload_json(message).decode()))
