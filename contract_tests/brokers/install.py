"""Installs the brokers' programs on first use, into a cache that all checkouts share."""

import asyncio
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
lazy import rattler

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mqkit"


class BrokerError(RuntimeError):
    """A broker could not be installed, started or controlled."""


def run_command(
    *command: str | Path, env: dict[str, str] | None = None, user: str | None = None
) -> str:
    """Run `command` and return its stdout. Raise `BrokerError` on a nonzero exit status."""
    result = subprocess.run(
        command, env=env, user=user, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if result.returncode:
        output = result.stdout + result.stderr
        raise BrokerError(f"{command[0]} exited with status {result.returncode}:\n{output[-4000:]}")
    return result.stdout


def install_conda_packages(name: str, *specs: str, parent: Path = CACHE_DIRECTORY) -> Path:
    """Install `specs` from conda-forge in a directory under `parent`, and return that prefix."""

    async def install_files(prefix: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=CACHE_DIRECTORY / "conda" / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=CACHE_DIRECTORY / "conda" / "packages", show_progress=False
        )

    return _install_once(name, specs, lambda prefix: asyncio.run(install_files(prefix)), parent)


def install_pypi_packages(name: str, *requirements: str) -> Path:
    """Install `requirements` in a separate virtual environment, and return its directory."""

    def install_files(prefix: Path) -> None:
        run_command(sys.executable, "-m", "venv", prefix)
        run_command(prefix / "bin" / "pip", "install", "--quiet", *requirements)

    # A virtual environment is valid only for the interpreter that created it.
    return _install_once(name, (*requirements, sys.base_prefix, sys.version), install_files)


def install_maven_artifacts(name: str, *artifacts: str) -> Path:
    """Return a directory with the jars of each `group:artifact:version` and its dependencies."""

    def install_files(directory: Path) -> None:
        dependencies = "".join(
            "<dependency><groupId>{}</groupId><artifactId>{}</artifactId>"
            "<version>{}</version></dependency>".format(*artifact.split(":"))
            for artifact in artifacts
        )
        directory.mkdir()
        pom = directory / "pom.xml"
        pom.write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>mqkit</groupId>"
            f"<artifactId>{name}</artifactId><version>0</version>"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        mvn = shutil.which("mvn") or install_conda_packages("maven", "maven 3.*") / "bin" / "mvn"
        run_command(
            *(mvn, "--batch-mode", "--quiet", "--file", pom, "dependency:copy-dependencies"),
            f"-DoutputDirectory={directory}",
            f"-Dmaven.repo.local={CACHE_DIRECTORY / 'maven-repository'}",
            env={**os.environ, "JAVA_HOME": str(find_java().resolve().parents[1])},
        )

    return _install_once(name, artifacts, install_files)


def find_java() -> Path:
    """Return the `java` on PATH if it is version 17 or later, or else install one."""
    if found := shutil.which("java"):
        # Versions before 17 reject this option.
        probe = subprocess.run([found, "-Xlog:async", "-version"], capture_output=True)
        if probe.returncode == 0:
            return Path(found)
    return install_conda_packages("java", "openjdk 25.*") / "bin" / "java"


def build_go_program(source_directory: Path) -> Path:
    """Return the executable built from the Go module in `source_directory`."""
    name = source_directory.name

    def build_program(output_directory: Path) -> None:
        env = os.environ | {
            "CGO_ENABLED": "0",
            "GOMODCACHE": str(CACHE_DIRECTORY / "go-modules"),
            "GOTOOLCHAIN": "local",
            "GOWORK": "off",
        }
        go = shutil.which("go")
        # `go list` fails if the compiler is older than go.mod requires.
        probe = [go, "-C", source_directory, "list", "-m"]
        if not go or subprocess.run(probe, env=env, capture_output=True).returncode:
            go = install_conda_packages("go", "go-nocgo >=1.26") / "bin" / "go"
            env.pop("GOROOT", None)
        run_command(
            *(go, "-C", source_directory, "build", "-buildvcs=false", "-modcacherw"),
            *("-o", output_directory / name),
            env=env,
        )

    sources = tuple(path.read_text() for path in sorted(source_directory.glob("*go*")))
    return _install_once(name, sources, build_program) / name


def _install_once(
    name: str,
    cache_key: tuple[str, ...],
    install_files: Callable[[Path], None],
    parent: Path = CACHE_DIRECTORY,
) -> Path:
    """Call `install_files` once for each `cache_key`, and return the directory that it fills."""
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:8]
    directory = parent / f"{name}-{digest}"
    marker = directory / ".complete"
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not marker.exists():
            print(f"Installing {name} in {directory}", file=sys.stderr, flush=True)
            shutil.rmtree(directory, ignore_errors=True)
            install_files(directory)
            marker.touch()
    return directory
