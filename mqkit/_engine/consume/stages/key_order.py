"""Lets one message of each ordering key proceed at a time."""

from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.stages.base import Stage


class KeyOrderStage(Stage):
    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        # A retry in place already holds its key, so it must not queue behind itself.
        keyed = [(None if each.holds_key else each.event.partitionkey, each) for each in messages]
        heads = self._in_flight.key_queues.add_items(keyed)
        for head in heads:
            head.holds_key = head.event.partitionkey is not None
        self._next_stage(heads)

    def advance_key(self, head: InFlightMessage) -> None:
        """Forward the message that follows `head`, which has left the pipeline."""
        key = head.event.partitionkey
        if key is not None and (successor := self._in_flight.key_queues.advance_head(key)):
            successor.holds_key = True
            self._next_stage([successor])
