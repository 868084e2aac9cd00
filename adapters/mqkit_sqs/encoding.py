"""Conversion of records to SQS messages, and of SQS messages to deliveries.

SQS carries a subset of Unicode, and ten attributes. Whatever fits is sent unchanged. The rest is
described by an `EncodingHeader` in one attribute, and nothing is decoded without that attribute.
"""

import json
import math
import re
from base64 import b64decode, b64encode
from os import urandom
from typing import Any, Literal

import msgspec

from mqkit.adapter import ENVELOPE_TYPE, NOTE_HEADER, Delivery, Record, portable_key
from mqkit_sqs.notification import Notification, parse_notification

ENCODING_HEADER = "mqkit-encoding"
CONTENT_TYPE = "content-type"
SUBJECT_HEADER = "sns.subject"
TRACE_ATTRIBUTE = "AWSTraceHeader"
MAX_ATTRIBUTES = 10

_NAME = re.compile(r"(?!aws\.|amazon\.)[\w-]+(\.[\w-]+)*", re.ASCII | re.IGNORECASE)
_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_DATA_TYPE = re.compile(r"(String|Number|Binary)(\..{1,249})?", re.DOTALL)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)

type Entry = dict[str, Any]
"""One message of a SendMessageBatch request."""
type _Attributes = dict[str, dict[str, Any]]


class EncodingHeader(msgspec.Struct, omit_defaults=True):
    v: Literal[1]
    body: Literal["text", "base64", "empty"] = "text"
    headers: dict[str, str] = {}
    content_type: str | None = None
    key: str | None = None
    own_group: bool = False
    """Whether the message group id is random, and so is not the record's key."""
    types: dict[str, str] = {}
    """The data types of `headers`, except String."""


class Original(msgspec.Struct, gc=False):
    """`Delivery.native`: what a copy needs besides the delivery's own fields."""

    types: dict[str, str] | None = None
    """The data types of the attributes, except String."""
    trace_header: str | None = None
    notification: bytes | None = None
    """The SNS document that the delivery was unwrapped from."""


_NEW_MESSAGE = Original()
_NO_ENCODING = EncodingHeader(1)


def encode_record(record: Record, *, fifo: bool, keep_order: bool = True) -> Entry:
    """Return the request entry for `record`.

    Args:
        record: A new record, or a copy if it has `native`.
        fifo: Whether the target is a FIFO queue or topic.
        keep_order: Whether the key is the FIFO message group. If False, the record keeps its key
            and gets a group of its own.
    """
    original = record.native if isinstance(record.native, Original) else _NEW_MESSAGE
    if original.notification:
        record = Record(original.notification, record.key, None, record.note, None, record.delay)
    encoding = EncodingHeader(1)
    text = record.body.decode(errors="surrogateescape")
    if not text:
        encoding.body, text = "empty", "-"
    elif _FORBIDDEN.search(text):
        encoding.body, text = "base64", b64encode(record.body).decode()
    entry: Entry = {"MessageBody": text}

    key = None if record.key is None else portable_key(record.key)
    if key and not fifo and original is not _NEW_MESSAGE:
        entry["MessageGroupId"] = key  # The tenant of a fair queue.
    elif not keep_order:
        encoding.key, key = key, None
    if fifo:
        encoding.own_group = key is None
        entry["MessageGroupId"] = key or urandom(16).hex()
        # Never the message id: SQS would drop a redrive as a duplicate, and report success.
        entry["MessageDeduplicationId"] = urandom(16).hex()
    elif record.delay:
        entry["DelaySeconds"] = math.ceil(record.delay)

    if attributes := _encode_attributes(record, original, encoding):
        entry["MessageAttributes"] = attributes
    if original.trace_header:
        trace = _encode_attribute(original.trace_header, "String")
        entry["MessageSystemAttributes"] = {TRACE_ATTRIBUTE: trace}
    return entry


def get_entry_size(entry: Entry) -> int:
    """Return the bytes that `entry` counts towards the size limit."""
    return len(entry["MessageBody"].encode()) + sum(
        len(name)
        + len(value["DataType"].encode())
        + len(value.get("BinaryValue") or value["StringValue"].encode())
        for name, value in entry.get("MessageAttributes", {}).items()
    )


def decode_message(message: dict[str, Any]) -> Delivery:
    """Convert a received message. `Delivery.source` is its SQS message id."""
    system = message["Attributes"]
    delivery = Delivery(
        message["Body"].encode(errors="surrogatepass"),
        message["ReceiptHandle"],
        system.get("MessageGroupId"),
        redeliveries=int(system["ApproximateReceiveCount"]) - 1,
        id=message["MessageId"],
        sent_at=int(system["SentTimestamp"]) / 1000,
        source=message["MessageId"],
        native=Original(None, system.get(TRACE_ATTRIBUTE)),
    )
    if attributes := message.get("MessageAttributes"):
        delivery.native.types = _decode_attributes(delivery, attributes)
    # SNS puts no attributes on a notification, so a document that has any is a sender's payload.
    is_unlabelled = delivery.content_type is None and not delivery.headers
    if is_unlabelled and (notification := parse_notification(delivery.body)):
        _unwrap_notification(delivery, notification)
    return delivery


