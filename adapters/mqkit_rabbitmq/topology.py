"""The exchanges, queues and routing keys of a channel, in format version 1."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from mqkit.adapter import (
    DELAY_LADDER,
    Channel,
    ConfigError,
    Inlet,
    Place,
    Record,
    join,
    partition_of,
    portable_key,
)
from mqkit_rabbitmq.wire import MAX_SHORT_STRING, encode_short_string

Router = Callable[[Record], tuple[str, str]]
"""Returns the exchange and routing key of a record."""

MAX_HOLD = 7 * 24 * 3600
_DUE = "mqkit.v1.due"
_ORPHANS = "mqkit.v1.orphans"
# Not -1, which 3.13 treats as "delete at the first requeue". Without the argument, 4.x deletes
# after 20 deliveries and 3.13 requeues out of order.
_QUORUM = {
    "x-queue-type": "quorum",
    "x-delivery-limit": 2**31 - 1,
    "x-consumer-timeout": MAX_HOLD * 1000,
}
_SAFE_DEAD_LETTERING = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}


@dataclass(frozen=True)
class Exchange:
    name: str
    type: str = "fanout"
    arguments: dict[str, Any] = field(default_factory=dict)
    auto_delete: bool = False


@dataclass(frozen=True)
class Queue:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Binding:
    exchange: str
    queue: str
    key: str = ""

    @property
    def name(self) -> str:
        return f"{self.exchange} -> {self.queue}" + (f" ({self.key})" if self.key else "")


Resource = Exchange | Queue | Binding


def check_addresses(channel: Channel, inlets: Sequence[Inlet] = ()) -> None:
    if channel.ordered and (channel.address or any(inlet.address for inlet in inlets)):
        raise ConfigError(
            f"{channel.name!r} cannot have both ordered=True and an address: on RabbitMQ order "
            "needs queues of mqkit's own; drop one of the two"
        )
    names = [channel.address, *(n for inlet in inlets for n in (inlet.address, inlet.dead_letter))]
    for name in filter(None, names):
        if not name.isprintable() or len(name.encode()) > MAX_SHORT_STRING:
            raise ConfigError(f"the address {name!r:.60} must be printable and 255 bytes at most")
    if channel.fanout and not get_exchange(channel):
        raise ConfigError(f"the address of topic {channel.name!r} must be EXCHANGE[/KEY[,KEY...]]")


def get_exchange(channel: Channel) -> str:
    return unquote(channel.address.partition("/")[0]) if channel.address else channel.name


def get_existing_queue(inlet: Inlet) -> str | None:
    return inlet.address or (None if inlet.channel.fanout else inlet.channel.address)


def get_queues(inlet: Inlet) -> list[str]:
    """Return the name of the inlet's queue or, if it is ordered, those of its shards."""
    if inlet.channel.ordered:
        return [join(inlet.name, f"shard-{n}") for n in range(inlet.channel.partitions)]
    return [get_existing_queue(inlet) or inlet.name]


def get_place_name(inlet: Inlet, place: Place) -> str:
    return (place is Place.DEAD and inlet.dead_letter) or join(inlet.name, place.value)


def get_lock_queue(inlet: Inlet, place: Place) -> str:
    return join(inlet.name, place.value, "lock")


def get_flag_exchange(channel: Channel, flag: str) -> str:
    """Return the name of the exchange whose existence records that `flag` is set."""
    return join(channel.name, f"flag.{flag}")  # No group name contains a dot.


def get_bindings_queue(inlet: Inlet) -> str:
    """Return the name of the queue that records the bindings made for a topic's address."""
    return join(inlet.name, "bindings")


def get_address_routes(channel: Channel) -> list[tuple[str, str]]:
    """Return the (exchange, binding key) pairs of a topic's address, or [] if it has none."""
    keys = (_get_address_keys(channel) or ["", "#"]) if channel.address else []
    return [(get_exchange(channel), key) for key in keys]


def create_bindings_queue(inlet: Inlet) -> Queue:
    return Queue(get_bindings_queue(inlet), _QUORUM)


def has_address(inlet: Inlet) -> bool:
    """Return whether the inlet reads from an exchange or queue of another service."""
    return bool(inlet.address or inlet.channel.address)


def get_delay_exchange(delay: float, *, high_priority: bool = False) -> str:
    """Return the name of the exchange, and of its queue, that delays by `delay` seconds."""
    return f"mqkit.v1.delay-{delay:g}s" + ("-high" if high_priority else "")


def get_membership_exchange(inlet: Inlet) -> str:
    return join(inlet.name, "members")


def create_channel_router(channel: Channel) -> Router:
    if not channel.fanout:
        return _create_queue_router(get_queues(Inlet(channel)))
    exchange, keys = get_exchange(channel), _get_address_keys(channel)
    if channel.ordered:
        return lambda record: (exchange, str(_get_shard(record, channel.partitions)))
    if not channel.address:
        return lambda _: (exchange, "")
    if len(keys) == 1 and not {"*", "#"} & set(keys[0].split(".")):
        return lambda _: (exchange, keys[0])
    return lambda record: (exchange, encode_short_string(record.key or "", "the routing key"))


def create_place_router(inlet: Inlet, place: Place) -> Router:
    if place is not Place.RETRY:
        return _create_queue_router([get_place_name(inlet, place)])
    queues = get_queues(inlet)
    route_directly = _create_queue_router(queues)
    if inlet.channel.ordered:
        return route_directly
    # A delayed record keeps its routing key, which routes it back to this group only.
    return lambda record: (
        (get_delay_exchange(record.delay), queues[0]) if record.delay else route_directly(record)
    )


