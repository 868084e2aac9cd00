"""The encoder, senders and buffer of one destination, shared by a broker's producers for it."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import copy
from dataclasses import fields, replace
from typing import Any

from mqkit._engine.bound_destination import BoundDestination
from mqkit._engine.produce.buffer import Buffer
from mqkit._engine.produce.depth_limiter import DepthLimiter
from mqkit._engine.produce.logging_guard import is_in_broker_io
from mqkit._engine.produce.send_request import SendRequest
from mqkit._engine.produce.sender import Sender
from mqkit._engine.records import get_record_size
from mqkit._engine.runtime import signals
from mqkit._engine.runtime.waiters import ThreadWaiter, run_blocking
from mqkit._wire.envelope_template import EnvelopeTemplate
from mqkit.adapter import NOTE_ROOM
from mqkit.clock import Duration, to_seconds
from mqkit.destinations import Destination
from mqkit.errors import ConfigError, Error, MessageTooLarge
from mqkit.options import SendOptions
from mqkit.outgoing import Encoded, Encoder

_MAX_VARIANTS = 8


class SharedProducer:
    """Encodes messages and checks them against the broker's limits."""

    def __init__(self, bound: BoundDestination) -> None:
        destination = bound.destination
        self.bound = bound
        self.get_time = bound.handle.adapter.clock.time
        self.encoder = Encoder(destination)
        self._max_size = bound.limits.max_bytes - NOTE_ROOM
        self.max_unchecked_size = self._max_size - 2 * NOTE_ROOM
        """A body up to this size fits, with any key and metadata header."""
        depth = DepthLimiter(bound, destination.max_depth) if destination.max_depth else None
        self.senders = [Sender(bound, channel, depth) for channel in bound.channels]
        """One for each priority."""
        self.buffer = Buffer(bound, self.senders)
        self._variants: deque[SharedProducer] = deque(maxlen=_MAX_VARIANTS)
        self._isolated: list[SharedProducer] = []

    def find_variant(self, bound: BoundDestination) -> SharedProducer | None:
        """Return a producer for `bound` that uses these senders, if only its encoding differs.

        Codecs and payload types compare by identity, and a caller may build one for each send.
        """
        for variant in (self, *self._variants):
            if variant.bound.destination == bound.destination:
                return variant
        if _get_transport_options(bound.destination) != _get_transport_options(
            self.bound.destination
        ):
            return None
        variant = copy(self)
        variant.bound, variant.encoder = bound, Encoder(bound.destination)
        self._variants.append(variant)
        return variant

    def adapt_to_logging_handler(self) -> SharedProducer:
        """Return the producer for a call that comes from a logging handler."""
        for sender in self.senders:  # Client libraries then log only on identifiable threads.
            sender.allows_direct_send = False
        if self.senders[0].is_closed or not is_in_broker_io():
            return self
        # The handler was not filtered yet, and has interrupted the I/O that its send would wait
        # for. This happens once for each handler.
        isolated = SharedProducer(replace(self.bound, handle=self.bound.handle.create_copy()))
        self._isolated.append(isolated)
        return isolated

    def get_timeout(self, timeout: Duration | None) -> float:
        """Return `timeout` in seconds, or the URL's timeout if it is None."""
        if timeout is None:
            return self.bound.handle.timeout
        return to_seconds(timeout, "timeout", positive=True)

    def encode_message(
        self, payload: Any, options: SendOptions, now: float | None = None
    ) -> Encoded:
        """Encode and check a message, with the observers' headers. `now` is a Unix time."""
        bound = self.bound
        if bound.observers and (
            observer_headers := bound.observers.sending(bound.destination.name)
        ):
            own_headers = options.get("headers") or {}
            options = {
                **options,
                "headers": {**observer_headers, **own_headers}
                if isinstance(own_headers, Mapping)
                else own_headers,
            }
        encoded = self.encoder.encode_message(payload, options, now or self.get_time())
        record = encoded.record
        if record.headers or record.delay or len(record.body) > self.max_unchecked_size:
            self.check_message(encoded)
        return encoded

    def get_template(self, cls: type) -> EnvelopeTemplate | None:
        """Return the template for payloads of `cls` without options, if one can be used."""
        bound = self.bound
        if bound.destination.ordered or (bound.observers and bound.observers.may_add_headers):
            return None
        try:
            return self.encoder.get_template(cls)
        except Error:
            return None

    def check_message(self, encoded: Encoded) -> Encoded:
        """Return `encoded`, or raise if the broker cannot honour its priority, size or delay."""
        if not 0 <= encoded.priority < len(self.senders):
            raise ConfigError(f"{self.bound.destination} has no priority {encoded.priority}")
        self.check_size(get_record_size(encoded.record))
        if encoded.record.delay:
            self._check_delay(encoded.record.delay)
        return encoded

    def _check_delay(self, delay: float) -> None:
        """Only mqkit's consumers hold back a message that the broker delivers early."""
        bound, destination = self.bound, self.bound.destination
        if delay > bound.limits.max_send_delay and (
            destination.address or not destination.envelope
        ):
            option = "address=" if destination.address else "envelope=False"
            raise ConfigError(
                f"a delay of {delay:g} s cannot be honoured: {destination} has {option}, so other "
                f"services may read it, and {bound.handle.url} hides a message from them for at "
                f"most {bound.limits.max_send_delay:g} s; send the delayed message to a queue "
                "that only mqkit reads, and forward it from that queue's handler"
            )

    def check_size(self, size: int) -> None:
        bound, destination = self.bound, self.bound.destination
        if size > self._max_size and not (bound.blobs and destination.envelope):
            raise MessageTooLarge(
                f"this message is {size:,} bytes encoded, over the limit of {self._max_size:,} for "
                f"{destination} on {bound.handle.url}; pass blobs= to connect() to keep large "
                "payloads in a blob store" + ("" if destination.envelope else ", with an envelope")
            )

    def submit_request(
        self, encoded: Encoded, timeout: float, on_done: Callable[[SendRequest], object]
    ) -> None:
        record = encoded.record
        self.senders[encoded.priority].submit_request(
            SendRequest([record], len(record.body), timeout, on_done)
        )

    def close(self) -> None:
        """Wait for all unconfirmed sends, and raise an unobserved `send_nowait` failure."""
        for sender in self.senders:
            sender.close()
        with ExitStack() as stack:
            stack.callback(signals.cancel_flush_on_sigterm, self.buffer)
            for isolated in self._isolated:
                stack.callback(isolated.bound.handle.close)
                stack.callback(isolated.close)
            run_blocking(self.buffer.drain_sends(None, ThreadWaiter()))


def _get_transport_options(destination: Destination) -> list[object]:
    """Return all that defines `destination` except how its payloads are encoded."""
    names = (f.name for f in fields(destination) if f.name not in ("payload_type", "codec"))
    return [type(destination), *(getattr(destination, name) for name in names)]
