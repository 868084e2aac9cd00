"""Kafka-specific behaviour: offsets, rebalances, partitions and compacted topics."""

import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions
from msgspec.structs import replace

from contract_tests.waiting import TEST_TIMEOUT, stays_true, wait_until
from mqkit.adapter import (
    ENVELOPE_TYPE,
    URL,
    Channel,
    ConfigError,
    Inlet,
    LeaseLost,
    MessageTooLarge,
    NotFound,
    Place,
    Record,
    SubscriptionLost,
)
from mqkit_kafka import KafkaAdapter

TAKE_AND_DIE = """
import os, sys
from mqkit.adapter import URL, Channel, Facilities, Inlet, Terms
from mqkit_kafka import KafkaAdapter

adapter = KafkaAdapter(URL.parse(sys.argv[1]), 60, {})
subscription = adapter.subscribe(Inlet(Channel(sys.argv[2])), Terms(3, 60, Facilities(), print))
print(subscription.receive(1, 60)[0].redeliveries, flush=True)
os._exit(1)
"""


def get_numbers(deliveries):
    return [int(delivery.body) for delivery in deliveries]


def test_keys_are_partitioned_like_the_java_client(harness, native):
    # Hashes from the Java client's own test of murmur2.
    hashes = {"21": -973932308, "foobar": -790332482, "a-little-bit-long-string": -985981536}
    inlet = harness.declare(partitions=12)

    for key in hashes:
        harness.send(inlet, [0], key)

    partitions_found = {
        m.key().decode(): m.partition() for m in native.read_records(inlet.name, 3, partitions=12)
    }
    assert partitions_found == {key: (value & 0x7FFFFFFF) % 12 for key, value in hashes.items()}


def test_records_without_a_key_spread_evenly_whether_batched_or_not(harness, native):
    inlet = harness.declare(partitions=4)

    harness.send(inlet, range(8))
    for number in range(4):
        harness.send(inlet, [number])

    partitions_found = Counter(
        message.partition() for message in native.read_records(inlet.name, 12, partitions=4)
    )
    assert partitions_found == dict.fromkeys(range(4), 3)


@pytest.mark.parametrize("sizes", [[40, 40], [79, 1]])
def test_a_long_stream_without_keys_stays_nearly_even(harness, native, sizes):
    inlet = harness.declare(partitions=4)

    for size in sizes * 50:
        harness.send(inlet, range(size))

    counts = Counter(m.partition() for m in native.read_records(inlet.name, 4000, partitions=4))
    assert all(850 <= counts[number] <= 1150 for number in range(4))


def test_a_deleted_topic_is_reported_and_not_recreated(harness, native):
    inlet = harness.declare()
    harness.send(inlet, [0])
    subscription = harness.subscribe(inlet)
    subscription.ack(harness.receive_deliveries(subscription, 1), confirm=True)

    harness.create_adapter().delete(inlet.channel, [inlet])

    failures = harness.adapter.send(inlet.channel, [Record(b"1")], TEST_TIMEOUT)
    assert isinstance(failures[0], NotFound)
    with pytest.raises(NotFound, match=inlet.name):
        harness.send(inlet, [2])
    with pytest.raises((NotFound, SubscriptionLost)):
        harness.receive_deliveries(subscription, 1)
    assert not native.has_topic(inlet.name)

    harness.adapter.declare(inlet.channel, [inlet])
    harness.send(inlet, [3])
    assert get_numbers(harness.receive_deliveries(harness.subscribe(inlet), 1)) == [3]


def test_a_topic_recreated_under_a_running_member_is_read_from_its_start(harness):
    inlet = harness.declare()
    harness.send(inlet, [0])
    first = harness.subscribe(inlet)
    first.ack(harness.receive_deliveries(first, 1), confirm=True)

    harness.adapter.delete(inlet.channel, [inlet])
    harness.adapter.declare(inlet.channel, [inlet])
    harness.send(inlet, [1, 2])

    with closing(first), pytest.raises((NotFound, SubscriptionLost)):
        wait_until(lambda: first.ack(first.receive(1, 0.2)))
    assert get_numbers(harness.receive_deliveries(harness.subscribe(inlet), 2)) == [1, 2]


