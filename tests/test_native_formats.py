"""Format version 1 on Redis and RabbitMQ. Each other broker's tests cover its own format."""

from types import SimpleNamespace

from pika import BasicProperties

from mqkit.adapter import Record
from mqkit_rabbitmq.wire import create_delivery, encode_properties
from mqkit_redis.entries import BODY, StreamSource, encode_fields
from mqkit_redis.store import _build_keys

RECORD = Record(b"\xff", "A1", "image/png", '{"v":1,"attempt":2}', {"tenant": "7"})


def to_record(delivery):
    return Record(
        delivery.body, delivery.key, delivery.content_type, delivery.note, delivery.headers
    )


def test_a_redis_entry_is_written_and_read_as_version_1():
    stored = [
        *(b"body", b"\xff"),
        *(b"mqkit-key", b"A1"),
        *(b"content-type", b"image/png"),
        *(b"mqkit", b'{"v":1,"attempt":2}'),
        *(b"tenant", b"7"),
    ]
    assert encode_fields(RECORD, BODY, keyed=True) == stored
    (delivery,) = StreamSource(b"jobs").decode_entries([(b"1-0", stored)])
    assert to_record(delivery) == RECORD


def test_a_redis_dedupe_record_keeps_its_key():
    assert _build_keys("shop__orders--billing", "key", ["order-A1"]) == [
        b"mqkit:store:{1:shop__orders--billing}:key:order-A1"
    ]


def test_a_rabbitmq_message_is_written_and_read_as_version_1():
    table = {"mqkit-key": "A1", "mqkit": '{"v":1,"attempt":2}', "tenant": "7"}
    stored = BasicProperties(content_type="image/png", delivery_mode=2, headers=table)
    written = BasicProperties()
    written.decode(b"".join(encode_properties(RECORD, keyed=True).encode()))
    assert vars(written) == vars(stored)
    delivery = create_delivery(SimpleNamespace(redelivered=False), stored, b"\xff", None)
    assert to_record(delivery) == RECORD
