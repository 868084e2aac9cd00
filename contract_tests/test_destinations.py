"""Topics, groups, namespaces, declaration and stats."""

import pytest

import mqkit

from .waiting import wait_until


@pytest.mark.proves(1, "topics")
def test_each_group_receives_the_messages_sent_after_it_was_declared(harness):
    topic = harness.create_topic(groups=["billing", "audit"])
    harness.send_batch(topic, range(10))
    late = harness.start_consumer(topic, group="late")
    harness.send_batch(topic, range(10, 20))

    for group in ("billing", "audit"):
        assert sorted(harness.start_consumer(topic, group=group).wait_for_successes(20)) == list(
            range(20)
        )
    assert sorted(late.wait_for_successes(10)) == list(range(10, 20))


@pytest.mark.proves(2, "topics")
def test_the_consumers_of_a_group_share_its_messages(harness):
    topic = harness.create_topic(groups=["billing"])
    first = harness.start_consumer(topic, group="billing", concurrency=4)
    second = harness.start_consumer(
        topic, group="billing", concurrency=4, broker=harness.connect_broker()
    )

    harness.send_batch(topic, [mqkit.Outgoing(number, key=str(number)) for number in range(100)])

    wait_until(lambda: len({*first.succeeded_payloads, *second.succeeded_payloads}) == 100)
    harness.stop_consumers(first, second)
    assert sorted(first.started_payloads + second.started_payloads) == list(range(100))
    harness.assert_drained(topic, "billing")


@pytest.mark.proves("namespaces")
def test_namespaces_isolate_messages_and_idempotency_keys(harness):
    other_broker = harness.connect_broker(namespace=harness.options["namespace"] + "-b")
    queue = harness.delete_after_test(harness.create_queue(dedupe=True), other_broker)

    harness.send_batch(queue, [mqkit.Outgoing("first namespace", idempotency_key="same")])
    harness.send_batch(
        queue, [mqkit.Outgoing("second namespace", idempotency_key="same")], other_broker
    )

    recorder = harness.start_consumer(queue)
    recorder.wait_for_successes()
    harness.stop_consumers(recorder)
    assert harness.start_consumer(queue, broker=other_broker).wait_for_successes() == [
        "second namespace"
    ]
    assert recorder.started_payloads == ["first namespace"]


@pytest.mark.proves("namespaces")
def test_maximum_length_names_work_and_do_not_collide(harness):
    groups = ["g" * 63 + "a", "g" * 63 + "b"]
    topic = harness.create_topic(name="t" * 64, groups=groups)

    harness.send_batch(topic, ["hello"])

    for group in groups:
        assert harness.start_consumer(topic, group=group).wait_for_successes() == ["hello"]


@pytest.mark.proves(10)
def test_create_false_creates_nothing_and_uses_declared_destinations(harness):
    queue = harness.create_queue()
    non_creating_broker = harness.connect_broker(create=False)

    with pytest.raises(mqkit.NotFound, match="jobs"):
        non_creating_broker.producer(queue).send("early")
    with pytest.raises(mqkit.NotFound, match="jobs"):
        harness.start_consumer(queue, broker=non_creating_broker)
    with pytest.raises(mqkit.NotFound, match="jobs"):
        non_creating_broker.stats(queue)

    harness.broker.declare(queue)
    harness.send_batch(queue, ["kept"], non_creating_broker)
    harness.connect_broker().declare(queue)
    assert harness.start_consumer(queue, broker=non_creating_broker).wait_for_successes() == [
        "kept"
    ]


@pytest.mark.proves(10)
def test_redeclaring_a_queue_with_different_options_is_refused(harness):
    harness.broker.declare(harness.create_queue(ordered=True))

    with pytest.raises(mqkit.ConfigError):
        harness.connect_broker().declare(mqkit.Queue("jobs", partitions=2))


@pytest.mark.proves(10)
def test_unsupported_options_are_refused_and_nothing_is_sent(harness):
    queue = harness.create_queue(ordered=True)
    producer = harness.create_producer(queue)

    for options in ({"delay": 1}, {"idempotency_key": "k"}, {"priority": 1}, {"key": None}):
        with pytest.raises(mqkit.ConfigError):
            producer.send("refused", **{"key": "k"} | options)
    with pytest.raises(mqkit.ConfigError, match="no_such_option"):
        mqkit.connect(f"{harness.url}&no_such_option=1")

    producer.send("accepted", key="k")
    assert harness.start_consumer(queue).wait_for_successes() == ["accepted"]


@pytest.mark.proves(9, "stats")
def test_stats_track_messages_from_ready_to_settled(harness):
    queue = harness.create_queue()
    harness.send_batch(queue, range(5))
    assert (harness.broker.stats(queue).ready is not None) == harness.limits.counts_ready
    if not harness.limits.counts_ready:
        harness.report_narrowed("the broker does not tell how many messages are ready")
    harness.wait_for_stats(queue, ready=5, in_flight=0, delayed=0, dead=0)

    gate = harness.create_gate()

    def handle_message(message):
        gate.wait()
        if message.payload == 0:
            raise mqkit.Reject("no")
        if message.payload == 1:
            raise mqkit.RetryLater(600)

    recorder = harness.start_consumer(queue, handle_message, concurrency=5)
    recorder.wait_for_runs(5)
    harness.wait_for_stats(queue, in_flight=5)
    gate.set()
    harness.wait_for_stats(queue, ready=0, in_flight=0, delayed=1, dead=1)
