"""One worker process of `mqkit run`."""

import logging
import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from mqkit import App, ConfigError, Observer, Workers, admin, connect
from mqkit.cli.apps import check_config_tables, load_app
from mqkit.cli.command import require_extra
from mqkit.cli.logs import LogLevel, configure_logging, log
from mqkit.cli.output import format_label
from mqkit.cli.recycling import MessageLimit, get_resident_memory
from mqkit.config import Settings
from mqkit.integration import handle_sigterm, start_thread
from mqkit.url import URL
lazy from mqkit.otel import Tracing
lazy from mqkit.prometheus import Metrics

_CHECK_INTERVAL = 0.2
_OVERDUE_TIMEOUT = 2.0
"""The seconds that a handler gets to react to its cancellation."""
_UNLIMITED_GRACE = 365 * 86400.0
_MESSAGING_SYSTEMS = {
    "amqp": "rabbitmq",
    "amqps": "rabbitmq",
    "pubsub": "gcp_pubsub",
    "rediss": "redis",
    "sqs": "aws_sqs",
}


class Health(IntEnum):
    """From worst to best."""

    STUCK = 0
    WAITING = 1
    """Starting, stopping or reconnecting. A restart would not help."""
    READY = 2


class RunResult(IntEnum):
    """The values are the exit codes of a worker process."""

    STOPPED = 0
    INTERRUPTED = 1
    """A handler was still running when the grace period ended."""
    RECYCLE = 75


@dataclass(frozen=True)
class WorkerConfig:
    """The options of `mqkit run` that each worker needs. Units are seconds and bytes."""

    app: str
    grace: float
    metrics: bool
    tracing: bool | None
    shared_config: bool
    log_level: LogLevel | None
    json_logs: bool
    max_messages: int | None
    max_memory: int | None


class Worker:
    """An app's consumers, on the broker that the environment names."""

    def __init__(self, config: WorkerConfig) -> None:
        self._grace = config.grace
        self._app = app = load_app(config.app)
        configure_logging(config.log_level, as_json=config.json_logs)
        settings = Settings(None, {})
        check_config_tables(config.app, settings, shared=config.shared_config)
        observers = [_create_metrics(app)] if config.metrics else []
        if _has_tracer_provider() if config.tracing is None else config.tracing:
            observers.append(_create_tracing(URL.parse(settings.url).scheme))
        self._limit = MessageLimit(config.max_messages) if config.max_messages else None
        self._broker = connect(observers=[*observers, self._limit] if self._limit else observers)
        self._workers = Workers(app, self._broker)
        if self._limit:
            self._limit.consumers = self._workers.consumers
        self._max_memory = config.max_memory
        # An in-memory broker's messages would end with the process.
        self._can_recycle = all(self._broker.limits(each.declared).shared for each in app.bindings)
        self._is_recycling = False
        self._stop_event = threading.Event()

    def run(self) -> RunResult:
        """Handle messages until a signal, or until the process must be replaced."""
        self._check_limits()
        labels = (format_label(each.declared.name, each.group) for each in self._app.bindings)
        log.info("handling %s on %s", ", ".join(labels), self._broker.url)
        start_thread("recycler", self._recycle_when_needed)
        with suppress(KeyboardInterrupt), handle_sigterm(self._stop_event.set):
            self._workers.run(grace=self._grace)
            if self._is_recycling and not self._stop_event.is_set():
                return RunResult.RECYCLE
        self._stop_event.set()
        log.info("stopped")
        is_interrupted = any(map(admin.count_interrupted, self._workers.consumers))
        return RunResult.INTERRUPTED if is_interrupted else RunResult.STOPPED

    @property
    def has_abandoned_handlers(self) -> bool:
        """After `run`: whether a handler's thread may prevent the interpreter's exit."""
        consumers = self._workers.consumers
        return any(admin.count_overdue(c, 0) or admin.count_interrupted(c) for c in consumers)

    def _check_limits(self) -> None:
        if (self._limit or self._max_memory) and not self._can_recycle:
            raise ConfigError(
                "--max-messages and --max-memory would lose the messages of memory://"
            )
        if self._max_memory and (memory := get_resident_memory()) >= self._max_memory:
            raise ConfigError(f"--max-memory must exceed the {memory >> 20} MiB used at start")

    def _recycle_when_needed(self) -> None:
        consumers = self._workers.consumers
        while not self._stop_event.wait(_CHECK_INTERVAL):
            grace = _UNLIMITED_GRACE  # `max_runtime` still applies.
            is_overdue = any(admin.count_overdue(each, _OVERDUE_TIMEOUT) for each in consumers)
            if is_overdue and self._can_recycle:
                reason, grace = "a handler is still running after max_runtime", self._grace
            elif self._limit and self._limit.remaining_count <= 0:
                reason = "it has reached --max-messages"
            elif self._max_memory and (memory := get_resident_memory()) > self._max_memory:
                reason = f"its {memory >> 20} MiB exceed --max-memory"
            else:
                continue
            level = logging.INFO if grace == _UNLIMITED_GRACE else logging.WARNING
            log.log(level, "replacing process %d, because %s", os.getpid(), reason)
            self._is_recycling = True
            self._workers.stop(grace)
            return
        self._workers.stop(self._grace)  # The signal may have come before `Workers.run` began.

    def get_health(self) -> Health:
        consumers = self._workers.consumers
        if any(consumer.stuck for consumer in consumers):
            return Health.STUCK
        return Health.READY if all(consumer.connected for consumer in consumers) else Health.WAITING

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._workers.stop(0)  # The grace period has expired, or a second Ctrl-C has ended it.
        self._broker.close()


def _create_metrics(app: App) -> Observer:
    require_extra("prometheus", "--http", "mqkit.prometheus")
    metrics = Metrics()
    for binding in app.bindings:
        metrics.initialize_series(binding.declared.name, binding.group)
    return metrics


def _create_tracing(scheme: str) -> Observer:
    require_extra("otel", "--otel", "mqkit.otel")
    return Tracing(system=_MESSAGING_SYSTEMS.get(scheme, scheme))


def _has_tracer_provider() -> bool:
    """Return whether the app, or `opentelemetry-instrument`, has set a tracer provider."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None:
        return False
    default_providers = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return not isinstance(trace.get_tracer_provider(), default_providers)
