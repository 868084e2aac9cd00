"""AMQP properties determine how another service's body is read, also after a retry."""

from dataclasses import dataclass

import pytest

import mqkit
from contract_tests.waiting import wait_until

# Set up before the broker, and so closed after it.
pytestmark = pytest.mark.usefixtures("native")


@mqkit.schema("order.placed")
@dataclass
class Placed:
    customer: str


@mqkit.schema("order.cancelled")
@dataclass
class Cancelled:
    customer: str


def test_the_type_and_content_encoding_properties_are_applied(broker, native, declare_destination):
    queue = declare_destination(
        mqkit.Queue("jobs", Placed | Cancelled, address=native.create_queue())
    )
    body, calls = '{"customer": "Zoë"}'.encode("latin-1"), []
    for name in ("order.cancelled", "order.shipped"):
        native.publish_message(
            queue.address, body, type=name, content_type="Text/JSON", content_encoding="ISO-8859-1"
        )

    def fail_once(message):
        calls.append((message.attempt, message.payload))
        if message.attempt == 1:
            raise mqkit.RetryLater(0)

    with broker.consumer(queue, on_unknown="dead_letter") as consumer:
        consumer.start(fail_once)
        wait_until(lambda: len(calls) == 2 and broker.stats(queue).dead)

    [dead_letter] = broker.dead_letters(queue).list()
    assert calls == [(1, Cancelled("Zoë")), (2, Cancelled("Zoë"))]
    assert (dead_letter.reason, dead_letter.type) == ("unknown", "order.shipped")
