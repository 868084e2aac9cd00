"""Checks that the docs' code runs, that their commands parse and that their links resolve."""

import ast
import dataclasses
import inspect
import re
import shlex
import sqlite3
from contextlib import closing
from itertools import takewhile
from urllib.parse import urlsplit

import pytest
import typer

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit import admin, cli, integration, sql, testing
from mqkit.config import ConnectOptions
from mqkit.options import ConsumerOptions, SendOptions
from tests.pages import PAGES, collect_anchors, list_code_blocks, list_links
from tests.shell import ROOT, Shell

SERVER_URL = re.compile(r"(?<![\w+])(?!memory|sqlite|https?:)[\w+]+://")

# Replaces the page's title line, so that tracebacks show each block's line numbers in the page.
PRELUDE = "import mqkit, offline"
OFFLINE = """
import sys

def block_network(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise RuntimeError("the code in the docs must not use the network")

sys.addaudithook(block_network)
"""


def has_server_url(code):
    return any(
        isinstance(node, ast.Constant) and SERVER_URL.search(str(node.value))
        for node in ast.walk(ast.parse(code))
    )


def parse_commands(page):
    """Yield the arguments of each `mqkit` command in the shell blocks of `page`."""
    for block in list_code_blocks(page, "sh"):
        for line in block.code.replace("\\\n", " ").splitlines():
            if match := re.search(r"(?:^(?:\w+=\S+ )*|[|&;] )mqkit (.*)", line):
                arguments = shlex.split(match[1], comments=True)
                yield list(
                    takewhile(
                        lambda argument: argument not in ("|", "<", ">", "&", "&&"), arguments
                    )
                )


@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page, "python")])
def test_python_blocks_run_in_order(page, tmp_path):
    script = PRELUDE
    for block in list_code_blocks(page, "python"):
        compile(block.code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if not (block.not_run or has_server_url(block.code)):
            script += "\n" * (block.line_offset - script.count("\n")) + block.code
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    (tmp_path / "offline.py").write_text(OFFLINE)

    with Shell(tmp_path, MQKIT_URL="memory://") as shell:
        shell.run("python -m pytest -q page.py" if "def test_" in script else "python page.py")


@pytest.mark.parametrize("page", [page for page in PAGES if any(parse_commands(page))])
def test_mqkit_commands_use_only_existing_options(page):
    for arguments in parse_commands(page):
        command = typer.main.get_command(cli.app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context("mqkit", arguments)  # Parses without running the command.


def test_the_tutorial_runs_in_a_shell(tmp_path):
    first, second, *_ = list_code_blocks("docs/tutorial.md", "python")
    worker, client, *_ = list_code_blocks("docs/tutorial.md", "sh")
    (tmp_path / "billing.py").write_text(first.code + second.code)
    export = worker.code.splitlines()[0]
    send_command, *inspect_commands = client.code.splitlines()

    with Shell(tmp_path) as shell:
        shell.start(worker.code)
        shell.run(f"{export}\n{send_command}")
        wait_until(lambda: "nothing to charge" in shell.run("\n".join([export, *inspect_commands])))


def test_the_outbox_example_completes_the_transfer(tmp_path):
    code = list_code_blocks("docs/outbox-and-inbox.md", "python")[0].code
    code = re.sub(r'"postgresql.*?"', '"sqlite:///bank.db"', code)
    code = re.sub(r'"redis.*?"', '"memory://"', code)
    assert not has_server_url(code)
    (tmp_path / "transfer.py").write_text(code)

    with (
        closing(sqlite3.connect(tmp_path / "bank.db", timeout=TEST_TIMEOUT)) as bank,
        Shell(tmp_path) as shell,
    ):
        bank.executescript(
            "CREATE TABLE accounts (name, cents);"
            "INSERT INTO accounts VALUES ('alice', 500), ('bob', 0);"
        )
        shell.start("python transfer.py")
        wait_until(lambda: dict(bank.execute("SELECT * FROM accounts")) == {"alice": 0, "bob": 500})


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve_to_files_and_headings(page):
    def is_resolvable(link):
        target = (ROOT / page).parent / link.path if link.path else ROOT / page
        return target.exists() and (not link.fragment or link.fragment in collect_anchors(target))

    relative = [link for link in map(urlsplit, list_links(page)) if not link.scheme]
    broken = [link.geturl() for link in relative if not is_resolvable(link)]
    assert not broken, f"{page} has broken links: {broken}"


def test_every_page_of_the_manual_is_linked_to():
    linked = {
        ((ROOT / page).parent / urlsplit(link).path).resolve()
        for page in PAGES
        for link in list_links(page)
    }
    manual = [page for page in PAGES if page.startswith("docs/")]
    assert [page for page in manual if (ROOT / page).resolve() not in linked] == []


def test_the_api_reference_mentions_every_public_name():
    public = {*ConnectOptions.__annotations__, *SendOptions.__annotations__}
    for module in (mqkit, admin, integration, sql, testing):
        public |= {*module.__all__}
    for options in (ConsumerOptions, mqkit.Queue, mqkit.Topic, mqkit.Group, mqkit.Retry):
        public |= {field.name for field in dataclasses.fields(options)}
    classes = ("Broker", "Consumer", "DeadLetters", "Message", "Producer", "Receipt")
    for cls in (
        *(getattr(api, name) for api in (mqkit, mqkit.aio) for name in classes),
        *(mqkit.App, mqkit.Workers, mqkit.DeadLetter, mqkit.Observer, mqkit.Stats, mqkit.Plan),
    ):
        for name, member in inspect.getmembers(cls):
            if not name.startswith("_"):
                public.add(name)
                if inspect.isfunction(member):
                    public |= {*inspect.signature(member).parameters} - {"self"}

    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    documented = {
        word for code in re.findall("`(.+?)`", reference) for word in re.findall(r"\w+", code)
    }
    assert not (missing := public - documented), f"docs/api.md lacks {sorted(missing)}"
