"""Settles the messages that the decoder rejected, and marks the others as waiting."""

from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.stages.base import Stage


class AdmissionStage(Stage):
    """Follows `KeyOrderStage`, so that a rejected message is also settled in its key's order."""

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        admitted = [message for message in messages if message.cause is None]
        for message in messages if len(admitted) < len(messages) else ():
            if message.cause:
                self._settle([message], message.cause)
        self._forward_owned(admitted)
