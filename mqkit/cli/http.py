"""The server of `mqkit run --http`: metrics, probes and the backlog."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest, multiprocess

from mqkit import App, Broker, ConfigError, Error
from mqkit.adapter import Backoff
from mqkit.cli.logs import log
from mqkit.cli.stats import Snapshot, describe_snapshot
from mqkit.cli.worker import Health
from mqkit.prometheus import Depth

_CACHE_TTL = 2.0
_READ_TIMEOUT = 2.0
_MAX_SNAPSHOT_AGE = 60.0
_TEXT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Response = tuple[int, str, bytes]


@contextmanager
def serve_http(
    address: str,
    get_health: Callable[[], Health],
    app: App,
    broker: Broker,
    metrics_directory: str | None,
) -> Iterator[None]:
    """Serve on `address`, HOST:PORT. `metrics_directory` holds child processes' metrics."""
    backlog = _BacklogCache(app, broker)
    registry = CollectorRegistry()
    registry.register(Depth(backlog.get_snapshot))
    if metrics_directory:
        multiprocess.MultiProcessCollector(registry, metrics_directory)  # type: ignore[no-untyped-call]
    else:
        registry.register(REGISTRY)

    def probe_health(minimum: Health) -> Response:
        health = get_health()
        return 200 if health >= minimum else 503, _TEXT_TYPE, f"{health.name.lower()}\n".encode()

    routes: dict[str, Callable[[], Response]] = {
        "/metrics": lambda: (200, _TEXT_TYPE, generate_latest(registry)),
        "/livez": lambda: probe_health(Health.WAITING),
        "/readyz": lambda: probe_health(Health.READY),
        "/backlog": backlog.get_response,
    }
    with _Server(address, routes) as server:
        _start_thread("http", lambda: server.serve_forever(0.1))
        host, port = address.rpartition(":")[0], server.server_address[1]
        log.info("serving %s on http://%s:%d", ", ".join(routes), host, port)
        try:
            yield
        finally:
            server.shutdown()


def _start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name=f"mqkit-{name}", daemon=True)
    thread.start()
    return thread


class _BacklogCache:
    """Queries the broker on demand, and delays a request by at most `_READ_TIMEOUT` seconds."""

    def __init__(self, app: App, broker: Broker) -> None:
        self._bindings, self._broker = app.bindings, broker
        self._backoff = Backoff("count the backlog", broker.redact)
        self._lock = threading.Lock()
        self._refresh_thread: threading.Thread | None = None
        self._snapshot: Snapshot = {}
        self._refreshed_at = -_MAX_SNAPSHOT_AGE

    def get_snapshot(self) -> Snapshot:
        """Return the latest counts, or an empty dict if the broker is unavailable."""
        with self._lock:
            is_idle = not (self._refresh_thread and self._refresh_thread.is_alive())
            if is_idle and time.monotonic() - self._refreshed_at > _CACHE_TTL:
                self._refresh_thread = _start_thread("backlog", self._refresh_snapshot)
        if self._refresh_thread:
            self._refresh_thread.join(_READ_TIMEOUT)
        return self._snapshot if time.monotonic() - self._refreshed_at < _MAX_SNAPSHOT_AGE else {}

    def get_response(self) -> Response:
        # Not zero, on which an autoscaler would act.
        if not (snapshot := self.get_snapshot()):
            return 503, _TEXT_TYPE, b"the broker is not answering\n"
        return 200, "application/json", json.dumps(describe_snapshot(snapshot)).encode() + b"\n"

    def _refresh_snapshot(self) -> None:
        try:
            self._snapshot = {
                (each.declared.name, each.group): self._broker.stats(
                    each.declared, each.options.get("group")
                )
                for each in self._bindings
            }
            self._backoff.record_success()
        except Error as error:
            self._snapshot = {}
            self._backoff.record_failure(error)
        else:
            self._refreshed_at = time.monotonic()


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, routes: dict[str, Callable[[], Response]]) -> None:
        self.routes = routes
        try:
            parts = urlsplit(f"//{address}")
            if not parts.hostname or parts.port is None:
                raise ValueError("give HOST:PORT, such as 127.0.0.1:9100 or 0.0.0.0:9100")
            self.address_family = socket.AF_INET6 if ":" in parts.hostname else socket.AF_INET
            super().__init__((parts.hostname, parts.port), _RequestHandler)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot serve on --http {address}: {error}") from None

    def handle_error(self, request: object, client_address: object) -> None:
        log.debug("an HTTP request failed", exc_info=True)


class _RequestHandler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        routes = self.server.routes
        route = routes.get(self.path.partition("?")[0])
        status, content_type, body = (
            route() if route else (404, _TEXT_TYPE, " ".join(routes).encode())
        )
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: probes arrive every few seconds."""
