"""Starts and stops the brokers that the whole test suite shares."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from .containers import Containers, is_docker_available
from .emulators import LOOPBACK_GUARDS
from .install import CACHE_DIRECTORY, BrokerError
from .processes import SERVERS, Processes

STATE_DIRECTORY = Path(".brokers").absolute()
URLS_FILE = STATE_DIRECTORY / "urls.env"

type Backend = Containers | Processes


def select_backend() -> Backend:
    processes = Processes(STATE_DIRECTORY)
    match os.environ.get("MQKIT_BROKERS", ""):
        case "processes":
            return processes
        case "containers":
            return Containers()
        case "":
            use_containers = not processes.list_running() and is_docker_available()
            return Containers() if use_containers else processes
        case other:
            raise BrokerError(f'MQKIT_BROKERS="{other}" must be "containers" or "processes"')


def start_brokers(backend: Backend) -> dict[str, str]:
    """Start the brokers that are not running, and return the tests' environment variables."""
    print(f"Starting the brokers as {type(backend).__name__.lower()}", flush=True)
    if isinstance(backend, Processes) and not CACHE_DIRECTORY.exists():
        print(f"The first start downloads them to {CACHE_DIRECTORY}", flush=True)
    urls = backend.start()
    contract_urls = ["memory://contract", f"sqlite:///{quote(str(STATE_DIRECTORY / 'broker.db'))}"]
    contract_urls += [url for name, url in urls.items() if name != "postgres"]
    variables = {
        "MQKIT_TEST_URLS": " ".join(contract_urls),
        "MQKIT_TEST_STORE": urls["redis"],
        "MQKIT_TEST_POSTGRES": urls["postgres"],
        **backend.get_variables(),
        **LOOPBACK_GUARDS,
    }
    URLS_FILE.write_text("".join(f'{key}="{value}"\n' for key, value in variables.items()))
    return variables


def stop_brokers(backend: Backend, names: set[str]) -> None:
    backend.stop(names)
    if not backend.list_running():
        for path in [URLS_FILE, *STATE_DIRECTORY.glob("broker.db*")]:
            if path.is_file():
                path.unlink()


def run_with_brokers(command: list[str], lock: FileLock) -> int:
    """Run `command` with all brokers running, then stop the brokers started for it."""
    with lock:
        backend = select_backend()
        missing = SERVERS.keys() - backend.list_running()
    try:
        with lock:
            variables = start_brokers(backend)
        return subprocess.call(command, env=os.environ | variables)
    finally:
        with lock:
            stop_brokers(backend, missing)


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("start", help="start the brokers and write .brokers/urls.env")
    actions.add_parser("stop", help="stop the brokers and delete their data")
    run_parser = actions.add_parser("run", help="run a command with all brokers running")
    run_parser.add_argument("program")
    run_parser.add_argument("arguments", nargs=argparse.REMAINDER)
    supervise_parser = actions.add_parser("supervise", help="run one broker in the foreground")
    supervise_parser.add_argument("name", choices=SERVERS)
    args = parser.parse_args()

    # SIGTERM raises SystemExit, so that `finally` blocks stop the brokers.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    STATE_DIRECTORY.mkdir(exist_ok=True)
    lock = FileLock(STATE_DIRECTORY / "lock")
    match args.action:
        case "start":
            with lock:
                print(*start_brokers(select_backend())["MQKIT_TEST_URLS"].split(), sep="\n")
        case "stop":
            with lock:
                stop_brokers(select_backend(), set(SERVERS))
        case "run":
            sys.exit(run_with_brokers([args.program, *args.arguments], lock))
        case "supervise":
            Processes(STATE_DIRECTORY).supervise_server(args.name)


if __name__ == "__main__":
    try:
        main()
    except BrokerError as error:
        sys.exit(str(error))