def test_a_record_that_the_topic_refuses_is_not_overtaken(harness, native):
    topic = native.create_topic(**{"max.message.bytes": "100000"})
    channel = Channel("small", ordered=True, address=topic)
    limits = harness.adapter.limits(channel)
    small = [Record(b"y", "k", ENVELOPE_TYPE)] * (limits.batch_count - 1)
    largest_batch = [Record(b"x" * (limits.batch_bytes - 2 * len(small)), "k"), *small]

    failures = harness.adapter.send(channel, largest_batch, TEST_TIMEOUT)

    assert isinstance(failures[0], MessageTooLarge)
    assert len(failures) == len(largest_batch)
    assert harness.adapter.send(channel, [Record(b"next", "k")], TEST_TIMEOUT) == {}
    assert native.read_records(topic, 1)[0].value() == b"next"


def test_records_before_a_rejected_record_are_sent_and_later_ones_are_not(harness):
    inlet = harness.declare()
    records = [Record(b"0"), Record(b"1"), Record(b"x" * 2_000_000), Record(b"3")]

    failures = harness.adapter.send(inlet.channel, records, TEST_TIMEOUT)

    assert (sorted(failures), type(failures[2])) == ([2, 3], MessageTooLarge)
    assert not failures[3].maybe_sent
    assert harness.adapter.stats(inlet).ready == 2


def test_the_commit_stops_at_a_record_in_flight_and_later_acks_are_kept(harness, native):
    inlet = harness.declare()
    harness.send(inlet, range(10))
    first = harness.subscribe(inlet, 10)
    deliveries = harness.receive_deliveries(first, 10)

    assert first.ack(deliveries[1:8], confirm=True) == {}

    assert native.get_committed_offset(inlet.name, inlet.name).offset == 0
    assert harness.adapter.stats(inlet).ready == 3
    first.release(deliveries[8:])
    first.close()
    again = harness.receive_deliveries(harness.subscribe(inlet, 10), 3)
    assert [(int(d.body), d.redeliveries) for d in again] == [(0, 1), (8, 0), (9, 0)]


def test_commits_pass_the_gaps_that_transactions_leave(harness, native):
    inlet = harness.declare()
    producer = Producer({**native.properties, "transactional.id": inlet.name})
    producer.init_transactions(TEST_TIMEOUT)
    for number in range(3):
        producer.begin_transaction()
        producer.produce(inlet.name, str(number))
        producer.flush(TEST_TIMEOUT)
        (producer.abort_transaction if number == 1 else producer.commit_transaction)(TEST_TIMEOUT)
    subscription = harness.subscribe(inlet)

    deliveries = harness.receive_deliveries(subscription, 2)
    subscription.ack(deliveries, confirm=True)

    assert get_numbers(deliveries) == [0, 2]
    assert native.get_committed_offset(inlet.name, inlet.name).offset == 5


def test_a_crash_counts_as_a_redelivery_only_for_reserved_records(harness):
    inlet = harness.declare()
    harness.send(inlet, range(10))
    command = [sys.executable, "-c", TAKE_AND_DIE, harness.url, inlet.name]

    seen = [subprocess.run(command, capture_output=True, text=True).stdout for _ in range(2)]

    assert seen == ["0\n", "1\n"]
    counts = [
        delivery.redeliveries
        for delivery in harness.receive_deliveries(harness.subscribe(inlet), 10)
    ]
    assert (counts[0], counts[2:]) == (2, [0] * 8)


def test_a_released_record_is_redelivered_alone_and_its_old_delivery_is_invalid(harness):
    inlet = harness.declare()
    harness.send(inlet, range(3))
    subscription = harness.subscribe(inlet, 3)
    old = harness.receive_deliveries(subscription, 3)[1]

    assert subscription.release([old]) == {}

    [new] = harness.receive_deliveries(subscription, 1)
    assert (new.body, new.redeliveries) == (b"1", 0)
    assert isinstance(subscription.ack([old])[0], LeaseLost)
    assert subscription.ack([new, new], confirm=True) == {}
    assert subscription.receive(3, 0.2) == []


