"""Writing and scanning the compacted topics that hold dead letters and crash records.

Each entry has a unique key, so compaction keeps it until a tombstone removes it. In format version
1 that key is `mqkit/1/`, 32 hex digits and, if the record has a key, `/` and that key.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from mqkit.adapter import Browser, ConfigError, Delivery, Failures, Record
from mqkit_kafka.client_handle import ClientHandle
from mqkit_kafka.config import Config
from mqkit_kafka.records import RecordColumns, decode_message, encode_copies
from mqkit_kafka.writer import Writer

_KEY_PREFIX = b"mqkit/1/"
_ID_END = len(_KEY_PREFIX) + 32


def encode_entries(records: Sequence[Record], max_timestamp: int) -> RecordColumns:
    """Encode `records` with a unique key each. `max_timestamp` is as for `encode_copies`."""
    columns = encode_copies(records, compacted=True, max_timestamp=max_timestamp)
    columns.keys = [
        _KEY_PREFIX + os.urandom(16).hex().encode() + (b"" if key is None else b"/" + key)
        for key in columns.keys
    ]
    return columns


class KafkaBrowser(Browser):
    """Reads a topic without joining a group or committing offsets.

    Args:
        config: The client settings.
        group: The group id that the client requires.
        topic: The topic to read.
        offset_ranges: The offsets to read, by partition.
        writer: Writes the tombstones. If None, `remove` raises `ConfigError`.
    """

    def __init__(
        self,
        config: Config,
        group: str,
        topic: str,
        offset_ranges: Mapping[int, range],
        writer: Writer | None,
    ) -> None:
        self._config = config
        self._group = group
        self._topic = topic
        self._offset_ranges = {
            number: offset_range for number, offset_range in offset_ranges.items() if offset_range
        }
        self._writer = writer
        self._handle: ClientHandle[Consumer] | None = None
        self._removed: set[bytes] | None = None
        self._unread = dict(self._offset_ranges)
        self._entries: Iterator[Message] | None = None

    def read(self, limit: int) -> list[Delivery]:
        if self._removed is None:
            # A tombstone follows its entry, so finding the removed entries takes a separate scan.
            self._removed = {
                _get_entry_key(m)
                for m in self._scan_messages(self._offset_ranges)
                if _is_tombstone(m)
            }
        # A generator that raises cannot resume, so `_entries` is restored only on success.
        entries, self._entries = self._entries or self._scan_messages(self._unread), None
        live = (message for message in entries if _get_entry_key(message) not in self._removed)
        messages: list[Any] = list(islice(live, limit))
        self._entries = entries
        for message in messages:
            number = message.partition()
            self._unread[number] = range(message.offset() + 1, self._offset_ranges[number].stop)
        return [_decode_entry(message) for message in messages]

    def count_entries(self) -> int:
        """Return the number of entries that have no tombstone, in one scan."""
        entry_keys = set()
        for message in self._scan_messages(self._offset_ranges):
            if _is_tombstone(message):
                entry_keys.discard(hash(_get_entry_key(message)))
            else:
                entry_keys.add(hash(_get_entry_key(message)))
        return len(entry_keys)

    def remove(self, deliveries: Sequence[Delivery]) -> Failures:
        if not self._writer:
            raise ConfigError("Kafka cannot remove a message that is waiting to be retried")
        entry_keys = [delivery.handle for delivery in deliveries]
        columns = RecordColumns([None] * len(entry_keys), entry_keys, [[]] * len(entry_keys))
        return self._writer.write_records(self._topic, columns, self._config.timeout)

    def close(self) -> None:
        self._entries = None
        self._handle = None

    def _scan_messages(self, offset_ranges: Mapping[int, range]) -> Iterator[Message]:
        remaining = {
            number: offset_range for number, offset_range in offset_ranges.items() if offset_range
        }
        if not remaining:
            return
        config = self._config
        handle = self._handle = self._handle or ClientHandle(
            Consumer, config.get_browser_properties(self._group), config.url
        )
        action = f'read topic "{self._topic}"'
        starts = [
            TopicPartition(self._topic, number, offset_range.start)
            for number, offset_range in remaining.items()
        ]
        handle.run_request(action, lambda: handle.client.incremental_assign(starts))
        try:
            while remaining:
                message: Any = handle.run_request(
                    action, lambda: handle.client.poll(self._config.timeout)
                )
                error = (
                    message.error() if message is not None else KafkaError(KafkaError._TIMED_OUT)
                )
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise handle.convert_error(error, action)
                offset_range = remaining.get(message.partition(), range(0))
                if not error and message.offset() in offset_range:
                    yield message
                if error or message.offset() + 1 >= offset_range.stop:
                    remaining.pop(message.partition(), None)
        finally:
            handle.run_request(action, lambda: handle.client.incremental_unassign(starts))


def _get_entry_key(message: Message) -> bytes:
    """Return the tombstone key for `message`. For another client's record it holds the offset."""
    key = message.key() or b""
    if key.startswith(_KEY_PREFIX):
        return key
    return _KEY_PREFIX + f"{message.partition()}:{message.offset()}".encode()


def _is_tombstone(message: Message) -> bool:
    return message.value() is None and (message.key() or b"").startswith(_KEY_PREFIX)


def _decode_entry(message: Message) -> Delivery:
    delivery = decode_message(message, _get_entry_key(message))
    if delivery.key and delivery.handle == message.key():
        delivery.key = delivery.key[_ID_END + 1 :] if len(delivery.key) > _ID_END else None
    return delivery
