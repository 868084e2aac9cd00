"""`mqkit send` and `receive` change no value, and name the cause of each refusal."""

import io
import json
import signal
import subprocess
from decimal import Decimal

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit.adapter import Record
from mqkit.cli import send_input

pytestmark = pytest.mark.usefixtures("jobs")

APP_SOURCE = """
from dataclasses import dataclass, field
from decimal import Decimal
import msgspec, pydantic, mqkit

@dataclass
class Item:
    cents: int = 0

@dataclass
class Order:
    weight: float = 0
    total: Decimal = Decimal(0)
    items: list[Item] = field(default_factory=list)
    extra: dict = field(default_factory=dict)

class Sparse(msgspec.Struct, omit_defaults=True):
    count: int = 0
    item: Item | None = None

class User(pydantic.BaseModel, validate_by_name=True):
    user_name: str = pydantic.Field("", alias="userName")

@mqkit.schema("price", version=2)
@dataclass
class Price:
    cents: int

mqkit.upcaster(Price, from_version=1)(lambda old: {"cents": old["cents"] * 100})
prices, mixed = mqkit.Queue("prices", Price), mqkit.Queue("mixed", Price | Item)

app = mqkit.App()
app.handler(mqkit.Queue("orders", Order))(lambda message: None)
sparse, users = mqkit.Queue("sparse", Sparse), mqkit.Queue("users", User)
"""
AMOUNT = "12345678901234567.89"
ARRAY = '[{"a": 0.10000000000000000001}, {"a": 2}]'


@pytest.fixture(autouse=True)
def app_file(cli):
    (cli.directory / "shop.py").write_text(APP_SOURCE)


def parse_json(text):
    return json.loads(text, parse_float=Decimal)


def receive_payloads(cli, count):
    output = cli("receive", "jobs", "-n", count, "--timeout", TEST_TIMEOUT).stdout
    return [*map(parse_json, output.splitlines())]


@pytest.mark.parametrize("flags", [(), ("--bare",)])
def test_receive_and_dlq_show_print_every_digit(cli, broker, flags):
    text = f'{{"é😀": {AMOUNT},\n "price": 1.10}}'
    cli("send", "jobs", text, *flags)
    assert cli("receive", "jobs", "--keep", *flags).stdout == f'{{"é😀":{AMOUNT},"price":1.10}}\n'
    output = cli("receive", "jobs", "--keep", "--json", *flags).stdout
    assert output.isascii() and parse_json(output)["payload"] == parse_json(text)
    with broker.consumer("jobs") as consumer:
        consumer.receive(timeout=TEST_TIMEOUT)[0].dead_letter()
    assert AMOUNT in cli("dlq", "show", "jobs", *flags).stdout
    details = parse_json(cli("dlq", "show", "jobs", "--json", *flags).stdout)
    assert details["payload"] == parse_json(text)


@pytest.mark.parametrize("charset", ["utf-8", "utf-16", "iso-8859-1"])
def test_receive_prints_every_digit_of_a_foreign_body(cli, broker, charset):
    bound = broker._bind_destination("jobs")
    body = f'["é",\n{AMOUNT}]'.encode(charset)
    record = Record(body, content_type=f"application/json; charset={charset}")
    bound.handle.adapter.send(bound.channels[0], [record], TEST_TIMEOUT)
    assert cli("receive", "jobs").stdout == f'["é",{AMOUNT}]\n'


def test_receive_with_an_app_prints_fields_that_the_type_lacks(cli):
    text = f'{{"weight":{AMOUNT},"added_later":1}}'
    cli("send", "orders", text, "--create")
    assert cli("receive", "orders", "--app", "shop").stdout == f"{text}\n"


