"""The target side of a move: writes each record as ready, delayed or dead, as at the source."""

from functools import partial
from itertools import groupby

from msgspec.structs import replace

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.produce.transport import Transport
from mqkit._engine.records import put_records
from mqkit.adapter import Failures, Inlet, Place, Record
from mqkit.admin.loop_detector import LoopDetector
from mqkit.destinations import Topic


class MoveTarget:
    """Writes to one inlet of the target."""

    def __init__(
        self, bound: BoundDestination, inlet: Inlet, loop_detector: LoopDetector | None
    ) -> None:
        self.adapter = bound.handle.adapter
        self._loop_detector = loop_detector
        self._timeout = 6 * bound.handle.timeout  # A batch may take many requests.
        self._ordered = inlet.channel.ordered
        self._dead: Transport = _PlaceTransport(bound, inlet, Place.DEAD)
        self._delayed: Transport = _PlaceTransport(bound, inlet, Place.RETRY)
        # A send to a topic would reach the other groups too.
        fanout = isinstance(bound.destination, Topic)
        self._ready = self._delayed if fanout else Transport(bound, inlet.channel, None)

    def write_messages(self, records: list[Record]) -> Failures:
        self._check_loop(records)
        if self._ordered:
            return self._ready.send(_remove_delays(records), self._timeout)
        failures: Failures = {}
        all_indexes = sorted(range(len(records)), key=lambda i: records[i].delay > 0)
        for is_delayed, group in groupby(all_indexes, lambda i: records[i].delay > 0):
            indexes = list(group)
            transport = self._delayed if is_delayed else self._ready
            failed = transport.send([records[i] for i in indexes], self._timeout)
            failures.update((indexes[i], error) for i, error in failed.items())
        return failures

    def write_dead_letters(self, records: list[Record]) -> Failures:
        self._check_loop(records)
        return self._dead.send(_remove_delays(records), self._timeout)

    def _check_loop(self, records: list[Record]) -> None:
        if self._loop_detector:
            self._loop_detector.check_batch(records)


class _PlaceTransport(Transport):
    """Chunks, orders and offloads records as a send does, but writes to a `Place` of an inlet."""

    def __init__(self, bound: BoundDestination, inlet: Inlet, place: Place) -> None:
        super().__init__(bound, inlet.channel, None)
        self._put_records = partial(put_records, bound.handle.adapter, inlet, place)

    def _send_chunk(self, records: list[Record], timeout: float) -> Failures:
        return self._put_records(records)


def _remove_delays(records: list[Record]) -> list[Record]:
    return [replace(record, delay=0) if record.delay else record for record in records]
