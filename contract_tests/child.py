"""The script that `worker_processes.py` runs. It reads its JSON config from standard input."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import mqkit


class ChildProcess:
    def __init__(self, config):
        self.broker = mqkit.connect(config["url"], **config["connect"])
        self.queue = mqkit.Queue(**config["queue"])
        self.journal = Path(config["journal"])

    def write_event(self, kind, name=None, attempt=None):
        event = {"kind": kind, "name": name, "attempt": attempt, "pid": os.getpid()}
        with self.journal.open("a") as journal:
            journal.write(json.dumps(event | {"timestamp": time.time()}) + "\n")

    def run_consumer(self, **options):
        if "retry" in options:
            options["retry"] = mqkit.Retry(**options["retry"])
        self.broker.consumer(self.queue, **options).start(self.handle_message)
        self.write_event("ready")
        # Exit when the parent process exits, even if it was killed.
        parent_pid = os.getppid()
        while os.getppid() == parent_pid:
            time.sleep(1)
        os._exit(0)

    def handle_message(self, message):
        name = message.payload["name"]
        self.write_event("start", name, message.attempt)
        match message.payload["action"]:
            case "crash":
                os._exit(1)
            case "kill once" if not (marker_file := self.journal.with_name("killed")).exists():
                marker_file.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            case "fail once" if message.attempt == 1:
                raise ValueError("boom")
            case "hang":
                threading.Event().wait()
            case "reject when cancelled":
                while not message.cancelled:
                    time.sleep(0.05)
                self.write_event("cancelled", name)
                raise mqkit.Reject("stale")
        self.write_event("done", name, message.attempt)

    def send_and_exit(self, count):
        producer = self.broker.producer(self.queue)
        producer.send(0)
        for number in range(1, count):
            producer.send_nowait(number)

    def send_across_fork(self):
        producer = self.broker.producer(self.queue)
        producer.send("before")
        producer.send_nowait("buffered")
        if (child_pid := os.fork()) == 0:
            signal.alarm(90)
            producer.send("child")
            producer.send_nowait("child, buffered")
            self.broker.close()
            os._exit(0)
        producer.send("parent")
        status = os.waitpid(child_pid, 0)[1]
        producer.send("after")
        self.broker.close()
        sys.exit(os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    config = json.load(sys.stdin)
    getattr(ChildProcess(config), config["program"])(**config["options"])
