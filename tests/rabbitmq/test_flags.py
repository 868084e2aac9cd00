"""Channel flags, which are stored as exchanges."""

from mqkit.adapter import Channel, Record


def test_a_flag_is_set_and_cleared_for_every_client(harness):
    channel = harness.declare().channel
    reader = harness.create_adapter()
    assert not reader.has_flag(channel, "dedupe")

    for value in (True, True, False, False):
        harness.adapter.set_flag(channel, "dedupe", value)
        assert reader.has_flag(channel, "dedupe") is value
        assert not reader.has_flag(channel, "other")


def test_a_flag_is_deleted_with_the_exchange_by_any_client(harness, native):
    inlet = harness.declare("billing")
    harness.adapter.set_flag(inlet.channel, "dedupe", True)
    assert harness.adapter.send(inlet.channel, [Record(b"once")], 60) == {}
    assert native.get_depth(inlet.name) == 1

    native.channel.exchange_delete(inlet.channel.name)
    assert not harness.adapter.has_flag(inlet.channel, "dedupe")

    harness.adapter.set_flag(inlet.channel, "dedupe", True)
    assert not harness.adapter.has_flag(inlet.channel, "dedupe")


def test_a_channel_with_an_address_has_no_flags(harness, native):
    name = harness.declare().channel.name
    addressed = Channel(name, address=native.create_queue())

    harness.adapter.set_flag(addressed, "dedupe", True)

    assert not harness.adapter.has_flag(addressed, "dedupe")
    assert not harness.adapter.has_flag(Channel(name), "dedupe")
