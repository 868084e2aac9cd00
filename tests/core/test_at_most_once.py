"""How `delivery="at_most_once"` interacts with other features."""

import time

import pytest

import mqkit
from mqkit.testing import TestBroker as Broker

AT_MOST_ONCE = {"delivery": "at_most_once"}


def test_an_ordered_destination_refuses_at_most_once(broker):
    with pytest.raises(mqkit.ConfigError, match="is ordered"):
        broker.consumer(mqkit.Queue("q", ordered=True), **AT_MOST_ONCE)


def test_a_redrive_is_not_dropped_as_a_duplicate(broker, wait_until, wait_until_empty):
    queue, handled = mqkit.Queue("q", dedupe=True), []

    def handle_message(message):
        handled.append(message.payload)
        if len(handled) == 1:
            raise ValueError

    broker.producer(queue).send(1)
    broker.consumer(queue, **AT_MOST_ONCE).start(handle_message)
    wait_until_empty(broker, queue, dead=1)
    assert broker.dead_letters(queue).redrive(all=True) == 1
    wait_until(lambda: len(handled) == 2)


def test_messages_acked_but_never_returned_by_receive_are_requeued(broker):
    queue = mqkit.Queue("q", priorities=3)
    broker.producer(queue).send_batch(
        mqkit.Outgoing(number, priority=number % 3) for number in range(9)
    )
    with broker.consumer(queue, prefetch=9, **AT_MOST_ONCE) as consumer:
        consumer.receive(timeout=60)[0].ack()
    stats = broker.stats(queue)
    assert stats.ready + stats.delayed == 8


def test_a_message_that_expires_after_its_ack_does_not_run(broker, wait_until):
    handled = []

    def handle_message(message):
        handled.append(message.payload)
        time.sleep(0.35)

    broker.producer("q").send_batch([0, mqkit.Outgoing(1, ttl=0.3)])
    broker.consumer("q", prefetch=2, **AT_MOST_ONCE).start(handle_message)
    (entry,) = wait_until(lambda: handled and broker.dead_letters("q").list())
    assert (handled, entry.reason) == ([0], "expired")


def test_drain_waits_for_a_handler_whose_message_is_already_acked():
    app = mqkit.App()

    @app.handler("q", **AT_MOST_ONCE)
    def handle_message(message):
        time.sleep(0.1)
        raise ValueError("boom")

    with Broker() as broker:
        broker.producer("q").send(1)
        with pytest.raises(ValueError, match="boom"):
            broker.drain(app)
