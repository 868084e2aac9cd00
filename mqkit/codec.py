"""The protocol for payload encodings other than JSON."""

from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Codec(Protocol):
    """Encodes and decodes a destination's payloads. The envelope remains JSON."""

    @property
    def content_type(self) -> str:
        """Such as "application/msgpack". Messages of other content types bypass the codec."""

    def encode(self, payload: Any, /) -> bytes:
        """Return the encoded form of `payload`."""

    def decode(self, data: bytes, payload_type: Any, /) -> Any:
        """Return the instance of `payload_type` that `data` encodes.

        `payload_type` is `typing.Any` on an untyped destination, and before upcasting. A producer
        also calls this, to check that each payload decodes equal. It skips that check if this
        raises `NotImplementedError` or an `OSError`, such as `ConnectionError`.
        """
