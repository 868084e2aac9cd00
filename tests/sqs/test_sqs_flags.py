"""Channel flags, which are stored as tags, and the delay that `send` supports."""

import pytest

from mqkit.adapter import Channel, Record


@pytest.mark.parametrize("group", ["", "billing"], ids=["queue", "topic"])
def test_a_flag_is_set_and_cleared_and_deleted_with_the_channel(harness, group):
    inlet = harness.declare(group)
    channel, reader = inlet.channel, harness.create_adapter()

    for value in (False, True, False, True, True):
        harness.adapter.set_flag(channel, "dedupe", value)
        assert reader.has_flag(channel, "dedupe") is value
    assert not reader.has_flag(channel, "other")

    harness.adapter.delete(channel, [inlet])
    harness.adapter.declare(channel, [inlet])
    assert not reader.has_flag(channel, "dedupe")


@pytest.mark.parametrize("group", ["", "billing"], ids=["queue", "topic"])
@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (400, "Throttling")])
def test_refused_tag_requests_raise_nothing(harness, proxy, group, status, code):
    channel = harness.declare(group).channel
    operations = ("ListQueueTags", "TagQueue", "ListTagsForResource", "TagResource")
    proxy.refuse_requests(*operations, status=status, code=code)
    adapter = harness.create_adapter(proxy.url)

    adapter.set_flag(channel, "dedupe", True)

    assert not adapter.has_flag(channel, "dedupe")
    assert not harness.adapter.has_flag(channel, "dedupe")


def test_an_existing_queue_is_never_tagged(harness, proxy, native):
    channel, adapter = (
        Channel("jobs", address=native.create_queue()),
        harness.create_adapter(proxy.url),
    )

    adapter.set_flag(channel, "dedupe", True)

    assert not adapter.has_flag(channel, "dedupe")
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 900), ({"ordered": True}, 0), ({"fanout": True}, 0), ({"address": "jobs.fifo"}, 0)],
)
def test_only_a_standard_queue_delays_a_send(harness, options, expected):
    assert harness.adapter.limits(Channel("jobs", **options)).max_send_delay == expected


def test_a_delayed_send_is_hidden_for_at_least_its_delay(harness, proxy):
    inlet = harness.declare()

    assert (
        harness.create_adapter(proxy.url).send(inlet.channel, [Record(b"m", delay=899.2)], 60) == {}
    )

    assert proxy.get_requests("SendMessage")[0]["DelaySeconds"] == 900
    stats = harness.adapter.stats(inlet)
    assert (stats.ready, stats.delayed) == (0, 1)