def test_a_partition_moves_only_when_its_recalled_deliveries_are_settled(harness):
    inlet = harness.declare(partitions=2)
    harness.send(inlet, range(8))
    recalled = []
    first = harness.subscribe(inlet, 8, recall=recalled.extend, lease=5)
    harness.receive_deliveries(first, 8)

    second = harness.subscribe(inlet, 8, lease=5)
    wait_until(lambda: first.idle() or recalled)

    assert len(recalled) == 4
    running, done, *waiting = recalled
    first.release(waiting)
    assert first.ack([done], confirm=True) == {}
    assert stays_true(lambda: not second.receive(8, 0) and not first.receive(8, 0))
    first.ack([running])
    moved = harness.receive_deliveries(second, 2)
    assert [(d.body, d.redeliveries) for d in moved] == [(d.body, 0) for d in waiting]
    assert second.receive(8, 0.2) == []


def test_every_member_gets_main_partitions_and_every_retry_reaches_one(harness):
    inlet = harness.declare(partitions=2)
    members = [harness.subscribe(inlet, 8, lease=5, recall=list) for _ in range(2)]
    seen = [[], []]

    def poll_members():
        for member, bodies in zip(members, seen, strict=True):
            deliveries = member.receive(8, 0.05)
            bodies += [delivery.body for delivery in deliveries]
            member.ack(deliveries)
        return seen[0] + seen[1]

    wait_until(lambda: harness.send(inlet, range(2)) or (poll_members() and all(seen)))
    retries = [Record(b"later", delay=4096), Record(b"soon", delay=1), Record(b"now")]
    assert harness.adapter.put(inlet, Place.RETRY, retries) == {}

    wait_until(lambda: {b"soon", b"now"} <= set(poll_members()))
    assert Counter(body for body in poll_members() if not body.isdigit()) == {b"soon": 1, b"now": 1}
    wait_until(lambda: harness.adapter.stats(inlet).delayed == 1)


def test_a_redriven_key_goes_to_the_member_that_owns_the_key(harness, native):
    inlet = harness.declare(partitions=3, ordered=True)
    records = [Record(b"", f"key-{number}") for number in range(9)]

    harness.adapter.send(inlet.channel, records, TEST_TIMEOUT)
    harness.adapter.put(inlet, Place.RETRY, records)

    main, retry = (
        {
            message.key(): message.partition()
            for message in native.read_records(topic, 9, partitions=3)
        }
        for topic in (inlet.name, f"{inlet.name}--retry")
    )
    assert main == retry


def test_a_due_retry_is_delivered_despite_a_backlog_and_later_retries(harness):
    inlet = harness.declare()
    harness.send(inlet, range(30_000))
    harness.adapter.put(inlet, Place.RETRY, [Record(b"later", delay=4096)] * 10_000)
    subscription = harness.subscribe(inlet)
    harness.receive_deliveries(subscription, 1)

    harness.adapter.put(inlet, Place.RETRY, [Record(b"soon", delay=1)])

    bodies = []
    wait_until(
        lambda: bodies.extend(d.body for d in subscription.receive(1, 0)) or b"soon" in bodies
    )
    bodies.remove(b"soon")
    bodies += [
        delivery.body for delivery in harness.receive_deliveries(subscription, 29_999 - len(bodies))
    ]
    assert list(map(int, bodies)) == list(range(1, 30_000))


def test_a_group_whose_offsets_expired_skips_nothing(harness, native):
    inlet = harness.declare("billing")
    harness.send(inlet, range(3))
    native.admin.delete_consumer_groups([inlet.name])[inlet.name].result()

    harness.adapter.declare(inlet.channel, [inlet])

    assert get_numbers(harness.receive_deliveries(harness.subscribe(inlet), 3)) == [0, 1, 2]


@pytest.mark.parametrize("offset", [0, 1000], ids=["dropped by retention", "truncated"])
def test_an_out_of_range_offset_is_reported_and_reset_to_the_log_start(harness, native, offset):
    inlet = harness.declare()
    harness.send(inlet, range(4))
    for future in native.admin.delete_records([TopicPartition(inlet.name, 0, 2)]).values():
        future.result()
    request = ConsumerGroupTopicPartitions(inlet.name, [TopicPartition(inlet.name, 0, offset)])
    native.admin.alter_consumer_group_offsets([request])[inlet.name].result()

    with (
        closing(harness.subscribe(inlet)) as first,
        pytest.raises(SubscriptionLost, match="dropped"),
    ):
        harness.receive_deliveries(first, 1)

    assert get_numbers(harness.receive_deliveries(harness.subscribe(inlet), 2)) == [2, 3]


