import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mqkit.adapter import ENVELOPE_TYPE, NOTE_ROOM, Record
from mqkit_pubsub.api import PUBLISH, PULL
from mqkit_pubsub.encoding import decode_messages, encode_record
from tests.pubsub.request_limits import find_violations

TOPIC = "projects/p/topics/jobs"
ANY_TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\x00\udcff"))
NAMES = ANY_TEXT | st.sampled_from(
    ["mqkit", "mqkit.1", "mqkit-due", "mqkit-encoding", "Content-Type", "google", "é" * 129]
)
RECORDS = st.builds(
    Record,
    body=st.binary(),
    content_type=st.none() | st.just(ENVELOPE_TYPE) | ANY_TEXT,
    note=st.none() | st.integers(1, NOTE_ROOM).map(lambda length: "n" * length),
    headers=st.none() | st.dictionaries(NAMES, ANY_TEXT | st.just("é" * 513), min_size=1),
    delay=st.sampled_from([0, 600]),
)


def decode_sent(data, attributes):
    response = PULL.response()
    response.received_messages.add(message={"data": data, "attributes": attributes})
    return decode_messages(response.received_messages, "subscription")[0]


def create_record_with_headers(count, length):
    headers = {f"{index:0256}": "v" * length for index in range(count)}
    return Record(b"body", None, "t" * 1024, "n" * NOTE_ROOM, headers, 1)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(RECORDS)
@example(create_record_with_headers(100, 1024))
@example(create_record_with_headers(42, 1024))
@example(create_record_with_headers(125, 1))
def test_any_record_becomes_a_legal_message_and_round_trips(record):
    data, attributes = encode_record(record, 1000.0)

    request = PUBLISH.request(topic=TOPIC, messages=[{"data": data, "attributes": attributes}])
    assert list(find_violations(request)) == []
    delivery = decode_sent(data, attributes)
    for field in ("body", "content_type", "note", "headers"):
        assert getattr(delivery, field) == getattr(record, field)


@pytest.mark.parametrize("encoding_header", ["junk", '{"v":2}', '{"v":1,"prefix":3}', "[" * 1024])
def test_an_invalid_encoding_header_changes_nothing(encoding_header):
    delivery = decode_sent(b"body", {"mqkit-encoding": encoding_header})

    assert (delivery.body, delivery.headers) == (b"body", {"mqkit-encoding": encoding_header})


def test_a_stored_encoding_header_of_version_one_is_read():
    attributes = {"mqkit-encoding": '{"v":1,"headers":', "mqkit-encoding.1": '{"goog":"x"}}'}

    delivery = decode_sent(b"", attributes | {"mqkit": "no", "mqkit.1": "te"})

    assert (delivery.headers, delivery.note) == ({"goog": "x"}, "note")


@pytest.mark.parametrize(
    "messages",
    [
        [{}],
        [{"attributes": {"a": "v" * 1025}}],
        [{"attributes": {"goog": "v"}}],
        [{"data": b"m"}] * 1001,
        [{"data": b"m", "ordering_key": key} for key in "ab"],
    ],
)
def test_the_limit_check_detects_violations(messages):
    assert list(find_violations(PUBLISH.request(topic=TOPIC, messages=messages)))
