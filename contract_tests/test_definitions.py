"""Producers and consumers that disagree on a destination's definition."""

from dataclasses import replace

import pytest

import mqkit

from .waiting import TEST_TIMEOUT, wait_until


@pytest.mark.proves(10, "priorities")
@pytest.mark.parametrize(("existing", "given"), [(1, 2), (2, 1)])
def test_another_number_of_priorities_is_refused(harness, existing, given):
    harness.create_topic(groups=["audit"], priorities=2)  # Deletes both priorities afterwards.
    topic = mqkit.Topic("events", groups=["audit"], partitions=2, priorities=existing)
    harness.send_batch(topic, ["first"])
    other = replace(topic, groups=["billing"], priorities=given)

    with pytest.raises(mqkit.ConfigError, match="priorities"):
        harness.connect_broker().producer(other).send("second")
    with pytest.raises(mqkit.ConfigError, match="priorities"):
        harness.start_consumer(other, group="billing")
    with pytest.raises(mqkit.ConfigError, match="priorities"):
        harness.broker.declare(other)

    assert harness.start_consumer(topic, group="audit").wait_for_successes() == ["first"]


@pytest.mark.proves(7, 10)
def test_a_consumer_without_dedupe_is_refused_until_a_declare_removes_it(harness):
    queue = harness.create_queue(dedupe=True)
    plain = replace(queue, dedupe=False)
    harness.create_producer(queue).send("charge", idempotency_key="order-1")

    with pytest.raises(mqkit.ConfigError, match="dedupe"):
        harness.start_consumer(plain)

    harness.broker.declare(plain)
    assert harness.start_consumer(plain).wait_for_successes() == ["charge"]


@pytest.mark.proves(7, 10)
def test_a_running_consumer_without_dedupe_stops_before_it_runs_a_duplicate(harness):
    queue, handled = harness.create_queue(dedupe=True), []
    consumer = harness.create_consumer(replace(queue, dedupe=False)).start(handled.append)
    harness.send_batch(queue, [mqkit.Outgoing("charge", idempotency_key="order-1")] * 2)

    wait_until(lambda: consumer.stuck, "the consumer kept running")
    consumer.stop(TEST_TIMEOUT)

    assert handled == []
    assert harness.start_consumer(queue).wait_for_successes() == ["charge"]
