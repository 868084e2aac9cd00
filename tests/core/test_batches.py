"""`send_batch` has a fast path for plain payloads, which must produce the same messages."""

from collections.abc import Iterable
from dataclasses import dataclass

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mqkit
from mqkit._engine.records import get_record_size, split_into_chunks
from mqkit.adapter import Limits, Record
from mqkit.outgoing import Encoder

NOW = 1_800_000_000.25
seeded = settings(derandomize=True, database=None, deadline=None)


@mqkit.schema("order.placed", version=2)
@dataclass
class Order:
    text: str


payloads = st.one_of(
    st.builds(Order, st.text()),
    st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)),
)


def receive_messages(broker, count):
    messages = []
    with broker.consumer("q") as consumer:
        while len(messages) < count:
            for message in consumer.receive(count):
                messages.append((message.id, message.payload))
                message.ack()
    return messages


@seeded
@given(payloads, st.none() | st.text(min_size=1, max_size=20))
def test_a_template_writes_the_bytes_of_the_whole_event(payload, key):
    encoder = Encoder(mqkit.Queue("q"))
    from_template = encoder.encode_message(payload, {"key": key} if key else {}, NOW)
    assert from_template == encoder.encode_message(
        payload, {"key": key, "id": from_template.id}, NOW
    )

    template = encoder.get_template(type(payload))
    [id], [record] = template.create_records(encoder.format_time(NOW), [template.write(payload)])
    assert record == encoder.encode_message(payload, {"id": id}, NOW).record
    assert len(record.body) == len(template.write(payload)) + template.get_overhead(
        encoder.format_time(NOW)
    )


def test_items_of_every_kind_keep_their_indexes(broker):
    too_large = "x" * broker.limits("q").max_bytes
    items = [1, 2, b"3", {"n": float("nan")}, {"n": 5}, mqkit.Outgoing(6), too_large, "8", object()]

    with pytest.raises(mqkit.BatchError) as raised:
        broker.producer("q").send_batch(items)

    outcomes = raised.value.outcomes
    errors = {n: type(outcome.error) for n, outcome in enumerate(outcomes) if outcome.error}
    assert errors == {3: mqkit.PayloadError, 6: mqkit.MessageTooLarge, 8: mqkit.PayloadError}
    ids = [outcome.id for outcome in outcomes if outcome.status == "sent"]
    assert receive_messages(broker, 6) == list(
        zip(ids, [1, 2, b"3", {"n": 5}, 6, "8"], strict=True)
    )


def test_a_generator_may_reuse_its_payload_and_each_message_gets_its_own_id(broker):
    def generate_payloads():
        payload = {}
        for payload["n"] in range(2500):
            yield payload

    receipts = broker.producer("q").send_batch(generate_payloads())

    assert len({receipt.id for receipt in receipts}) == 2500
    assert receive_messages(broker, 2500) == [
        (each.id, {"n": n}) for n, each in enumerate(receipts)
    ]


def test_a_payload_is_encoded_only_once(broker):
    class Export(pydantic.BaseModel):
        rows: Iterable[str]

    def generate_rows():
        yield "first"
        raise OSError("disk")

    too_large = iter(["x" * broker.limits("q").max_bytes])

    with pytest.raises(mqkit.BatchError) as raised:
        broker.producer("q").send_batch([Export(rows=generate_rows()), Export(rows=too_large)])

    errors = [type(outcome.error) for outcome in raised.value.outcomes]
    assert errors == [mqkit.PayloadError, mqkit.MessageTooLarge]


def test_an_observer_adds_its_headers_to_each_message_of_a_batch(url):
    class HeaderObserver(mqkit.Observer):
        def sending(self, destination):
            return {"from": destination}

    with mqkit.connect(url, observers=[mqkit.Observer(), HeaderObserver()]) as broker:
        broker.producer("q").send_batch([1])
        assert broker.consumer("q").receive()[0].headers == {"from": "q"}


@seeded
@given(st.lists(st.builds(Record, st.binary(max_size=600), st.none() | st.text(max_size=90))))
def test_chunks_are_as_long_as_the_limits_allow(records):
    def fits_limits(chunk):
        return len(chunk) <= 4 and sum(get_record_size(record) + 128 for record in chunk) <= 700

    chunks = list(
        split_into_chunks(records, Limits(max_bytes=9999, batch_count=4, batch_bytes=700))
    )

    assert [record for chunk in chunks for record in records[chunk]] == records
    for chunk in chunks:
        assert fits_limits(records[chunk]) or len(records[chunk]) == 1
        assert chunk.stop == len(records) or not fits_limits(records[chunk.start : chunk.stop + 1])
