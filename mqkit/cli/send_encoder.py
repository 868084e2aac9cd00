"""Turns each item of the input of `mqkit send` into a message."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

from mqkit import Broker, ConfigError, Destination, PayloadError, admin
from mqkit.cli.options import create_option
from mqkit.cli.send_input import describe_syntax_error
from mqkit.clock import parse_duration
from mqkit.outgoing import Encoded


def _message_option(*flags: str, help: str, **settings: Any) -> Any:
    return create_option(*flags, help=help, panel="Message", **settings)


@dataclass
class MessageOptions:
    text: Annotated[bool, _message_option("--text", help="Send a string, not JSON.")] = False
    type: Annotated[str | None, _message_option(help="A schema that --app allows.")] = None
    id: Annotated[str | None, _message_option(help="For a single message.")] = None
    key: Annotated[str | None, _message_option(help="The ordering or partition key.")] = None
    idempotency_key: Annotated[str | None, _message_option(help="For a single message.")] = None
    id_field: Annotated[str | None, _message_option(help="Take the id from this field.")] = None
    key_field: Annotated[str | None, _message_option(help="Take the key from this field.")] = None
    idempotency_field: Annotated[
        str | None, _message_option(help="Take the idempotency key from this field.")
    ] = None
    header: Annotated[
        list[str] | None,
        _message_option("--header", "-H", help="May be repeated.", metavar="NAME=VALUE"),
    ] = None
    delay: Annotated[str | None, _message_option(help="Such as 30s.", metavar="DURATION")] = None
    ttl: Annotated[str | None, _message_option(help="Such as 2h.", metavar="DURATION")] = None
    priority: Annotated[int | None, _message_option(help="From 0. Higher goes first.")] = None

    def get_send_options(self) -> dict[str, Any]:
        """Return the `SendOptions` that every message gets."""
        headers: dict[str, str] = {}
        for name, separator, value in (header.partition("=") for header in self.header or ()):
            if not (name and separator):
                raise ConfigError("--header takes NAME=VALUE")
            if name in headers:
                raise ConfigError(f'--header "{name}" is given twice, and can have only one value')
            headers[name] = value
        options = {
            "id": self.id,
            "key": self.key,
            "idempotency_key": self.idempotency_key,
            "headers": headers or None,
            "delay": self.delay and parse_duration(self.delay, "--delay"),
            "ttl": self.ttl and parse_duration(self.ttl, "--ttl"),
            "priority": self.priority,
        }
        return {name: value for name, value in options.items() if value is not None}

    def get_option_fields(self) -> dict[str, str]:
        """Return, for each of the `SendOptions` that comes from the payload, its field's name."""
        fields = {}
        for option, flag, field in (
            ("id", "--id-field", self.id_field),
            ("key", "--key-field", self.key_field),
            ("idempotency_key", "--idempotency-field", self.idempotency_field),
        ):
            if field is None:
                continue
            if self.text:
                raise ConfigError(f"{flag} reads a JSON object, so it cannot be used with --text")
            if getattr(self, option) is not None:
                raise ConfigError(f"give either --{option.replace('_', '-')} or {flag}")
            fields[option] = field
        return fields


class ItemEncoder:
    """Encodes lines, array elements or a PAYLOAD argument for one destination.

    Args:
        broker: Gives the size limit.
        destination: The queue or topic.
        options: The message flags.
        is_defined: Whether the app defines `destination`. If not, its `dedupe` is unknown.
    """

    def __init__(
        self,
        broker: Broker,
        destination: Destination[Any],
        options: MessageOptions,
        *,
        is_defined: bool,
    ) -> None:
        if destination.ordered and not (options.key or options.key_field):
            raise ConfigError(f"{destination} is ordered, so give --key or --key-field")
        if options.type and destination.payload_type is None:
            raise ConfigError("--type needs --app, and a destination with a payload_type")
        if (options.idempotency_key or options.idempotency_field) and not is_defined:
            # Only for encoding, so that the producer does not record this guess on the broker.
            destination = dataclasses.replace(destination, dedupe=True)
        self._encoder = admin.JsonEncoder(broker, destination, options.type)
        self._is_text = options.text
        self._send_options = options.get_send_options()
        self._option_fields = options.get_option_fields()

    def encode_item(self, item: bytes, *, is_line: bool = False) -> Encoded:
        """Raise `PayloadError` for an invalid `item`. `is_line` selects the hint in the error."""
        options: Any = self._send_options
        if self._is_text:
            return self._encoder.encode_string(_decode_utf8(item), options)
        try:
            if fields := self._option_fields:
                value = self._encoder.parse_json(item)
                options = options | {name: _get_field(value, key) for name, key in fields.items()}
            return self._encoder.encode_json(item, options, is_valid=bool(fields))
        except PayloadError as error:
            raise PayloadError(describe_syntax_error(item, is_line=is_line) or str(error)) from None


def _decode_utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeError as error:
        raise PayloadError(f"it is not UTF-8: {error}") from None


def _get_field(value: object, field: str) -> str:
    field_value = value.get(field) if isinstance(value, dict) else None
    if type(field_value) not in (str, int):
        raise PayloadError(f'it has no field "{field}" that is a string or an integer')
    return str(field_value)
