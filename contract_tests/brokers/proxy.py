"""A loopback TCP proxy that injects network faults."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from enum import Enum, auto

from .ports import HOST, Ports, format_authority
from .server import Service


class _Mode(Enum):
    FORWARD = auto()
    CLOSE = auto()
    DELAY = auto()
    DROP = auto()


class _Connection:
    """A client's connection to the proxy, and the proxy's connection to the server."""

    def __init__(self, client: asyncio.StreamWriter, drops_data: bool) -> None:
        self.writers = [client]
        self.drops_data = drops_data

    def abort_transports(self) -> None:
        for writer in self.writers:
            writer.transport.abort()


class Proxy(Service):
    """Forwards `port` to `target_port`. A fault is active when its method returns.

    Only the event loop on the proxy's thread accesses its state.
    """

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._ports = Ports()
        self.port = self._ports.reserve_port()
        self._mode = _Mode.FORWARD
        self._not_delayed = asyncio.Event()
        self._not_delayed.set()
        self._connections: set[_Connection] = set()
        self._listener: asyncio.Server | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)

    def route_url(self, url: str) -> str:
        """Return `url` with the target's address replaced by the proxy's."""
        return url.replace(format_authority(self.target_port), format_authority(self.port))

    def start(self) -> None:
        if not self._thread.is_alive():
            self._thread.start()
            self._run_coroutine(self._open_listener())

    def close_connections(self) -> None:
        """Close every connection, and each new one immediately."""
        self._run_coroutine(self._set_mode(_Mode.CLOSE))

    def delay_traffic(self) -> None:
        """Delay all traffic until `resume_traffic`, without dropping any."""
        self._run_coroutine(self._set_mode(_Mode.DELAY))

    def drop_traffic(self) -> None:
        """Drop all traffic without closing, like a firewall that has lost its connection state.

        A stream cannot resume after a gap, so `resume_traffic` does not restore these connections.
        """
        self._run_coroutine(self._set_mode(_Mode.DROP))

    def resume_traffic(self) -> None:
        """End the fault and resume forwarding."""
        self._run_coroutine(self._set_mode(_Mode.FORWARD))

    def stop(self) -> None:
        if self._thread.is_alive():
            self._run_coroutine(self._close_listener())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        self._loop.close()
        self._ports.release()

    def _run_coroutine(self, coroutine: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _open_listener(self) -> None:
        self._listener = await asyncio.start_server(self._handle_client, HOST, self.port)

    async def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()
        await self._set_mode(_Mode.CLOSE)
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks)

    async def _set_mode(self, mode: _Mode) -> None:
        self._mode = mode
        for connection in self._connections:
            if mode is _Mode.CLOSE:
                connection.abort_transports()
            elif mode is _Mode.DROP:
                connection.drops_data = True
        if mode is _Mode.DELAY:
            self._not_delayed.clear()
        else:
            self._not_delayed.set()

    async def _handle_client(
        self, reader: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        connection = _Connection(client, drops_data=self._mode is _Mode.DROP)
        self._connections.add(connection)
        try:
            if self._mode is _Mode.CLOSE:
                return
            with suppress(OSError):
                server_reader, server = await asyncio.open_connection(HOST, self.target_port)
                connection.writers.append(server)
                if not client.is_closing():
                    await asyncio.gather(
                        self._copy_stream(connection, reader, server),
                        self._copy_stream(connection, server_reader, client),
                    )
        finally:
            self._connections.discard(connection)
            connection.abort_transports()

    async def _copy_stream(
        self, connection: _Connection, source: asyncio.StreamReader, sink: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError):
            while data := await source.read(1 << 16):
                await self._not_delayed.wait()
                if not connection.drops_data:
                    sink.write(data)
                    await sink.drain()
        await self._not_delayed.wait()
        if not connection.drops_data:
            sink.close()
            with suppress(OSError):
                await sink.wait_closed()
