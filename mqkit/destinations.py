"""The definitions of destinations: queues, and topics with their groups."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeForm

from mqkit._option_checks import check_choice, check_count
from mqkit._wire.names import check_name
from mqkit.clock import Duration, to_seconds
from mqkit.codec import Codec
from mqkit.errors import ConfigError

_DEFAULT_WINDOW_SECONDS = 86400.0
# With `TypeForm[T] | None = None`, mypy refuses unions and pyright infers Queue[None].
_UNTYPED: Any = None


@dataclass(frozen=True)
class Group:
    """A consumer group of a topic."""

    name: str
    _: KW_ONLY
    address: str | None = None
    """The native name of the group's existing queue or subscription."""
    dead_letter: str | None = None
    """The native name of the group's existing dead-letter queue."""
    start: Literal["earliest", "latest"] | None = None
    """The position at which a new group starts, on brokers that retain messages."""

    def __post_init__(self) -> None:
        check_name(self.name, "group")
        _check_native_name(self.address, "address")
        _check_native_name(self.dead_letter, "dead_letter")
        check_choice(self.start, "start", (None, "earliest", "latest"))


@dataclass(frozen=True)
class Destination[T = Any]:
    """The options of both queues and topics. Producers and consumers must agree on them."""

    kind: ClassVar[str]

    name: str
    payload_type: TypeForm[T] = _UNTYPED
    """The type that payloads are validated against and decoded to. Untyped by default."""
    _: KW_ONLY
    ordered: bool = False
    """Messages with the same `key` run one at a time, in send order."""
    partitions: int | None = None
    """How many workers can share an ordered destination, or any Kafka topic. 8 by default."""
    dedupe: bool | Duration = False
    """The seconds or `timedelta` for which a handled key is skipped. True means 24 hours."""
    results: bool | Duration = False
    """The seconds or `timedelta` for which a handler's result is stored. True means 24 hours."""
    max_depth: int | None = None
    """Sends raise `QueueFull` while this many messages are waiting. Unlimited by default."""
    priorities: int = 1
    """The number of priority levels. A send's `priority` counts from 0, and higher runs first."""
    codec: Codec | None = None
    """Encodes and decodes payloads, in place of the default JSON, text and bytes."""
    envelope: bool = True
    """False sends bare payloads, for services that do not read CloudEvents."""
    address: str | None = None
    """The native name of an existing queue or topic."""
    bare_version: int | None = None
    """The schema version of other services' messages that state none."""

    def __post_init__(self) -> None:
        check_name(self.name, self.kind)
        _check_native_name(self.address, "address")
        check_count(self.bare_version, "bare_version")
        check_choice(self.ordered, "ordered", (False, True))
        check_choice(self.envelope, "envelope", (False, True))
        check_count(self.partitions, "partitions", maximum=1024)
        check_count(self.max_depth, "max_depth")
        check_count(self.priorities, "priorities", maximum=10, optional=False)
        _to_window_seconds(self.dedupe, "dedupe")
        _to_window_seconds(self.results, "results")
        if self.codec is not None and not isinstance(self.codec, Codec):
            raise ConfigError(f"the codec of {self} needs content_type, encode and decode")
        if self.priorities > 1 and self.ordered:
            raise ConfigError(f"{self} cannot be ordered and have priorities, which reorder")
        if self.priorities > 1 and self.address:
            raise ConfigError(f"{self} needs a resource for each priority, so cannot use address=")

    if TYPE_CHECKING:
        # Makes T invariant. Otherwise `outbox.add` would infer `object` and accept any payload.
        def _accept_payload(self, payload: T) -> None: ...

    @property
    def dedupe_window(self) -> float | None:
        """`dedupe` in seconds, or None if it is off."""
        return _to_window_seconds(self.dedupe, "dedupe")

    @property
    def result_ttl(self) -> float | None:
        """`results` in seconds, or None if it is off."""
        return _to_window_seconds(self.results, "results")

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}"'


@dataclass(frozen=True, kw_only=True)
class Queue[T = Any](Destination[T]):
    """A destination that stores each message until one consumer has handled it."""

    kind = "queue"

    dead_letter: str | None = None
    """The native name of an existing dead-letter queue."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_native_name(self.dead_letter, "dead_letter")
        if self.priorities > 1 and self.dead_letter:
            raise ConfigError(f"{self} has priorities, so cannot use an existing dead_letter=")


@dataclass(frozen=True, kw_only=True)
class Topic[T = Any](Destination[T]):
    """A destination where each group gets every message sent after the group was declared."""

    kind = "topic"

    groups: Sequence[str | Group] = ()
    """Declared before the first send. A consumer also declares its own group when it starts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.groups, str):
            raise ConfigError(f'the groups of {self} must be a list: groups=["{self.groups}"]')
        if not isinstance(self.groups, Iterable):
            raise ConfigError(f"the groups of {self} must be a list, not {self.groups!r}")
        object.__setattr__(self, "groups", tuple(self.groups))
        listed = self.listed_groups
        if len({group.name for group in listed}) < len(listed):
            raise ConfigError(f"{self} lists a group twice")

    @property
    def listed_groups(self) -> list[Group]:
        """`groups`, with each name converted to a `Group`."""
        return [as_group(group) for group in self.groups]


def as_destination[T](value: Destination[T] | str) -> Destination[T]:
    """Return `value`, or an untyped queue if it is a name."""
    return value if isinstance(value, Destination) else Queue(value)


def as_group(value: Group | str) -> Group:
    """Return `value`, or a group with default options if it is a name."""
    return value if isinstance(value, Group) else Group(value)


def _check_native_name(value: object, option: str) -> None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ConfigError(f"{option} must be the native name of a resource or None, not {value!r}")


def _to_window_seconds(value: bool | Duration, option: str) -> float | None:
    if isinstance(value, bool):
        return _DEFAULT_WINDOW_SECONDS if value else None
    return to_seconds(value, option, positive=True)
