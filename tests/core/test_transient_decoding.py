"""An outage of a service that decoding depends on does not make a message invalid."""

import errno
import socket
from dataclasses import dataclass

import httpx
import pytest

import mqkit
from mqkit._wire.envelope import read_event
from mqkit._wire.metadata import EMPTY_METADATA
from mqkit._wire.payload_reader import PayloadReader
from mqkit.adapter import Delivery


@dataclass
class CallbackCodec:
    callback: object
    content_type = "application/avro"

    def encode(self, payload):
        raise NotImplementedError

    def decode(self, data, payload_type):
        return self.callback()


@dataclass
class Point:
    x: int


def read_body(reader, body=b"{}"):
    return reader.read(read_event(Delivery(body, None), EMPTY_METADATA, bare=False))


def create_raiser(error, cause=None):
    def raise_error(*arguments):
        raise error from cause

    return raise_error


@pytest.mark.parametrize(
    "callback",
    [
        create_raiser(ConnectionResetError()),
        create_raiser(TimeoutError()),
        create_raiser(mqkit.Unavailable("registry")),
        create_raiser(socket.gaierror()),
        create_raiser(OSError(errno.EHOSTUNREACH, "no route")),
        create_raiser(ValueError("registry"), ConnectionError()),
        create_raiser(ExceptionGroup("replicas", [TimeoutError()])),
    ],
)
def test_a_network_failure_in_a_codec_or_upcaster_is_unavailable(callback):
    @mqkit.schema("priced", version=2)
    @dataclass
    class Priced:
        pass

    mqkit.upcaster(Priced, from_version=1)(callback)
    for reader in [
        PayloadReader(None, CallbackCodec(callback)),
        PayloadReader(Priced | bytes, bare_version=1),
        PayloadReader(Priced | Point, bare_version=1),
    ]:
        with pytest.raises(mqkit.Unavailable, match="cannot be decoded now"):
            read_body(reader)


def test_a_refused_http_connection_is_unavailable():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))  # Bound and not listening, so connections are refused.
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        codec = CallbackCodec(lambda: httpx.get(url, trust_env=False, verify=False))
        with pytest.raises(mqkit.Unavailable, match="ConnectError"):
            read_body(PayloadReader(None, codec))


@pytest.mark.parametrize(
    "callback",
    [
        create_raiser(ValueError("unknown magic byte")),
        create_raiser(FileNotFoundError()),
        create_raiser(mqkit.PayloadError("refused"), ConnectionError()),
    ],
)
def test_any_other_failure_is_invalid_even_while_the_caller_handles_a_timeout(callback):
    try:
        raise TimeoutError
    except TimeoutError:
        with pytest.raises(mqkit.PayloadError):
            read_body(PayloadReader(None, CallbackCodec(callback)))
