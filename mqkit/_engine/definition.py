"""Declares a destination, and detects one that exists with other `priorities` or `dedupe`."""

from contextlib import suppress

from msgspec.structs import replace

from mqkit._engine.bound_destination import BoundDestination
from mqkit._wire.names import format_channel_name
from mqkit.errors import ConfigError, DefinitionMismatch, NotFound

_DEDUPE_FLAG = "dedupe"
_UNUSED_PRIORITY = 99


def prepare_for_sending(bound: BoundDestination) -> None:
    """Declare or check every channel, and record that a producer uses `dedupe`."""
    check_priorities(bound)
    for channel in reversed(bound.channels):
        bound.prepare_channel(channel)
    if bound.destination.dedupe:
        _record_dedupe(bound)


def declare_destination(bound: BoundDestination) -> None:
    """Create every channel and record `dedupe`, on or off. With `create=False`, check them."""
    if not bound.create:
        prepare_for_sending(bound)
        return
    check_priorities(bound)
    for channel in reversed(bound.channels):
        bound.handle.adapter.declare(channel, bound.list_defined_inlets(channel))
    _record_dedupe(bound)


def check_priorities(bound: BoundDestination) -> None:
    """Raise `DefinitionMismatch` if the destination exists with another number of priorities.

    Each priority is a channel. Callers declare them from the highest down, so a concurrent
    declare cannot show priority 0 without the others.
    """
    destination = bound.destination
    if destination.address or destination.ordered:
        return
    count = destination.priorities
    has_more = _has_priority(bound, count)
    if has_more is None:  # Unknown, unless the broker does report a channel that is missing.
        has_more = _has_priority(bound, _UNUSED_PRIORITY) is False
    has_fewer = (
        count > 1
        and _has_priority(bound, 0) is not False
        and _has_priority(bound, count - 1) is False
    )
    if has_more or has_fewer:
        raise DefinitionMismatch(
            f"{destination} exists with {'more' if has_more else 'fewer'} priorities than "
            f"priorities={count}, so some messages would never be received; share one definition, "
            "or use a new name"
        )


def check_dedupe(bound: BoundDestination) -> None:
    """Raise `DefinitionMismatch` if producers use `dedupe` and this definition lacks it."""
    if bound.destination.dedupe:
        return
    with suppress(NotFound):
        if bound.handle.adapter.has_flag(bound.channels[0], _DEDUPE_FLAG):
            raise DefinitionMismatch(
                f"{bound.destination} has producers with dedupe, so this consumer would run their "
                "duplicates; add dedupe= to its definition. If no producer uses dedupe any longer, "
                'record that with "mqkit declare" or broker.declare()'
            )


def _record_dedupe(bound: BoundDestination) -> None:
    """Store the definition's `dedupe` in the broker, for `check_dedupe`."""
    adapter, channel = bound.handle.adapter, bound.channels[0]
    value = bool(bound.destination.dedupe)
    if adapter.has_flag(channel, _DEDUPE_FLAG) != value:
        adapter.set_flag(channel, _DEDUPE_FLAG, value)


def _has_priority(bound: BoundDestination, priority: int) -> bool | None:
    """None if the channel may exist: the broker or the permissions hide its groups."""
    name = format_channel_name(bound.namespace, bound.destination.name, priority)
    try:
        groups = bound.handle.adapter.groups(replace(bound.channels[0], name=name))
    except NotFound:
        return False
    except ConfigError:  # The login may have no permission on a name that is not in use.
        return None
    return None if groups is None else True
