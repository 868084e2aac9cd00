"""Child processes that tests can kill or suspend, and the journal file of their events."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from .waiting import wait_until

_CHILD_SCRIPT = Path(__file__).with_name("child.py")


class WorkerProcesses:
    def __init__(self, harness, journal):
        self._harness = harness
        self._journal = journal
        self._processes = []
        journal.touch()

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def start_program(self, program, queue, **options):
        """Start a process that calls the method `program` of `child.py` with `options`."""
        config = {
            "program": program,
            "url": self._harness.url,
            "connect": self._harness.options,
            "queue": {
                name: getattr(queue, name) for name in ("name", "ordered", "partitions", "dedupe")
            },
            "journal": str(self._journal),
            "options": options,
        }
        # The config goes to standard input, not argv, because a URL may contain a password.
        process = subprocess.Popen([sys.executable, "-P", _CHILD_SCRIPT], stdin=subprocess.PIPE)
        self._processes.append(process)
        with process.stdin:
            process.stdin.write(json.dumps(config).encode())
        return process

    def start_consumer(self, queue, **options):
        """Start a consumer with a short lease. `retry` is a dict of `Retry`'s arguments."""
        return self.start_program("run_consumer", queue, lease=self._harness.lease, **options)

    def list_events(self, kind, name=None):
        """Return the journal's events of `kind`, for the job `name` or, by default, for all."""
        lines = self._journal.read_text().split("\n")[:-1]
        events = (SimpleNamespace(**json.loads(line)) for line in lines)
        return [event for event in events if event.kind == kind and name in (None, event.name)]

    def wait_for_events(self, kind, name=None, count=1):
        """Wait until `list_events(kind, name)` has at least `count` events, and return them."""
        wait_until(
            lambda: len(self.list_events(kind, name)) >= count,
            lambda: (
                f"expected {count} {kind!r} events with name={name!r}: "
                f"{self._journal.read_text()[-2000:]}"
            ),
        )
        return self.list_events(kind, name)


def make_job(name, action="nothing"):
    """Return a payload whose `action` selects the behaviour of the handler in `child.py`."""
    return {"name": name, "action": action}
