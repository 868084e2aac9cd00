"""Loopback ports that stay reserved while a server is stopped."""

import random
import socket
from urllib.parse import quote

HOST = "127.0.0.1"

# Below the kernel's ephemeral port range.
_PORTS = range(20_000, 32_000)
# A separate generator, because tests that seed the global one would draw the same ports.
_random = random.SystemRandom()


class Ports:
    """Reserves TCP ports against other test processes by binding the same UDP port numbers."""

    def __init__(self) -> None:
        self._reservations: list[socket.socket] = []

    def reserve_port(self) -> int:
        for port in _random.choices(_PORTS, k=100):
            reservation = socket.socket(type=socket.SOCK_DGRAM)
            try:
                reservation.bind((HOST, port))
                with socket.socket() as probe:
                    probe.bind((HOST, port))
            except OSError:
                reservation.close()
            else:
                self._reservations.append(reservation)
                return port
        raise OSError(f"found no free port on {HOST} in {_PORTS}")

    def release(self) -> None:
        while self._reservations:
            self._reservations.pop().close()


def format_authority(*ports: int, username: str = "", password: str | None = None) -> str:
    """Return the `user:password@host:port,host:port` part of a URL."""
    credentials = (
        "" if password is None else f"{quote(username, safe='')}:{quote(password, safe='')}@"
    )
    return credentials + ",".join(f"{HOST}:{port}" for port in ports)
