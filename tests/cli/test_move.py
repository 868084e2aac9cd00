import json
import os
import time
from contextlib import ExitStack, closing
from secrets import token_hex

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from mqkit._wire.metadata import decode_metadata
from mqkit.adapter import Delivery, Place, Record
from mqkit.admin.move import Move
from mqkit.admin.move_source import _create_record

BROKER_URLS = os.environ.get("MQKIT_TEST_URLS", "").split() or ["memory://"]


@pytest.fixture
def target_broker(cli):
    url = f"sqlite:///{cli.directory}/other.db"
    with mqkit.connect(url) as broker:
        yield broker


def receive_messages(broker, destination, count, group=None):
    result = []
    with broker.consumer(destination, group=group) as consumer:
        while len(result) < count:
            batch = consumer.receive(count - len(result), timeout=TEST_TIMEOUT)
            assert batch, result
            result += batch
            for message in batch:
                message.ack()
    return result


def reject_next_message(broker, destination, group=None):
    with broker.consumer(destination, group=group, prefetch=1) as consumer:
        (message,) = consumer.receive(timeout=TEST_TIMEOUT)
        message.dead_letter("fraud")
    return message.id


@pytest.mark.parametrize("url", BROKER_URLS, ids=[url.partition(":")[0] for url in BROKER_URLS])
def test_keys_order_and_dead_letters_survive_a_round_trip_through_each_broker(url, tmp_path):
    topic = mqkit.Topic("orders", groups=["billing"], ordered=True, partitions=2)
    local_url, remote_url = (
        f"sqlite:///{tmp_path}/q.db",
        f"{url}{'&' if '?' in url else '?'}timeout=60",
    )
    namespace = f"move-{token_hex(4)}"
    with ExitStack() as stack:
        local, remote = (
            stack.enter_context(mqkit.connect(each, namespace=namespace))
            for each in (local_url, remote_url)
        )
        stack.callback(remote.delete, topic)
        producer = local.producer(topic)
        producer.send("bad", key="é", id="rejected")
        reject_next_message(local, topic, "billing")
        producer.send_batch(
            mqkit.Outgoing(index, key=f"é{index % 3}", id=f"m{index}") for index in range(30)
        )
        for source, target in ((local, remote), (remote, local)):
            move = Move(topic, source, target)
            move.run()
            assert [(moved.ready, moved.dead) for moved in move.counts] == [(30, 1)]
        producer.send_batch(
            mqkit.Outgoing(index, key=f"é{index % 3}", id=f"m{index}") for index in range(30, 33)
        )
        (letter,) = local.dead_letters(topic, "billing")
        assert (letter.id, letter.reason, letter.attempts) == ("rejected", "fraud", 1)
        messages = receive_messages(local, topic, 33, "billing")
        for key in range(3):
            ids = [message.id for message in messages if message.key == f"é{key}"]
            assert sorted(ids, key=lambda id: int(id[1:]) >= 30) == [
                f"m{index}" for index in range(key, 33, 3)
            ]


def test_a_delayed_message_keeps_its_due_time(cli, broker, target_broker):
    earliest = time.time() + 3600
    broker.producer("jobs").send("later", delay=3600)
    latest = time.time() + 3600
    (moved,) = cli.run_json("move", "jobs", "--from", cli.url, "--to", str(target_broker.url))
    assert (moved["delayed"], moved["left"]["delayed"]) == (1, 0)
    bound = target_broker._bind_destination("jobs")
    with closing(
        bound.handle.adapter.browse(bound.list_group_inlets(None)[0], Place.RETRY)
    ) as browser:
        (waiting,) = browser.read(10)
    assert earliest <= decode_metadata(waiting.note, waiting.body).due <= latest


def test_each_group_gets_its_own_backlog_only(cli, broker, target_broker):
    topic = mqkit.Topic("orders", groups=["audit", "billing"])
    broker.producer(topic).send_batch([1, 2, 3])
    receive_messages(broker, topic, 3, "audit")
    cli("move", "orders", "--topic", "--from", cli.url, "--to", str(target_broker.url))
    assert [target_broker.stats(topic, group).ready for group in topic.groups] == [0, 3]


def test_foreign_and_undecodable_messages_arrive_as_they_were(cli, broker, target_broker):
    broker.declare("jobs")
    bound, broken = broker._bind_destination("jobs"), b'{"specversion":"1.0","id":\xff'
    bound.handle.adapter.send(bound.channels[0], [Record(b"plain"), Record(broken)], TEST_TIMEOUT)
    cli("move", "jobs", "--from", cli.url, "--to", str(target_broker.url))
    with target_broker.consumer("jobs").start((seen := []).append):
        wait_until(lambda: seen and target_broker.stats("jobs").dead)
    assert [message.body for message in seen] == [b"plain"]
    assert [letter.body for letter in target_broker.dead_letters("jobs")] == [broken]


def test_a_foreign_message_keeps_the_id_that_its_broker_gave_it():
    record = _create_record(
        Delivery(b"plain", handle=None, id="1-0", sent_at=1e9), now=0, bare=False
    )
    assert decode_metadata(record.note, record.body).event == {
        "id": "1-0",
        "time": "2001-09-09T01:46:40Z",
    }


def test_a_killed_move_loses_nothing_when_run_again(cli, broker, target_broker):
    count = 20_000
    broker.producer("jobs").send_batch(range(count))
    target_broker.declare("jobs")
    process = cli.start_process(
        "move", "jobs", "--from", cli.url, "--to", str(target_broker.url), "--follow"
    )
    wait_until(lambda: target_broker.stats("jobs").ready)
    process.kill()
    cli("move", "jobs", "--from", cli.url, "--to", str(target_broker.url))
    assert broker.stats("jobs") == mqkit.Stats(0, 0, 0, 0)
    arrived = receive_messages(target_broker, "jobs", target_broker.stats("jobs").ready)
    assert {message.payload for message in arrived} == set(range(count))


