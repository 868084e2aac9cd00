"""Decodes the payloads that the decoder postponed: those in blobs, and those of suspects."""

from mqkit._engine.blob_store import lacks_data, load_data
from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.consume.causes import Blocked, Undecodable
from mqkit._engine.consume.in_flight import InFlightMessage
from mqkit._engine.consume.payload_decoder import PayloadDecoder
from mqkit._engine.consume.stages.base import Stage, StageLinks
from mqkit._engine.runtime.backoff import Backoff
from mqkit._engine.runtime.threads import Batcher, StartThread
from mqkit.errors import Error, PayloadError


class PayloadLoadStage(Stage):
    """Loads blobs one at a time on its own thread, and only as fast as handlers start them."""

    def __init__(
        self,
        links: StageLinks,
        bound: BoundDestination,
        decoder: PayloadDecoder,
        max_bytes: int,
        start_thread: StartThread,
    ) -> None:
        """`max_bytes` limits the total size of the blobs that are loaded and not started."""
        super().__init__(links)
        self._blobs = bound.blobs
        self._clock = bound.handle.adapter.clock
        self._decoder = decoder
        self._max_bytes = max_bytes
        self._loaded_sizes: dict[InFlightMessage, int] = {}
        self._backoff = Backoff(f"load a blob of {bound.destination}", bound.redact)
        self._batcher = Batcher("blobs", self._load_blobs, start_thread)

    def accept_messages(self, messages: list[InFlightMessage]) -> None:
        if postponed := [message for message in messages if message.needs_payload]:
            messages = [message for message in messages if not message.needs_payload]
            for message in postponed:
                if message.is_suspect:  # `max_bytes` may be used up by messages that wait for it.
                    self._load_payload(message)
                else:
                    self._batcher.add_item(message)
        if messages:
            self._next_stage(messages)

    @property
    def is_idle(self) -> bool:
        return self._batcher.is_idle

    def close(self) -> None:
        self._batcher.close()

    def _load_blobs(self, messages: list[InFlightMessage]) -> None:
        for message in messages:
            self._in_flight.wait_until(lambda: self._count_unstarted_bytes() < self._max_bytes)
            self._loaded_sizes[message] = self._load_payload(message)
        # Otherwise the last payload would stay in memory until the next blob arrives.
        self._in_flight.wait_until(lambda: not self._count_unstarted_bytes(), 0.05)

    def _count_unstarted_bytes(self) -> int:
        self._loaded_sizes = {
            message: size
            for message, size in self._loaded_sizes.items()
            if not (message.outcome or self._in_flight.is_running(message))
        }
        return sum(self._loaded_sizes.values())

    def _load_payload(self, message: InFlightMessage) -> int:
        """Forward or settle `message`. Returns the size of its blob in bytes."""
        if not self._in_flight.take_waiting([message]):
            return 0
        event, size = message.event, 0
        is_in_blob = lacks_data(event)
        try:
            if is_in_blob:
                load_data(event, self._blobs)
                self._backoff.record_success()
        except PayloadError as error:
            message.cause = Undecodable(error)
        except Error as error:
            message.cause = Blocked(self._clock.time() + self._backoff.record_failure(error))
        else:
            self._decoder.decode_payloads([message])
        if is_in_blob:
            size, event.data_base64 = len(event.data_base64 or b""), None
        if message.cause:
            self._settle([message], message.cause)
        else:
            self._forward_owned([message])
        return size
