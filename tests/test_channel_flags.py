"""`has_flag`, `set_flag` and `max_send_delay` on Kafka, Redis, SQLite and the memory broker."""

from math import inf
from secrets import token_hex

import pytest

from contract_tests.brokers import Kafka, Redis
from mqkit.adapter import URL, Channel
from mqkit_kafka import KafkaAdapter
from mqkit_memory import MemoryAdapter
from mqkit_redis import RedisAdapter
from mqkit_sqlite import SQLiteAdapter
from tests.adapters import AdapterHarness, get_or_start_broker

ADAPTER_TYPES = {
    "memory": MemoryAdapter,
    "sqlite": SQLiteAdapter,
    "redis": RedisAdapter,
    "kafka": KafkaAdapter,
}


@pytest.fixture(scope="module", params=ADAPTER_TYPES)
def url(request, tmp_path_factory):
    if server_type := {"redis": Redis, "kafka": Kafka}.get(request.param):
        with get_or_start_broker(f"{request.param}://", server_type) as url:
            yield url
    elif request.param == "sqlite":
        yield f"sqlite:///{tmp_path_factory.mktemp('flags')}/broker.db"
    else:
        yield "memory://flags"


@pytest.fixture
def harness(url, cleanup):
    class Harness(AdapterHarness):
        adapter_type = ADAPTER_TYPES[URL.parse(url).scheme]

    return Harness(url, cleanup)


def test_a_flag_is_shared_survives_declare_and_is_cleared_alone(harness):
    inlet = harness.declare(partitions=1)
    channel, reader = inlet.channel, harness.create_adapter()
    assert not reader.has_flag(channel, "dedupe")

    harness.adapter.set_flag(channel, "dedupe", True)
    harness.adapter.set_flag(channel, "results", True)
    harness.adapter.declare(channel, [inlet])
    assert reader.has_flag(channel, "dedupe")

    harness.adapter.set_flag(channel, "dedupe", False)
    assert [reader.has_flag(channel, flag) for flag in ("dedupe", "results")] == [False, True]


def test_a_flag_is_deleted_with_its_channel(harness):
    inlet = harness.declare(partitions=1)
    harness.adapter.set_flag(inlet.channel, "dedupe", True)

    harness.adapter.delete(inlet.channel, [inlet])
    harness.adapter.declare(inlet.channel, [inlet])

    assert not harness.adapter.has_flag(inlet.channel, "dedupe")


def test_a_missing_channel_stores_no_flag(harness):
    channel = Channel(f"test-{token_hex(5)}")

    harness.adapter.set_flag(channel, "dedupe", True)

    assert not harness.adapter.has_flag(channel, "dedupe")


@pytest.mark.parametrize(
    ("url_text", "channel_options", "expected"),
    [
        ("memory://", {"fanout": True}, inf),
        ("sqlite:///unused.db", {"address": "other"}, inf),
        ("redis://127.0.0.1", {}, inf),
        ("redis://127.0.0.1", {"fanout": True}, 0),
        ("redis://127.0.0.1", {"address": "events"}, 0),
        ("kafka://127.0.0.1", {}, 0),
    ],
)
def test_max_send_delay_is_zero_where_native_clients_see_a_delayed_send(
    url_text, channel_options, expected
):
    url = URL.parse(url_text)
    adapter = ADAPTER_TYPES[url.scheme](url, 1, {})

    assert adapter.limits(Channel("jobs", **channel_options)).max_send_delay == expected
