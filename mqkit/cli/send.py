"""`mqkit send`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedIOBase
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument

from mqkit import (
    BatchError,
    Broker,
    ConfigError,
    Destination,
    Error,
    NotFound,
    Producer,
    Topic,
    admin,
)
from mqkit.cli import send_input
from mqkit.cli.apps import find_similar_name
from mqkit.cli.command import defer_interrupt
from mqkit.cli.options import (
    BrokerOptions,
    DestinationOptions,
    Json,
    Name,
    create_option,
    require_shared_broker,
)
from mqkit.cli.output import format_count, print_json, print_result, show_progress
from mqkit.cli.send_encoder import ItemEncoder, MessageOptions
from mqkit.cli.send_input import Batch, InputFormat
from mqkit.outgoing import Encoded

_CREATE_HINT = "To create it, run mqkit declare MODULE:APP, or add --create."


def send(
    name: Name,
    payload: Annotated[
        str | None, Argument(metavar="PAYLOAD", help="A JSON value.", show_default=False)
    ] = None,
    file: Annotated[
        Path | None, create_option("--file", "-f", help="JSON Lines. By default, standard input.")
    ] = None,
    format: Annotated[
        InputFormat | None,
        create_option(help="A message for each line, for the document, or for each element."),
    ] = None,
    start_line: Annotated[
        int, create_option(help="Skip the lines or elements before this one.", min=1)
    ] = 1,
    create: Annotated[
        bool, create_option("--create", help="Create the destination if it is missing.")
    ] = False,
    json: Json = False,
    *,
    message_options: MessageOptions,
    broker_options: BrokerOptions,
    definition: DestinationOptions,
) -> None:
    """Send one message, or a message for each line of a file."""
    is_single = payload is not None or format is InputFormat.JSON
    if payload is not None and (file or format):
        raise ConfigError("give either a PAYLOAD, or --file and --format")
    if is_single and start_line > 1:
        raise ConfigError("--start-line does not apply to a single message")
    if not is_single and (message_options.id or message_options.idempotency_key):
        raise ConfigError("each message needs its own: use --id-field or --idempotency-field")
    if message_options.text and format in (InputFormat.JSON, InputFormat.ARRAY):
        raise ConfigError(f"give either --text or --format {format}")
    with broker_options.connect_broker(create=create or None) as broker, ExitStack() as stack:
        destination = definition.resolve_destination(name, broker)
        require_shared_broker(broker, destination)
        app_destination = definition.app_destinations.get(name)
        encoder = ItemEncoder(
            broker, destination, message_options, is_defined=bool(app_destination)
        )
        producer, max_bytes = broker.producer(destination), _get_input_limit(broker, destination)
        report = _SendReport(start_line, "element" if format is InputFormat.ARRAY else "line")
        try:
            if payload is None:
                stream, size = stack.enter_context(send_input.open_input(file))
            may_create = create or destination == app_destination
            _check_destination(broker, destination, definition.group, may_create=may_create)
            if payload is not None:
                message = encoder.encode_item(os.fsencode(payload))
            elif is_single:
                message = encoder.encode_item(send_input.read_document(stream, max_bytes))
            else:
                is_text = message_options.text
                batches = _read_batches(stream, format, max_bytes, start_line, is_text=is_text)
                _send_batches(producer, encoder, batches, report, size)
        except (Error, KeyboardInterrupt) as error:
            if is_single:
                error.add_note("It was not sent.")
            else:
                report.print_failure(error, as_json=json)
            raise
        if is_single:
            _send_message(producer, message)
            print_result({"id": message.id}, f"Sent {message.id} to {destination}.", as_json=json)
        else:
            if create and not report.sent_count:  # Only a message creates the destination.
                _check_exists_after_empty_input(broker, destination)
            text = f"Sent {format_count(report.sent_count, 'message')}."
            print_result({"sent": report.sent_count}, text, as_json=json)


def _check_destination(
    broker: Broker, destination: Destination[Any], groups: list[str] | None, *, may_create: bool
) -> None:
    """Refuse a missing destination or group, and `groups` that omit one that a send reaches."""
    if may_create and not groups:
        return
    try:
        existing = admin.find_groups(broker, destination)
    except NotFound as error:
        if not may_create:
            error.add_note(_CREATE_HINT)
            raise
        existing = []
    if not groups or not isinstance(destination, Topic):
        return
    remedy = "a send reaches every group, so replace --group with --topic"
    if existing is None:
        raise ConfigError(f"the broker cannot list the groups of {destination}; {remedy}")
    if not may_create and (missing := [group for group in groups if group not in existing]):
        similar_name = find_similar_name(missing[0], existing)
        hint = f'Did you mean "{similar_name}"? ' if similar_name else ""
        raise NotFound(f'{destination} has no group "{missing[0]}". {hint}{_CREATE_HINT}')
    configured = admin.get_settings(broker).get_group_names(destination.name)
    reached = {*existing, *configured, *(group.name for group in destination.listed_groups)}
    if others := sorted(reached.difference(groups, [""])):
        raise ConfigError(f'{destination} also has the group "{others[0]}"; {remedy}')


def _check_exists_after_empty_input(broker: Broker, destination: Destination[Any]) -> None:
    try:
        admin.find_groups(broker, destination)
    except NotFound:
        raise Error(f"the input has no message, so --create did not create {destination}") from None


def _get_input_limit(broker: Broker, destination: Destination[Any]) -> int:
    if admin.get_settings(broker).blobs:
        return send_input.MAX_LINE_BYTES_WITH_BLOBS
    return max(send_input.MAX_LINE_BYTES, broker.limits(destination).max_bytes)


def _read_batches(
    stream: BufferedIOBase, format: InputFormat | None, max_bytes: int, start: int, *, is_text: bool
) -> Iterator[Batch]:
    if format is InputFormat.ARRAY:
        return send_input.read_elements(stream, max_bytes, start)
    batches = send_input.read_lines(stream, max_bytes, start)
    return batches if format or is_text or start > 1 else send_input.refuse_single_array(batches)


def _send_message(producer: Producer[Any], message: Encoded) -> None:
    try:
        producer.send_batch([message])
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("It may have been sent.")
        raise
    except BatchError as batch_error:
        ((status, _, error),) = batch_error.outcomes
        assert error is not None
        error.add_note("It may have been sent." if status == "unknown" else "It was not sent.")
        raise error from None


def _send_batches(
    producer: Producer[Any],
    encoder: ItemEncoder,
    batches: Iterator[Batch],
    report: _SendReport,
    input_size: int | None,
) -> None:
    """Stop at the first invalid item, with every item before it sent."""
    start, is_line = report.next_number, report.unit == "line"
    with show_progress("Sending", input_size) as advance:
        for first_number, items in batches:
            messages, failure = {}, None
            for number, item in enumerate(items, first_number):
                if number >= start and item and not item.isspace():
                    try:
                        messages[number] = encoder.encode_item(item, is_line=is_line)
                    except Error as error:
                        failure = type(error)(f"{report.unit} {number}: {error}")
                        break
            if messages:
                with defer_interrupt():  # So that the report knows the outcome of each message.
                    report.send_messages(producer, messages)
            if failure:
                report.next_number = number
                raise failure
            advance(sum(map(len, items)) + len(items) if input_size else len(items))


class _FailedRange(NamedTuple):
    status: str
    first: int
    last: int


class _SendReport:
    """Records the outcome of each item. `unit` is "line" or "element"."""

    def __init__(self, start: int, unit: str) -> None:
        self.unit = unit
        self.sent_count = 0
        self.next_number = start
        """No item from this one on has been sent."""
        self._failed_ranges: list[_FailedRange] = []
        """Earlier items that were refused, or whose outcome is unknown."""

    def send_messages(self, producer: Producer[Any], messages: dict[int, Encoded]) -> None:
        """Send `messages`, keyed by item number, and raise the first failure."""
        numbers = list(messages)
        self.next_number = numbers[-1] + 1
        try:
            producer.send_batch(messages.values())
        except KeyboardInterrupt:
            self._failed_ranges.append(_FailedRange("unknown", numbers[0], numbers[-1]))
            raise
        except BatchError as batch_error:
            outcomes = zip(numbers, batch_error.outcomes, strict=True)
            for status, group in groupby(outcomes, lambda pair: pair[1].status):
                run = [number for number, _ in group]
                if status == "sent":
                    self.sent_count += len(run)
                else:
                    self._failed_ranges.append(_FailedRange(status, run[0], run[-1]))
            last_range = self._failed_ranges[-1]
            if (last_range.status, last_range.last) == ("refused", numbers[-1]):
                self.next_number = self._failed_ranges.pop().first
            raise next(each.error for each in batch_error.outcomes if each.error) from None
        self.sent_count += len(numbers)

    def print_failure(self, error: BaseException, *, as_json: bool) -> None:
        """Add notes to `error` that say what was sent. If `as_json`, also print them as JSON."""
        unit, number, ranges = self.unit, self.next_number, self._failed_ranges
        if self.sent_count or ranges:
            sent = format_count(self.sent_count, "message")
            exceptions = ", except as listed below" if ranges else ""
            error.add_note(f"Sent: {sent}, all that came before {unit} {number}{exceptions}.")
        for status, first, last in ranges:
            outcome = "Not sent" if status == "refused" else "May have been sent"
            error.add_note(f"{outcome}: {unit}s {first} to {last}.")
        error.add_note(
            f"Not sent: {unit} {number} and all after it. To resume, add --start-line {number}."
            if number > 1
            else "Nothing was sent."
        )
        if as_json:
            missed = [failed_range._asdict() for failed_range in ranges]
            print_json({"sent": self.sent_count, "next_line": number, "missed": missed})
