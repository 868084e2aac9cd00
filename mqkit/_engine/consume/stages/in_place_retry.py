"""Holds a delivery under its lease until it is due, then sends it through the stages again."""

from functools import partial

from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit._engine.runtime.threads import Timers


class InPlaceRetryStage(Stage):
    """The settler feeds it, and its next stage is the first of the list."""

    def __init__(self, links: StageLinks, timers: Timers) -> None:
        super().__init__(links)
        self._timers = timers

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        for message in self._mark_waiting(messages):
            self._timers.call_at(message.metadata.due or 0, partial(self._resume_message, message))

    def _resume_message(self, message: InFlightMessage) -> None:
        if self._in_flight.take_waiting([message]):
            self._next_stage([message])
