"""Deletes the blobs that no message needs."""

import time
from contextlib import closing

from mqkit._engine.blob_store import SHARED_MARKER, BlobStore, find_blob_reference
from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.runtime.backoff import log
from mqkit.adapter import Channel, Inlet, Place
from mqkit.errors import ConfigError

_READ_SIZE = 100


def delete_all_blobs(bound: BoundDestination) -> None:
    """Delete the blobs of a deleted destination, unless messages elsewhere may refer to them."""
    if (blobs := bound.blobs) is None:
        return
    for channel in bound.channels:
        if references := blobs.list_blobs(channel):
            if reason := _find_external_use(bound, blobs, channel):
                _log_kept_blobs(bound, len(references), reason)
            else:
                blobs.delete_blobs(references)


def prune_blobs(bound: BoundDestination, min_age: float, *, dry_run: bool, force: bool) -> int:
    """See `Broker.prune_blobs`. `min_age` is in seconds."""
    if (blobs := bound.blobs) is None:
        raise ConfigError("there is no blob store to prune; pass blobs= to connect()")
    deleted_count = 0
    for channel in bound.channels:
        # Listed before the broker is read, so that a blob sent meanwhile is no candidate.
        candidates = set(blobs.list_blobs(channel, time.time() - min_age))
        if not candidates:
            continue
        inlets = bound.discover_inlets(channel)
        reason = None if force else _find_possible_use(bound, blobs, channel, inlets)
        if not reason:
            all_read = [_exclude_dead_letters(bound, inlet, candidates) for inlet in inlets]
            if not force and not all(all_read):
                reason = "its dead letters could not all be read"
            elif not force:  # Again, for a dead letter that was redriven meanwhile.
                reason = _find_possible_use(bound, blobs, channel, inlets)
        if reason:
            _log_kept_blobs(bound, len(candidates), reason)
            continue
        if not dry_run:
            blobs.delete_blobs(sorted(candidates))
        deleted_count += len(candidates)
    return deleted_count


def _find_external_use(bound: BoundDestination, blobs: BlobStore, channel: Channel) -> str | None:
    """Return why messages in resources that mqkit does not own may need the blobs, if they may."""
    if channel.address or any(
        inlet.address or inlet.dead_letter for inlet in bound.list_defined_inlets(channel)
    ):
        return "it uses existing resources (address= or dead_letter=), which may hold messages"
    return _find_moved_use(blobs, channel)


def _find_moved_use(blobs: BlobStore, channel: Channel) -> str | None:
    if not blobs.is_shared(channel):
        return None
    return (
        "messages that were moved to another destination refer to them; once those are finished, "
        f"delete the file {channel.name}/{SHARED_MARKER} from the blob store"
    )


def _find_possible_use(
    bound: BoundDestination, blobs: BlobStore, channel: Channel, inlets: list[Inlet]
) -> str | None:
    """Return why a message other than a dead letter may need a blob, or None if none can.

    No broker shows the bodies of all waiting messages, so only an empty backlog proves that.
    """
    adapter, url = bound.handle.adapter, bound.handle.url
    if channel.fanout and (channel.address or adapter.groups(channel) is None):
        return f"{url} cannot list the topic's groups"
    for inlet in inlets:
        stats = adapter.stats(inlet)
        counts = (stats.ready, stats.in_flight, stats.delayed)
        if any(counts):
            owner = f'group "{inlet.group}"' if inlet.group else "it"
            return f"{owner} has waiting, delayed or in-flight messages"
        if None in counts:
            return f"{url} cannot count all waiting, delayed and in-flight messages"
    return _find_moved_use(blobs, channel)


def _exclude_dead_letters(bound: BoundDestination, inlet: Inlet, candidates: set[str]) -> bool:
    """Remove the dead letters' blobs from `candidates`. Return whether all were provably read."""
    adapter = bound.handle.adapter
    if Place.DEAD not in adapter.inspect(inlet).places:
        return False
    read_count = 0
    with closing(adapter.browse(inlet, Place.DEAD)) as browser:
        while deliveries := browser.read(_READ_SIZE):
            read_count += len(deliveries)
            candidates.difference_update(find_blob_reference(d.body) for d in deliveries)
    return adapter.stats(inlet).dead == read_count


def _log_kept_blobs(bound: BoundDestination, count: int, reason: str) -> None:
    log.warning("kept %d blobs of %s that may be in use: %s", count, bound.destination, reason)
