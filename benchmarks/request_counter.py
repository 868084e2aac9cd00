"""A TCP proxy that counts a client's requests to SQS or Pub/Sub, which bill by the request."""

import socket
import threading
import time
from contextlib import suppress
from typing import BinaryIO

_HTTP2_HEADERS_FRAME = 1


class RequestCounter:
    def __init__(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        self._server_address = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._request_times: list[float] = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def count_per_minute(self, start: float, end: float) -> float:
        """Return the request rate between two `time.monotonic()` values."""
        count = sum(start <= timestamp < end for timestamp in self._request_times)
        return count * 60 / (end - start)

    def close(self) -> None:
        self._listener.close()

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay_connection, args=[client], daemon=True).start()

    def _relay_connection(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(self._server_address) as server:
            threading.Thread(target=_copy_stream, args=[server, client], daemon=True).start()
            with client.makefile("rb") as requests:
                if requests.peek(3).startswith(b"PRI"):
                    self._relay_http2(requests, server)
                else:
                    self._relay_http1(requests, server)

    def _relay_http1(self, requests: BinaryIO, server: socket.socket) -> None:
        while data := requests.read1(1 << 16):
            if data.startswith(b"POST /"):
                self._request_times.append(time.monotonic())
            server.sendall(data)

    def _relay_http2(self, requests: BinaryIO, server: socket.socket) -> None:
        server.sendall(requests.read(24))  # The HTTP/2 connection preface.
        while len(header := requests.read(9)) == 9:
            if header[3] == _HTTP2_HEADERS_FRAME:
                self._request_times.append(time.monotonic())
            server.sendall(header + requests.read(int.from_bytes(header[:3])))


def _copy_stream(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
