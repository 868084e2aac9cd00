"""No command creates anything from a mistyped name, ignores an option, or reports false success."""

import json
import os
import shlex
from contextlib import ExitStack
from secrets import token_hex

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT
from mqkit import admin

SHARED_URLS = [
    url for url in os.environ.get("MQKIT_TEST_URLS", "").split() if not url.startswith("memory:")
] or ["sqlite:///shared.db"]

APP_SOURCE = """
import mqkit
lazy from shop_queues import emails
lazy from not_installed import OnlyForTyping

app = mqkit.App()
app.handler("charges")(lambda message: None)
app.handler(mqkit.Topic("orders", groups=["audit"]), group="billing")(lambda message: None)
"""


@pytest.fixture(autouse=True)
def app_file(cli):
    (cli.directory / "shop.py").write_text(APP_SOURCE)
    (cli.directory / "shop_queues.py").write_text("import mqkit\nemails = mqkit.Queue('emails')")


@pytest.fixture
def run_app(cli, monkeypatch):
    """Returns a function that runs the app with config `tables`, and stops before consuming."""
    monkeypatch.setattr(mqkit.Workers, "run", lambda self, grace: None)

    def run_with_tables(tables, *flags, code=0):
        (cli.directory / "c.toml").write_text("".join(f"[destinations.{t}]\n" for t in tables))
        return cli("run", "shop:app", "--config", "c.toml", *flags, code=code).stderr

    return run_with_tables


@pytest.mark.parametrize("url", SHARED_URLS, ids=lambda url: url.partition(":")[0])
def test_a_wrong_name_or_kind_is_an_error_and_creates_nothing(cli, url):
    os.environ.update(MQKIT_URL=url, MQKIT_NAMESPACE=f"cli-{token_hex(4)}")  # `cli` restores them.
    topic, queue = mqkit.Topic("orders", groups=["audit", "billing"]), mqkit.Queue("jobs")
    with mqkit.connect() as broker, ExitStack() as stack:
        for destination in (topic, queue):
            stack.callback(broker.delete, destination)
            broker.declare(destination)
        for flags in ((), ("--topic",), ("-g", "audit")):
            assert "--create" in cli("send", "ordrs", 1, *flags, code=3).stderr
        for command in [
            "send orders 1 -g biling",
            "send orders 1 -g billing",
            "send orders 1",
            "send jobs 1 --topic",
            "send jobs 1 --priorities 2",
            "stats ordrs",
            "stats orders",
            "stats orders -g billing -g biling",
            "stats jobs --topic",
            "stats jobs -g billing",
            "receive orders",
            "receive orders -g biling",
            "dlq list orders",
            "dlq redrive orders --all -g biling",
            "move orders -g biling --to sqlite:///target.db --from",
        ]:
            arguments = [*command.split(), url] if command.endswith("--from") else command.split()
            assert cli(*arguments, code=None).exit_code in (2, 3), command
        assert admin.find_groups(broker, topic) in (None, ["audit", "billing"])
        assert not broker.stats(topic).ready and not broker.stats(queue).ready
        cli("send", "orders", 1, "--topic")
        cli("send", "jobs", 2)
        assert cli("receive", "orders", "-g", "audit", "--timeout", TEST_TIMEOUT).stdout == "1\n"


def test_send_creates_only_what_the_app_defines_or_create_requests(cli):
    assert 'mean "charges"' in cli("send", "chargse", 1, "--app", "shop", code=3).stderr
    cli("send", "charges", 1, "--app", "shop", "--priorities", 2, code=3)
    cli("send", "orders", 1, "--app", "shop", "-g", "biling", code=3)
    assert not (cli.directory / "queue.db").exists()
    cli("send", "charges", 1, "--app", "shop")
    cli("send", "jobs", 1, "--create")
    assert [each["ready"] for each in cli.run_json("stats", "charges", "jobs").values()] == [1, 1]


def test_send_accepts_groups_only_if_they_are_all_that_it_reaches(cli):
    assert '"audit"' in cli("send", "orders", 1, "--app", "shop", "-g", "billing", code=2).stderr
    cli("send", "orders", 1, "-g", "audit", "-g", "billing", "--create")
    cli("send", "orders", 2, "-g", "audit", "-g", "billing")
    assert 'mean "billing"' in cli("send", "orders", 3, "-g", "biling", code=3).stderr
    assert "every group" in cli("send", "orders", 3, "-g", "billing", "--create", code=2).stderr
    assert [each["ready"] for each in cli.run_json("stats", "orders", "--topic").values()] == [2, 2]


def test_an_idempotency_key_does_not_change_the_definition(cli, broker, jobs):
    cli("send", "jobs", 1, "--idempotency-key", "k")
    (message,) = broker.consumer("jobs").receive(timeout=TEST_TIMEOUT)
    assert message.idempotency_key == "k"


