"""Retry, dead-letter and redrive copies, which keep the original's properties and header types.

Where a value would make the broker drop, refuse or misroute a copy, it moves to a
`mqkit-original-` header. A later copy restores it if that is safe.
"""

import re

from pika import BasicProperties
from pika.spec import PERSISTENT_DELIVERY_MODE

from mqkit.adapter import NOTE_HEADER, Record
from mqkit_rabbitmq.fields import EncodedProperties, Fields, encode_text, get_string, read_fields
from mqkit_rabbitmq.wire import (
    COUNT_HEADERS,
    DEATH_HEADERS,
    ESCAPE_PREFIX,
    ORIGINAL_PREFIX,
    ROUTING_HEADERS,
    ROUTING_KEY_HEADER,
    add_own_headers,
)

_MAX_NORMAL_PRIORITY = 4
"""A 4.x quorum queue serves messages with a higher priority first."""
_RESTORABLE_EXPIRATION = re.compile(rb"[1-9]\d{0,10}")
"""Excludes 0, which drops a message unless a consumer is free, and values that are refused."""
_PRIORITY = re.compile(rb"1?\d?\d|2[0-4]\d|25[0-5]")


class Copy:
    """The properties of a copy of `record.native`, to be published by the user `username`."""

    def __init__(self, record: Record, username: str | None) -> None:
        self._record = record
        self._properties = properties = BasicProperties().decode(record.native)
        properties.delivery_mode = PERSISTENT_DELIVERY_MODE
        self.fields = read_fields(record.native)
        self._clean_headers()
        if _RESTORABLE_EXPIRATION.fullmatch(self._get_original("expiration")):
            expiration = self._pop_original("expiration")
            properties.expiration = properties.expiration or expiration
        if _PRIORITY.fullmatch(self._get_original("priority")):
            priority = int(self._pop_original("priority"))
            properties.priority = properties.priority or priority
        # The broker refuses another user's id. It is never restored: any sender can set a header,
        # and the broker would then vouch for the value.
        if properties.user_id != username:
            self._move_to_header("user_id")

    @property
    def has_high_priority(self) -> bool:
        return (self._properties.priority or 0) > _MAX_NORMAL_PRIORITY

    def suspend_priority(self) -> None:
        """Keep the copy from delaying the expiry of older messages in a delay queue."""
        self._move_to_header("priority")

    def suspend_expiration(self) -> None:
        """Keep the copy from expiring in a delay queue or a dead-letter queue."""
        self._move_to_header("expiration")

    def suspend_death_history(self) -> None:
        """Keep a delay queue from overwriting the history, or dropping the copy as a cycle."""
        for name in DEATH_HEADERS:
            _rename_field(self.fields, name, ORIGINAL_PREFIX + name)

    def encode_properties(self, *, keyed: bool) -> BasicProperties:
        """Return the properties to publish. `keyed` says whether to store the record's key."""
        add_own_headers(self.fields, self._record, keyed=keyed)
        return EncodedProperties(self._properties, self.fields)

    def _clean_headers(self) -> None:
        fields = self.fields
        was_delayed = get_string(fields.get(b"x-first-death-queue", b"")).startswith(b"mqkit.v1.")
        for name in (NOTE_HEADER, *COUNT_HEADERS, *(DEATH_HEADERS if was_delayed else ())):
            fields.pop(name.encode(), None)
        if b"x-death" not in fields:
            for name in DEATH_HEADERS:
                _rename_field(fields, ORIGINAL_PREFIX + name, name)
        for name in ROUTING_HEADERS:  # The broker would route the copy to these keys too.
            _rename_field(fields, name, ESCAPE_PREFIX + name)
        if (routing_key := (self._record.headers or {}).get(ROUTING_KEY_HEADER)) is not None:
            fields.setdefault(ROUTING_KEY_HEADER.encode(), encode_text(routing_key))

    def _move_to_header(self, attribute: str) -> None:
        if (value := getattr(self._properties, attribute)) is not None:
            text = value.decode(errors="surrogateescape") if type(value) is bytes else str(value)
            self.fields[_get_original_name(attribute)] = encode_text(text)
            setattr(self._properties, attribute, None)

    def _get_original(self, attribute: str) -> bytes:
        return get_string(self.fields.get(_get_original_name(attribute), b""))

    def _pop_original(self, attribute: str) -> bytes:
        return get_string(self.fields.pop(_get_original_name(attribute)))


def _get_original_name(attribute: str) -> bytes:
    return (ORIGINAL_PREFIX + attribute.replace("_", "-")).encode()


def _rename_field(fields: Fields, old_name: str, new_name: str) -> None:
    if value := fields.pop(old_name.encode(), None):
        fields[new_name.encode()] = value
