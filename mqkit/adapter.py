"""The interface between mqkit and a broker. An adapter imports no other module of mqkit.

An adapter only moves bytes. The core, which is the rest of mqkit, implements envelopes, batching,
retries, backoff, reconnection, lease timing, and storing a copy before acking the original.

These rules apply to every method:

- It blocks for about `Adapter.timeout` seconds at most, even if the broker stops responding.
- It makes one attempt. The core retries, so the next call must reconnect if necessary.
- It raises only subclasses of `mqkit.Error`: `Unavailable` if a retry may succeed, `NotFound`
  for a missing resource, and `ConfigError` for a wrong login, certificate or permission.
- It passes error text through `URL.redact` and chains no client exception, to hide secrets.
- If it takes a batch, it returns `Failures`. Raising an error fails every item with that error.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from mqkit._adapter.browsers import Browser, EmptyBrowser, LeasedBrowser
from mqkit._adapter.model import (
    DELAY_LADDER,
    ENVELOPE_TYPE,
    NOTE_HEADER,
    NOTE_ROOM,
    PARTITIONS,
    UNCOUNTED,
    Channel,
    Delivery,
    Facilities,
    Failures,
    Inlet,
    Limits,
    Place,
    Plan,
    Record,
    Stats,
    SubscriptionLost,
    Terms,
    create_mismatch_error,
)
from mqkit._adapter.subscriber_check import SubscriberCheck
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.polls import Polls
from mqkit._engine.runtime.pool import Pool
from mqkit._wire.names import fit, join, partition_of, portable_key, share_of
from mqkit.clock import Clock
from mqkit.errors import (
    ConfigError,
    DefinitionMismatch,
    Error,
    LeaseLost,
    MessageTooLarge,
    NotFound,
    QueueFull,
    Unavailable,
)
from mqkit.store import Claim, Store
from mqkit.url import URL

__all__ = [
    "DELAY_LADDER",
    "ENVELOPE_TYPE",
    "NOTE_HEADER",
    "NOTE_ROOM",
    "PARTITIONS",
    "UNCOUNTED",
    "URL",
    "Adapter",
    "Backoff",
    "Browser",
    "Channel",
    "Claim",
    "Clock",
    "ConfigError",
    "DefinitionMismatch",
    "Delivery",
    "EmptyBrowser",
    "Error",
    "Facilities",
    "Failures",
    "Inlet",
    "LeaseLost",
    "LeasedBrowser",
    "Limits",
    "MessageTooLarge",
    "NotFound",
    "Place",
    "Plan",
    "Polls",
    "Pool",
    "QueueFull",
    "Record",
    "Stats",
    "Store",
    "SubscriberCheck",
    "Subscription",
    "SubscriptionLost",
    "Terms",
    "Unavailable",
    "create_mismatch_error",
    "fit",
    "join",
    "partition_of",
    "portable_key",
    "share_of",
]


class Subscription(ABC):
    """One consumer's connection to an inlet, including the due records of its `Place.RETRY`.

    A delivery is leased: no other consumer receives it until it is settled, by `ack` or `release`,
    or until its lease expires. Settling a delivery that another consumer now has must change
    nothing and report `LeaseLost`, if the broker can detect this.

    One thread calls `receive`, `idle` and `resize`. Other threads call the other methods
    concurrently. Any method may raise `SubscriptionLost`. After any other `Unavailable`, the core
    assumes that the leases are valid and repeats the call.

    On an ordered channel, deliver each key's records in order, and to one subscription at a time.
    The core releases such records only after `Terms.recall` or before `close`.
    """

    @abstractmethod
    def receive(self, limit: int, timeout: float) -> list[Delivery]:
        """Lease up to `limit` records. Return once there is one, or [] after `timeout` seconds."""

    def idle(self) -> None:  # noqa: B027
        """Do periodic work. Replaces `receive`, a few times a second, while at capacity."""

    def resize(self, prefetch: int) -> None:  # noqa: B027
        """Set the number of unsettled deliveries that a client which prefetches should allow.

        The core calls it before the first `receive` and on each change. A `prefetch` above 16 is a
        power of two. Zero means that the consumer is paused: release the prefetched records.
        """

    @abstractmethod
    def ack(self, deliveries: Sequence[Delivery], *, confirm: bool = False) -> Failures:
        """Delete deliveries permanently. Must be idempotent, and accept a batch of any size.

        Args:
            deliveries: Deliveries that `receive` returned.
            confirm: If True, report success only for acks that the broker has stored, and
                `Unavailable` for the others. If False, acks may be in flight until `close` returns.
        """

    @abstractmethod
    def release(self, deliveries: Sequence[Delivery]) -> Failures:
        """End the leases of unhandled `deliveries`, so that the broker redelivers them at once."""

    @abstractmethod
    def extend(self, deliveries: Sequence[Delivery]) -> Failures:
        """Extend each lease to `Terms.lease` seconds from now.

        The core calls it three times per lease with all unsettled `deliveries`, even if there are
        none. If leases last as long as a session, check that the session is alive.
        """

    def wake(self) -> None:  # noqa: B027
        """Make a blocked `receive` return early, if the client allows it. Never blocks."""

    @abstractmethod
    def close(self) -> None:
        """Flush pending acks and unsubscribe. Never raises.

        Unsettled deliveries must be redelivered within one lease. The receiving thread calls this
        once. Other methods may still be called afterwards, and may then raise a `mqkit.Error`.
        """


class Adapter(ABC):
    """The client of one broker, registered by URL scheme in the `mqkit.adapters` entry points.

    Every method must be thread-safe. After a fork, the core creates a new adapter in the child.
    """

    clock = Clock()
    """The source of time for delays, leases and expiry."""
    blocks_in_c = False
    """Whether the client blocks in C code, which would freeze a gevent or eventlet process."""

    def __init__(self, url: URL, timeout: float, client_options: Mapping[str, Any]) -> None:
        """Validate the options, or raise `ConfigError`. Does no I/O.

        Args:
            url: The broker's URL. Parse its query with `url.options`.
            timeout: The limit for each call to the broker, in seconds.
            client_options: The user's arguments for the client library.
        """
        self.url = url
        self.timeout = timeout

    @abstractmethod
    def limits(self, channel: Channel) -> Limits:
        """Return the limits of `channel`, or raise `ConfigError` if it is unsupported. No I/O."""

    @abstractmethod
    def plan(self, channel: Channel, inlets: Sequence[Inlet]) -> Plan:
        """Return what `declare` would create for `channel` and `inlets`. Does no I/O."""

    @abstractmethod
    def declare(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        """Create the missing resources of `channel`, of `inlets` and of their places.

        Must be safe to run in many processes at once. When it returns, each inlet receives every
        later send. A broker that partitions unordered channels applies a higher `partitions`.

        Raises:
            DefinitionMismatch: The channel exists with another `fanout` or `ordered`, or is ordered
                with other `partitions`. Build the error with `create_mismatch_error`.
        """

    @abstractmethod
    def groups(self, channel: Channel) -> list[str] | None:
        """Return the groups of `channel`, or None if the broker or the permissions hide them.

        Raises `NotFound` if the channel is known not to exist. Creates nothing.
        """

    @abstractmethod
    def inspect(self, inlet: Inlet) -> Facilities:
        """Return the places and delivery limit of `inlet`, or raise `NotFound`.

        Creates nothing, and must work with a consumer's permissions.
        """

    @abstractmethod
    def delete(self, channel: Channel, inlets: Sequence[Inlet]) -> None:
        """Delete what `declare` created for `channel`, for `inlets` and for any other group found.

        A resource that does not exist is not an error.
        """

    @abstractmethod
    def stats(self, inlet: Inlet) -> Stats:
        """Return the message counts of `inlet`, or raise `NotFound`."""

    @abstractmethod
    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        """Store `records` in order for every inlet of `channel`, and wait for the confirmation.

        Creates nothing: a missing channel, or one with no inlet, is `NotFound`. An `Unavailable`
        must have `maybe_sent` set unless the record was certainly not stored.

        Args:
            channel: The destination.
            records: One batch within `Limits`. A `Record.delay` up to `Limits.max_send_delay` must
                be honoured. A longer one may be ignored: mqkit's consumers delay an early record.
            timeout: The limit for the whole call, in seconds.
        """

    @abstractmethod
    def put(self, inlet: Inlet, place: Place, records: Sequence[Record]) -> Failures:
        """Store `records` in one `place` of `inlet`, with the guarantees of `send`.

        Never deduplicate equal records. In `Place.RETRY`, a long delay must not postpone a shorter
        one, but a record may be delivered early.
        """

    @abstractmethod
    def browse(self, inlet: Inlet, place: Place) -> Browser:
        """Start a pass over one `place` of `inlet`.

        For `Place.RETRY`, list the records that are not yet due, or return an `EmptyBrowser`.
        """

    @abstractmethod
    def subscribe(self, inlet: Inlet, terms: Terms) -> Subscription:
        """Start a consumer of `inlet`, with the settings in `terms`."""

    def has_flag(self, channel: Channel, flag: str) -> bool:
        """Return whether `flag` is set on `channel`. False if the permissions hide it."""
        return False

    def set_flag(self, channel: Channel, flag: str, value: bool) -> None:  # noqa: B027
        """Store the boolean option `flag` of a declared `channel`, until the channel is deleted.

        `flag` is a lower-case word, such as "dedupe". Do nothing if the permission is missing or
        the channel has an `address`.
        """

    def store(self) -> Store | None:
        """Return a `Store` on this broker, or None. It closes with the adapter. Does no I/O."""
        return None

    def close(self) -> None:  # noqa: B027
        """Close connections and stop threads promptly, even if the broker is down. Never raises."""
