"""librdkafka's admin client crashes if it reads or sets offsets while their coordinator starts."""

import subprocess
import sys

from contract_tests.brokers import Kafka
from contract_tests.waiting import TEST_TIMEOUT

POLL_STATS_SCRIPT = """
import sys, mqkit
with mqkit.connect(sys.argv[1]) as broker:
    broker.producer("jobs").send("a")
    print(flush=True)
    input()
    while True:
        try:
            broker.declare("jobs")
            print(broker.stats("jobs").ready)
            break
        except mqkit.Error:
            pass
"""


def test_using_offsets_during_a_restart_does_not_crash_the_process():
    with Kafka(properties={"broker.session.timeout.ms": 4000}) as kafka:
        command = [sys.executable, "-c", POLL_STATS_SCRIPT, f"{kafka.url}?timeout=60"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            try:
                child.stdout.readline()
                kafka.kill()
                kafka.spawn_process()
                output, _ = child.communicate(b"\n", TEST_TIMEOUT)
            finally:
                child.kill()
    assert (child.returncode, output) == (0, b"1\n")
