"""Adds records to streams. A batch is one script call, so Redis stores all of it or none."""

from collections.abc import Callable, Sequence
from functools import partial

from mqkit.adapter import (
    Channel,
    ConfigError,
    Failures,
    Inlet,
    NotFound,
    Place,
    Record,
    partition_of,
)
from mqkit_redis import scripts
from mqkit_redis.client import Client, to_milliseconds
from mqkit_redis.entries import KEY, SPREAD, are_plain, encode_copy, encode_fields
from mqkit_redis.keys import ChannelKeys, InletKeys, decode_text, encode_text


class Sender:
    """Sends to `channel`, whose streams exist only if it has a group."""

    def __init__(self, client: Client, channel: Channel, body_field: bytes) -> None:
        self._client = client
        self._body_field = body_field
        self._ordered = channel.ordered
        self._streams = ChannelKeys(channel).streams
        self._delay_keys = (
            _get_delay_keys(InletKeys(Inlet(channel))) if can_delay_sends(channel) else []
        )

    def send(self, records: Sequence[Record], timeout: float) -> Failures:
        """Store `records` within `timeout` seconds, and return the failures by index."""
        if len(records) == 1 and not records[0].delay:
            self._send_one(records[0], timeout)
        elif self._body_field != SPREAD and (plain := self._build_plain_arguments(records)):
            self._client.run_script(
                scripts.SEND_BODIES, self._streams, plain, timeout, durable=True
            )
        else:
            delay_keys = self._delay_keys if any(record.delay for record in records) else []
            encode_record = partial(encode_fields, body_field=self._body_field, keyed=self._ordered)
            args, failures = _build_add_arguments(records, self._streams, encode_record)
            self._client.run_script(
                scripts.SEND, [*self._streams, *delay_keys], args, timeout, durable=True
            )
            return failures
        return {}

    def _build_plain_arguments(self, records: Sequence[Record]) -> Sequence[bytes | int] | None:
        """Return the arguments of `add_bodies.lua`, or None if `records` need `add.lua`."""
        if not are_plain(records):
            return None
        if not self._ordered:
            return (self._body_field, b"", len(records), *[record.body for record in records])
        shards: list[list[bytes]] = [[] for _ in self._streams]
        for record in records:
            if (key := record.key) is None:
                return None
            shards[partition_of(key, len(shards))] += record.body, encode_text(key)
        args: list[bytes | int] = [self._body_field, KEY]
        for shard in shards:
            args += len(shard), *shard
        return args

    def _send_one(self, record: Record, timeout: float) -> None:
        stream = self._streams[partition_of(record.key, len(self._streams)) if self._ordered else 0]
        fields = encode_fields(record, self._body_field, keyed=self._ordered)
        command = (b"XADD", stream, b"NOMKSTREAM", b"*", *fields)
        if not self._client.run_command(stream, command, timeout, durable=True):
            raise NotFound(
                f"the stream {decode_text(stream)!r} does not exist in Redis, so nothing would "
                "receive the message; declare the queue, or a group of the topic, first"
            )


def can_delay_sends(channel: Channel) -> bool:
    """Whether `send` keeps a delayed record out of the channel's stream.

    Delayed records are stored per group, so this needs a queue whose only group is mqkit's.
    """
    return not (channel.fanout or channel.ordered or channel.address)


def put_records(client: Client, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
    """Store `records` in `place` for `inlet`, and return the failures by index."""
    keys = InletKeys(inlet)
    streams = keys.retries if place is Place.RETRY else [keys.get_place_stream(place)]
    delay_keys = _get_delay_keys(keys) if place is Place.RETRY and not inlet.channel.ordered else []
    args, failures = _build_add_arguments(records, streams, encode_copy)
    client.run_script(scripts.PUT, [*streams, *delay_keys], args, durable=True)
    return failures


def _get_delay_keys(keys: InletKeys) -> list[bytes]:
    return [keys.delayed, keys.due, keys.wakeup]


def _build_add_arguments(
    records: Sequence[Record],
    streams: Sequence[bytes],
    encode_record: Callable[[Record], list[bytes]],
) -> tuple[Sequence[bytes | int], Failures]:
    """Return the arguments of `add.lua`, and a failure for each record that cannot be encoded."""
    shards = len(streams)
    args: list[bytes | int] = [shards]
    failures: Failures = {}
    for index, record in enumerate(records):
        try:
            fields = encode_record(record)
        except ConfigError as error:
            failures[index] = error
            continue
        shard = partition_of(record.key, shards) if shards > 1 else 0
        args += shard + 1, to_milliseconds(record.delay) if record.delay else b"", len(fields)
        args += fields
    return args, failures