def test_receive_works_with_a_config_that_sets_concurrency(cli):
    (cli.directory / "c.toml").write_text("[destinations.jobs]\nconcurrency = 4")
    cli("send", "jobs", "1")
    assert cli("receive", "jobs", "--config", "c.toml").stdout == "1\n"


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("orders", '{"weight": 1', "invalid JSON"),
        ("orders", '{"weight": 1.0, "wieght": 1}', "no field $.wieght"),
        ("orders", '{"wieght": 1}', "no field $.wieght"),
        ("orders", '{"items": [{}, {"cnets": null}]}', "no field $.items[1].cnets"),
        ("orders", f'{{"weight": {AMOUNT}}}', "round the number at $.weight"),
        ("orders", f'{{"extra": {{"a": [{AMOUNT}]}}}}', "round the number at $.extra.a[0]"),
        ("sparse", '{"count": 0, "item": {"cnets": 0}}', "no field $.item.cnets"),
        ("users", '{"username": "ann"}', "no field $.username"),
    ],
)
def test_send_with_an_app_refuses_what_the_type_would_alter(cli, broker, name, text, error):
    broker.declare(name)
    assert error in cli("send", name, text, "--app", "shop", code=2).stderr
    assert broker.stats(name).ready == 0


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("orders", f'{{"total": {AMOUNT}}}', {"total": AMOUNT}),
        ("orders", '{"weight": 0.10000000000000001}', {"weight": 0.1}),
        ("orders", '{"extra": {"any": 1e2}}', {"extra": {"any": 100}}),
        ("sparse", '{"count": 0, "item": {"cents": 1}}', {"item": {"cents": 1}}),
        ("users", '{"user_name": "ann"}', {"userName": "ann"}),
    ],
)
def test_send_with_an_app_accepts_aliases_and_defaults(cli, name, text, expected):
    cli("send", name, text, "--app", "shop")
    assert cli.run_json("receive", name)["payload"].items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "flags"),
    [("prices", ()), ("prices", ("--type", "price")), ("mixed", ("--type", "price"))],
)
def test_a_payload_is_the_current_version_and_is_not_upcast(cli, name, flags):
    cli("send", name, '{"cents": 5}', "--app", "shop", *flags)
    received = cli.run_json("receive", name)
    assert (received["type"], received["version"], received["payload"]) == (
        "price",
        2,
        {"cents": 5},
    )


def test_an_ambiguous_or_unknown_schema_is_refused(cli):
    arguments = ("send", "mixed", '{"cents": 5}', "--app", "shop")
    assert "fits Price and Item" in cli(*arguments, code=2).stderr
    assert "it has price, Item" in cli(*arguments, "--type", "prise", code=2).stderr


@pytest.mark.parametrize("text", [ARRAY, f"\n{ARRAY}\n\n", ARRAY.replace(", ", ",\n  ")])
def test_an_array_needs_a_format(cli, text):
    errors = cli("send", "jobs", input=text, code=2).stderr
    assert "--format array" in errors and "--format json" in errors and "--text" not in errors
    assert cli.run_json("send", "jobs", "--format", "array", input=text) == {"sent": 2}
    cli("send", "jobs", "--format", "json", input=text)
    assert receive_payloads(cli, 3) == [*parse_json(ARRAY), parse_json(ARRAY)]


def test_an_indented_object_needs_a_format(cli):
    text = '\ufeff{\r\n  "a": 1\r\n}\r\n'
    errors = cli("send", "jobs", input=text, code=2).stderr
    assert "line 1" in errors and "--format json" in errors and "--text" not in errors
    assert "one JSON array" in cli("send", "jobs", "--format", "array", input=text, code=2).stderr
    assert cli.run_json("send", "jobs", "--format", "json", "--id", "m1", input=text) == {
        "id": "m1"
    }
    assert receive_payloads(cli, 1) == [{"a": 1}]


def test_lines_that_are_arrays_are_messages(cli):
    cli("send", "jobs", input="[1]\n[2]\n")
    cli("send", "jobs", "--format", "lines", input="[3]\n")
    cli("send", "jobs", "--text", input="[4]\n")
    assert receive_payloads(cli, 4) == [[1], [2], [3], "[4]"]


