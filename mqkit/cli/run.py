"""`mqkit run`."""

import os
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from mqkit import ConfigError, admin
from mqkit.cli.apps import check_config_tables, load_app
from mqkit.cli.command import require_extra
from mqkit.cli.logs import LogLevelOption, configure_logging
from mqkit.cli.options import AppPath, BrokerOptions, create_option
from mqkit.cli.recycling import FinalAction, create_restart_action, parse_size
from mqkit.cli.supervisor import Supervisor
from mqkit.cli.worker import RunResult, Worker, WorkerConfig
from mqkit.clock import parse_duration
lazy from mqkit.cli.http import serve_http


def run(
    app: AppPath,
    processes: Annotated[
        int, typer.Option("--processes", "-p", help="For CPU-bound handlers.", min=1, max=512)
    ] = 1,
    reload: Annotated[
        bool, create_option("--reload", help="Restart when a .py file changes.")
    ] = False,
    grace: Annotated[
        str, typer.Option(help="How long a stop waits for handlers.", metavar="DURATION")
    ] = "30s",
    max_messages: Annotated[
        int | None, create_option(help="Replace a process after this many messages.", min=1)
    ] = None,
    max_memory: Annotated[
        str | None,
        create_option(help="Replace a process that uses more, such as 512M.", metavar="SIZE"),
    ] = None,
    http: Annotated[
        str | None,
        create_option(help="Serve metrics, probes and the backlog.", metavar="HOST:PORT"),
    ] = None,
    otel: Annotated[
        bool | None,
        create_option("--otel/--no-otel", help="Trace. By default, if a tracer provider is set."),
    ] = None,
    shared_config: Annotated[
        bool,
        create_option(
            "--shared-config",
            help="The config file also has other services' tables.",
            envvar="MQKIT_SHARED_CONFIG",
        ),
    ] = False,
    log_level: LogLevelOption = None,
    json: Annotated[bool, create_option("--json", help="Log in JSON Lines.")] = False,
    *,
    broker_options: BrokerOptions,
) -> None:
    """Run an app's handlers until SIGTERM or Ctrl-C, and then let the running ones finish."""
    grace_seconds = parse_duration(grace, "--grace")
    max_bytes = parse_size(max_memory, "--max-memory") if max_memory else None
    config = WorkerConfig(
        app,
        grace_seconds,
        bool(http),
        otel,
        shared_config,
        log_level,
        json,
        max_messages,
        max_bytes,
    )
    final_action, restart_process = FinalAction(), create_restart_action()
    broker_options.export_environment()
    with ExitStack() as stack:
        runner: Worker | Supervisor
        if processes == 1 and not (reload or max_messages or max_memory):
            runner = stack.enter_context(Worker(config))
            metrics_directory = None
        else:
            if reload:  # Cached bytecode would hide a second edit within the same second.
                sys.dont_write_bytecode = True
            metrics_directory = _create_metrics_directory(stack) if http else None
            _check_before_spawn(config, broker_options, processes)
            runner = Supervisor(config, processes, reload=reload)
        if http:
            require_extra("prometheus", "--http", "mqkit.cli.http")
            broker = stack.enter_context(broker_options.connect_broker())
            server = serve_http(http, runner.get_health, load_app(app), broker, metrics_directory)
            stack.enter_context(server)
        result = runner.run()
    if result is RunResult.RECYCLE:
        final_action.exit_process(0, restart_process)
    if isinstance(runner, Worker) and runner.has_abandoned_handlers:
        final_action.exit_process(result, lambda: os._exit(result))
    raise typer.Exit(result)


def _check_before_spawn(config: WorkerConfig, options: BrokerOptions, process_count: int) -> None:
    """Raise once the errors that every child process would raise."""
    bindings = load_app(config.app).bindings
    configure_logging(config.log_level, as_json=config.json_logs)
    with options.connect_broker() as broker:
        check_config_tables(config.app, admin.get_settings(broker), shared=config.shared_config)
        for binding in bindings:
            if process_count > 1 and not broker.limits(binding.declared).shared:
                url = admin.get_broker_url(broker, binding.declared)
                raise ConfigError(f"processes cannot share {url}; try sqlite:///q.db")


def _create_metrics_directory(stack: ExitStack) -> str:
    """Set the variable that makes prometheus_client, once imported, keep its metrics in files."""
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    directory = directory or stack.enter_context(TemporaryDirectory(prefix="mqkit-metrics-"))
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
    return directory