def test_what_the_target_refuses_stays_at_the_source(broker, target_broker):
    broker.producer("jobs").send_batch(range(100))
    with pytest.raises(mqkit.NotFound):
        Move("jobs", broker, target_broker).run(lambda count: target_broker.delete("jobs"))
    assert broker.stats("jobs").ready == 100 - 16


def test_a_move_that_would_lose_or_skip_messages_is_refused(cli, broker, target_broker):
    broker.producer(mqkit.Queue("ranked", priorities=2)).send(1, priority=1)
    broker.producer(mqkit.Queue("keyed", ordered=True)).send(1, key="a")
    for name, target, code, reason in [
        ("ranked", str(target_broker.url), 2, "more priorities"),
        ("keyed", str(target_broker.url), 2, "ordered"),
        ("ranked", cli.url, 2, "both the source and the target"),
        ("ranked", "memory://", 2, "would be lost"),
        ("missing", str(target_broker.url), 3, "is not on"),
    ]:
        assert reason in cli("move", name, "--from", cli.url, "--to", target, code=code).stderr
    cli("move", "ranked", "--priorities", 2, "--from", cli.url, "--to", str(target_broker.url))
    assert target_broker.stats(mqkit.Queue("ranked", priorities=2)).ready == 1


@pytest.mark.parametrize("url", BROKER_URLS, ids=[url.partition(":")[0] for url in BROKER_URLS])
def test_a_delayed_message_is_moved_or_else_reported(url, cli, target_broker, monkeypatch):
    monkeypatch.setattr("mqkit.admin.move_source._LEASE", 1)  # Shortens the idle timeout.
    namespace = f"move-{token_hex(4)}"
    with mqkit.connect(url, namespace=namespace) as source, ExitStack() as stack:
        stack.callback(source.delete, queue := mqkit.Queue("jobs", partitions=1))
        source.producer(queue).send("later", delay=7200, timeout=TEST_TIMEOUT)
        arguments = ("jobs", "--partitions", 1, "--namespace", namespace, "--json")
        result = cli("move", *arguments, "--from", url, "--to", str(target_broker.url), code=None)
    (moved,) = json.loads(result.stdout)
    assert moved["delayed"] == 1 or "delayed message" in result.stderr
    assert result.exit_code == (moved["left"]["delayed"] != 0)


@pytest.mark.parametrize("url", BROKER_URLS, ids=[url.partition(":")[0] for url in BROKER_URLS])
def test_another_spelling_of_the_source_is_refused_before_any_change(url):
    alias = url.replace("127.0.0.1", "localhost").replace("sqlite:////", "sqlite:////./")
    namespace, queue = f"move-{token_hex(4)}", mqkit.Queue("jobs", ordered=True, partitions=1)
    with ExitStack() as stack:
        local, remote = (
            stack.enter_context(mqkit.connect(each, namespace=namespace)) for each in (url, alias)
        )
        stack.callback(local.delete, queue)
        local.producer(queue).send_batch(mqkit.Outgoing(index, key="a") for index in range(3))
        with pytest.raises(mqkit.ConfigError, match="both the source and the target"):
            Move(queue, local, remote)
        assert [message.payload for message in receive_messages(local, queue, 3)] == [0, 1, 2]


def test_a_link_to_the_source_is_refused(cli, broker):
    broker.producer("jobs").send(1)
    (cli.directory / "link.db").symlink_to("queue.db")
    result = cli("move", "jobs", "--from", cli.url, "--to", "sqlite:///link.db", code=2)
    assert "are one broker" in result.stderr
    assert broker.stats("jobs") == mqkit.Stats(1, 0, 0, 0)


def test_a_move_between_namespaces_of_one_broker_leaves_no_marker(cli, broker):
    broker.producer("jobs").send(1)
    with mqkit.connect(cli.url, namespace="new") as target:
        Move("jobs", broker, target).run()
        assert (broker.stats("jobs").ready, target.stats("jobs").ready) == (0, 1)
        bound = target._bind_destination("jobs")
        with closing(
            bound.handle.adapter.browse(bound.list_group_inlets(None)[0], Place.TRIALS)
        ) as browser:
            assert browser.read(10) == []


def test_a_move_ends_with_nothing_lost_if_an_address_leads_back_to_the_source(cli, broker):
    broker.producer("jobs").send_batch(range(100))
    queue = mqkit.Queue("legacy", address="jobs")
    with (
        mqkit.connect(cli.url, namespace="new") as target,
        pytest.raises(mqkit.ConfigError, match="both the source and the target"),
    ):
        Move(queue, broker, target).run()
    assert broker.stats("jobs") == mqkit.Stats(100, 0, 0, 0)


def test_a_move_that_cannot_be_checked_first_ends_when_messages_repeat(cli, broker, monkeypatch):
    monkeypatch.setattr("mqkit.admin.move.check_distinct", lambda *arguments: False)
    broker.producer("jobs").send_batch(range(5000))
    result = cli("move", "jobs", "--from", cli.url, "--to", "sqlite:///./queue.db", code=2)
    assert "keep coming back" in result.stderr
    assert sorted(message.payload for message in receive_messages(broker, "jobs", 5000)) == list(
        range(5000)
    )
    assert broker.stats("jobs") == mqkit.Stats(0, 0, 0, 0)
