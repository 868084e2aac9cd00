"""A pika connection that keeps each message's encoded properties, and discards no message.

pika discards the encoded form, and rejects a message whose headers nest too deeply. It has no
option or public hook for either, so this module overrides private methods.
"""

from typing import Any

import pika
from pika.data import decode_table
from pika.exceptions import InvalidFrameError
from pika.frame import Body, Header

from mqkit.adapter import NOTE_HEADER
from mqkit_rabbitmq.fields import encode_text, read_fields, replace_fields
from mqkit_rabbitmq.wire import LOST_HEADER

_PROPERTIES_OFFSET = 19
"""The bytes of a content header frame that precede the properties."""


class PikaConnection(pika.SelectConnection):
    """Sets `encoded` on the properties of each received message."""

    # Both are stream offsets, like `bytes_received`.
    _buffer_start = _frame_start = 0

    def _on_data_available(self, data_in: bytes) -> None:
        self._buffer_start = self._frame_start = self.bytes_received
        super()._on_data_available(data_in)

    def _process_frame(self, frame_value: Any) -> None:
        start, self._frame_start = self._frame_start, self.bytes_received
        frame_type = type(frame_value)
        if frame_type is Header:
            start += _PROPERTIES_OFFSET - self._buffer_start
            end = self._frame_start - self._buffer_start - 1  # The frame ends in a marker byte.
            frame_value.properties.encoded = bytes(self._frame_buffer[start:end])
            if frame_value.decode_error:
                _drop_undecodable_headers(frame_value)
        elif frame_type is not Body:
            super()._process_frame(frame_value)
            return
        # Content frames have no connection callbacks. Skipping that lookup offsets the work above.
        self.frames_received += 1
        self._deliver_frame_to_channel(frame_value)


def _drop_undecodable_headers(frame: Any) -> None:
    properties = frame.properties
    fields = read_fields(properties.encoded)
    lost = [name for name, value in fields.items() if not _is_decodable(value)]
    for name in lost:
        del fields[name]
    names = b", ".join(lost).decode(errors="replace")
    fields[LOST_HEADER.encode()] = encode_text(f"{names:.256}: {frame.decode_error}")
    # The handler must not run with headers missing. The core dead-letters malformed metadata.
    fields[NOTE_HEADER.encode()] = encode_text("lost")
    properties.encoded = replace_fields(properties.encoded, fields)
    properties.decode(properties.encoded)
    frame.decode_error = None


def _is_decodable(value: bytes) -> bool:
    field = b"\x00" + value  # With an empty name.
    try:
        decode_table(len(field).to_bytes(4) + field, 0)
    except InvalidFrameError:
        return False
    return True
