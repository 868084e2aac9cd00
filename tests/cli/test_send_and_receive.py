import json
import os
import signal
import socket
import subprocess
import sys

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.cli.stats import Trend

APP_SOURCE = """
from dataclasses import dataclass
import mqkit

@mqkit.schema("order.placed", version=1)
@dataclass
class Order:
    cents: int

app = mqkit.App()
orders = mqkit.Topic("orders", Order, groups=["audit"])
emails = mqkit.Queue("emails")

@app.handler(orders, group="billing")
def bill_order(message: mqkit.Message[Order]): ...
"""


def receive_payloads(cli, count, *flags):
    output = cli("receive", "jobs", "-n", count, "--timeout", TEST_TIMEOUT, *flags).stdout
    return [json.loads(line) for line in output.splitlines()]


def test_importing_mqkit_loads_neither_the_command_nor_telemetry():
    slow_modules = ["mqkit.cli", "typer", "rich", "opentelemetry", "prometheus_client"]
    check = f"import mqkit, sys; assert not sys.modules.keys() & {slow_modules}"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_message_arrives_with_its_options_and_is_acked(cli, jobs):
    sent = cli.run_json("send", "jobs", '{"a": null}', "--key", "k", "-H", "tenant=a=b")
    received = cli.run_json("receive", "jobs", "--timeout", TEST_TIMEOUT)
    assert (received["id"], received["key"], received["payload"]) == (sent["id"], "k", {"a": None})
    assert received["headers"] == {"tenant": "a=b"}
    assert cli.run_json("stats", "jobs")["jobs"]["backlog"] == 0
    cli("receive", "jobs", "--timeout", "10ms", code=1)


def test_keep_releases_the_messages(cli, jobs):
    cli("send", "jobs", input="1\n2\n3\n")
    assert receive_payloads(cli, 2, "--keep") == [1, 2]
    assert sorted(receive_payloads(cli, 3)) == [1, 2, 3]


def test_a_file_saved_on_windows_reads_the_same(cli, jobs):
    (cli.directory / "in.jsonl").write_bytes('\ufeff{"a":"é\u2028"}\r\n\r\n  \r\n[2]'.encode())
    assert cli.run_json("send", "jobs", "--file", "in.jsonl") == {"sent": 2}
    received = cli("receive", "jobs", "-n", 2, "--json").stdout.splitlines()
    assert [json.loads(line)["payload"] for line in received] == [{"a": "é\u2028"}, [2]]


def test_numbers_are_sent_as_written(cli, jobs, broker):
    cli("send", "jobs", '{"amount": 0.10000000000000000001, "note": null}')
    (message,) = broker.consumer("jobs").receive(timeout=TEST_TIMEOUT)
    assert b"0.10000000000000000001" in message.body


@pytest.mark.parametrize(
    "bad_line", [b"{oops", b'"\xff"', b"NaN", b"1 2", b'"\\ud800"', b"[" * 9999]
)
def test_a_bad_line_is_named_and_the_send_can_resume_after_it(cli, jobs, bad_line):
    lines = b"1\n\n2\n" + bad_line + b"\n3\n"
    result = cli("send", "jobs", "--json", input=lines, code=2)
    assert "line 4:" in result.stderr and "Sent: 2 messages" in result.stderr
    assert json.loads(result.stdout) == {"sent": 2, "next_line": 4, "missed": []}
    cli("send", "jobs", "--start-line", 5, input=lines)
    assert receive_payloads(cli, 3) == [1, 2, 3]


def test_lines_that_the_broker_refuses_are_reported(cli):
    (cli.directory / "shop.py").write_text(APP_SOURCE + "jobs = mqkit.Queue('jobs', max_depth=2)")
    result = cli("send", "jobs", "--app", "shop:app", "--json", input="1\n2\n3\n4\n", code=1)
    assert json.loads(result.stdout) == {"sent": 2, "next_line": 3, "missed": []}
    assert "--start-line 3" in result.stderr


def test_lines_keep_their_numbers_across_reads(cli, jobs):
    lines = "".join(f'"{index:0500}"\n' for index in range(3000)) + "oops\n"
    result = cli("send", "jobs", "--json", input=lines, code=2)
    assert json.loads(result.stdout) == {"sent": 3000, "next_line": 3001, "missed": []}