def _encode_attributes(record: Record, original: Original, encoding: EncodingHeader) -> _Attributes:
    types = original.types or {}
    attributes = {NOTE_HEADER: _encode_attribute(record.note, "String")} if record.note else {}
    content_type = record.content_type
    if content_type is not None and (content_type != ENVELOPE_TYPE or original is not _NEW_MESSAGE):
        if attribute := _encode_attribute(content_type, types.get(CONTENT_TYPE, "String")):
            attributes[CONTENT_TYPE] = attribute
        else:
            encoding.content_type = content_type
    headers = record.headers or {}
    for name, value in headers.items():
        attribute = _encode_attribute(value, types.get(name, "String"))
        if attribute and len(attributes) < MAX_ATTRIBUTES and _is_attribute_name(name):
            attributes[name] = attribute
        else:
            encoding.headers[name] = value
    if encoding != _NO_ENCODING:
        if len(attributes) == MAX_ATTRIBUTES:
            name, _ = attributes.popitem()
            encoding.headers[name] = headers[name]
        encoding.types = {name: types[name] for name in encoding.headers if name in types}
        # Unlike msgspec, json escapes everything but ASCII, including lone surrogates.
        text = json.dumps(msgspec.to_builtins(encoding), separators=(",", ":"))
        attributes[ENCODING_HEADER] = _encode_attribute(text, "String")
    return attributes


def _encode_attribute(value: str, data_type: str) -> dict[str, Any]:
    """Return the attribute, or {} if SQS would refuse `value` as that type."""
    if not value:
        return {}
    if data_type != "String":
        # The type may come from an encoding header, which SQS has not validated.
        if not _DATA_TYPE.fullmatch(data_type) or _FORBIDDEN.search(data_type):
            return {}
        if data_type.startswith("Number") and not _NUMBER.fullmatch(value):
            return {}
        if data_type.startswith("Binary"):
            try:
                return {
                    "DataType": data_type,
                    "BinaryValue": value.encode(errors="surrogateescape"),
                }
            except UnicodeEncodeError:
                return {}
    return {} if _FORBIDDEN.search(value) else {"DataType": data_type, "StringValue": value}


def _decode_attributes(delivery: Delivery, attributes: _Attributes) -> dict[str, str]:
    """Fill `delivery` from `attributes`, and return their data types, except String."""
    headers = {name: _get_text(value) for name, value in attributes.items()}
    types = {
        name: data_type
        for name, value in attributes.items()
        if (data_type := value.get("DataType", "String")) != "String"
    }
    delivery.note = headers.pop(NOTE_HEADER, None)
    delivery.content_type = headers.pop(CONTENT_TYPE, None)
    if ENCODING_HEADER in headers:
        types |= _apply_encoding_header(delivery, headers)
    delivery.headers = headers or None
    return types


def _apply_encoding_header(delivery: Delivery, headers: dict[str, str]) -> dict[str, str]:
    """Restore what the header describes, and return the data types that it records."""
    try:
        encoding = msgspec.convert(json.loads(headers[ENCODING_HEADER]), EncodingHeader)
        if encoding.body != "text":
            is_empty = encoding.body == "empty"
            delivery.body = b"" if is_empty else b64decode(delivery.body, validate=True)
    except ValueError, RecursionError:
        return {}  # mqkit did not write it, so it is an ordinary header.
    del headers[ENCODING_HEADER]
    headers.update(encoding.headers)
    if encoding.content_type is not None:
        delivery.content_type = encoding.content_type
    if encoding.own_group or encoding.key:
        delivery.key = encoding.key
    return encoding.types


def _unwrap_notification(delivery: Delivery, notification: Notification) -> None:
    copy_note = delivery.note
    delivery.native.notification, delivery.body = delivery.body, notification.message.encode()
    delivery.id, delivery.sent_at = notification.message_id, notification.timestamp.timestamp()
    _decode_attributes(delivery, notification.get_attributes())
    delivery.note = copy_note or delivery.note
    if notification.subject:
        delivery.headers = {SUBJECT_HEADER: notification.subject} | (delivery.headers or {})


def _is_attribute_name(name: str) -> bool:
    reserved = (NOTE_HEADER, CONTENT_TYPE, ENCODING_HEADER)
    return len(name) <= 256 and name not in reserved and bool(_NAME.fullmatch(name))


def _get_text(attribute: dict[str, Any]) -> str:
    binary: bytes = attribute.get("BinaryValue", b"")
    return attribute.get("StringValue") or binary.decode(errors="surrogateescape")
