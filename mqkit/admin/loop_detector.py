"""Detects a target that is the source under another name, which a move would never empty."""

from collections.abc import Sequence
from contextlib import closing
from secrets import token_hex

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.records import put_records
from mqkit.adapter import Adapter, Inlet, Place, Record
from mqkit.errors import ConfigError

_MAX_REPEATS = 5


def check_distinct(
    source: BoundDestination, target: BoundDestination, pairs: Sequence[tuple[Inlet, Inlet]]
) -> bool:
    """Raise `ConfigError` if `target` is `source`. Return whether they provably differ.

    Aliases, proxies and cluster nodes defeat a comparison of URLs. So this writes a marker to the
    target's crash log, where workers ignore it, and searches for it at the source.
    """
    source_adapter, target_adapter = source.handle.adapter, target.handle.adapter
    if type(source_adapter) is not type(target_adapter):
        return True
    source_inlet, target_inlet = pairs[0]
    source_places = source_adapter.inspect(source_inlet).places
    if Place.TRIALS not in source_places & target_adapter.inspect(target_inlet).places:
        return False
    marker = f"mqkit move {token_hex(16)}".encode()
    try:
        failures = put_records(target_adapter, target_inlet, Place.TRIALS, [Record(marker)])
        if failures:
            raise failures[0]
        if not _remove_marker(source_adapter, source_inlet, marker):
            _remove_marker(target_adapter, target_inlet, marker)
            # An address can name one queue from two namespaces, each with its own crash log.
            return not any(i.address or i.channel.address for pair in pairs for i in pair)
    except ConfigError:  # The login may lack permission for the crash log.
        return False
    raise ConfigError(
        f"{source.handle.url} and {target.handle.url} are one broker, so {source.destination} is "
        "both the source and the target; give another broker or namespace to move it to"
    )


def _remove_marker(adapter: Adapter, inlet: Inlet, marker: bytes) -> bool:
    with closing(adapter.browse(inlet, Place.TRIALS)) as browser:
        while deliveries := browser.read(1000):
            if matches := [delivery for delivery in deliveries if delivery.body == marker]:
                browser.remove(matches)
                return True
    return False


class LoopDetector:
    """Stops a move that keeps receiving one message, where `check_distinct` was inconclusive."""

    def __init__(self) -> None:
        self._sample: tuple[bytes, str | None] | None = None
        self._batch_count = self._repeat_count = 0

    def check_batch(self, records: Sequence[Record]) -> None:
        self._batch_count += 1
        self._repeat_count += any((each.body, each.note) == self._sample for each in records)
        if self._repeat_count >= _MAX_REPEATS:
            raise ConfigError(
                "moved messages keep coming back, so one queue is both the source and the target; "
                "give another broker or address to move them to"
            )
        # The sample may have left the loop, so replace it at each power of two (Brent's method).
        if self._batch_count.bit_count() == 1:
            self._sample, self._repeat_count = (records[0].body, records[0].note), 0
