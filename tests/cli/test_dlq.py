import os
import pty
import signal

import pytest

import mqkit
from contract_tests.waiting import wait_until


def create_dead_letters(broker, errors, destination="jobs", group=None):
    """Create a dead letter for each of `errors`, with the ids "m0", "m1" and so on."""

    def raise_error(message):
        raise errors[message.payload]

    broker.declare(destination)
    before = broker.stats(destination, group).dead
    with broker.consumer(destination, group=group, retry=mqkit.Retry(attempts=1)).start(
        raise_error
    ):
        broker.producer(destination).send_batch(
            mqkit.Outgoing(index, id=f"m{index}") for index in range(len(errors))
        )
        wait_until(lambda: broker.stats(destination, group).dead == before + len(errors))


@pytest.fixture
def mixed_dead_letters(broker):
    timeouts = [TimeoutError(f"order A{index} took {index}.5 s") for index in range(3)]
    create_dead_letters(broker, [*timeouts, KeyError("email"), mqkit.Reject("fraud")])


def test_errors_that_differ_only_in_ids_are_counted_together(cli, broker, mixed_dead_letters):
    result = cli.run_json("dlq", "list", "jobs")
    assert [(cause["count"], cause["error"]) for cause in result["causes"]] == [
        (3, "TimeoutError: order A0 took 0.5 s"),
        (1, "KeyError: 'email'"),
        (1, "Reject: fraud"),
    ]
    assert "5 dead letters." in cli("dlq", "list", "jobs").stdout
    assert (
        len(cli("dlq", "list", "jobs", "--each", "--limit", 2, "--json").stdout.splitlines()) == 2
    )
    assert broker.stats("jobs").dead == 5


def test_errors_with_different_status_codes_are_counted_apart(cli, broker):
    create_dead_letters(
        broker,
        [OSError(f"HTTP {code} for user {index}") for index, code in enumerate([503, 503, 404])],
    )
    assert [cause["count"] for cause in cli.run_json("dlq", "list", "jobs")["causes"]] == [2, 1]


def test_filters_select_by_reason_error_type_id_and_time(cli, mixed_dead_letters):
    for flags, total in [
        (("--reason", "fraud"), 1),
        (("--reason", "failed", "--error", "Timeout"), 3),
        (("--type", "mqkit.json"), 5),
        (("--type", "other"), 0),
        (("--id", "m0", "--id", "m4"), 2),
        (("--since", "1h"), 5),
        (("--until", "1h"), 0),
        (("--since", "2001-01-01", "--until", "2999-01-01T00:00Z"), 5),
    ]:
        assert cli.run_json("dlq", "list", "jobs", *flags)["total"] == total, flags
    cli("dlq", "list", "jobs", "--since", "2025", code=2)


def test_show_gives_the_payload_and_traceback(cli, mixed_dead_letters):
    details = cli.run_json("dlq", "show", "jobs", "m3")
    assert (details["payload"], details["attempts"]) == (3, 1)
    assert "raise errors[message.payload]" in cli("dlq", "show", "jobs", "m3").stdout
    cli("dlq", "show", "jobs", "nobody", code=3)


def test_an_error_is_shown_as_text(cli, broker):
    create_dead_letters(broker, [ValueError("[bold]\x1b[2J:smile:[/]")])
    for command in (("list",), ("list", "--each"), ("show",)):
        output = cli("dlq", *command, "jobs").stdout
        assert "[bold]\\u001b[2J:smile:[/]" in output and "\x1b" not in output


def test_redrive_needs_a_filter_and_redrives_only_matches(cli, broker, mixed_dead_letters):
    cli("dlq", "redrive", "jobs", code=2)
    cli("dlq", "redrive", "jobs", "--error", "", code=2)
    assert cli.run_json("dlq", "redrive", "jobs", "--all", "--dry-run")["total"] == 5
    assert cli.run_json("dlq", "redrive", "jobs", "--error", "Timeout") == {"redriven": 3}
    assert broker.stats("jobs") == mqkit.Stats(ready=3, in_flight=0, delayed=0, dead=2)


def test_a_redrive_reaches_only_the_group_that_failed(cli, broker):
    topic = mqkit.Topic("orders", groups=["audit", "billing"])
    create_dead_letters(broker, [ValueError()], topic, "billing")
    assert cli.run_json("dlq", "redrive", "orders", "--topic", "--all") == {"redriven": 1}
    assert [broker.stats(topic, group).ready for group in topic.groups] == [1, 1]


@pytest.mark.parametrize("definition", [{"ordered": True}, {"priorities": 2}])
def test_a_wrong_definition_is_an_error_that_names_the_flags(cli, broker, definition):
    broker.declare(mqkit.Queue("jobs", **definition))
    for command in (("stats",), ("dlq", "list"), ("receive",)):
        assert "--ordered, --partitions or --priorities" in cli(*command, "jobs", code=2).stderr


def test_an_interrupted_redrive_loses_nothing(cli, broker):
    create_dead_letters(broker, [ValueError()] * 200)
    process = cli.start_process("dlq", "redrive", "jobs", "--all", "--rate", 1)
    wait_until(lambda: broker.stats("jobs").ready)
    process.send_signal(signal.SIGINT)
    assert "Run it again" in cli.wait_for_exit(process, 130)
    cli("dlq", "redrive", "jobs", "--all")
    received = cli("receive", "jobs", "-n", broker.stats("jobs").ready).stdout
    assert set(map(int, received.split())) == set(range(200))


def test_purge_without_a_terminal_needs_yes(cli, broker, mixed_dead_letters):
    cli("dlq", "purge", "jobs", "--all", input="y\n", code=2)
    assert cli.run_json("dlq", "purge", "jobs", "--reason", "fraud", "--yes") == {"purged": 1}
    assert broker.stats("jobs").dead == 4


@pytest.mark.parametrize(("answer", "code", "dead_count"), [(b"\n", 1, 6), (b"y\n", 0, 1)])
def test_purge_prompts_and_keeps_messages_dead_lettered_during_the_prompt(
    cli, broker, mixed_dead_letters, answer, code, dead_count
):
    controller_fd, terminal_fd = pty.openpty()
    process = cli.start_process("dlq", "purge", "jobs", "--all", stdin=terminal_fd)
    cli.wait_for_output(process, "Delete 5 dead letters")
    create_dead_letters(broker, [ValueError("late")])
    os.write(controller_fd, answer)
    cli.wait_for_exit(process, code)
    os.close(controller_fd)
    os.close(terminal_fd)
    assert broker.stats("jobs").dead == dead_count
