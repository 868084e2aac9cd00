"""Extracts the attributes of other services' CloudEvents, and decides which have mqkit's meaning.

A producer that follows the envelope format may omit `mqkitversion`. Its events are recognized by
their form: structured mode, and each of mqkit's extensions as that format specifies it.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from mqkit.errors import PayloadError

DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_BINARY_MODE_PREFIXES = ("ce_", "ce-", "cloudevents_", "cloudevents:")
REQUIRED_ATTRIBUTES = ("specversion", "id", "source", "type")
TRACING_ATTRIBUTES = ("traceparent", "tracestate", "correlationid")
"""Headers that are sent as the CloudEvents extensions of the same name."""

_STANDARD_ATTRIBUTES = frozenset(
    REQUIRED_ATTRIBUTES
    + TRACING_ATTRIBUTES
    + ("time", "datacontenttype", "partitionkey", "expirytime")
)
_DATA_MEMBERS = ("data", "data_base64")
MQKIT_EXTENSIONS = {
    "dataversion": re.compile(r"[1-9][0-9]{0,8}"),
    "dataref": re.compile(r"[A-Za-z0-9_-]{1,200}/[0-9a-f]{32}"),
    "idempotencykey": re.compile(r".*", re.DOTALL),
    "mqkitheaders": re.compile(r".*", re.DOTALL),
    "mqkitsendid": re.compile(r".{1,128}"),
    "mqkitdatasize": re.compile(r"[0-9]{1,18}"),
    "mqkitdatasha256": re.compile(r"[0-9a-f]{64}"),
}
_INTEGER_EXTENSIONS = ("dataversion", "mqkitdatasize")
NULL = Raw(b"null")

_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_headers = msgspec.json.Decoder(dict[str, str]).decode
_decode_string = msgspec.json.Decoder(str).decode


def parse_binary_mode(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Return the attributes in `headers`, or an empty dict if they describe no CloudEvent."""
    if not headers:
        return {}
    attributes = {}
    for name, value in headers.items():
        if (lower_name := name.lower()).startswith(_BINARY_MODE_PREFIXES):
            prefix_length = len("cloudevents_" if lower_name.startswith("cl") else "ce_")
            attributes[lower_name[prefix_length:]] = value
    return attributes if attributes.get("specversion") else {}


def remove_binary_mode_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {n: v for n, v in headers.items() if not n.lower().startswith(_BINARY_MODE_PREFIXES)}


def parse_structured_mode(body: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the attributes of the JSON event `body` as text, and its decoded data members.

    Raises one of `DECODE_ERRORS` if `body` is not a CloudEvent.
    """
    members = {name: raw for name, raw in _decode_members(body).items() if raw != NULL}
    for name in REQUIRED_ATTRIBUTES:
        if name not in members or not is_json_string(members[name]):
            raise msgspec.ValidationError(f"the attribute `{name}` is missing or not a string")
    attributes = {
        name: _decode_string(raw) if is_json_string(raw) else bytes(raw).decode()
        for name, raw in members.items()
        if name not in _DATA_MEMBERS
    }
    if not attributes["specversion"]:
        raise msgspec.ValidationError("the attribute `specversion` is empty")
    data_members: dict[str, Any] = {}
    if "data" in members:
        data_members["data"] = members["data"]
    elif "data_base64" in members:
        try:
            data_members["data_base64"] = msgspec.json.decode(members["data_base64"], type=bytes)
        except DECODE_ERRORS as error:
            raise PayloadError(f"its data_base64 is malformed: {error}") from None
    return attributes, data_members


def split_attributes(
    attributes: Mapping[str, str], is_structured: bool
) -> tuple[dict[str, Any], dict[str, str], bool]:
    """Return the `Event` fields, the headers, and whether the event follows the envelope format.

    An extension that mqkit interprets may still be the other service's own, so it is a header too,
    unless its name starts with "mqkit".
    """
    fields: dict[str, Any] = {n: v for n, v in attributes.items() if n in _STANDARD_ATTRIBUTES}
    headers = {n: v for n, v in attributes.items() if n not in fields or n == "source"}
    extensions = [name for name in MQKIT_EXTENSIONS if name in headers]
    valid_extensions = [name for name in extensions if _has_mqkit_form(name, headers[name])]
    follows_format = is_structured and valid_extensions == extensions
    for name in valid_extensions:
        # A version number is never ignored: that could read a payload as another version.
        if follows_format or name == "dataversion":
            value = headers.pop(name) if name.startswith("mqkit") else headers[name]
            fields[name] = int(value) if name in _INTEGER_EXTENSIONS else value
    return fields, headers, follows_format


def parse_extensions(body: bytes) -> dict[str, str]:
    """Return the attributes of the JSON event `body` that are headers. Empty if it is invalid."""
    try:
        return split_attributes(parse_structured_mode(body)[0], is_structured=True)[1]
    except DECODE_ERRORS:
        return {}


def decode_packed_headers(text: str | None) -> dict[str, str]:
    """Decode the value of `mqkitheaders`. Raises `PayloadError` if it is malformed."""
    try:
        return _decode_headers(text) if text else {}
    except DECODE_ERRORS as error:
        raise PayloadError(f"its mqkitheaders attribute is malformed: {error}") from None


def is_json_string(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord('"')


def _has_mqkit_form(name: str, value: str) -> bool:
    if name == "mqkitheaders":
        try:
            decode_packed_headers(value)
        except PayloadError:
            return False
        return True
    return bool(MQKIT_EXTENSIONS[name].fullmatch(value))
