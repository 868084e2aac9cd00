"""What all stages have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from mqkit._engine.consume.causes import Status
from mqkit._engine.consume.in_flight import InFlightMessage, InFlightTable, Settle

type Accept = Callable[[list[InFlightMessage]], None]


class StageLinks(NamedTuple):
    """A stage's only connections to the rest of the pipeline."""

    in_flight: InFlightTable
    next_stage: Accept
    settle: Settle
    """Takes messages that the caller owns out of the pipeline."""


class Stage(ABC):
    """Passes each message to the next stage, now or later, or settles it."""

    def __init__(self, links: StageLinks) -> None:
        self._in_flight, self._next_stage, self._settle = links

    @abstractmethod
    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        """Take messages from the previous stage. After `AdmissionStage`, they are waiting."""

    @property
    def is_idle(self) -> bool:
        """Whether the stage has no work in progress."""
        return True

    def close(self) -> None:  # noqa: B027
        """End the stage's thread, if it has one."""

    def _mark_waiting(self, messages: list[InFlightMessage]) -> list[InFlightMessage]:
        """Mark owned messages as waiting, release the revoked ones, and return the rest."""
        if revoked := self._in_flight.mark_waiting(messages):
            self._settle(revoked, Status.NOT_STARTED)
            return list(filter(self._in_flight.is_waiting, messages))
        return messages

    def _forward_owned(self, messages: list[InFlightMessage]) -> None:
        if waiting := self._mark_waiting(messages):
            self._next_stage(waiting)
