"""The values that the core and an adapter exchange."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from msgspec import Struct

from mqkit._wire.names import join
from mqkit.errors import DefinitionMismatch, Error, Unavailable

ENVELOPE_TYPE = "application/cloudevents+json"
"""The content type of a CloudEvents envelope."""
NOTE_HEADER = "mqkit"
"""The name of the native header that stores `Record.note`."""
NOTE_ROOM = 4096
"""The maximum length of `Record.note`, in bytes. Sends reserve it out of `Limits.max_bytes`."""
DELAY_LADDER = (1, 4, 16, 64, 256, 1024, 4096)
"""`Limits.delay_steps`, in seconds, for a broker that needs a queue or partition per delay."""
PARTITIONS = 8
"""The default of `Channel.partitions`."""
UNCOUNTED = 2
"""`Delivery.redeliveries` of a redelivery on a broker that does not count deliveries."""

Failures = dict[int, Error]
"""The error of each failed item of a batch, by index. Empty if all items succeeded."""


class SubscriptionLost(Unavailable):
    """All leases of a subscription have ended. The core closes it and subscribes again."""


class Channel(Struct, frozen=True):
    """The broker's view of a queue or topic. A destination has one channel for each priority."""

    name: str
    """The namespaced name: letters, digits, `-` and `_`. Shorten it with `fit` if necessary."""
    fanout: bool = False
    """True for a topic, where each group receives every record. False for a queue."""
    ordered: bool = False
    """Whether records with the same key must be delivered in order."""
    partitions: int = PARTITIONS
    """The number of partitions, on a broker that needs them to keep order."""
    address: str | None = None
    """The native name of an existing resource to use. Never create or delete that resource."""
    envelope: bool = True
    """False if bodies have no envelope. Other services must then receive them byte for byte."""
    explicit_partitions: bool = False
    """Whether the definition sets `partitions`, even if it equals the default."""


def create_mismatch_error(channel: Channel, existing: str) -> DefinitionMismatch:
    """Return the error for a channel that the broker holds under another definition.

    Args:
        channel: The definition that the caller gave.
        existing: What the broker holds, as a noun phrase such as "an ordered topic".
    """
    kind = "topic" if channel.fanout else "queue"
    given = f"a {kind}"
    if channel.ordered:
        given = f"an ordered {kind} with {channel.partitions} partitions"
    return DefinitionMismatch(
        f'"{channel.name}" exists as {existing}, not {given}; use the same definition everywhere, '
        "or use a new name"
    )


class Inlet(Struct, frozen=True):
    """One group's messages on a channel, such as a consumer group or a subscription.

    A topic has one inlet for each group. A queue has a single inlet, whose `group` is "".
    """

    channel: Channel
    group: str = ""
    address: str | None = None
    """The native name of an existing resource to consume from. Never create or delete it."""
    dead_letter: str | None = None
    """The native name of an existing dead-letter queue. Never create or delete it."""
    start: Literal["earliest", "latest"] | None = None
    """Where a new group starts reading. None is "earliest" on a queue and "latest" on a topic."""

    @property
    def name(self) -> str:
        """The channel's name, followed by `--` and the group on a topic."""
        return join(self.channel.name, self.group)


class Place(Enum):
    """An auxiliary queue of one inlet. The value is the usual suffix of its native name."""

    RETRY = "retry"
    """Retries and redrives. The inlet's subscriptions receive them after `Record.delay`."""
    DEAD = "dead"
    """Dead letters. Retain them for as long as the broker allows."""
    TRIALS = "trials"
    """Crash records: a few small, short-lived records of which message a worker is running."""


class Record(Struct, gc=False):
    """A message to store. Its `Delivery` must have the same values, except where stated here."""

    body: bytes
    key: str | None = None
    """The ordering key. May be delivered as `portable_key(key)`, or as None if not `ordered`."""
    content_type: str | None = None
    """The media type. A broker without a CloudEvents binding may omit `ENVELOPE_TYPE`."""
    note: str | None = None
    """The core's metadata, such as the attempt, in printable ASCII. Store it as `NOTE_HEADER`."""
    headers: dict[str, str] | None = None
    """Native headers. Bytes that are not UTF-8 are surrogate escapes, and null is ""."""
    delay: float = 0.0
    """Seconds before delivery: 0, one of `Limits.delay_steps`, or up to `max_send_delay`."""
    native: Any = None
    """The original's `Delivery.native` on a copy: a retry, dead letter, redrive or move.

    Where it holds the original's headers, content type, key or body, it overrides those fields.
    """


