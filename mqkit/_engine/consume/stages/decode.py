"""The first stage: decodes each delivery, and marks those that must not run."""

from collections.abc import Callable
from time import monotonic

from mqkit._engine.blob_store import lacks_data
from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import NotDue, Status, Undecodable
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.payload_decoder import PayloadDecoder
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit._wire.envelope import create_fallback_event, parse_time, read_event
from mqkit._wire.metadata import EMPTY_METADATA, decode_metadata
from mqkit.adapter import Clock
from mqkit.errors import PayloadError


class DecodeStage(Stage):
    def __init__(
        self,
        links: StageLinks,
        bound: BoundDestination,
        payload_decoder: PayloadDecoder,
        is_suspect: Callable[[InFlightMessage], bool] | None,
    ) -> None:
        """A message for which `is_suspect` is true is not decoded yet: that may be the crash."""
        super().__init__(links)
        self._is_bare = not bound.destination.envelope
        self._clock = bound.handle.adapter.clock
        self._payload_decoder = payload_decoder
        self._is_suspect = is_suspect

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        is_bare, decodable = self._is_bare, []
        for message in messages:
            delivery, metadata, event = message.delivery, message.metadata, None
            try:
                if delivery.note and metadata is EMPTY_METADATA:
                    metadata = message.metadata = decode_metadata(delivery.note, delivery.body)
                if metadata is not EMPTY_METADATA:
                    message.attempt = metadata.attempt
                message.event = event = read_event(delivery, metadata, bare=is_bare)
                is_plain = metadata is EMPTY_METADATA and not (
                    event.expirytime or event.dataref or delivery.redeliveries
                )
                if is_plain or self._check_decodable_now(message):
                    decodable.append(message)
            except PayloadError as error:
                message.event = event or create_fallback_event(delivery)
                message.cause = Undecodable(error)
        self._payload_decoder.decode_payloads(decodable)
        self._next_stage(messages)

    def _check_decodable_now(self, message: InFlightMessage) -> bool:
        _check_times(message, self._clock)
        message.is_suspect = bool(self._is_suspect and self._is_suspect(message))
        message.needs_payload = message.is_suspect or lacks_data(message.event)
        return not (message.cause or message.needs_payload)


def _check_times(message: InFlightMessage, clock: Clock) -> None:
    """Set the `cause` of a message that has expired, or is not due."""
    event, metadata, now = message.event, message.metadata, clock.time()
    if event.expirytime:
        expiry = parse_time(event.expirytime).timestamp()
        if metadata.redriven:  # The TTL restarts. Without a send time it becomes unlimited.
            expiry += metadata.redriven - (parse_time(event.time).timestamp() if event.time else 0)
        if now >= expiry:
            message.cause = Status.EXPIRED
            return
        message.start_by = message.expires_at = monotonic() + expiry - now
    if metadata.due and metadata.due > now:
        message.cause = NotDue(metadata.due)
