"""AMQP assigns no message id, so dedupe and the inbox need the consumer's key function."""

import pytest
from sqlalchemy import create_engine

import mqkit
from contract_tests.waiting import wait_until
from mqkit.sql import Inbox, create_tables

# Set up before the broker, and so closed after it.
pytestmark = pytest.mark.usefixtures("native")


@pytest.mark.parametrize("uses_inbox", [False, True])
@pytest.mark.parametrize("has_key_function", [False, True])
def test_a_repeated_message_runs_once_or_is_dead_lettered(
    url, broker, native, cleanup, tmp_path, uses_inbox, has_key_function
):
    address, effects = native.create_queue(), []
    queue = mqkit.Queue("jobs", address=address, dedupe=not uses_inbox)
    options = {"namespace": broker._settings.namespace, "store": f"sqlite:///{tmp_path}/store.db"}
    broker = cleanup.enter_context(mqkit.connect(url, **options))
    cleanup.callback(broker.delete, queue)
    create_tables(engine := create_engine(f"sqlite:///{tmp_path}/app.db"))
    cleanup.callback(engine.dispose)
    for body in (b'{"order": "A1"}', b'{"order": "A1"}', b'{"order": "A2"}'):
        native.publish_message(address, body, content_type="application/json")

    def record_effect(message, session=None):
        effects.append(message.payload["order"])

    key_function = (lambda message: message.payload["order"]) if has_key_function else None
    with broker.consumer(queue, idempotency_key=key_function) as consumer:
        consumer.start(Inbox(engine).handler(record_effect) if uses_inbox else record_effect)
        wait_until(lambda: "A2" in effects or broker.stats(queue).dead == 3)

    assert effects == (["A1", "A2"] if has_key_function else [])
    for entry in broker.dead_letters(queue):
        assert "idempotency_key=" in f"{entry.reason} {entry.error}"
