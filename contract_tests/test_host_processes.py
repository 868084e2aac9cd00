"""Sending from a process whose host forks in C, patches threading or logs through mqkit."""

import subprocess
import sys
import textwrap

import pytest

from .waiting import TEST_TIMEOUT, wait_until

pytestmark = pytest.mark.processes

PREAMBLE = """
import os, sys, mqkit

queue = mqkit.Queue("jobs", partitions=2)

def connect():
    return mqkit.connect(sys.argv[1], namespace=sys.argv[2])
"""


def run_script(harness, script, first_line=""):
    """Run `first_line`, `PREAMBLE` and `script` in a subprocess, and return its output lines."""
    source = first_line + PREAMBLE + textwrap.dedent(script)
    command = [sys.executable, "-c", source, harness.url, harness.options["namespace"]]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TEST_TIMEOUT)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def wait_for_payloads(harness, queue, expected):
    recorder = harness.start_consumer(queue)
    wait_until(
        lambda: set(expected) <= set(recorder.succeeded_payloads),
        lambda: repr(recorder.succeeded_payloads),
    )


@pytest.mark.proves("threads and fork")
@pytest.mark.parametrize("last_call", ["pass", "broker.declare(queue)"])
def test_children_forked_in_c_send_with_their_own_ids_and_connections(harness, last_call):
    queue = harness.create_queue()
    ids = run_script(
        harness,
        f"""
        import ctypes, signal

        producer = (broker := connect()).producer(queue)
        print(producer.send("parent").id, flush=True)
        {last_call}
        for name in ("first", "second"):
            if (pid := ctypes.PyDLL(None).fork()) == 0:
                signal.alarm(80)
                print(producer.send(name).id, flush=True)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        print(producer.send("parent again").id)
        """,
    )
    assert len(set(ids)) == 4
    wait_for_payloads(harness, queue, ["parent", "first", "second", "parent again"])


@pytest.mark.proves(10)
def test_a_process_patched_by_gevent_works_or_is_refused_at_connect(harness):
    pytest.importorskip("gevent")
    harness.create_queue()
    lines = run_script(
        harness,
        """
        import gevent, gevent.queue

        try:
            broker = connect()
        except mqkit.ConfigError as error:
            sys.exit(print(str(error).partition(",")[0]))
        with broker:
            producer, payloads = broker.producer(queue), gevent.queue.Queue()
            gevent.joinall([gevent.spawn(producer.send, n) for n in range(3)], raise_error=True)
            producer.send_batch([3])
            producer.send_nowait(4).result()
            broker.consumer(queue).start(lambda message: payloads.put(message.payload))
            print(sorted(payloads.get() for _ in range(5)))
        """,
        first_line="from gevent import monkey; monkey.patch_all()",
    )
    if harness.broker.url.scheme in ("kafka", "pubsub"):
        assert lines == ["gevent has patched threading"]
    else:
        assert lines == ["[0, 1, 2, 3, 4]"]


@pytest.mark.proves(1)
def test_a_root_logging_handler_can_send_every_record(harness):
    queue = harness.create_queue()
    lines = run_script(
        harness,
        """
        import logging

        class SendingHandler(logging.Handler):
            def emit(self, record):
                producer.send(record.getMessage())
                print(record.name, flush=True)

        with connect() as broker:
            producer, log = broker.producer(queue), logging.getLogger("application")
            logging.basicConfig(level="DEBUG", handlers=[SendingHandler()])
            log.info("first")
            log.info("second")
            logging.root.handlers.clear()
        """,
    )
    assert lines == ["application", "application"]
    wait_for_payloads(harness, queue, ["first", "second"])
