"""Keeps a message from starting while its previous run in this consumer continues."""

from time import monotonic

from mqkit._engine.consume.causes import Cause, Failed, HandlerTimeout, NotDue
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.orphans import HandlerCall, OrphanedCalls
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit.clock import Clock

_MIN_DELAY = 1.0
_MAX_DELAY = 64.0


class OverlapGuardStage(Stage):
    """Defers such a message through the broker, so that another process can run it."""

    def __init__(
        self, links: StageLinks, orphans: OrphanedCalls, clock: Clock, max_runtime: float
    ) -> None:
        super().__init__(links)
        self._calls_by_id = orphans.by_id
        self._clock = clock
        self._max_runtime = max_runtime

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        for message in messages if self._calls_by_id else ():
            call = self._calls_by_id.get(message.event.id)
            if call and call.is_running() and not message.cause:
                message.cause = self._get_cause(message, call)
        self._next_stage(messages)

    def _get_cause(self, message: InFlightMessage, call: HandlerCall) -> Cause:
        now = monotonic()
        waited = now - call.blocked_since.setdefault(message.attempt, now)
        # This keeps attempts finite. In a batch, another message may be the cause.
        if waited >= self._max_runtime and len(call.messages) == 1:
            return Failed(HandlerTimeout("the handler of an earlier attempt is still running"))
        return NotDue(self._clock.time() + min(max(waited / 2, _MIN_DELAY), _MAX_DELAY))
