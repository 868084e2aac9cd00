"""`mqkit.testing`: built messages, `drain`, the test clock and hostile delivery."""

import asyncio
from dataclasses import dataclass

import pytest

import mqkit
from mqkit import testing


@mqkit.schema("kit.charge")
@dataclass
class Charge:
    account: str
    cents: int


charges = mqkit.Queue("charges", Charge, dedupe=True)
HOURLY_RETRY = mqkit.Retry(attempts=4, delay=3600, factor=1, jitter=0)


def make_app(handler, destination=charges, **options):
    app = mqkit.App()
    app.handler(destination, **options)(handler)
    return app


def test_a_built_message_is_encoded_and_records_its_first_outcome():
    payload = Charge("a", 5)
    message = testing.message(payload, attempt=3, key="a", headers={"x": "y"}, idempotency_key="k")
    assert message.payload == payload and message.payload is not payload
    assert (message.attempt, message.key, message.headers) == (3, "a", {"x": "y"})
    assert (message.type, message.idempotency_key, message.outcome) == ("kit.charge", "k", None)
    message.retry(7)
    message.ack()
    assert (message.outcome, message.retry_delay) == ("retried", 7)


@pytest.mark.parametrize("payload", [None, 1, "text", b"\0", [1], {"a": None}])
def test_a_message_can_be_built_from_any_plain_payload(payload):
    assert testing.message(payload).payload == payload


@pytest.mark.parametrize("in_place", [False, True])
def test_drain_skips_hours_of_backoff_and_raises_the_handlers_own_exception(mqkit_broker, in_place):
    attempts, error = [], ValueError("boom")

    def handle_message(message):
        attempts.append(message.attempt)
        raise error

    retry = mqkit.Retry(attempts=4, delay=3600, factor=1, jitter=0, in_place=in_place)
    mqkit_broker.producer(charges).send(Charge("a", 1))
    with pytest.raises(ValueError) as raised:
        mqkit_broker.drain(make_app(handle_message, retry=retry))
    assert raised.value is error
    assert attempts == [1, 2, 3, 4]
    assert mqkit_broker.clock.advanced == pytest.approx(3 * 3600, abs=60)
    assert [entry.error for entry in mqkit_broker.dead(charges)] == ["ValueError: boom"]


@pytest.mark.parametrize("in_place", [False, True])
def test_the_clock_can_be_advanced_manually_between_drains(mqkit_broker, in_place):
    attempts = []

    def handle_message(message):
        attempts.append(message.attempt)
        raise ValueError

    app = make_app(handle_message, retry=mqkit.Retry(delays=[600, 600, 600], in_place=in_place))
    mqkit_broker.producer(charges).send(Charge("a", 1))
    mqkit_broker.drain(app, advance=False)
    assert attempts == [1]
    mqkit_broker.drain(app, advance=400)
    assert attempts == [1]
    mqkit_broker.clock.advance(201)
    mqkit_broker.drain(app, advance=False)
    assert attempts == [1, 2]
    mqkit_broker.drain(app, allow_dead=True)
    assert attempts == [1, 2, 3, 4]


def test_a_failed_assertion_is_not_hidden_by_a_successful_retry(mqkit_broker):
    def handle_message(message):
        assert message.attempt > 1, "first attempt"

    mqkit_broker.producer(charges).send(Charge("a", 1))
    with pytest.raises(AssertionError, match="first attempt"):
        mqkit_broker.drain(make_app(handle_message, retry=HOURLY_RETRY))


def test_drain_also_handles_messages_that_handlers_send(mqkit_broker):
    app, emails = mqkit.App(), []

    @app.handler(charges)
    def handle_charge(message):
        mqkit_broker.producer("emails").send_nowait(message.payload.account, delay=86400)

    app.handler("emails")(lambda message: emails.append(message.payload))
    mqkit_broker.producer(charges).send_batch([Charge(name, 1) for name in "abc"])
    mqkit_broker.drain(app)
    assert sorted(emails) == ["a", "b", "c"]
    assert [message.payload for message in mqkit_broker.sent("emails")] == ["a", "b", "c"]


def test_async_handlers_drain_on_the_tests_loop(mqkit_broker):
    async def run_scenario():
        loops = []

        async def handle_message(message):
            loops.append(asyncio.get_running_loop())

        await mqkit_broker.aio.producer(charges).send(Charge("a", 1))
        await mqkit_broker.drain_async(make_app(handle_message))
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(run_scenario())


def collect_hostile_runs(seed, destination, **options):
    runs = []
    with testing.TestBroker(hostile=seed) as broker:
        for number in range(10):
            broker.producer(destination).send(number, **options)
        broker.drain(
            make_app(lambda message: runs.append(message.payload), destination, prefetch=1)
        )
    return runs


def test_hostile_delivery_duplicates_and_reorders_deterministically_for_a_seed():
    runs = collect_hostile_runs(1, mqkit.Queue("jobs"))
    assert (
        runs
        == collect_hostile_runs(1, mqkit.Queue("jobs"))
        != collect_hostile_runs(2, mqkit.Queue("jobs"))
    )
    assert runs != sorted(runs)
    assert {runs.count(number) for number in range(10)} == {2, 3}


def test_hostile_delivery_preserves_the_order_and_dedupe_guarantees():
    runs = collect_hostile_runs(1, mqkit.Queue("jobs", ordered=True, dedupe=True), key="k")
    # Dedupe drops duplicate deliveries, but a crash before the completion record repeats each run.
    assert runs == sorted([*range(10)] * 2)


@pytest.mark.mqkit_hostile(seed=3)
def test_the_marker_exposes_a_handler_that_is_not_idempotent(mqkit_broker):
    balance = []
    mqkit_broker.producer(charges).send(Charge("a", 5))
    mqkit_broker.drain(make_app(lambda message: balance.append(message.payload.cents)))
    assert sum(balance) == 10


def test_the_test_broker_ignores_the_config_and_store_environment_variables(monkeypatch):
    monkeypatch.setenv("MQKIT_CONFIG", "missing.toml")
    monkeypatch.setenv("MQKIT_STORE", "nonsense://")
    with testing.TestBroker() as broker:
        assert broker.has_store


def test_an_unknown_type_is_deferred_for_an_hour_and_dead_lettered_with_no_attempt(mqkit_broker):
    @mqkit.schema("kit.charge", version=2)
    @dataclass
    class ChargeV2:
        account: str

    mqkit_broker.producer(mqkit.Queue("charges", ChargeV2)).send(ChargeV2("a"))
    app = make_app(lambda message: None)
    mqkit_broker.drain(app, advance=3500)
    assert mqkit_broker.dead(charges) == []
    mqkit_broker.drain(app, advance=200)
    assert [(entry.reason, entry.attempts) for entry in mqkit_broker.dead(charges)] == [
        ("unknown", 0)
    ]


def test_a_completed_key_runs_again_after_its_dedupe_window(mqkit_broker):
    runs = []
    app = make_app(lambda message: runs.append(message.id))
    for elapsed in (0, 23 * 3600, 2 * 3600):
        mqkit_broker.clock.advance(elapsed)
        mqkit_broker.producer(charges).send(
            Charge("a", 1), idempotency_key="k", id=f"after-{elapsed}"
        )
        mqkit_broker.drain(app)
    assert runs == ["after-0", "after-7200"]
