"""Creates, inspects, counts and deletes a channel's keys."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from mqkit.adapter import (
    Channel,
    ConfigError,
    Facilities,
    Inlet,
    NotFound,
    Place,
    Plan,
    Stats,
    create_mismatch_error,
)
from mqkit_redis import scripts
from mqkit_redis.client import Client
from mqkit_redis.keys import FORMAT, ChannelKeys, InletKeys, decode_text

_COMMANDS = (
    "+@stream +@sortedset +@hash +eval +evalsha +exists +get +set +del +time +select +wait +asking"
)


def create_plan(channel: Channel, inlets: Sequence[Inlet]) -> Plan:
    """Return the keys and ACL rules for `channel` and `inlets`. Does no I/O."""
    keys = ChannelKeys(channel)
    resources = [("hash", keys.metadata)]
    patterns = [keys.base + b"*"]
    if channel.address:
        patterns += keys.streams
    else:
        resources += [("stream", key) for key in keys.streams]
    for inlet in inlets:
        inlet_keys = InletKeys(inlet)
        if not inlet.address:
            resources.append(("consumer group", inlet_keys.group))
        if inlet.dead_letter:
            patterns.append(inlet_keys.dead)
        resources += [
            ("stream", key)
            for key in (*inlet_keys.retries, inlet_keys.wakeup, *inlet_keys.groupless_streams)
        ]
    return Plan(
        [(kind, decode_text(name)) for kind, name in resources],
        [*(f"~{decode_text(pattern)}" for pattern in patterns), "~mqkit:store:*", _COMMANDS],
    )


def declare_channel(client: Client, channel: Channel, inlets: Sequence[Inlet]) -> None:
    """Create the missing keys and consumer groups of `channel` and `inlets`."""
    keys = ChannelKeys(channel)
    if channel.address:
        _require_stream(client, keys.streams[0])
    if not inlets:
        _run_checked(client, scripts.DECLARE, channel, [keys.metadata], [])
    for inlet in inlets:
        inlet_keys = InletKeys(inlet)
        start = inlet.start or ("latest" if channel.fanout else "earliest")
        origin = "existing" if inlet.address else start
        _run_checked(
            client,
            scripts.DECLARE,
            channel,
            [
                inlet_keys.metadata,
                *inlet_keys.streams,
                *inlet_keys.retries,
                inlet_keys.wakeup,
                *inlet_keys.groupless_streams,
            ],
            [inlet.group, inlet_keys.group, len(inlet_keys.streams), origin],
        )


def list_groups(client: Client, channel: Channel) -> list[str] | None:
    """Return the groups of `channel`, or None on another service's stream. Raises `NotFound`."""
    keys = ChannelKeys(channel)
    if channel.address:
        _require_stream(client, keys.streams[0])
        return None  # Readers without a consumer group cannot be listed.
    if metadata := _read_metadata(client, keys):
        return sorted(filter(None, _parse_groups(metadata)))
    raise NotFound(f'"{channel.name}" does not exist in Redis; declare it first')


def inspect_inlet(client: Client, inlet: Inlet) -> Facilities:
    """Return the places that exist for `inlet`. Raises `NotFound`."""
    keys = InletKeys(inlet)
    retry, trials = _run_checked(
        client,
        scripts.INSPECT,
        inlet.channel,
        [keys.metadata, keys.streams[0], keys.trials, keys.wakeup, keys.delayed, *keys.retries],
        [keys.group],
    )
    # An existing dead-letter stream may be on another node of a cluster.
    dead = client.run_command(keys.dead, ("EXISTS", keys.dead))
    found = {Place.RETRY: retry, Place.TRIALS: trials, Place.DEAD: dead}
    return Facilities(frozenset(place for place, exists in found.items() if exists))


def get_stats(client: Client, inlet: Inlet) -> Stats:
    """Count the messages of `inlet` by state. Raises `NotFound`."""
    keys = InletKeys(inlet)
    ready, in_flight, delayed = client.run_script(
        scripts.STATS, [keys.members, keys.due, *keys.streams, *keys.retries], [keys.group]
    )
    return Stats(ready, in_flight, delayed, client.run_command(keys.dead, ("XLEN", keys.dead)))


def delete_channel(client: Client, channel: Channel, inlets: Sequence[Inlet]) -> None:
    """Delete what mqkit created for `channel`, for `inlets` and for its other declared groups."""
    metadata = _read_metadata(client, ChannelKeys(channel))
    if metadata:
        partitions = int(metadata["partitions"])
        channel = replace(channel, ordered=partitions > 0, partitions=partitions)
    found = [
        Inlet(channel, group, address or None) for group, address in _parse_groups(metadata).items()
    ]
    keys = ChannelKeys(channel)
    keys_to_delete = [keys.metadata, *([] if channel.address else keys.streams)]
    for inlet in (*found, *(replace(inlet, channel=channel) for inlet in inlets)):
        inlet_keys = InletKeys(inlet)
        keys_to_delete += [
            *inlet_keys.retries,
            *inlet_keys.groupless_streams,
            inlet_keys.wakeup,
            inlet_keys.due,
            inlet_keys.members,
            inlet_keys.owners,
        ]
        stream = keys.streams[0]
        if channel.address and not inlet.address:
            with suppress(NotFound):
                _require_stream(client, stream)
                client.run_command(stream, ("XGROUP", "DESTROY", stream, inlet_keys.group))
    client.run_command(keys.metadata, ("DEL", *keys_to_delete))


def has_flag(client: Client, channel: Channel, flag: str) -> bool:
    """Return whether `flag` is set. False if the ACL denies access to the metadata hash."""
    key = ChannelKeys(channel).metadata
    with suppress(ConfigError):
        return bool(client.run_command(key, ("HEXISTS", key, f"flag:{flag}")))
    return False


def set_flag(client: Client, channel: Channel, flag: str, value: bool) -> None:
    """Set or clear `flag`. Does nothing if the channel is missing or the ACL denies the write."""
    with suppress(ConfigError):
        client.run_script(
            scripts.SET_FLAG, [ChannelKeys(channel).metadata], [f"flag:{flag}", int(value)]
        )


def _run_checked(
    client: Client, script: scripts.Script, channel: Channel, keys: list[bytes], args: list[Any]
) -> Any:
    """Run a script that first compares the stored definition with `channel`."""
    kind = "topic" if channel.fanout else "queue"
    partition_count = len(ChannelKeys(channel).streams) if channel.ordered else 0
    reply = client.run_script(script, keys, [channel.name, FORMAT, kind, partition_count, *args])
    if isinstance(reply, bytes):
        raise create_mismatch_error(channel, decode_text(reply))
    return reply


def _read_metadata(client: Client, keys: ChannelKeys) -> dict[str, str]:
    fields = [
        decode_text(body_field)
        for body_field in client.run_command(keys.metadata, ("HGETALL", keys.metadata))
    ]
    return dict(zip(fields[::2], fields[1::2], strict=True))


def _parse_groups(metadata: dict[str, str]) -> dict[str, str]:
    """Map each declared group to its `address`, or to "" if mqkit created its consumer group."""
    prefix = "group:"
    return {name[len(prefix) :]: metadata[name] for name in metadata if name.startswith(prefix)}


def _require_stream(client: Client, stream: bytes) -> None:
    if not client.run_command(stream, ("EXISTS", stream)):
        raise NotFound(
            f"the stream {decode_text(stream)!r} does not exist in Redis; create it first"
        )
