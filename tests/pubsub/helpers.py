"""Helpers for the tests that call the adapter directly."""


def get_path(inlet, kind="subscriptions"):
    return f"projects/mqkit-test/{kind}/{inlet.name}"


def send_records(adapter, inlet, *records):
    assert adapter.send(inlet.channel, records, 60) == {}
