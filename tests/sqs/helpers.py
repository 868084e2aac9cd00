"""Helpers for the tests that call the adapter directly."""


def send_records(adapter, inlet, *records):
    for start in range(0, len(records), 10):
        assert adapter.send(inlet.channel, records[start : start + 10], 60) == {}
