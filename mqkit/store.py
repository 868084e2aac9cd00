"""The interface of the stores that hold dedupe records and results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import IntEnum


class Claim(IntEnum):
    """The result of claiming a key: acquired, held by another owner, or already completed."""

    ACQUIRED = 0
    BUSY = 1
    DONE = 2


class Store(ABC):
    """A key-value store with expiry and batch operations.

    `scope` separates destinations and groups. Keys are distinct within a call and may be any
    text, including NUL. `ttl` and `window` are seconds from now on the store's clock, and expired
    entries must not accumulate. Every method may block, must be thread-safe and idempotent, and
    raises only `mqkit.Error`s. The core retries failed calls.
    """

    @abstractmethod
    def claim(self, scope: str, keys: Sequence[str], owner: str, ttl: float) -> Sequence[Claim]:
        """Atomically acquire, for `ttl`, each of `keys` that is free, expired or held by `owner`.

        Returns one `Claim` for each key, in order. An owner extends a claim by claiming again.
        """

    @abstractmethod
    def complete(self, scope: str, keys: Sequence[str], window: float) -> None:
        """Record `keys` as done for `window`, even if another owner holds them."""

    @abstractmethod
    def release(self, scope: str, keys: Sequence[str], owner: str) -> None:
        """Release those of `keys` that `owner` still holds."""

    @abstractmethod
    def put_results(self, scope: str, results: Mapping[str, bytes], ttl: float) -> None:
        """Store `results`, keyed by message id, for `ttl`. They replace any earlier values."""

    @abstractmethod
    def get_result(self, scope: str, id: str) -> bytes | None:
        """Return the result stored for the message `id`, or None."""

    def close(self) -> None:  # noqa: B027
        """Close the connections. Never raises."""