def test_a_line_is_sent_while_its_pipe_is_still_open(cli, broker):
    broker.declare("jobs")
    process = cli.start_process("send", "jobs", stdin=subprocess.PIPE, bufsize=0)
    with process.stdin:
        process.stdin.write(b"1\n")
        wait_until(lambda: broker.stats("jobs").ready == 1)
    cli.wait_for_exit(process)


def test_an_ordered_queue_takes_its_keys_from_a_field(cli):
    assert "--key-field" in cli("send", "jobs", "--ordered", input="1\n", code=2).stderr
    cli("send", "jobs", "--ordered", "--create", "--key-field", "user", input='{"user": 7}\n')
    assert cli.run_json("receive", "jobs", "--ordered")["key"] == "7"


def test_an_app_gives_the_definition_and_checks_the_payload(cli):
    (cli.directory / "shop.py").write_text(APP_SOURCE)
    assert "cents" in cli("send", "orders", '{"cents": "x"}', "--app", "shop", code=2).stderr
    cli("send", "orders", '{"cents": 5}', "--app", "shop:app")
    received = cli.run_json("receive", "orders", "--group", "billing")
    assert (received["type"], received["payload"]) == ("order.placed", {"cents": 5})
    result = cli.run_json("stats", "orders", "--topic")
    assert {name: counts["ready"] for name, counts in result.items()} == {
        "orders/audit": 1,
        "orders/billing": 0,
    }


def test_receive_does_not_create_a_mistyped_group(cli):
    cli("send", "orders", "1", "--group", "billing", "--create")
    cli("receive", "orders", "--group", "biling", code=3)
    assert [*cli.run_json("stats", "orders", "--topic")] == ["orders/billing"]


def test_bytes_and_terminal_codes_are_printed_as_text(cli, broker):
    broker.producer("jobs").send_batch(["\x1b[2J\x9b[red]\u202e", b"\xff\x1b"])
    output = cli("receive", "jobs", "-n", 2).stdout
    assert [*map(json.loads, output.splitlines())] == ["\x1b[2J\x9b[red]\u202e", "/xs="]
    assert output.isascii() and "\x1b" not in output


def test_payloads_stay_json_on_a_terminal_that_is_not_utf_8(cli, jobs):
    cli("send", "jobs", '"é"')
    process = cli.start_process("receive", "jobs", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert json.loads(cli.wait_for_exit(process)) == "é"


def test_plan_creates_nothing_and_declare_creates_every_resource(cli, broker):
    (cli.directory / "shop.py").write_text(APP_SOURCE)
    assert [result["name"] for result in cli.run_json("plan", "shop:app")] == ["orders", "emails"]
    assert not (cli.directory / "queue.db").exists()
    (cli.directory / "c.toml").write_text("create = false")
    cli("declare", "shop:app", "--config", "c.toml")
    assert broker.stats(mqkit.Topic("orders"), "billing").ready == 0
    assert [*cli.run_json("stats", "--app", "shop")] == ["orders/audit", "orders/billing", "emails"]


def test_expected_errors_have_their_exit_codes_and_hide_secrets(cli):
    cli("stats", "missing", code=3)
    assert "no module" in cli("plan", "nowhere:app", code=2).stderr
    assert "cannot read" in cli("send", "jobs", "--file", "nowhere", code=2).stderr
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"redis://:hunter2@127.0.0.1:{unused_socket.getsockname()[1]}?timeout=0.2"
        result = cli("send", "jobs", "1", "--url", url, code=4)
    assert "not sent" in result.stderr and "hunter2" not in result.output


def test_a_trend_shows_the_rate_and_when_the_queue_will_be_empty():
    trend = Trend()
    for second, ready in enumerate([700, 600, 500]):
        trend.add_sample(second, mqkit.Stats(ready, None, None, second))
    assert [*map(str, trend.get_cells()[4:])] == ["-100", "+1.0", "█▇▆", "5s"]


def test_watch_continues_until_it_is_interrupted(cli, jobs):
    cli("send", "jobs", "1")
    process = cli.start_process("stats", "jobs", "--watch", "--json", "--interval", "100ms")
    cli.wait_for_output(process, '"ready": 1')
    cli("send", "jobs", "2")
    cli.wait_for_output(process, '"ready": 2')
    process.send_signal(signal.SIGINT)
    cli.wait_for_exit(process)