def list_resources(
    channel: Channel, inlets: Sequence[Inlet], *, shared: bool = True
) -> list[Resource]:
    """Return the resources in creation order. `shared` includes the delay queues."""
    check_addresses(channel, inlets)
    resources: list[Resource] = [*_list_channel_resources(channel)]
    if shared and inlets and not channel.ordered:
        resources += _list_delay_resources(inlets)
    for inlet in inlets:
        resources += _list_inlet_resources(inlet)
    return resources


def list_permissions(channel: Channel, inlets: Sequence[Inlet]) -> list[str]:
    """Return the permissions needed to send and consume once the resources exist."""
    write = ["amq.default", *([get_exchange(channel)] if channel.fanout else [])]
    read: list[str] = []
    configure: list[str] = []
    if not channel.address:
        write += [] if channel.fanout else [channel.name]
        for names in (configure, read):
            names.append(get_flag_exchange(channel, "*"))
    if not channel.ordered:
        write += _get_delay_queues(inlets)
    for inlet in inlets:
        read += [*get_queues(inlet), *(get_place_name(inlet, place) for place in Place)]
        configure += [get_lock_queue(inlet, Place.DEAD), get_lock_queue(inlet, Place.TRIALS)]
        if channel.ordered:
            for names in (configure, write, read):
                names.append(f"{get_membership_exchange(inlet)}*")
    names_by_permission = {"configure": configure, "write": write, "read": read}
    return [
        f"{permission} {name}"
        for permission, names in names_by_permission.items()
        for name in names
    ]


def _get_delay_queues(inlets: Sequence[Inlet]) -> dict[str, int]:
    """Return the names of the delay queues that `inlets` use, and their delays in seconds."""
    # A high-priority message, which only other services send, keeps older messages of normal
    # priority in its queue from expiring.
    levels = (False, True) if any(map(has_address, inlets)) else (False,)
    return {
        get_delay_exchange(delay, high_priority=level): delay
        for level in levels
        for delay in DELAY_LADDER
    }


def _list_delay_resources(inlets: Sequence[Inlet]) -> Iterator[Resource]:
    """Yield the delay queues and their exchanges, which all groups of a virtual host share."""
    # An unroutable record would stay in its delay queue, and 32 of them would block it.
    yield Exchange(_ORPHANS)
    yield Queue(_ORPHANS, _QUORUM | {"x-message-ttl": MAX_HOLD * 1000})
    yield Binding(_ORPHANS, _ORPHANS)
    yield Exchange(_DUE, "direct", {"alternate-exchange": _ORPHANS})
    for name, delay in _get_delay_queues(inlets).items():
        expiry = {"x-message-ttl": delay * 1000, "x-dead-letter-exchange": _DUE}
        yield Exchange(name)
        yield Queue(name, _QUORUM | _SAFE_DEAD_LETTERING | expiry)
        yield Binding(name, name)


def _list_channel_resources(channel: Channel) -> Iterator[Exchange]:
    if channel.address:
        return
    # The broker refuses to redeclare an exchange with another alternate exchange, even one that
    # does not exist. So this name detects two programs with different definitions.
    definition = "topic" if channel.fanout else "queue"
    if channel.ordered:
        definition += f"-ordered-{channel.partitions}"
    arguments = {"alternate-exchange": join(channel.name, f"v1-{definition}")}
    yield Exchange(channel.name, "direct" if channel.ordered else "fanout", arguments)


def _list_inlet_resources(inlet: Inlet) -> Iterator[Resource]:
    channel, queues = inlet.channel, get_queues(inlet)
    yield Queue(get_place_name(inlet, Place.TRIALS), _QUORUM)
    if channel.address and not get_existing_queue(inlet):
        yield create_bindings_queue(inlet)
    if not inlet.dead_letter:
        yield Queue(get_place_name(inlet, Place.DEAD), _QUORUM)
    if not get_existing_queue(inlet):
        yield from _list_queue_resources(inlet)
    if channel.ordered:
        yield Exchange(get_membership_exchange(inlet))
    else:
        yield Binding(_DUE, queues[0], queues[0])
        # AMQP cannot query a binding. This exchange exists as long as the binding above does.
        yield Exchange(get_place_name(inlet, Place.RETRY), auto_delete=True)
        yield Binding(get_place_name(inlet, Place.RETRY), queues[0])


def _list_queue_resources(inlet: Inlet) -> Iterator[Resource]:
    channel = inlet.channel
    # Keeps the messages that an operator's policy removes from the queue.
    dead_letter_exchange = join(inlet.name, Place.DEAD.value)
    yield Exchange(dead_letter_exchange)
    yield Binding(dead_letter_exchange, get_place_name(inlet, Place.DEAD))
    arguments = _QUORUM | _SAFE_DEAD_LETTERING | {"x-dead-letter-exchange": dead_letter_exchange}
    if channel.ordered:
        arguments["x-single-active-consumer"] = True
    for shard, queue in enumerate(get_queues(inlet)):
        yield Queue(queue, arguments)
        own_route = (channel.name, str(shard) if channel.ordered else "")
        for exchange, key in get_address_routes(channel) or [own_route]:
            yield Binding(exchange, queue, key)


def _get_address_keys(channel: Channel) -> list[str]:
    keys = (channel.address or "").partition("/")[2]
    return [unquote(key) for key in keys.split(",")] if keys else []


def _create_queue_router(queues: Sequence[str]) -> Router:
    if len(queues) == 1:
        route = ("", queues[0])
        return lambda _: route
    return lambda record: ("", queues[_get_shard(record, len(queues))])


def _get_shard(record: Record, shards: int) -> int:
    # A redriven record has only its portable key, and must reach the original's shard.
    return partition_of(record.key and portable_key(record.key), shards)
