import os

import pytest
from sqlalchemy import create_engine

from contract_tests.waiting import wait_until
from mqkit.sql import Outbox, create_tables


@pytest.fixture
def add_row(cli):
    os.environ["MQKIT_DATABASE"] = url = f"sqlite:///{cli.directory}/shop.db"  # `cli` restores it.
    create_tables(engine := create_engine(url))

    def add_message(destination, payload, **options):
        with engine.begin() as connection:
            Outbox().add(connection, destination, payload, **options)

    yield add_message
    engine.dispose()


def test_the_relay_sends_until_it_is_stopped(cli, broker, add_row):
    add_row("jobs", 1)
    cli("outbox", "relay", "--once", "--url", "memory://", code=2)
    assert cli.run_json("outbox", "status")["waiting"] == 1
    assert cli.run_json("outbox", "relay", "--once") == {"sent": 1}
    process = cli.start_process("outbox", "relay")
    add_row("jobs", 2)
    wait_until(lambda: broker.stats("jobs").ready == 2)
    process.terminate()
    cli.wait_for_exit(process)
    assert "0 waiting" in cli("outbox", "status").stdout


def test_a_row_that_was_set_aside_can_be_retried_or_discarded(cli, broker, add_row):
    add_row("jobs", "x" * broker.limits("jobs").max_bytes, id="huge")
    for subcommand, result_key in (("retry", "retried"), ("discard", "discarded")):
        assert "Set aside 1 row" in cli("outbox", "relay", "--once", code=1).stderr
        assert "huge" in cli("outbox", "status").stdout
        (row,) = cli.run_json("outbox", "status")["rows"]
        assert cli.run_json("outbox", subcommand, row["row"]) == {result_key: 1}
    assert cli.run_json("outbox", "status")["set_aside"] == 0


@pytest.mark.parametrize("subcommand", ["retry", "discard"])
def test_a_row_that_was_not_set_aside_is_not_found(cli, add_row, subcommand):
    add_row("jobs", 1)
    assert "2 rows" in cli("outbox", subcommand, 1, 999, code=3).stderr
    assert cli.run_json("outbox", "status")["waiting"] == 1