def test_an_array_resumes_at_an_element(cli):
    flags, text = ("--format", "array", "--id-field", "id"), '[{"id": 1}, {}, {"id": 3}]'
    assert "element 2:" in cli("send", "jobs", *flags, input=text, code=2).stderr
    cli("send", "jobs", *flags, "--start-line", 3, input=text)
    assert receive_payloads(cli, 2) == [{"id": 1}, {"id": 3}]


def test_concatenated_files_may_each_have_a_byte_order_mark(cli):
    cli("send", "jobs", input="\ufeff1\r\n\ufeff2\r\n")
    assert receive_payloads(cli, 2) == [1, 2]


def test_cr_separates_lines_only_in_input_without_lf(cli):
    cli("send", "jobs", "--text", input=b"a\rb\r")
    cli("send", "jobs", "--text", input=b"c\rd\ne")
    assert receive_payloads(cli, 4) == ["a", "b", "c\rd", "e"]


@pytest.mark.parametrize(
    ("text", "cause"), [('{"a": NaN}', "JSON has no NaN"), ('{"a": 1,}', "trailing comma")]
)
def test_a_syntax_error_names_its_cause(cli, text, cause):
    errors = cli("send", "jobs", input=text, code=2).stderr
    assert cause in errors and "--text" not in errors and "--format" not in errors
    assert cause in cli("send", "jobs", "--format", "array", input=f"[{text}]", code=2).stderr


def test_empty_input_succeeds_unless_it_had_to_create_the_destination(cli):
    assert cli.run_json("send", "jobs", "--create", input="") == {"sent": 0}
    assert "did not create" in cli("send", "other", "--create", input="", code=1).stderr


def test_a_payload_over_the_nesting_limit_is_refused(cli):
    assert "nested" in cli("send", "jobs", "[" * 300 + "]" * 300, code=2).stderr


def test_a_line_over_the_limit_is_refused_and_can_be_skipped(cli):
    lines = b"1\n" + b"2" * (send_input.MAX_LINE_BYTES + 1) + b"\n3\n"
    errors = cli("send", "jobs", input=lines, code=2).stderr
    assert "line 2: it exceeds the limit of 16,777,216 bytes" in errors
    assert "--start-line 2" in errors
    assert "exceeds" in cli("send", "jobs", "--format", "json", input=lines, code=2).stderr
    cli("send", "jobs", "--start-line", 3, input=lines)
    assert receive_payloads(cli, 2) == [1, 3]


def test_the_rest_of_a_line_over_the_limit_is_not_read():
    stream = io.BytesIO(b"1" * (8 << 20))
    with pytest.raises(mqkit.PayloadError, match="line 1: it exceeds"):
        list(send_input.read_lines(stream, 1 << 20, 1))
    assert stream.tell() <= 2 << 20


def test_sigterm_while_reading_reports_the_line_to_resume_at(cli, broker):
    process = cli.start_process("send", "jobs", stdin=subprocess.PIPE, bufsize=0)
    with process.stdin:
        process.stdin.write(b"1\n" * 10)
        wait_until(lambda: broker.stats("jobs").ready == 10)
        process.terminate()
        output = cli.wait_for_exit(process, 130)
    assert "Sent: 10 messages" in output and "--start-line 11" in output


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_a_batch_leaves_no_unknown_outcome(cli, broker, monkeypatch, stop_signal):
    send_batch = mqkit.Producer.send_batch

    def send_after_signal(producer, messages):
        signal.raise_signal(stop_signal)
        return send_batch(producer, messages)

    monkeypatch.setattr(mqkit.Producer, "send_batch", send_after_signal)
    monkeypatch.setattr(send_input, "_BATCH_SIZE", 2)
    report = cli.run_json("send", "jobs", input="1\n2\n3\n", code=130)
    assert report == {"sent": 2, "next_line": 3, "missed": []}
    assert broker.stats("jobs").ready == 2
