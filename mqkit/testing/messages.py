"""Messages for calling a handler directly."""

import time
from typing import Any, Literal, Unpack

from mqkit._engine.blob_store import BlobStore, lacks_data, load_data
from mqkit._option_checks import check_count
from mqkit._wire.envelope import read_event
from mqkit._wire.metadata import decode_metadata
from mqkit._wire.payload_reader import PayloadReader
from mqkit.adapter import Delivery, Record
from mqkit.destinations import Destination, Queue, as_destination
from mqkit.errors import Defer, Reject, RetryLater
from mqkit.message import Message, MessageState, Origin
from mqkit.options import SendOptions
from mqkit.outgoing import Encoder


class TestMessage[T = Any](Message[T]):
    """A message that records how it was settled."""

    __test__ = False
    cancelled: bool = False
    """Set it to test how a handler reacts to cancellation."""
    outcome: Literal["acked", "retried", "deferred", "dead_lettered"] | None = None
    reason: str | None = None
    retry_delay: float | None = None

    def __init__(self, payload: T, attempt: int, state: MessageState) -> None:
        super().__init__(payload, attempt, state, self._record_settlement)

    def _record_settlement(self, state: MessageState, error: Exception | None) -> None:
        if self.outcome:
            return
        if isinstance(error, Reject):
            self.outcome, self.reason = "dead_lettered", error.reason
        elif isinstance(error, RetryLater | Defer):
            self.outcome = "deferred" if isinstance(error, Defer) else "retried"
            self.retry_delay = error.delay if isinstance(error.delay, float) else None
        else:
            self.outcome = "acked"


def message[T](
    payload: T,
    *,
    attempt: int = 1,
    destination: Destination[T] | str | None = None,
    **options: Unpack[SendOptions],
) -> TestMessage[T]:
    """Return the message that a handler would get on run number `attempt` (default 1).

    `payload` is encoded and decoded for `destination` (default: a queue of the payload's class).
    `options` are those of `Producer.send`.
    """
    check_count(attempt, "attempt", optional=False)
    is_json = payload is None or isinstance(payload, dict | list | tuple)
    payload_type: Any = None if is_json else type(payload)
    target = as_destination(destination or Queue("test", payload_type, dedupe=True))
    record = Encoder(target).encode_message(payload, options, time.time()).record
    return decode_record(record, target, attempt)


def decode_record[T](
    record: Record, destination: Destination[T], attempt: int = 1, blobs: BlobStore | None = None
) -> TestMessage[T]:
    delivery = Delivery(
        record.body, None, record.key, record.content_type, record.note, record.headers
    )
    metadata = decode_metadata(record.note, record.body)
    event = read_event(delivery, metadata, bare=not destination.envelope)
    if lacks_data(event):
        load_data(event, blobs)
    reader = PayloadReader(destination.payload_type, destination.codec, destination.bare_version)
    state = MessageState(delivery, Origin(destination.name), event, metadata)
    return TestMessage(reader.read(event), attempt, state)