@pytest.mark.parametrize("flags", [(), ("--app", "shop")])
def test_receive_reads_a_destination_with_dedupe(cli, broker, flags):
    source = "import mqkit\nemails = mqkit.Queue('emails', dedupe=True)"
    (cli.directory / "shop_queues.py").write_text(source)
    cli("declare", "shop")
    cli("send", "emails", 1, "--app", "shop", "--idempotency-key", "k")
    assert cli("receive", "emails", *flags).stdout == "1\n"


@pytest.mark.parametrize(
    ("command", "error"),
    [
        ("send jobs 1 --start-line 2", "--start-line"),
        ("send jobs --start-line 3", "past the end"),
        ("send jobs 1 --format array", "PAYLOAD"),
        ("send jobs --text --format json", "--text"),
        ("send jobs --key a --key-field b", "--key or --key-field"),
        ("send jobs --text --id-field a", "--text"),
        ("send jobs 1 -H a=1 -H a=2", "twice"),
        ("send jobs --id-field ''", "id-field is empty"),
        ("send jobs 1 --url ''", "url is empty"),
        ("send jobs 1 --create --url memory://", "would be lost"),
        ("declare shop --url memory://", "would be lost"),
        ("receive jobs --follow --count 2", "--count"),
        ("receive jobs --follow --timeout 1s", "--timeout"),
        ("stats jobs --interval 2s", "--watch"),
        ("stats jobs --watch --interval 1ms", "100ms"),
        ("dlq show jobs a --id b", "one id"),
        ("dlq purge jobs --yes --id ''", "id is empty"),
        ("verify memory:// --url memory://", "--url"),
        ("verify memory:// --namespace mine", "--namespace"),
        ("move jobs --from a --to b --stopped-since 2999-01-01", "in the past"),
        ("move jobs --from a --to b --stopped-since 1h --follow", "--follow"),
        ("blobs prune jobs", "MQKIT_BLOBS"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(cli, broker, jobs, command, error):
    assert error in cli(*shlex.split(command), input="{}\n", code=2).stderr
    assert broker.stats("jobs").ready == 0


@pytest.mark.parametrize(
    "command", ["list", "list --each", "redrive --dry-run", "redrive", "purge --yes"]
)
def test_an_unknown_dead_letter_id_is_not_found(cli, broker, command):
    broker.producer("jobs").send(1, id="known")
    with broker.consumer("jobs") as consumer:
        consumer.receive(timeout=TEST_TIMEOUT)[0].dead_letter()
    result = cli("dlq", *command.split(), "jobs", "--id", "known", "--id", "nope", code=3)
    assert "matches --id nope." in result.stderr
    assert broker.stats("jobs").dead == (command not in ("redrive", "purge --yes"))


def test_plan_and_declare_include_a_lazily_imported_destination(cli, broker):
    assert [each["name"] for each in cli.run_json("plan", "shop")] == [
        "charges",
        "orders",
        "emails",
    ]
    cli("declare", "shop")
    assert broker.stats("emails").ready == 0


def test_declare_refuses_a_mistyped_group_table(cli):
    (cli.directory / "c.toml").write_text("[destinations.orders.groups.biling]")
    assert 'mean "billing"' in cli("declare", "shop", "--config", "c.toml", code=2).stderr
    assert not (cli.directory / "queue.db").exists()


@pytest.mark.parametrize("flags", [(), ("--shared-config",), ("--processes", 2)])
@pytest.mark.parametrize(
    ("table", "suggestion"), [("chargse", "charges"), ("orders.groups.biling", "billing")]
)
def test_run_refuses_a_mistyped_table(run_app, table, suggestion, flags):
    errors = run_app([table], *flags, code=2)
    assert f"[destinations.{table}]" in errors and f'mean "{suggestion}"' in errors


@pytest.mark.parametrize(
    "tables", [["invoices"], ["orders.groups.shipping"], ["charges", "charges-eu"]]
)
def test_run_accepts_other_services_tables_only_in_a_shared_config(run_app, tables):
    assert "--shared-config" in run_app(tables, code=2)
    run_app(tables, "--shared-config")


def test_run_accepts_tables_for_what_the_app_consumes_lists_or_imports(run_app):
    tables = ["charges", "emails", "orders.groups.audit", "orders.groups.billing"]
    assert "Error" not in run_app(tables)


def test_log_flags_apply_to_an_app_that_configures_logging(cli):
    source = f"{APP_SOURCE}\nimport logging\nlogging.basicConfig(level='ERROR')"
    (cli.directory / "shop.py").write_text(source)
    process = cli.start_process("run", "shop:app", "--json", "--log-level", "info")
    cli.wait_for_output(process, "handling")
    assert json.loads(process.log.read_text().splitlines()[0])["level"] == "INFO"
