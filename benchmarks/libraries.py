"""The libraries under test, the brokers that each supports, and their virtual environments."""

import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parent
ENVIRONMENTS_DIRECTORY = PACKAGE_DIRECTORY / ".venvs"
BASELINE = "baseline"

_ACCELERATORS = ["uvloop", "hiredis", "orjson"]
REQUIREMENTS = {
    "peers": [
        "faststream[redis,rabbit,kafka,confluent]==0.7.9",
        # Its `confluentkafka` extra pins a client with no Python 3.15 wheel; FastStream's is used.
        "kombu[redis,sqs,gcpubsub]==5.7.0",
        "dramatiq[redis,rabbitmq]==2.2.1",
        "dramatiq-sqs==0.4.4",
        "taskiq==0.13.0",
        "taskiq-redis==1.2.4",
        "taskiq-aio-pika==0.6.1",
        "taskiq-aio-kafka==1.0.0",
        "taskiq-aio-sqs==2.1.1",
        *_ACCELERATORS,
    ],
    # Repid requires an older redis-py than the other peers.
    "repid": ["repid[redis,amqp,kafka,sqs,pubsub]==2.1.4", "requests", *_ACCELERATORS],
}


@dataclass(frozen=True)
class Library:
    name: str
    brokers: str
    """The supported brokers, separated by spaces."""
    environment: str | None = None
    """A key of `REQUIREMENTS`, or None for the project's own virtual environment."""
    batch_brokers: str = ""
    """The brokers on which a handler can take a list, separated by spaces."""
    skip_reasons: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """Why it cannot give the delivery guarantee, keyed by (broker, "send" or "receive")."""
    interpreter: str | None = None
    """The Python of the baseline, which has another version of mqkit installed."""

    @property
    def is_peer(self) -> bool:
        return self.environment is not None

    @property
    def client_module(self) -> str:
        """The name of its module in `benchmarks.clients`."""
        return "mqkit" if self.interpreter else self.name.replace("-", "_")

    @property
    def is_mqkit(self) -> bool:
        """True for this checkout's mqkit and for the baseline."""
        return self.client_module == "mqkit"

    @property
    def python(self) -> str:
        if self.environment:
            return str(_get_python_path(self.environment))
        return self.interpreter or sys.executable

    @property
    def environment_variables(self) -> dict[str, str]:
        variables = dict(os.environ)
        if self.interpreter:
            variables.pop("PYTHONPATH", None)  # It could shadow the baseline's mqkit.
        # Otherwise a library with no cached bytecode is compiled in each timed import.
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        return variables

    def run_code(self, code: str) -> str:
        """Run `code` in a new interpreter that imports installed packages only; return stdout."""
        command = [self.python, "-P", "-c", code]
        return subprocess.check_output(command, env=self.environment_variables, text=True).strip()


IMPORT_STATEMENTS = {
    "mqkit": "from mqkit import Consumer, Producer, Queue, connect",
    "faststream": "from faststream import FastStream",
    "kombu": "from kombu import Connection, Consumer, Producer, Queue",
    "dramatiq": "from dramatiq import Worker, actor",
    "taskiq": "from taskiq import AsyncBroker",
    "repid": "from repid import Repid, Router",
}
"""What the `import` benchmark times. It imports names, since a package may load them lazily."""

_COMMON_BROKERS = "memory redis rabbitmq kafka sqs pubsub"
LIBRARIES = {
    library.name: library
    for library in [
        Library("mqkit", f"{_COMMON_BROKERS} sqlite", batch_brokers=f"{_COMMON_BROKERS} sqlite"),
        Library("raw", _COMMON_BROKERS, batch_brokers=_COMMON_BROKERS),
        Library("faststream", "redis rabbitmq kafka", "peers", batch_brokers="redis kafka"),
        Library("faststream-confluent", "kafka", "peers", batch_brokers="kafka"),
        Library(
            "kombu", _COMMON_BROKERS, "peers", skip_reasons={("pubsub", "send"): "does not confirm"}
        ),
        Library("dramatiq", "memory redis rabbitmq sqs", "peers"),
        Library(
            "taskiq",
            "memory redis rabbitmq kafka sqs",
            "peers",
            skip_reasons={("kafka", "receive"): "commits before handling"},
        ),
        Library("repid", _COMMON_BROKERS, "repid"),
    ]
}


def create_baseline(interpreter: str) -> Library:
    """Return a library that runs mqkit's client code under the Python at `interpreter`."""
    return replace(LIBRARIES["mqkit"], name=BASELINE, interpreter=interpreter)


def install_environment(name: str) -> None:
    """Install `REQUIREMENTS[name]` in a virtual environment, unless it is up to date."""
    manifest = "\n".join([sys.version, *REQUIREMENTS[name]])
    directory = ENVIRONMENTS_DIRECTORY / name
    manifest_path = directory / "installed.txt"
    if manifest_path.exists() and manifest_path.read_text() == manifest:
        return
    print(f"Installing {name} in {directory}", file=sys.stderr)
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--clear", "-p", sys.executable, directory], check=True)
    options = ["--compile-bytecode", "-p", _get_python_path(name)]
    subprocess.run([*uv, "pip", "install", *options, *REQUIREMENTS[name]], check=True)
    manifest_path.write_text(manifest)


def _get_python_path(environment: str) -> Path:
    return ENVIRONMENTS_DIRECTORY / environment / "bin" / "python"
