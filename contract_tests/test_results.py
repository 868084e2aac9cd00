"""Stored handler results."""

import pytest

import mqkit

from .broker_harness import make_fast_retry
from .recorder import raise_error, raise_on_first_attempt
from .waiting import TEST_TIMEOUT

pytestmark = pytest.mark.proves("results")


def test_a_result_is_the_return_value_or_the_final_failure(harness):
    queue = harness.create_queue(results=True)
    value_receipt, none_receipt, failure_receipt = map(
        harness.create_producer(queue).send, [21, None, "broken"]
    )
    with pytest.raises(mqkit.ResultTimeout):
        value_receipt.result(timeout=0.1)

    def double_payload(message):
        raise_on_first_attempt(message)
        if message.payload == "broken":
            raise_error(message)
        return message.payload and {"doubled": message.payload * 2}

    harness.start_consumer(queue, double_payload, retry=make_fast_retry(2))

    assert value_receipt.result(timeout=TEST_TIMEOUT) == {"doubled": 42}
    assert none_receipt.result(timeout=TEST_TIMEOUT) is None
    with pytest.raises(mqkit.TaskFailed, match="boom") as caught:
        failure_receipt.result(timeout=TEST_TIMEOUT)
    assert caught.value.reason == "failed"
    other_broker = harness.connect_broker()
    assert other_broker.result(queue, value_receipt.id, timeout=TEST_TIMEOUT) == {"doubled": 42}


@pytest.mark.proves("topics")
def test_each_group_has_its_own_result(harness):
    topic = harness.create_topic(groups=["upper", "lower"], results=True)
    [receipt] = harness.send_batch(topic, ["Hello"])

    harness.start_consumer(topic, lambda message: message.payload.upper(), group="upper")
    harness.start_consumer(topic, lambda message: message.payload.lower(), group="lower")

    assert harness.broker.result(topic, receipt.id, group="upper", timeout=TEST_TIMEOUT) == "HELLO"
    assert harness.broker.result(topic, receipt.id, group="lower", timeout=TEST_TIMEOUT) == "hello"
