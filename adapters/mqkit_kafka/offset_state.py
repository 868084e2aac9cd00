"""A group's state in a partition, stored as a committed offset and its metadata.

Kafka commits a single offset. The metadata describes the records after it: which are acked, and how
often each of the others may have been delivered. Format version 1 is `mqkit/1` followed by
`length:state` for each range of offsets, as in `mqkit/1 1:2 40:-1 16:1`.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from itertools import groupby, pairwise
from operator import itemgetter

DONE = -1
"""The state of an offset that was acked or has no record. Other states are delivery counts."""

_FORMAT = "mqkit/1"
_METADATA = re.compile(rf"{_FORMAT}( [1-9][0-9]{{0,17}}:(-1|[0-9]{{1,9}}))*")
_MAX_METADATA_LENGTH = 4096  # The default of the broker's offset.metadata.max.bytes.
_MAX_RANGES = 250
_MAX_LONG_RANGES = 140  # This many fit even if every number has the most digits allowed.
_MAX_COUNT = 10**9 - 1
_MAX_TOTAL_LENGTH = 10**18 - 1


class OffsetState:
    """A state for every offset: `DONE` before `offset`, and 0 from `end_offset` on."""

    def __init__(self, steps: Mapping[int, int]) -> None:
        """`steps` maps ascending offsets to the state that starts there. The last state is 0."""
        merged = _merge_steps((offset, min(state, _MAX_COUNT)) for offset, state in steps.items())
        if merged[0][1] == DONE:
            del merged[0]
        self._steps = _limit_steps(merged, _MAX_RANGES)
        if len(merged) > _MAX_LONG_RANGES and len(self.metadata) > _MAX_METADATA_LENGTH:
            self._steps = _limit_steps(merged, _MAX_LONG_RANGES)
        self._offsets = [offset for offset, _ in self._steps]
        self.offset = self._offsets[0]
        self.end_offset = self._offsets[-1]

    @classmethod
    def from_commit(cls, offset: int, metadata: str | None) -> OffsetState:
        """Parse a commit. Malformed or foreign `metadata` is ignored; a negative `offset` is 0."""
        start = offset = max(offset, 0)
        steps = {}
        if metadata and _METADATA.fullmatch(metadata):
            for range_text in metadata.split()[1:]:
                length, state = map(int, range_text.split(":"))
                steps[offset] = state
                offset += length
        return cls({**steps, offset: 0} if offset - start <= _MAX_TOTAL_LENGTH else {start: 0})

    @property
    def metadata(self) -> str:
        """The metadata to commit with `offset`."""
        steps = pairwise(self._steps)
        ranges = (f"{stop - start}:{state}" for (start, state), (stop, _) in steps)
        return " ".join((_FORMAT, *ranges))

    def get_state(self, offset: int) -> int:
        """Return the delivery count of `offset`, or `DONE`."""
        index = bisect_right(self._offsets, offset)
        return self._steps[index - 1][1] if index else DONE

    def get_steps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Return the (offset, state) steps that cover `range(start, stop)`."""
        inner = self._steps[bisect_right(self._offsets, start) : bisect_left(self._offsets, stop)]
        return [(start, self.get_state(start)), *inner]

    def count_remaining(self, start: int, stop: int) -> int:
        """Return how many offsets in `range(start, stop)` are not `DONE`."""
        steps = pairwise([*self.get_steps(start, stop), (stop, DONE)])
        return sum(end - begin for (begin, state), (end, _) in steps if state != DONE)


def _merge_steps(steps: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Drop each step that has the same state as the previous one."""
    return [next(equal_steps) for _, equal_steps in groupby(steps, itemgetter(1))]


def _limit_steps(steps: list[tuple[int, int]], limit: int) -> list[tuple[int, int]]:
    """Reduce `steps` to at most `limit`, by giving the last ranges their highest state.

    Acked records in those ranges may then be redelivered, but none is skipped.
    """
    if len(steps) <= limit:
        return steps
    tail = steps[limit - 2 : -1]
    combined = (tail[0][0], max(state for _, state in tail))
    return _merge_steps([*steps[: limit - 2], combined, steps[-1]])
