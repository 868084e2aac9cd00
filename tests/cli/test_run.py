import json
import os
import re
import signal
import socket
import sqlite3
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until

APP_SOURCE = """
import os, pathlib, time
import mqkit

app = mqkit.App()

@app.handler("jobs", retry=mqkit.Retry(attempts=2, delay=0), prefetch=1)
def handle_job(message):
    pathlib.Path(f"started-{os.getpid()}").touch()
    while message.payload == "wait" and not os.path.exists("release"):
        time.sleep(0.01)
    if message.payload == "fail":
        raise ValueError("\\x1b[2J")
"""
HTTP_FLAGS = ("--http", "127.0.0.1:0")


@pytest.fixture(autouse=True)
def app_file(cli):
    (path := cli.directory / "shop.py").write_text(APP_SOURCE)
    return path


def get_started_pids(cli):
    return [int(path.name.partition("-")[2]) for path in cli.directory.glob("started-*")]


def get_url(cli, process, path):
    cli.wait_for_output(process, "serving")
    port = re.search(r"127\.0\.0\.1:(\d+)", process.log.read_text())[1]
    with closing(HTTPConnection("127.0.0.1", int(port), timeout=TEST_TIMEOUT)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def get_metrics(cli, process):
    families = text_string_to_metric_families(get_url(cli, process, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {sample.labels.get("state", sample.name): sample.value for sample in samples}


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_lets_the_running_handler_finish(cli, broker, processes, stop_signal):
    broker.producer("jobs").send("wait")
    process = cli.start_process(
        "run", "shop:app", "-p", processes, "--grace", TEST_TIMEOUT, *HTTP_FLAGS
    )
    wait_until(
        lambda: get_started_pids(cli) and process.log.read_text().count("handling") == processes
    )
    (os.killpg if stop_signal == signal.SIGINT else os.kill)(process.pid, stop_signal)
    wait_until(lambda: get_url(cli, process, "/readyz")[0] == 503)
    assert get_url(cli, process, "/livez")[0] == 200
    (cli.directory / "release").touch()
    assert "Traceback" not in cli.wait_for_exit(process)
    assert broker.stats("jobs") == mqkit.Stats(0, 0, 0, 0)


def test_metrics_are_summed_across_processes_and_their_restarts(cli, broker):
    process = cli.start_process("run", "shop:app", "--processes", 2, *HTTP_FLAGS)
    producer = broker.producer("jobs")
    producer.send_batch(["wait", "wait"])
    wait_until(lambda: len(get_started_pids(cli)) == 2)
    (cli.directory / "release").touch()
    wait_until(lambda: get_metrics(cli, process).get("mqkit_handled_total") == 2)
    for pid in get_started_pids(cli):
        os.kill(pid, signal.SIGKILL)
    cli.wait_for_output(process, "killed by signal 9")
    producer.send_batch([1, 2, 3, "fail"])
    expected = {
        "mqkit_handled_total": 5,
        "mqkit_retried_total": 1,
        "mqkit_dead_lettered_total": 1,
        "mqkit_duplicates_total": 0,
        "mqkit_handler_seconds_count": 7,
        "mqkit_message_age_seconds_count": 7,
        "ready": 0,
        "dead": 1,
    }
    wait_until(lambda: expected.items() <= get_metrics(cli, process).items())
    assert json.loads(get_url(cli, process, "/backlog")[1])["jobs"]["dead"] == 1
    assert "\x1b" not in process.log.read_text()


def test_an_idle_worker_is_healthy_and_a_stuck_one_is_not(cli, broker, app_file):
    app_file.write_text(f"""{APP_SOURCE.replace("def handle_job", "async def handle_job")}
from mqkit._engine.consume import runner
runner._STUCK_DELAY = 1
""")
    process = cli.start_process("run", "shop:app", *HTTP_FLAGS)
    wait_until(lambda: get_url(cli, process, "/readyz") == (200, "ready\n"))
    assert get_url(cli, process, "/livez")[0] == 200
    broker.producer("jobs").send("wait")
    wait_until(lambda: get_url(cli, process, "/livez") == (503, "stuck\n"))
    (cli.directory / "release").touch()
    wait_until(lambda: get_url(cli, process, "/livez")[0] == 200)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_process_is_replaced_if_its_handler_outlives_max_runtime(
    cli, broker, app_file, processes
):
    app_file.write_text(f"""{APP_SOURCE.replace("prefetch=1", "max_runtime=0.2")}
import atexit
atexit.register(print, "exit handlers ran")
""")
    receipt = broker.producer("jobs").send("wait")
    process = cli.start_process("run", "shop:app", "-p", processes, *HTTP_FLAGS)
    cli.wait_for_output(process, "a handler is still running after max_runtime")
    wait_until(lambda: process.log.read_text().count("handling jobs") > processes)
    broker.producer("jobs").send(1)
    wait_until(lambda: broker.stats("jobs") == mqkit.Stats(0, 0, 0, 1))

    log = process.log.read_text()
    assert "(handler_overdue)" in log and receipt.id in log and "exit handlers ran" in log
    process.terminate()
    cli.wait_for_exit(process)


@pytest.mark.parametrize("flags", [("--max-messages", 2), ("--max-memory", "250M")])
def test_a_process_is_recycled_at_its_limit(cli, broker, app_file, flags):
    app_file.write_text(f"""{APP_SOURCE}
    leaked.append(b"x" * (120 << 20))
    os.write(1, b"leaked %d " % len(leaked))  # One write, which a log record cannot split.
    time.sleep(0.5)

leaked = []
""")
    broker.producer("jobs").send_batch(range(5))
    process = cli.start_process("run", "shop:app", *flags)
    wait_until(lambda: broker.stats("jobs") == mqkit.Stats(0, 0, 0, 0))
    process.terminate()

    log = cli.wait_for_exit(process)
    counts = re.findall(r"leaked (\d)", log)
    assert counts == ["1", "2", "1", "2", "1"] or flags[0] == "--max-memory"
    assert len(counts) == 5 and counts.count("1") > 1 and flags[0] in log


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--max-memory", "512"), "a size such as"),
        (("--max-memory", "1M"), "used at start"),
        (("--max-messages", 1, "--url", "memory://"), "would lose"),
    ],
)
def test_an_unusable_limit_is_refused(cli, flags, expected):
    assert expected in cli.wait_for_exit(cli.start_process("run", "shop:app", *flags), code=2)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_handler_that_outlasts_the_grace_is_reported(cli, broker, processes):
    receipt = broker.producer("jobs").send("wait")
    process = cli.start_process("run", "shop:app", "-p", processes, "--grace", "100ms")
    wait_until(lambda: get_started_pids(cli))
    process.terminate()
    assert f"will run again: '{receipt.id}'" in cli.wait_for_exit(process, code=1)
    assert broker.stats("jobs") == mqkit.Stats(1, 0, 0, 0)


def test_a_worker_without_its_broker_is_alive_but_not_ready(cli):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{unused_socket.getsockname()[1]}"
        process = cli.start_process("run", "shop:app", "--url", url, *HTTP_FLAGS)
        paths = ("/livez", "/readyz", "/backlog", "/metrics")
        assert [get_url(cli, process, path)[0] for path in paths] == [200, 503, 503, 200]
    assert "hunter2" not in process.log.read_text()


def test_reload_survives_a_broken_edit(cli, broker, app_file):
    process = cli.start_process("run", "shop:app", "--reload")
    cli.wait_for_output(process, "handling jobs")
    app_file.write_text("def (")
    cli.wait_for_output(process, "starts again when a file changes")
    app_file.write_text(APP_SOURCE.replace('"jobs"', '"chores"'))
    cli.wait_for_output(process, "handling chores")


def test_children_that_cannot_start_end_the_run(cli):
    process = cli.start_process(
        "run", "shop:app", "-p", 2, env=os.environ | {"MQKIT_CREATE": "false"}
    )
    assert "mqkit declare" in cli.wait_for_exit(process, 2)


def test_children_stop_when_their_parent_is_killed(cli):
    process = cli.start_process("run", "shop:app", "--reload")
    cli.wait_for_output(process, "handling jobs")
    process.kill()
    cli.wait_for_output(process, "stopped")


def test_json_logs_have_the_message_as_fields(cli, broker):
    broker.producer("jobs").send("fail", id="m1")
    process = cli.start_process("run", "shop:app", "--json")
    cli.wait_for_output(process, "dead-lettered")
    process.terminate()
    entries = [json.loads(line) for line in cli.wait_for_exit(process).splitlines()]
    fields = [
        (each["message_id"], each["destination"], each["attempt"])
        for each in entries
        if "attempt" in each
    ]
    assert fields == [("m1", "jobs", 1), ("m1", "jobs", 2)]


def test_tracing_starts_when_the_app_sets_a_provider(cli, broker, app_file):
    app_file.write_text(
        APP_SOURCE
        + """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
"""
    )
    broker.producer("jobs").send(1)
    cli.wait_for_output(cli.start_process("run", "shop:app"), '"name": "process jobs"')


def test_verify_prints_what_holds_and_leaves_nothing(cli):
    process = cli.start_process("verify", cli.url, "-k", "test_results", "--jobs", 1, "--json")
    rows = json.loads(cli.wait_for_exit(process))["rows"]
    assert (rows["Results"]["verdict"], rows["Priorities"]["verdict"]) == ("holds", "not run")
    with closing(sqlite3.connect(cli.directory / "queue.db")) as database:
        assert database.execute("SELECT * FROM mqkit_channels").fetchall() == []
