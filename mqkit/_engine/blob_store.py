"""Data too large for the broker, kept in a directory or bucket. Format version 1.

A blob is an event's data, unchanged. The event's `dataref` is `CHANNEL/RANDOM`, relative to the
store, so it holds no secret and cannot point anywhere else.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl

import msgspec
from msgspec import UNSET
from msgspec.structs import replace
lazy import fsspec

from mqkit._wire.envelope import DECODE_ERRORS, Event, encode_event
from mqkit._wire.metadata import decode_metadata
from mqkit._wire.names import compute_sha256
from mqkit.adapter import URL, Channel, Record
from mqkit.errors import ConfigError, MessageTooLarge, PayloadError, Unavailable

SHARED_MARKER = "shared"
"""A file in a channel's directory: messages that were moved elsewhere refer to its blobs."""

_REFERENCE = re.compile(r"[A-Za-z0-9_-]{1,200}/[0-9a-f]{32}")


class BlobStore:
    """Each method raises `Unavailable` or `ConfigError` if the file system fails."""

    def __init__(self, url: str) -> None:
        self.redact = URL.parse("blobs://", dict(parse_qsl(url.partition("?")[2]))).redact
        try:
            protocol = fsspec.utils.get_protocol(url)
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            raise ConfigError(
                f'blobs= needs fsspec and its driver: {error}; install "python-mqkit[blobs]"'
            ) from None
        except ValueError as error:
            raise ConfigError(f"blobs= is not a directory or an fsspec URL: {error}") from None
        self._open_url = fsspec.url_to_fs  # It caches file systems, by process.
        self._is_local = protocol in ("file", "local") and "::" not in url
        # Resolved now, so that a later chdir does not change a relative path.
        self._url: str = self._open_url(url)[1] if self._is_local else url
        self._marked_directories: set[str] = set()

    def offload_data(self, channel: Channel, record: Record, max_size: int) -> None:
        """Store the data of an envelope, and change `record` to refer to it.

        Raises `MessageTooLarge`, and stores nothing, if the new body exceeds `max_size` bytes.
        """
        try:
            event = msgspec.json.decode(record.body, type=Event)
        except DECODE_ERRORS:
            raise MessageTooLarge(
                "the message exceeds the size limit, and has no envelope"
            ) from None
        data = (event.data_base64 or b"") if event.data is UNSET else bytes(event.data)
        reference = f"{channel.name}/{os.urandom(16).hex()}"
        body = encode_event(
            replace(
                event,
                data=UNSET,
                data_base64=None,
                dataref=reference,
                mqkitdatasize=len(data),
                mqkitdatasha256=compute_sha256(data),
            )
        )
        if len(body) > max_size:
            raise MessageTooLarge(f"the headers alone exceed the limit of {max_size:,} bytes")
        # The metadata header is bound to the body that it was written for.
        metadata = record.note and decode_metadata(record.note, record.body).encode_header(body)
        self._write_file(reference, data)
        record.body, record.note = body, metadata

    def read_blob(self, reference: str) -> bytes:
        """Raises `PayloadError` if `reference` is invalid or the blob does not exist."""
        if not _REFERENCE.fullmatch(reference):
            raise PayloadError(f"its dataref {reference!r:.100} is not inside the blob store")
        with self._open_file_system("read from") as (files, root), suppress(FileNotFoundError):
            data: bytes = files.cat_file(f"{root}/{reference}")
            return data
        raise PayloadError(f"its blob {reference} is missing; it may have expired")

    def list_blobs(self, channel: Channel, modified_before: float | None = None) -> list[str]:
        """Return the references of a channel's blobs. `modified_before` is a Unix time."""
        references = []
        with self._open_file_system("list") as (files, root):
            files.invalidate_cache()
            for path in files.find(f"{root}/{channel.name}", maxdepth=1):
                reference = f"{channel.name}/{path.rpartition('/')[2]}"
                with suppress(FileNotFoundError):  # Deleted since the listing.
                    if _REFERENCE.fullmatch(reference) and (
                        modified_before is None
                        or files.modified(path).timestamp() <= modified_before
                    ):
                        references.append(reference)
        return references

    def delete_blobs(self, references: Sequence[str]) -> None:
        """Ignores blobs that do not exist."""
        with self._open_file_system("delete from") as (files, root):
            for reference in references:
                with suppress(FileNotFoundError):
                    files.rm_file(f"{root}/{reference}")

    def mark_shared(self, reference: str) -> None:
        """Record that a message outside the blob's own channel refers to it."""
        directory = reference.partition("/")[0]
        if directory not in self._marked_directories:
            self._write_file(f"{directory}/{SHARED_MARKER}", b"")
            self._marked_directories.add(directory)

    def is_shared(self, channel: Channel) -> bool:
        with self._open_file_system("read from") as (files, root):
            return bool(files.exists(f"{root}/{channel.name}/{SHARED_MARKER}"))

    def _write_file(self, relative_path: str, data: bytes) -> None:
        with self._open_file_system("write to") as (files, root):
            path = f"{root}/{relative_path}"
            try:
                if self._is_local:
                    files.makedirs(os.path.dirname(path), exist_ok=True)
                with files.open(path, "wb") as file:
                    file.write(data)
                    if self._is_local:  # The blob must be durable before the send is confirmed.
                        file.flush()
                        os.fsync(file.fileno())
            except BaseException:
                with suppress(Exception):
                    files.rm_file(path)
                raise

    @contextmanager
    def _open_file_system(self, action: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system and the root path, and translate the driver's exceptions."""
        try:
            files, root = self._open_url(self._url)
            yield files, root.rstrip("/")
        except Exception as error:  # Each fsspec driver has exceptions of its own.
            permanent = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
            text = self.redact(f"cannot {action} the blob store: {type(error).__name__}: {error}")
            raise (ConfigError if permanent else Unavailable)(text) from None


def load_data(event: Event, blobs: BlobStore | None) -> None:
    """Read the blob that `event` refers to into it, verifying the size and checksum if given."""
    if blobs is None:
        raise PayloadError("its data is in a blob store; pass the sender's blobs= to connect()")
    data = blobs.read_blob(event.dataref or "")
    if event.mqkitdatasize not in (None, len(data)):
        raise PayloadError(
            f"its blob {event.dataref} has size {len(data):,} bytes, "
            f"but {event.mqkitdatasize:,} were sent"
        )
    if event.mqkitdatasha256 is not None and event.mqkitdatasha256 != compute_sha256(data):
        raise PayloadError(f"its blob {event.dataref} does not match its SHA-256 checksum")
    event.data_base64 = data


def lacks_data(event: Event) -> bool:
    """Return whether the event's data is in a blob that has not been loaded."""
    return event.dataref is not None and event.data is UNSET and event.data_base64 is None


def find_blob_reference(body: bytes) -> str | None:
    """Return the `dataref` of an envelope, if it names a blob."""
    if b'"dataref"' in body:
        with suppress(*DECODE_ERRORS):
            reference = msgspec.json.decode(body, type=Event).dataref
            if reference and _REFERENCE.fullmatch(reference):
                return reference
    return None
