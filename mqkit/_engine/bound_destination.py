"""A destination bound to one broker, with its channels, inlets, store and blob store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from mqkit._engine.adapter_handle import AdapterHandle
from mqkit._wire.names import format_channel_name, join
from mqkit.adapter import PARTITIONS, Channel, Inlet, Limits, Stats, Store
from mqkit.clock import to_seconds
from mqkit.destinations import Destination, Group, Queue, Topic, as_group
from mqkit.errors import ConfigError, NotFound
from mqkit.options import ConsumerOptions
lazy from mqkit._engine.blob_store import BlobStore
lazy from mqkit._engine.observers import Observers
lazy from mqkit._wire.payload_reader import PayloadReader


@dataclass(frozen=True, eq=False, repr=False)  # Each generated method slows the import.
class BoundDestination:
    destination: Destination
    handle: AdapterHandle
    store_handle: AdapterHandle | Store
    namespace: str | None
    create: bool
    blobs: BlobStore | None
    observers: Observers | None
    redact: Callable[[str], str]

    @cached_property
    def channels(self) -> Sequence[Channel]:
        """One for each priority, the lowest first."""
        destination = self.destination
        return [
            Channel(
                format_channel_name(self.namespace, destination.name, priority),
                fanout=isinstance(destination, Topic),
                ordered=destination.ordered,
                partitions=destination.partitions or PARTITIONS,
                address=destination.address,
                envelope=destination.envelope,
                explicit_partitions=destination.partitions is not None,
            )
            for priority in range(destination.priorities)
        ]

    @cached_property
    def limits(self) -> Limits:
        return self.handle.adapter.limits(self.channels[0])

    def create_payload_reader(self) -> PayloadReader:
        destination = self.destination
        return PayloadReader(destination.payload_type, destination.codec, destination.bare_version)

    def require_store(self, option: str) -> Store:
        """Return the store, or raise a `ConfigError` that names the `option` that needs it."""
        store = (
            self.store_handle if isinstance(self.store_handle, Store) else self.store_handle.store
        )
        if store is None:
            raise ConfigError(
                f"{self.destination} has {option}, which needs a store, and {self.handle.url} "
                'is not one; pass store="redis://..." or store="postgresql://..." to connect()'
            )
        return store

    def get_store_scope(self, group: Group | None) -> str:
        """Return the prefix of a group's keys in the store."""
        return join(self.channels[0].name, group.name if group else "")

    def resolve_group(self, group: Group | str | None) -> Group | None:
        """Validate a `group` argument. A name resolves to the topic's definition of that group."""
        if not isinstance(self.destination, Topic):
            if group is not None:
                raise ConfigError(f"{self.destination} has no groups; make it a mqkit.Topic")
            return None
        if group is None:
            raise ConfigError(f"{self.destination} needs a group=, to select whose messages to use")
        defined = {each.name: each for each in self.destination.listed_groups}
        group = as_group(defined.get(group, group) if isinstance(group, str) else group)
        if self.destination.priorities > 1 and (group.address or group.dead_letter):
            raise ConfigError(f"{self.destination} has priorities, so its groups take no address")
        return group

    def list_group_inlets(self, group: Group | None) -> list[Inlet]:
        """Return a group's inlet on each channel."""
        return [self._create_inlet(channel, group) for channel in self.channels]

    def list_defined_inlets(self, channel: Channel) -> list[Inlet]:
        """Return the inlets of `channel` that the destination's definition names."""
        if isinstance(self.destination, Topic):
            return [self._create_inlet(channel, group) for group in self.destination.listed_groups]
        return [self._create_inlet(channel, None)]

    def discover_inlets(self, channel: Channel) -> list[Inlet]:
        """Return the defined inlets, and those of the other groups that the broker reports."""
        inlets = {inlet.group: inlet for inlet in self.list_defined_inlets(channel)}
        if channel.fanout:
            for name in self.handle.adapter.groups(channel) or ():
                inlets.setdefault(name, Inlet(channel, name))
        return list(inlets.values())

    def prepare_channel(self, channel: Channel) -> None:
        """Declare or check `channel`. Raise `NotFound` if the broker would discard its messages."""
        adapter = self.handle.adapter
        inlets = self.list_defined_inlets(channel)
        if self.create:
            adapter.declare(channel, inlets)
            if inlets:
                return
        try:
            groups = adapter.groups(channel)
        except NotFound as error:
            raise self.explain_not_found(error) from None
        # A topic with an `address` has other services' consumers, which the broker may not list.
        if not channel.fanout or groups is None or channel.address:
            return
        for inlet in inlets:
            if not inlet.address and inlet.group not in groups:
                raise self.explain_not_found(NotFound(f'it has no group "{inlet.group}"'))
        if not groups and not inlets:
            raise NotFound(
                f"{self.destination} has no group, so nobody would get the message; "
                "list its groups in Topic(groups=[...]) or start a consumer first"
            )

    def explain_not_found(self, cause: NotFound) -> NotFound:
        """Return `cause`, with instructions added if `create=False` explains it."""
        if self.create:
            return cause
        return NotFound(
            f"{self.destination} does not exist in full ({cause}) and create=False; "
            'run "mqkit declare" or create it first'
        )

    def sum_stats(self, inlets: Sequence[Inlet]) -> Stats:
        """Return the totals of `inlets`. A count that is unknown for one of them is None."""
        rows = [vars(self.handle.adapter.stats(inlet)).values() for inlet in inlets]
        columns = zip(*rows, strict=True)
        return Stats(*(None if None in column else sum(column) for column in columns))

    def _create_inlet(self, channel: Channel, group: Group | None) -> Inlet:
        if group:
            return Inlet(channel, group.name, group.address, group.dead_letter, group.start)
        assert isinstance(self.destination, Queue)
        return Inlet(channel, dead_letter=self.destination.dead_letter)


def check_options(bound: BoundDestination, options: ConsumerOptions) -> None:
    """Raise `ConfigError` for options that the broker or destination cannot support. No I/O."""
    destination, limits, url = bound.destination, bound.limits, bound.handle.url
    if not limits.min_lease <= to_seconds(options.lease, "lease") <= limits.max_lease:
        raise ConfigError(f"on {url}, lease must be {limits.min_lease:g} to {limits.max_lease:g} s")
    if limits.max_hold and to_seconds(options.max_runtime, "max_runtime") > limits.max_hold:
        raise ConfigError(f"on {url}, max_runtime cannot be over {limits.max_hold:g} s")
    if options.at_most_once and limits.duplicates and not destination.dedupe:
        raise ConfigError(
            f'{url} can deliver twice, so "at_most_once" needs dedupe=True on {destination}'
        )
    if options.at_most_once and destination.ordered:
        raise ConfigError(
            f'{destination} is ordered, and with "at_most_once" the early ack would let another '
            "worker start the same key"
        )
    for option in ("dedupe", "results"):
        if getattr(destination, option):
            bound.require_store(option)
