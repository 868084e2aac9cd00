import os

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT


@pytest.fixture
def broker(cli):
    """Has a blob store, and one message in "jobs" whose payload is a blob."""
    os.environ["MQKIT_BLOBS"] = str(cli.directory / "blobs")  # `cli` restores it.
    with mqkit.connect() as broker:
        broker.producer("jobs").send("x" * broker.limits("jobs").max_bytes)
        yield broker


def count_blobs(cli):
    return len(list(cli.directory.glob(f"blobs/jobs/{'?' * 32}")))


def prune_blobs(cli, *flags, code=0):
    return cli.run_json("blobs", "prune", "jobs", "--older-than", "0s", *flags, code=code)["jobs"]


def test_prune_deletes_a_blob_only_once_its_message_is_finished(cli, broker):
    assert "kept 1 blob" in cli("blobs", "prune", "jobs", "--older-than", "0s", code=1).stderr
    cli("receive", "jobs")
    assert "Deleted 0 blobs" in cli("blobs", "prune", "jobs").stdout
    assert (prune_blobs(cli, "--dry-run"), count_blobs(cli)) == (1, 1)
    assert (prune_blobs(cli), count_blobs(cli)) == (1, 0)


def test_force_skips_the_backlog_check(cli, broker):
    assert (prune_blobs(cli, "--force"), count_blobs(cli)) == (1, 0)


def test_prune_refuses_a_wrong_name_or_definition(cli, broker):
    cli("blobs", "prune", "jbos", code=3)
    cli("blobs", "prune", "jobs", "--topic", "--older-than", "0s", "--force", code=2)
    assert count_blobs(cli) == 1


def test_the_blob_of_a_moved_message_survives_the_source(cli, broker):
    cli("move", "jobs", "--from", cli.url, "--to", "sqlite:///target.db")
    assert prune_blobs(cli, code=1) == 0
    broker.delete("jobs")
    with mqkit.connect("sqlite:///target.db") as target:
        (message,) = target.consumer("jobs").receive(timeout=TEST_TIMEOUT)
        assert len(message.payload) == target.limits("jobs").max_bytes
