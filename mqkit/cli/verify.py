"""`mqkit verify`."""

import importlib
import io
import os
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex
from typing import Annotated, Any
lazy from unittest.mock import patch

import typer
from rich.text import Text
lazy import pytest

from mqkit import ConfigError, Error, NotFound, Queue, admin
from mqkit.cli.command import ExitCode, require_extra
from mqkit.cli.options import BrokerOptions, Json, create_option
from mqkit.cli.output import (
    create_table,
    format_count,
    print_json,
    print_notice,
    print_text,
    show_progress,
    stdout_console,
)

_STYLES = {"holds": "green", "narrowed": "yellow", "FAILED": "bold red", "not run": "dim"}


def verify(
    broker_url: Annotated[
        str | None, typer.Argument(metavar="URL", help="By default, --url or the config's.")
    ] = None,
    store: Annotated[
        str | None, create_option(help="For a broker that is not its own store.", metavar="URL")
    ] = None,
    only: Annotated[
        str | None,
        create_option("-k", help="Only the tests that match, as in pytest.", metavar="WORDS"),
    ] = None,
    jobs: Annotated[int, typer.Option(help="The number of parallel tests.", min=1, max=64)] = 4,
    json: Json = False,
    *,
    broker_options: BrokerOptions,
) -> None:
    """Run the contract suite on a broker, in a temporary namespace, and print what holds."""
    if broker_url and broker_options.url:
        raise ConfigError("give either a URL or --url")
    if broker_options.namespace:
        raise ConfigError("verify creates a temporary namespace, so it takes no --namespace")
    require_extra("verify", "verify", "pytest", "pytest_timeout", "xdist")
    namespace = f"verify-{token_hex(2)}"
    with broker_options.connect_to(broker_url or broker_options.url, namespace=namespace) as broker:
        settings, display_url = admin.get_settings(broker), str(broker.url)
        # Report an unavailable broker once, instead of in every test.
        with suppress(NotFound):
            broker.stats(Queue("probe"))
        # The suite's name in the wheel, or else in a checkout.
        suite = "mqkit_contract" if find_spec("mqkit_contract") else "contract_tests"
        environment = {
            "MQKIT_TEST_URLS": settings.url.strip().replace(" ", "%20"),
            "MQKIT_TEST_STORE": store or str(settings.store or ""),
            "MQKIT_TEST_NAMESPACE": namespace,
        }
        with show_progress(f"Verifying {display_url}", None) as advance:
            collector = _ResultCollector(
                importlib.import_module(f"{suite}.guarantees").ROWS, advance, broker.redact
            )
            _run_suite(suite, environment, collector, ["-n", str(jobs), "-k", only or ""])
    if json:
        print_json(
            {
                "broker": display_url,
                "rows": collector.describe_rows(),
                "failures": collector.failures,
            }
        )
    else:
        _print_results(collector, display_url)
    if collector.has_leftovers:
        print_notice(f'Some resources were not removed. Their names start with "{namespace}".')
    if collector.failures:
        raise typer.Exit(ExitCode.INCOMPLETE)


@dataclass
class _GuaranteeResult:
    passed: int = 0
    failed: int = 0
    narrowed: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        if self.failed or not self.passed:
            return "FAILED" if self.failed else "not run"
        return "narrowed" if self.narrowed else "holds"


class _ResultCollector:
    """A pytest plugin that counts the results for each guarantee."""

    def __init__(
        self, rows: list[str], advance: Callable[[int], None], redact: Callable[[str], str]
    ) -> None:
        self._advance, self.redact = advance, redact
        self.rows = {title: _GuaranteeResult() for title in rows}
        self.passed = 0
        self.failures: dict[str, str] = {}
        self.has_leftovers = False
        self.is_interrupted = False

    def pytest_keyboard_interrupt(self, excinfo: Any) -> None:
        # pytest also calls this for its own subclass, which it raises on a collection error.
        self.is_interrupted = excinfo.type is KeyboardInterrupt

    def pytest_runtest_logreport(self, report: Any) -> None:
        test = report.nodeid.partition("::")[2]
        if report.when == "teardown":
            self.has_leftovers |= report.failed
            self._advance(1)
        if test in self.failures or not (report.failed or report.when == "call"):
            return
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self.failures[test] = self.redact(crash.message if crash else str(report.longrepr))
        self.passed += report.passed
        narrowed = [text for name, text in report.user_properties if name == "narrowed"]
        for row in (self.rows[text] for name, text in report.user_properties if name == "proves"):
            row.passed += report.passed
            row.failed += report.failed
            row.narrowed = [*dict.fromkeys(row.narrowed + narrowed)]

    def describe_rows(self) -> dict[str, object]:
        return {title: {"verdict": row.status, **vars(row)} for title, row in self.rows.items()}


def _run_suite(
    suite: str, environment: dict[str, str], collector: _ResultCollector, extra_arguments: list[str]
) -> None:
    directory = Path(importlib.import_module(suite).__path__[0])
    arguments = [
        *map(str, sorted(directory.glob("test_*.py"))),
        *("-c", os.devnull, f"--rootdir={directory}", f"--confcutdir={directory}"),
        *("-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"),
        *("--timeout=600", "--tb=short", "--disable-warnings", *extra_arguments),
    ]
    # The user's own settings, for mqkit and for pytest, must not reach the tests.
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("MQKIT_", "PYTEST_"))}
    variables |= environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with patch.dict(os.environ, variables, clear=True), redirect_stdout(io.StringIO()) as output:
        code = pytest.main(arguments, plugins=[collector])
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise ConfigError("no test matches -k")
    if collector.is_interrupted:
        raise KeyboardInterrupt
    if code != pytest.ExitCode.OK and not (
        code == pytest.ExitCode.TESTS_FAILED and collector.failures
    ):
        raise Error(f"the suite could not run:\n{collector.redact(output.getvalue())[-2000:]}")


def _print_results(collector: _ResultCollector, broker: str) -> None:
    rows = [
        (title, Text(row.status, _STYLES[row.status]), row.passed, "; ".join(row.narrowed))
        for title, row in collector.rows.items()
    ]
    stdout_console.print(create_table(("Guarantee", "Result", "Passed", "Narrowed how"), rows))
    passed = format_count(collector.passed, "test")
    for test, reason in collector.failures.items():
        print_text(f"\nFAILED {test}\n{reason[:1000]}")
    print_text(f"\n{broker}: {passed} passed, {len(collector.failures)} failed.")
