"""Channel flags, which are stored as the labels of a separate topic."""

import grpc
import pytest

from mqkit.adapter import Channel
from mqkit_pubsub import api
from tests.pubsub.helpers import get_path


def test_a_flag_is_set_and_cleared_and_deleted_with_the_channel(harness):
    inlet = harness.declare()
    channel, reader = inlet.channel, harness.create_adapter()
    harness.adapter.set_flag(channel, "other", True)

    for value in (False, True, False, True, True):
        harness.adapter.set_flag(channel, "dedupe", value)
        assert reader.has_flag(channel, "dedupe") is value
        assert reader.has_flag(channel, "other")

    harness.adapter.delete(channel, [inlet])
    assert not reader.has_flag(channel, "dedupe")


def test_a_recreated_topic_has_no_flags(harness, native):
    inlet = harness.declare()
    harness.adapter.set_flag(inlet.channel, "dedupe", True)
    native.subscriber.delete_subscription(subscription=get_path(inlet))
    native.publisher.delete_topic(topic=get_path(inlet, "topics"))

    harness.adapter.declare(inlet.channel, [inlet])

    assert not harness.adapter.has_flag(inlet.channel, "dedupe")


@pytest.mark.parametrize("code", ["PERMISSION_DENIED", "RESOURCE_EXHAUSTED"])
def test_refused_flag_requests_raise_nothing(harness, proxy, code):
    channel, adapter = harness.declare().channel, harness.connect_through(proxy)
    proxy.refuse_requests(api.GET_TOPIC, api.CREATE_TOPIC, code=grpc.StatusCode[code])

    adapter.set_flag(channel, "dedupe", True)

    assert not adapter.has_flag(channel, "dedupe")
    assert not harness.adapter.has_flag(channel, "dedupe")


def test_an_existing_topic_has_no_flags(harness, proxy, native):
    channel, adapter = (
        Channel("jobs", address=native.create_topic()),
        harness.connect_through(proxy),
    )

    adapter.set_flag(channel, "dedupe", True)

    assert not adapter.has_flag(channel, "dedupe")
    assert proxy.requests == []
