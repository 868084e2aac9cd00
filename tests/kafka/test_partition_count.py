"""`partitions` on a topic that already exists is applied or refused."""

import pytest
from msgspec.structs import replace

import mqkit
from mqkit.adapter import Channel, DefinitionMismatch, Inlet


def count_partitions(native, topic):
    return len(native.admin.list_topics(topic).topics[topic].partitions)


def test_a_higher_count_adds_partitions_and_they_are_consumed(harness, native):
    inlet = harness.declare("billing", partitions=2)
    inlet = replace(inlet, channel=replace(inlet.channel, partitions=3))

    harness.adapter.declare(inlet.channel, [inlet])

    assert count_partitions(native, inlet.channel.name) == 3
    harness.send(inlet, range(3))
    deliveries = harness.receive_deliveries(harness.subscribe(inlet), 3)
    assert {delivery.id.split(":")[1] for delivery in deliveries} == {"0", "1", "2"}


def test_a_lower_count_is_refused(harness):
    channel = replace(harness.declare(partitions=1).channel, partitions=2)
    harness.adapter.declare(channel, [])

    with pytest.raises(DefinitionMismatch, match=r"has 2 partitions, not partitions=1.*remove"):
        harness.adapter.declare(replace(channel, partitions=1), [])


def test_a_running_client_continues_when_another_raises_the_count(harness):
    inlet = harness.declare(partitions=1)

    harness.create_adapter().declare(replace(inlet.channel, partitions=2), [])

    harness.adapter.declare(inlet.channel, [inlet])
    assert harness.adapter.stats(inlet).ready == 0


@pytest.mark.parametrize("existing_count", [2, 9])
def test_the_default_accepts_any_count(
    native, broker, namespace, declare_destination, existing_count
):
    declare_destination(mqkit.Queue("jobs", partitions=existing_count))

    broker.producer(mqkit.Queue("jobs")).send(1)

    assert count_partitions(native, f"{namespace}__jobs") == existing_count


def test_an_explicit_count_that_equals_the_default_is_applied(
    native, broker, namespace, declare_destination
):
    declare_destination(mqkit.Queue("jobs", partitions=2))

    broker.declare(mqkit.Queue("jobs", partitions=8))

    assert count_partitions(native, f"{namespace}__jobs") == 8


def test_a_count_that_cannot_be_applied_is_refused(harness, native):
    inlet = harness.declare(partitions=2)
    larger = replace(inlet.channel, partitions=3)
    external = Channel("external", partitions=3, address=inlet.name)

    # With create=False, producers call `groups` and consumers call `inspect`.
    with pytest.raises(DefinitionMismatch, match="mqkit declare"):
        harness.adapter.groups(larger)
    with pytest.raises(DefinitionMismatch, match="mqkit declare"):
        harness.adapter.inspect(Inlet(larger))
    with pytest.raises(DefinitionMismatch, match="address"):
        harness.adapter.declare(external, [])
    assert count_partitions(native, inlet.name) == 2
