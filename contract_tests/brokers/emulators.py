"""Emulators of the cloud brokers. Both keep their data in memory, so `kill` discards it."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from .containers import CONTAINER_URLS
from .install import BrokerError, build_go_program, find_java, install_pypi_packages
from .ports import HOST, format_authority
from .server import Server

LOOPBACK_GUARDS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "NO_GCE_CHECK": "true",
}
"""Variables that stop cloud clients from asking a metadata service for credentials."""


class SQS(Server):
    """SQS and SNS, on MiniStack."""

    ready_line = "Running on http"

    @property
    def url(self) -> str:
        return f"sqs://us-east-1?endpoint_url=http://{format_authority(self.port)}"

    def prepare_command(self) -> Sequence[str | Path]:
        return [install_pypi_packages("ministack", "ministack==1.5.33") / "bin" / "ministack"]

    def get_environment(self) -> dict[str, str]:
        return {
            **super().get_environment(),
            **LOOPBACK_GUARDS,
            "BIND_HOST": HOST,
            "GATEWAY_PORT": str(self.port),
            "MINISTACK_HOST": HOST,
            "IOT_MTLS_ENABLED": "0",
            "SFTP_ENABLED": "0",
            "TMPDIR": str(self.directory),
            # With access to a Docker engine, MiniStack removes containers that it assumes it owns.
            "DOCKER_HOST": f"unix://{self.directory / 'no-docker'}",
        }


class PubSub(Server):
    """Google's emulator if the Cloud SDK on PATH has it, and otherwise Google's `pstest` fake."""

    ready_line = "Server started"

    @property
    def url(self) -> str:
        return f"pubsub://mqkit-test?emulator={format_authority(self.port)}"

    def prepare_command(self) -> Sequence[str | Path]:
        jar = select_emulator_jar()
        if jar is None:
            return [
                build_go_program(Path(__file__).with_name("pstest")),
                format_authority(self.port),
            ]
        return [
            *(
                find_java(),
                "-Xmx2g",
                "-XX:+UseSerialGC",
                "-XX:TieredStopAtLevel=1",
                "-XX:-UsePerfData",
            ),
            *("-Djava.net.preferIPv4Stack=true", f"-Djava.io.tmpdir={self.directory}"),
            *("-jar", jar, f"--host={HOST}", f"--port={self.port}"),
        ]


def uses_pstest() -> bool:
    """Whether the tests' Pub/Sub server is `pstest` rather than Google's emulator."""
    in_container = CONTAINER_URLS["pubsub"] in os.environ.get("MQKIT_TEST_URLS", "").split()
    return not in_container and select_emulator_jar() is None


def select_emulator_jar() -> Path | None:
    """Return the jar of Google's Pub/Sub emulator, or None if `pstest` replaces it."""
    match os.environ.get("MQKIT_PUBSUB_SERVER", ""):
        case "":
            return _find_emulator_jar()
        case "pstest":
            return None
        case "emulator":
            if jar := _find_emulator_jar():
                return jar
            raise BrokerError(
                'MQKIT_PUBSUB_SERVER="emulator", but no Google Cloud SDK on PATH has the '
                "pubsub-emulator component; install it, or unset the variable to use pstest"
            )
        case other:
            raise BrokerError(f'MQKIT_PUBSUB_SERVER="{other}" must be "emulator" or "pstest"')


def _find_emulator_jar() -> Path | None:
    if gcloud := shutil.which("gcloud"):
        sdk_directory = Path(gcloud).resolve().parents[1]
        return max(sdk_directory.glob("platform/pubsub-emulator/lib/*.jar"), default=None)
    return None
