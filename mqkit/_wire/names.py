"""Resource names and key partitioning, format version 1.

Changing either makes stored messages unreachable. A user's name never has two consecutive
punctuation marks, so the separators `__` (after the namespace) and `--` are unambiguous.
"""

import re
from collections.abc import Collection
from zlib import crc32
lazy from hashlib import sha256  # It loads OpenSSL, which most programs never need.

from mqkit.errors import ConfigError

_NAME_PATTERN = re.compile(r"[A-Za-z](?:[_-]?[A-Za-z0-9])*")
_PORTABLE_KEY_PATTERN = re.compile(r"[!-~]{1,128}")
_MAX_NAME_LENGTH = 64


def check_name(name: object, kind: str) -> None:
    """Raise `ConfigError` unless every broker accepts `name`. `kind` is "queue", "group" etc."""
    if not (
        isinstance(name, str) and len(name) <= _MAX_NAME_LENGTH and _NAME_PATTERN.fullmatch(name)
    ):
        raise ConfigError(
            f"{name!r:.100} is not a {kind} name that every broker accepts: use up to "
            f"{_MAX_NAME_LENGTH} letters and digits, a letter first, "
            "with single - or _ between them"
            + ("" if kind == "namespace" else "; give an existing resource's name as address=")
        )


def format_channel_name(namespace: str | None, name: str, priority: int = 0) -> str:
    """Return the channel name of the destination `name`. Priority 0, the default, has no suffix."""
    qualified_name = f"{namespace}__{name}" if namespace else name
    return f"{qualified_name}--{priority}" if priority else qualified_name


def join(*parts: str) -> str:
    """Join the non-empty `parts`: a channel's name, a group's, and suffixes such as "dead"."""
    return "--".join(filter(None, parts))


def fit(name: str, limit: int) -> str:
    """Shorten `name` to `limit` characters. A hash suffix keeps different names different."""
    if len(name) <= limit:
        return name
    return f"{name[: limit - 19]}---{compute_sha256(name.encode())[:16]}"


def portable_key(key: str) -> str:
    """Return `key` if it is 1 to 128 printable ASCII characters with no space, else its hash."""
    return key if _PORTABLE_KEY_PATTERN.fullmatch(key) else compute_sha256(_encode_key(key))


def partition_of(key: str | None, partitions: int) -> int:
    """Return the index of the partition of `key`, for brokers that have no partitioner."""
    return crc32(_encode_key(key or "")) % partitions


def share_of(member: str, members: Collection[str], partitions: int) -> range:
    """Return the partition indexes that `member`, one of `members`, should own.

    For brokers that do not assign partitions. `partitions` is their count.
    """
    return range(sorted(members).index(member), partitions, len(members))


def compute_sha256(data: bytes) -> str:
    """Return the SHA-256 of `data` as 64 hexadecimal digits."""
    return sha256(data).hexdigest()


def _encode_key(key: str) -> bytes:
    return key.encode(errors="surrogateescape")