def test_a_partition_added_to_a_topic_is_read_from_its_start(harness, native):
    inlet = harness.declare("billing")
    topic = inlet.channel.name
    native.admin.create_partitions([NewPartitions(topic, 2)])[topic].result()
    wait_until(lambda: len(native.admin.list_topics(topic).topics[topic].partitions) == 2)
    harness.send(inlet, range(2))

    assert sorted(get_numbers(harness.receive_deliveries(harness.subscribe(inlet), 2))) == [0, 1]


def test_equal_dead_letters_are_distinct_and_are_removed_by_tombstones(harness, native):
    inlet = harness.declare()
    records = [Record(b"same", "k"), Record(b"same", "k"), Record(b""), Record(b"x", "")]
    harness.adapter.put(inlet, Place.DEAD, records)

    with closing(harness.adapter.browse(inlet, Place.DEAD)) as browser:
        assert browser.remove(browser.read(1)) == {}

    with closing(harness.adapter.browse(inlet, Place.DEAD)) as browser:
        left = browser.read(2) + browser.read(2)
        assert browser.read(2) == []
    assert [(d.body, d.key) for d in left] == [(b"same", "k"), (b"", None), (b"x", "")]
    assert harness.adapter.stats(inlet).dead == 3
    stored = native.read_records(f"{inlet.name}--dead", 5)
    assert len({message.key() for message in stored}) == 4
    assert (stored[4].key(), stored[4].value()) == (stored[0].key(), None)


def test_groups_are_found_by_name_and_deleted_with_their_channel(harness, native):
    inlet = harness.declare("dead")
    channel = inlet.channel
    harness.adapter.declare(channel, [Inlet(channel, "audit")])
    urgent = Inlet(replace(channel, name=f"{channel.name}--1"), "billing")
    harness.adapter.declare(urgent.channel, [urgent])
    assert harness.adapter.groups(channel) == ["audit", "dead"]

    harness.adapter.delete(channel, [])

    assert not native.has_topic(f"{channel.name}--audit--dead")
    assert harness.adapter.groups(urgent.channel) == ["billing"]
    harness.adapter.delete(urgent.channel, [])
    harness.adapter.declare(channel, [])
    assert harness.adapter.groups(channel) == []


@pytest.mark.parametrize("change", [{"fanout": True}, {"ordered": False}, {"partitions": 3}])
def test_a_different_definition_is_refused(harness, change):
    channel = harness.declare(ordered=True).channel

    with pytest.raises(ConfigError, match="exists"):
        harness.adapter.declare(replace(channel, **change), [])


def test_a_lease_that_the_broker_refuses_is_a_config_error(harness):
    with pytest.raises(ConfigError, match=r"session\.timeout\.ms"):
        harness.receive_deliveries(harness.subscribe(harness.declare(), lease=3000), 1)


@pytest.mark.parametrize(
    ("text", "client_options", "expected_error"),
    [
        ("kafka://", {}, "host"),
        ("kafka://127.0.0.1/orders", {}, "host"),
        ("kafka://127.0.0.1?tls=maybe", {}, "tls"),
        ("kafka://127.0.0.1?ca_file=ca.pem", {}, "tls=true"),
        ("kafka://me@127.0.0.1", {}, "both parts"),
        ("kafka://127.0.0.1?mechanism=SCRAM-SHA-256", {}, "both parts"),
        ("kafka://127.0.0.1", {"acks": 1}, "acks"),
        ("kafka://127.0.0.1", {"topic.request.required.acks": 1}, "acks"),
        ("kafka://127.0.0.1", {"enable.auto.commit": True}, "enable.auto.commit"),
        ("kafka://127.0.0.1", {"no.such.thing": 1}, "no.such.thing"),
        ("kafka://127.0.0.1", {"compression.type": "rar"}, "rar"),
        ("kafka://127.0.0.1", {"oauth_cb": "token"}, "oauth_cb"),
    ],
)
def test_bad_options_are_refused_before_connecting(text, client_options, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        KafkaAdapter(URL.parse(text), 10, client_options)
