"""The shared brokers as containers, from `compose.yaml`."""

import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from .install import run_command

CONTAINER_URLS = {
    "redis": "redis://127.0.0.1:16379",
    "kafka": "kafka://127.0.0.1:19092",
    "rabbitmq": "amqp://guest:guest@127.0.0.1:15673",
    "sqs": "sqs://us-east-1?endpoint_url=http://127.0.0.1:14566",
    "pubsub": "pubsub://mqkit-test?emulator=127.0.0.1:18085",
    "postgres": "postgresql://postgres@127.0.0.1:15432/postgres",
}

_COMPOSE = ("docker", "compose", "--file", str(Path(__file__).parents[1] / "compose.yaml"))


def is_docker_available() -> bool:
    if not shutil.which("docker"):
        return False
    try:
        subprocess.run([*_COMPOSE, "ps"], capture_output=True, check=True, timeout=20)
    except subprocess.SubprocessError:
        return False
    return True


class Containers:
    def list_running(self) -> set[str]:
        return set(run_command(*_COMPOSE, "ps", "--services", "--status", "running").split())

    def start(self) -> dict[str, str]:
        """Start the brokers that are not running, and return every broker's URL by name."""
        run_command(*_COMPOSE, "up", "--detach", "--wait")
        return CONTAINER_URLS

    def get_variables(self) -> dict[str, str]:
        return {}

    def stop(self, names: Iterable[str]) -> None:
        if names := list(names):
            run_command(*_COMPOSE, "down", "--volumes", *names)
