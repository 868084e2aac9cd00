"""Stops a consumer without `dedupe` once a producer of its destination starts to rely on it."""

from collections.abc import Callable
from time import monotonic

from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit.errors import DefinitionMismatch, Unavailable

_CHECK_INTERVAL = 10.0


class DedupeGuardStage(Stage):
    def __init__(
        self,
        links: StageLinks,
        check_dedupe: Callable[[], None],
        on_mismatch: Callable[[DefinitionMismatch], None],
    ) -> None:
        """`check_dedupe` asks the broker, and raises the error that `on_mismatch` then gets."""
        super().__init__(links)
        self._check_dedupe = check_dedupe
        self._on_mismatch = on_mismatch
        self._next_check = 0.0

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        if monotonic() >= self._next_check and [m for m in messages if m.event.idempotencykey]:
            try:
                self._check_dedupe()
                self._next_check = monotonic() + _CHECK_INTERVAL
            except DefinitionMismatch as error:
                self._on_mismatch(error)  # The stop makes the next stages release the messages.
            except Unavailable:
                self._next_check = monotonic() + 1
        self._next_stage(messages)
