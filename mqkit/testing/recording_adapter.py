"""Wraps the memory adapter to record sends and, for hostile delivery, to duplicate them."""

import random
import threading
from collections.abc import Sequence
from typing import Any

from mqkit.adapter import Adapter, Channel, Failures, Record


class RecordingAdapter:
    """With a `seed`, sends are withheld until `deliver_withheld`."""

    def __init__(self, adapter: Adapter, seed: int | None) -> None:
        self._adapter = adapter
        self._random = None if seed is None else random.Random(seed)
        self._lock = threading.Lock()  # Protects what follows.
        self._withheld: dict[Channel, list[Record]] = {}
        self.sent: list[tuple[Channel, Record]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def send(self, channel: Channel, records: Sequence[Record], timeout: float) -> Failures:
        with self._lock:
            # An empty send still checks that the channel would accept the records.
            failures = self._adapter.send(channel, [] if self._random else records, timeout)
            if self._random:
                self._withheld.setdefault(channel, []).extend(records)
            self.sent += [(channel, record) for record in records]
        return failures

    def deliver_withheld(self) -> bool:
        """Deliver some records twice and, unless ordered, shuffled. False if there were none."""
        with self._lock:
            withheld, self._withheld = self._withheld, {}
            for channel, records in withheld.items():
                assert self._random
                copies = [r for record in records for r in [record] * self._random.choice((1, 2))]
                if not channel.ordered:
                    self._random.shuffle(copies)
                self._adapter.send(channel, copies, self._adapter.timeout)
        return bool(withheld)
