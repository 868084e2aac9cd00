"""When `mqkit move` may exit with 0, and which broker-specific data it forwards."""

import os
from contextlib import ExitStack
from secrets import token_hex

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT
from mqkit import admin
from mqkit.admin.move_target import MoveTarget

URLS_BY_SCHEME = {
    url.partition(":")[0]: url for url in os.environ.get("MQKIT_TEST_URLS", "").split()
}


@pytest.fixture(autouse=True)
def short_idle_timeout(monkeypatch):
    monkeypatch.setattr("mqkit.admin.move_source._LEASE", 1)


def connect_source(stack, scheme, destination):
    if scheme not in URLS_BY_SCHEME:
        pytest.skip(f"MQKIT_TEST_URLS has no {scheme}:// broker")
    os.environ["MQKIT_NAMESPACE"] = f"move-{token_hex(4)}"  # `cli` restores it.
    source = stack.enter_context(mqkit.connect(URLS_BY_SCHEME[scheme]))
    stack.callback(source.delete, destination)
    source.declare(destination)
    return source


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("scheme", ["amqp", "pubsub"])
def test_a_source_that_cannot_count_is_empty_only_after_its_longest_delay(cli, scheme, ordered):
    with ExitStack() as stack:
        connect_source(stack, scheme, mqkit.Queue("jobs", ordered=ordered, partitions=1))
        arguments = ["move", "jobs", "--from", URLS_BY_SCHEME[scheme], "--to", cli.url]
        arguments += ["--partitions", 1, *(["--ordered"] if ordered else [])]
        errors = cli(*arguments, code=1).stderr
        assert "may not be empty" in errors and "--stopped-since" in errors
        cli(*arguments, "--stopped-since", "70m")


def test_stopped_since_waits_for_a_message_that_the_source_withholds(cli, monkeypatch):
    monkeypatch.setattr(admin.Move, "max_hidden_duration", 10**6)
    run_move = admin.Move.run

    def run_until_moved(job, *arguments, **options):
        run_move(job, *arguments, **options)
        if job.counts[0].ready or job.counts[0].delayed:
            job.last_run_started_at += 10**6
        elif not receipts:
            receipts.append(source.producer("jobs").send("late", delay=1.5, timeout=TEST_TIMEOUT))

    monkeypatch.setattr(admin.Move, "run", run_until_moved)
    with ExitStack() as stack:
        source, receipts = connect_source(stack, "amqp", mqkit.Queue("jobs")), []
        url = URLS_BY_SCHEME["amqp"]
        result = cli("move", "jobs", "--from", url, "--to", cli.url, "--stopped-since", "0s")
    assert "Waiting up to" in result.stderr
    assert cli.run_json("receive", "jobs", "--timeout", TEST_TIMEOUT)["id"] == receipts[0].id


@pytest.mark.parametrize(
    ("target_url", "expected"), [("sqlite:///target.db", "typed headers"), ("memory://", None)]
)
def test_native_data_reaches_only_a_broker_of_the_same_kind(
    broker, monkeypatch, target_url, expected
):
    broker.producer("jobs").send(1)
    adapter, written = broker._handle.adapter, []
    subscribe, write_messages = adapter.subscribe, MoveTarget.write_messages

    def subscribe_with_native_data(inlet, terms):
        subscription = subscribe(inlet, terms)
        receive = subscription.receive

        def receive_with_native_data(limit, timeout):
            for delivery in (deliveries := receive(limit, timeout)):
                delivery.native = "typed headers"
            return deliveries

        subscription.receive = receive_with_native_data
        return subscription

    def record_messages(target, records):
        written.extend(records)
        return write_messages(target, records)

    monkeypatch.setattr(adapter, "subscribe", subscribe_with_native_data)
    monkeypatch.setattr(MoveTarget, "write_messages", record_messages)
    with mqkit.connect(target_url) as target:
        admin.Move("jobs", broker, target).run()
    assert [record.native for record in written] == [expected]
