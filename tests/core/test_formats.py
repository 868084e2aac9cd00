"""Every later release must read stored data. Never edit a fixture; add a new one."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pytest

import mqkit
from mqkit._engine.consume.stages.poison.crash_log import CrashLog
from mqkit._wire import names, result
from mqkit._wire.metadata import DeliveryMetadata, decode_metadata
from mqkit.adapter import Delivery, Place, Record
from mqkit.outgoing import Encoder

FIXTURES = Path(__file__).parent / "fixtures"
NOON = datetime(2027, 1, 2, 12, tzinfo=UTC)
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


@mqkit.schema("order.placed", version=2)
@dataclass
class OrderPlaced:
    order_id: str
    cents: int


orders = mqkit.Queue("orders", OrderPlaced, dedupe=True)


def read_fixture(name):
    return (FIXTURES / f"{name}.json").read_bytes()


def put_record(broker, destination, place, record):
    broker.declare(destination)
    bound = broker._bind_destination(destination)
    (inlet,) = bound.list_group_inlets(None)
    bound.handle.adapter.put(inlet, place, [record])
    return bound.handle.adapter, inlet


def test_an_envelope_is_written_byte_for_byte():
    options = {
        "id": "4f1c0d5e9a7b4c2d8e6f0a1b2c3d4e5f",
        "key": "A1",
        "idempotency_key": "order-A1",
        "ttl": 3600,
        "headers": {"traceparent": TRACE, "Tenant": "café"},
    }
    encoded = Encoder(orders).encode_message(OrderPlaced("A1", 995), options, NOON.timestamp())
    assert encoded.record.body == read_fixture("envelope-v1")


def test_a_metadata_header_is_written_byte_for_byte():
    metadata = DeliveryMetadata(
        attempt=2,
        due=NOON.timestamp(),
        event={"id": "m1", "time": None, "nativetype": "order.placed"},
        error="ValueError: café",
    )
    body, header = b'{"order_id": "A1", "cents": 995}', read_fixture("note-v1-checksum").decode()
    assert metadata.encode_header(body) == header
    assert decode_metadata(header, body) == metadata


def test_the_metadata_header_keeps_a_batch_limit():
    metadata, header = DeliveryMetadata(batch_limit=250), read_fixture("note-v1-batch-limit")
    assert metadata.encode_header(b"") == header.decode()
    assert decode_metadata(header.decode(), b"") == metadata


def test_a_stored_dead_letter_is_read_with_every_field(broker):
    record = Record(read_fixture("envelope-v1"), note=read_fixture("note-v1-dead").decode())
    put_record(broker, orders, Place.DEAD, record)
    (dead_letter,) = broker.dead_letters(orders).list()
    assert (dead_letter.reason, dead_letter.error, dead_letter.attempts) == (
        "failed",
        "ValueError: boom",
        3,
    )
    assert (dead_letter.failed_at, dead_letter.traceback[:9]) == (NOON, "Traceback")
    message = dead_letter.message
    assert (message.payload, message.version, message.sent_at) == (OrderPlaced("A1", 995), 2, NOON)
    assert (message.key, message.idempotency_key) == ("A1", "order-A1")
    assert message.headers == {"traceparent": TRACE, "Tenant": "café"}


@pytest.mark.parametrize(
    ("body", "header", "expected"),
    [
        (read_fixture("envelope-v1-bytes"), None, ("b1", None, b"\x00\xff")),
        (
            read_fixture("envelope-v1-bytes")[:-1] + b',"addedlater":1}',
            None,
            ("b1", None, b"\x00\xff"),
        ),
        (read_fixture("envelope-v1-blob"), None, ("b2", None, {"rows": [1, 2, 3]})),
        (b"[1]", read_fixture("note-v1-bare").decode(), ("n1", "café", [1])),
    ],
    ids=["bytes", "unknown field", "blob", "bare"],
)
def test_a_stored_message_is_read_with_every_field(url, send_raw_record, body, header, expected):
    with mqkit.connect(url, blobs=FIXTURES / "blobs") as broker:
        send_raw_record(broker, "files", body, note=header)
        (message,) = broker.consumer("files").receive(timeout=60)
        assert (message.id, message.key, message.payload) == expected


def test_stored_results_are_read():
    assert result.decode_result(read_fixture("result-v1"), "id", dict) == {"total": 3}
    with pytest.raises(mqkit.TaskFailed, match="ValueError: boom"):
        result.decode_result(read_fixture("result-v1-failed"), "id", dict)


def test_a_stored_crash_record_still_names_its_suspect(broker):
    log = CrashLog(*put_record(broker, "q", Place.TRIALS, Record(read_fixture("trial-v1"))))
    assert log.get_attempt_after_crashes(Delivery(b"poison", None)) == 4
    assert log.get_attempt_after_crashes(Delivery(b"innocent", None)) is None


def test_names_and_key_partitioning_never_change():
    assert names.join(names.format_channel_name("shop", "orders", 2), "billing", "dead") == (
        "shop__orders--2--billing--dead"
    )
    assert names.fit("a" * 100, 24) == "aaaaa---2816597888e4a0d3"
    assert [names.partition_of(key, 8) for key in ("A1", "A2", "café")] == [1, 3, 5]
    assert names.portable_key("A1") == "A1"
    assert names.portable_key("a b")[:16] == "c8687a08aa5d6ed2"
