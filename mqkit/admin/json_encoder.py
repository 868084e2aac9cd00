"""Encodes JSON text as messages, and refuses text that the payload type would alter."""

import dataclasses
from collections.abc import Iterator
from decimal import Context, Decimal, InvalidOperation
from typing import Any

import msgspec

from mqkit._wire.envelope import DECODE_ERRORS, JSON
from mqkit._wire.models import encode_untyped
from mqkit._wire.nesting import check_nesting
from mqkit._wire.payloads import Payloads, describe_error
from mqkit.broker import Broker
from mqkit.destinations import Destination
from mqkit.errors import ConfigError, PayloadError
from mqkit.options import SendOptions
from mqkit.outgoing import Encoded

_PROBE_VALUE = "mqkit-field-probe"
_MAX_CACHED_FIELDS = 4096

_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode
_encode_exactly = msgspec.json.Encoder(decimal_format="number").encode

type _Path = tuple[str | int, ...]


class JsonEncoder:
    """Encodes messages for `Producer.send_batch` from text. Does no I/O.

    Args:
        broker: Gives the size limit.
        destination: With a payload type or a codec, each value is converted to that type.
            Without, JSON is sent byte for byte.
        schema_name: Selects a member of a union, at its newest version. By default, the only
            member that fits.
    """

    def __init__(
        self, broker: Broker, destination: Destination[Any], schema_name: str | None = None
    ) -> None:
        self._is_typed = destination.payload_type is not None or destination.codec is not None
        # The text is the current version of its type, so no upcaster applies.
        payloads = Payloads(destination.payload_type)
        if schema_name is None:
            models = [model for each in payloads.models.values() for model in each.values()]
            # A plain type such as `dict` applies only if no class fits.
            self._model_tiers = [models, [payloads.plain] if payloads.plain else []]
        elif versions := payloads.models.get(schema_name):
            self._model_tiers = [[versions[max(versions)]]]
        else:
            names = ", ".join(payloads.models) or "none"
            raise ConfigError(f'{destination} has no schema "{schema_name}"; it has {names}')
        self._has_data_member = destination.envelope and not destination.codec
        self._encode = self._encode_raw = broker._get_shared_producer(destination).encode_message
        if not self._is_typed:
            raw_producer = broker._get_shared_producer(
                dataclasses.replace(destination, codec=_RawJsonCodec())
            )
            self._encode_raw = raw_producer.encode_message
            if template := raw_producer.encoder.get_template(msgspec.Raw):
                template.write = bytes  # As the codec does, without the overhead of its check.
        self._known_fields: set[tuple[object, ...]] = set()

    @staticmethod
    def parse_json(text: bytes) -> Any:
        """Return the value of UTF-8 JSON `text`, or raise `PayloadError` as a consumer would."""
        check_nesting(text)
        try:
            return msgspec.json.decode(text)
        except DECODE_ERRORS as error:
            raise PayloadError(describe_error(error)) from None

    def encode_json(self, text: bytes, options: SendOptions, *, is_valid: bool = False) -> Encoded:
        """Encode the UTF-8 JSON `text` with the `options` of a send.

        Raises `PayloadError` if it is invalid, or if the payload type drops a field of it or
        rounds a number. Pass `is_valid=True` if `parse_json` has accepted `text` already.
        """
        if not self._is_typed:
            if not is_valid:
                self.parse_json(text)
            return self._encode_raw(msgspec.Raw(text.strip()), options)
        payload = self._read_payload(text)
        encoded = self._encode(payload, options)
        # Usually the data is `text`, followed at most by the defaults of omitted fields.
        compact, body = msgspec.json.format(text, indent=-1), encoded.record.body
        expected = (compact, compact[:-1] + b",") if compact.endswith(b"}") else compact
        if not (self._has_data_member and body.startswith(expected, body.find(b'"data":') + 7)):
            self.parse_json(text)
            sent_document = _decode_exactly(encode_untyped(payload))
            self._check_unaltered(_decode_exactly(text), sent_document, type(payload))
        return encoded

    def encode_string(self, text: str, options: SendOptions) -> Encoded:
        """Encode `text` as a string payload, with the `options` of a send."""
        payload = self._read_payload(msgspec.json.encode(text)) if self._is_typed else text
        return self._encode(payload, options)

    def _read_payload(self, text: bytes) -> Any:
        matches, errors = [], []
        for models in self._model_tiers:
            for model in models:
                try:
                    matches.append(model.decode(text))
                except Exception as error:  # Validators are the user's code.
                    errors.append(describe_error(error))
            if len(matches) > 1:
                names = " and ".join(type(match).__name__ for match in matches)
                raise PayloadError(f"it fits {names}; name its schema with --type")
            if matches:
                return matches[0]
        raise PayloadError(f"its payload is invalid: {'; '.join(errors) or 'expected bytes'}")

    def _check_unaltered(self, document: Any, sent_document: Any, payload_class: type) -> None:
        for path, container, sent in _find_differences(document, sent_document, ()):
            location = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
            if container is None:
                raise PayloadError(
                    f"{payload_class.__name__} would round the number at ${location:.200} to "
                    f"{sent}; round it in the input, or write it as a string for a Decimal field"
                )
            cache_key = (payload_class, *(key if isinstance(key, str) else 0 for key in path))
            if cache_key in self._known_fields:
                continue
            if not self._is_field_read(document, container, path[-1]):
                raise PayloadError(f"{payload_class.__name__} has no field ${location:.200}")
            if len(self._known_fields) < _MAX_CACHED_FIELDS:
                self._known_fields.add(cache_key)

    def _is_field_read(self, document: Any, container: Any, key: str | int) -> bool:
        """Return whether the type reads `container[key]`, by decoding a probe value there.

        A field may be absent from the output and yet be valid: an alias, or an omitted default.
        """
        original, container[key] = container[key], _PROBE_VALUE
        try:
            payload = self._read_payload(_encode_exactly(document))
            return _PROBE_VALUE in repr(payload) or _PROBE_VALUE.encode() in encode_untyped(payload)
        except PayloadError:
            return True
        finally:
            container[key] = original


