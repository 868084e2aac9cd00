"""Compares a destination's definition with what the broker has. Creates no queue or group."""

import time
from typing import Any

from msgspec.structs import replace

from mqkit._engine.bound_destination import BoundDestination
from mqkit._wire.names import format_channel_name
from mqkit.adapter import URL, Channel, Facilities, Inlet, create_mismatch_error
from mqkit.broker import Broker
from mqkit.config import Settings
from mqkit.destinations import Destination, Topic
from mqkit.errors import ConfigError, DefinitionMismatch, NotFound, Unavailable

_RETRY_INTERVAL = 0.2


def get_settings(broker: Broker) -> Settings:
    """Return the settings that `broker` read from arguments, the environment and its config."""
    return broker._settings


def get_broker_url(broker: Broker, destination: Destination[Any]) -> URL:
    """Return the URL that serves `destination`: its own from the config, or `broker.url`."""
    return broker._bind_destination(destination).handle.url


def find_groups(broker: Broker, destination: Destination[Any]) -> list[str] | None:
    """Return the groups that exist on the broker, or None if it cannot list them.

    Raises `NotFound` if `destination` does not exist or has no group. Like a send, it needs only a
    sender's permissions, and retries until the URL's timeout while the broker is unavailable.
    """
    bound = broker._bind_destination(destination)
    deadline = time.monotonic() + bound.handle.timeout
    while True:
        try:
            groups, *_ = [_find_channel_groups(bound, channel) for channel in bound.channels]
        except NotFound as error:
            raise _create_not_found_error(bound, error) from None
        except Unavailable:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_RETRY_INTERVAL)
        else:
            return groups


def list_groups(broker: Broker, destination: Destination[Any]) -> list[str | None]:
    """Return the groups that a topic lists or the broker reports, sorted; `[None]` for a queue.

    Raises `NotFound` if no group of the topic is known.
    """
    return list_bound_groups(broker._bind_destination(destination))


def check_definition(
    broker: Broker, destination: Destination[Any], group: str | None, *, strict: bool = False
) -> None:
    """Raise `NotFound` or `DefinitionMismatch` unless the broker has `destination` as defined.

    Args:
        broker: The broker to check.
        destination: The definition. A wrong one would skip messages or lose their order.
        group: The group that must exist, or None for a queue.
        strict: Also redeclare what exists, unless `create=False`. Some brokers detect a mismatch
            only then, and it needs the permission to declare. False by default.
    """
    check_bound_definition(broker._bind_destination(destination), group, strict=strict)


def list_bound_groups(bound: BoundDestination) -> list[str | None]:
    if not isinstance(bound.destination, Topic):
        return [None]
    groups: list[str | None] = [*sorted(i.group for i in bound.discover_inlets(bound.channels[0]))]
    if "" in groups:
        raise create_mismatch_error(bound.channels[0], "a queue")
    if not groups:
        raise NotFound(f"{bound.handle.url} lists no group of {bound.destination}; name its groups")
    return groups


def check_bound_definition(bound: BoundDestination, group: str | None, *, strict: bool) -> None:
    inlets = bound.list_group_inlets(bound.resolve_group(group))
    for inlet in inlets:
        if not inspect_inlet(bound, inlet).places:
            _check_group_is_listed(bound, inlet)
        if strict and bound.create:
            bound.handle.adapter.declare(inlet.channel, [inlet])
    if _has_priority(bound, inlets[0], len(inlets)):
        raise DefinitionMismatch(
            f"{bound.destination} exists with more priorities than {len(inlets)}"
        )


def inspect_inlet(bound: BoundDestination, inlet: Inlet) -> Facilities:
    try:
        return bound.handle.adapter.inspect(inlet)
    except NotFound as error:
        raise _create_not_found_error(bound, error) from None


def _find_channel_groups(bound: BoundDestination, channel: Channel) -> list[str] | None:
    groups = bound.handle.adapter.groups(channel)
    if groups == []:  # Some brokers report this for a missing channel, and some for a queue.
        if channel.fanout:
            raise NotFound("it has no group")
        bound.handle.adapter.inspect(*bound.list_defined_inlets(channel))
    return groups


def _create_not_found_error(bound: BoundDestination, cause: object) -> NotFound:
    return NotFound(f"{bound.destination} is not on {bound.handle.url}: {cause}")


def _check_group_is_listed(bound: BoundDestination, inlet: Inlet) -> None:
    """On a log such as Kafka's, `inspect` accepts any group name, for a queue or a topic."""
    channel = inlet.channel
    if inlet.address or channel.address:
        return
    groups = bound.handle.adapter.groups(channel)
    if groups is None or inlet.group in groups:
        return
    if not channel.fanout:
        raise create_mismatch_error(channel, "a topic")
    if "" in groups:
        raise create_mismatch_error(channel, "a queue")
    raise _create_not_found_error(bound, f'it has no group "{inlet.group}"')


def _has_priority(bound: BoundDestination, inlet: Inlet, priority: int) -> bool:
    if inlet.channel.address or inlet.channel.ordered:
        return False
    name = format_channel_name(bound.namespace, bound.destination.name, priority)
    channel = replace(inlet.channel, name=name)
    try:
        bound.handle.adapter.inspect(Inlet(channel, inlet.group))
    except NotFound, ConfigError:  # The login may lack permission for a name that is not in use.
        return False
    return True
