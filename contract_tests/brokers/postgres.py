"""PostgreSQL, for the SQL store, the outbox and the inbox."""

import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path

from .install import CACHE_DIRECTORY, install_conda_packages, run_command
from .ports import HOST, format_authority
from .server import Server


class Postgres(Server):
    ready_line = "database system is ready to accept connections"

    def __init__(self, *, args: Sequence[str] = ()) -> None:
        super().__init__()
        self.args = args

    @property
    def url(self) -> str:
        return f"postgresql://postgres@{format_authority(self.port)}/postgres"

    def get_user(self) -> str | None:
        # PostgreSQL refuses to run as root.
        return "nobody" if os.geteuid() == 0 else None

    def prepare_command(self) -> Sequence[str | Path]:
        # The user `nobody` cannot read root's home directory.
        parent = Path("/var/cache/mqkit") if self.get_user() else CACHE_DIRECTORY
        programs = install_conda_packages("postgres", "postgresql 18.*", parent=parent) / "bin"
        data = self.directory / "data"
        if not data.exists():
            self._initialize_database(programs / "initdb", data)
        return [
            *(programs / "postgres", "-D", data, "-h", HOST, "-p", str(self.port)),
            *("--unix_socket_directories=", "--dynamic_shared_memory_type=mmap"),
            *("--max_connections=300", *self.args),
        ]

    def kill(self) -> None:
        # Backend processes are outside the process group. On SIGQUIT the server terminates them
        # without a checkpoint, so the next start recovers as from a crash.
        self.send_signal(signal.SIGCONT)
        self.send_signal(signal.SIGQUIT)
        self.wait_for_exit()
        super().kill()

    def _initialize_database(self, initdb: Path, data: Path) -> None:
        if user := self.get_user():
            shutil.chown(self.directory, user)
        run_command(
            *(initdb, data, "--username=postgres", "--auth=trust"),
            *("--encoding=UTF8", "--no-locale", "--no-sync"),
            env=self.get_environment(),
            user=user,
        )
