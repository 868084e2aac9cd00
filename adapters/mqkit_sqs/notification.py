"""The JSON document in which SNS wraps a message for a subscription without raw delivery."""

import re
from base64 import b64decode
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

_TOPIC_ARN = re.compile(r"arn:[\w-]+:sns:[\w-]+:\d+:[\w.-]+")


class _Attribute(Struct, rename="pascal"):
    type: str
    value: str


class Notification(Struct, rename="pascal"):
    type: Literal["Notification"]
    message_id: Annotated[str, Meta(min_length=1)]
    topic_arn: str
    message: str
    timestamp: Annotated[datetime, Meta(tz=True)]
    subject: str | None = None
    message_attributes: dict[str, _Attribute] = {}
    sequence_number: str | None = None
    signature: str | None = None
    unsubscribe_url: str | None = msgspec.field(default=None, name="UnsubscribeURL")

    def get_attributes(self) -> dict[str, dict[str, Any]]:
        """Return the attributes in SQS's form. Raises `ValueError` for invalid base64."""
        return {
            name: {"DataType": each.type, "BinaryValue": b64decode(each.value, validate=True)}
            if each.type.startswith("Binary")
            else {"DataType": each.type, "StringValue": each.value}
            for name, each in self.message_attributes.items()
        }


class _StrictNotification(Notification, forbid_unknown_fields=True):
    pass


def parse_notification(body: bytes) -> Notification | None:
    """Return the notification that `body` is, or None if it is any other document."""
    if b'"TopicArn"' not in body:
        return None
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        notification = msgspec.json.decode(body, type=Notification)
        notification.get_attributes()
        # SNS may add fields, but without its delivery fields an unknown one indicates a payload.
        if not (notification.signature or notification.unsubscribe_url):
            msgspec.json.decode(body, type=_StrictNotification)
        if _TOPIC_ARN.fullmatch(notification.topic_arn):
            return notification
    return None