class Delivery(Struct, gc=False, eq=False):
    """A received message. Any message that another client can send must convert to one.

    `body`, `key`, `content_type`, `note` and `headers` are as in `Record`.
    """

    body: bytes
    handle: Any
    """The adapter's token for settling this delivery. The core does not read it."""
    key: str | None = None
    content_type: str | None = None
    note: str | None = None
    headers: dict[str, str] | None = None
    redeliveries: int = 0
    """The number of earlier deliveries that were not settled. Exclude releases if possible."""
    id: str | None = None
    """The broker's id: unique to this message, and the same on each redelivery. Else None.

    Like `sent_at`, it is needed only for a body without an envelope.
    """
    sent_at: float | None = None
    """When the message was sent, in seconds since the epoch, if the broker records it."""
    source: Any = None
    """A second value for the adapter, such as a partition. It saves a tuple in `handle`.

    The garbage collector does not track deliveries, so a source that refers to its deliveries must
    clear those references when it closes.
    """
    native: Any = None
    """Whatever else a copy must keep, such as header types. It must not refer to the delivery.

    The core passes it back in the `Record.native` of each copy.
    """
    type: str | None = None
    """The sender's name for the payload type, where the protocol has such a property."""


@dataclass(frozen=True)
class Limits:
    """The broker's limits and capabilities for one channel. Durations are in seconds."""

    max_bytes: int
    """The maximum total of a record's body, key, headers and note, before the adapter encodes it.
    """
    batch_count: int = 1000
    """The maximum number of records in one `send` or `put`."""
    batch_bytes: int = 4 << 20
    """The maximum size of one `send` or `put`. A larger record is a batch of its own."""
    parallel_sends: int = 1
    """The number of concurrent `send` calls that increases throughput."""
    timed_sends: bool = True
    """Whether `send` honours its `timeout`. If False, the core calls it on another thread."""
    ordered_batches: bool = True
    """False if `send` can refuse a record and still store a later one with the same key."""
    delay_steps: Sequence[float] | None = None
    """The delays that `Place.RETRY` supports, in ascending order. None means any delay."""
    max_hold: float | None = None
    """The maximum total time for which a lease can be extended. None means no limit."""
    min_lease: float = 1.0
    """With `max_lease`, the range of `Terms.lease` that the broker supports."""
    max_lease: float = 43200.0
    counts_ready: bool = True
    """Whether `Stats.ready` is known."""
    duplicates: bool = False
    """Whether the broker may redeliver a record after it has confirmed the ack."""
    shared: bool = True
    """Whether other processes can reach the broker."""
    max_send_delay: float = 0.0
    """The longest `Record.delay` for which `send` hides a record from every client."""


class Facilities(Struct, frozen=True):
    """What `Adapter.inspect` found of an inlet."""

    places: frozenset[Place] = frozenset(Place)
    """The places that exist and that this login may use."""
    delivery_limit: int | None = None
    """The number of deliveries after which the broker removes a message. None means never."""


@dataclass(frozen=True)
class Stats:
    """A group's message counts by state. A count that the broker does not provide is None."""

    ready: int | None
    in_flight: int | None
    delayed: int | None
    dead: int | None


@dataclass(frozen=True)
class Plan:
    """What `declare` creates, as (kind, native name) pairs, and the run-time permissions."""

    resources: Sequence[tuple[str, str]]
    permissions: Sequence[str] = ()


class Terms(Struct, frozen=True):
    """The consumer's settings that a subscription needs."""

    lease: float
    """Seconds after this process dies or freezes until its deliveries should be redelivered."""
    max_hold: float
    """The maximum time for which the core keeps a delivery unsettled, in seconds."""
    facilities: Facilities
    """The result of `Adapter.inspect` for the inlet."""
    recall: Callable[[Sequence[Delivery]], None]
    """Asks the core to settle deliveries, so that their partition can move to another consumer.

    Call it only from `receive` or `idle`, and return no more records of that partition. It does not
    block. The core releases the deliveries whose handlers have not started, and settles the others
    when their handlers return. Give up the partition once all are acked or released.
    """