class _RawJsonCodec:
    """Passes JSON text through, so that no number loses a digit."""

    content_type = JSON

    def encode(self, value: Any) -> bytes:
        return bytes(value)

    def decode(self, data: bytes, payload_type: Any) -> Any:
        raise NotImplementedError  # So the producer skips its round-trip check.


def _find_differences(given: Any, sent: Any, path: _Path) -> Iterator[tuple[_Path, Any, Any]]:
    """Yield (path, parent, None) for a field that `sent` lacks, (path, None, sent) if rounded."""
    if isinstance(given, dict):
        sent_fields = sent if isinstance(sent, dict) else {}
        for key, value in given.items():
            if key not in sent_fields:
                yield (*path, key), given, None
            elif value == sent_fields[key]:
                continue
            yield from _find_differences(value, sent_fields.get(key), (*path, key))
    elif isinstance(given, list):
        sent_items = sent if isinstance(sent, list) else []
        for index, item in enumerate(given):
            sent_item = sent_items[index] if index < len(sent_items) else None
            yield from _find_differences(item, sent_item, (*path, index))
    elif _is_rounded(given, sent):
        yield path, None, sent


def _is_rounded(given: object, sent: object) -> bool:
    """Return whether `sent` is `given` with digits lost in a conversion to float."""
    if not isinstance(given, int | Decimal) or not isinstance(sent, int | str | Decimal):
        return False
    try:
        given_number, sent_number = Decimal(given), Decimal(sent)
        if given_number == sent_number or float(given_number) != float(sent_number):
            return False
    except InvalidOperation:
        return False
    # 0.10000000000000001 is the float 0.1 printed with 17 digits, so it loses nothing.
    context = Context(prec=len(given_number.as_tuple().digits))
    return context.create_decimal_from_float(float(sent_number)) != given_number
