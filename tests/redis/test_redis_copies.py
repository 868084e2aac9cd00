"""Message ids, and what retry, dead-letter and redrive copies keep of another client's entry."""

import asyncio
from itertools import chain

import pytest

import mqkit
from contract_tests.waiting import TEST_TIMEOUT, wait_until
from tests.adapters import receive_one

QUEUE = mqkit.Queue("jobs", address="events", envelope=False)
KEY_PREFIX = "mqkit:at:{events}:jobs"


def read_fields(native, stream):
    """Return the fields of the stream's only entry, with repeated names."""
    [(_, fields)] = native.eval("return redis.call('XRANGE', KEYS[1], '-', '+')", 1, stream)
    return fields


def fail_until_dead(broker):
    """Fail every attempt until there is a dead letter, and return what the handler saw."""
    seen = []

    def fail_message(message):
        seen.append((message.id, message.payload, dict(message.headers)))
        raise ValueError

    with broker.consumer(QUEUE, retry=mqkit.Retry(delays=[0.01])) as consumer:
        consumer.start(fail_message)
        wait_until(lambda: broker.stats(QUEUE).dead)
    return seen


@pytest.mark.parametrize(
    ("body_field", "pairs"),
    [
        ("body", [(b"hop", b"a"), (b"body", b"1"), (b"hop", b"\xff")]),
        ("body", [(b"order", b"A1"), (b"cents", b"995")]),
        ("data", [(b"data", b"1"), (b"body", b"a header")]),
        ("*", [(b"body", b"a member"), (b"content-type", b"a member too")]),
    ],
)
def test_retry_dead_letter_and_redrive_copies_keep_the_fields(server, native, body_field, pairs):
    fields = [*chain(*pairs)]
    native.execute_command("XADD", "events", "*", *fields)

    with mqkit.connect(f"{server.url}?field={body_field}") as broker:
        first_attempt, second_attempt = fail_until_dead(broker)
        dead = read_fields(native, f"{KEY_PREFIX}:dead")
        broker.dead_letters(QUEUE).redrive(all=True)
        redriven = read_fields(native, f"{KEY_PREFIX}:retry")
        message = receive_one(broker, QUEUE)

    assert dead[: len(fields)] == redriven[: len(fields)] == fields
    assert first_attempt == second_attempt == (message.id, message.payload, message.headers)


@pytest.mark.parametrize(
    "fields",
    [
        {"mqkit-headers": '{"a":"\\ud800"}'},
        {"mqkit-headers": '{"\\ud800":"a"}'},
        {"mqkit-headers": "[" * 100_000},
        {"mqkit-key": b"\xff", "content-type": b"\xff", b"\xff": b"\xed\xa0\x80"},
        {f"h{index}": "v" for index in range(5000)},
    ],
    ids=["surrogate value", "surrogate name", "nested", "not UTF-8", "too many for Lua"],
)
def test_a_malformed_entry_becomes_a_dead_letter(server, native, fields):
    native.xadd("events", {"body": "1", **fields})

    with mqkit.connect(server.url) as broker:
        fail_until_dead(broker)

        assert broker.stats(QUEUE) == mqkit.Stats(0, 0, 0, 1)
        assert [letter.body for letter in broker.dead_letters(QUEUE)] == [b"1"]
        assert broker.dead_letters(QUEUE).redrive(all=True) == 1


def test_entries_of_a_recreated_stream_are_not_duplicates(server, native):
    queue = mqkit.Queue("jobs", address="events", dedupe=True)
    native.xadd("events", {"body": '"old"'}, id="1-1")
    with mqkit.connect(server.url) as broker:
        assert receive_one(broker, queue).payload == "old"
    native.delete("events")
    native.xadd("events", {"body": '"new"'}, id="1-1")

    async def receive_payloads():
        async with mqkit.aio.connect(server.url) as broker, broker.consumer(queue) as consumer:
            return [message.payload for message in await consumer.receive(timeout=TEST_TIMEOUT)]

    assert asyncio.run(receive_payloads()) == ["new"]


@pytest.mark.parametrize("body", [b"1", b'{"specversion":"1.0"}'])
def test_a_bare_entry_has_the_same_id_on_redelivery(harness, body):
    inlet = harness.declare(envelope=False)
    harness.send(inlet, body, body)
    subscription = harness.subscribe(inlet)
    deliveries = harness.receive_deliveries(subscription, 2)
    ids = {delivery.id for delivery in deliveries}

    subscription.release(deliveries)

    assert {delivery.id for delivery in harness.receive_deliveries(subscription, 2)} == ids
    assert len(ids) == 2
