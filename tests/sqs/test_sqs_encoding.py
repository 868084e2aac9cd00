import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mqkit.adapter import Record
from mqkit_sqs.encoding import decode_message, encode_record
from tests.sqs.request_limits import find_violations

ANY_TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from("\x00\udcff\uffff"))
NAMES = ANY_TEXT | st.sampled_from(
    ["mqkit", "mqkit-encoding", "content-type", "AWS.x", "a..b", "a.", "n" * 257, *"abcdefghijklm"]
)
RECORDS = st.builds(
    Record,
    body=st.binary() | st.text().map(str.encode),
    key=st.none() | st.sampled_from(["k", "k" * 128]),
    content_type=st.none() | ANY_TEXT,
    note=st.none() | st.just("a note"),
    headers=st.none()
    | st.dictionaries(NAMES, ANY_TEXT, min_size=1)
    | st.integers(7, 12).map(lambda count: {f"h{index}": "v" for index in range(count)}),
)


def decode_sent(entry):
    system = {"ApproximateReceiveCount": "1", "SentTimestamp": "0"}
    return decode_message(
        {
            "Body": entry["MessageBody"],
            "MessageId": "id",
            "ReceiptHandle": "handle",
            "Attributes": system | {"MessageGroupId": entry.get("MessageGroupId")},
            "MessageAttributes": entry.get("MessageAttributes"),
        }
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(RECORDS, st.booleans())
def test_any_record_becomes_a_legal_message_and_round_trips(record, keep_order):
    entry = encode_record(record, fifo=True, keep_order=keep_order) | {"Id": "0"}

    assert (
        list(find_violations("SendMessageBatch", {"QueueUrl": "q.fifo", "Entries": [entry]})) == []
    )
    delivery = decode_sent(entry)
    for field in ("body", "key", "content_type", "note", "headers"):
        assert getattr(delivery, field) == getattr(record, field)


def test_a_record_within_the_limits_is_sent_unchanged():
    headers = {f"h{index}": "é" for index in range(10)}

    entry = encode_record(Record("tab\t🙂".encode(), headers=headers), fifo=False)

    assert entry["MessageBody"] == "tab\t🙂"
    assert {k: v["StringValue"] for k, v in entry["MessageAttributes"].items()} == headers


@pytest.mark.parametrize("encoding_header", [None, "junk", '{"v":2,"body":"base64"}', "[" * 5000])
def test_base64_is_not_decoded_without_a_valid_encoding_header(encoding_header):
    attributes = encoding_header and {"mqkit-encoding": {"StringValue": encoding_header}}

    delivery = decode_sent({"MessageBody": "aGVsbG8=", "MessageAttributes": attributes})

    assert delivery.body == b"aGVsbG8="
    assert delivery.headers == (encoding_header and {"mqkit-encoding": encoding_header})


def test_a_stored_encoding_header_of_version_one_is_read():
    encoding_header = '{"v":1,"body":"base64","headers":{"a b":""},"key":"k","own_group":true}'
    attributes = {"mqkit-encoding": {"StringValue": encoding_header}}

    delivery = decode_sent({"MessageBody": "AP8=", "MessageAttributes": attributes})

    assert (delivery.body, delivery.headers, delivery.key) == (b"\x00\xff", {"a b": ""}, "k")


@pytest.mark.parametrize(
    "entries",
    [
        [{"Id": "0", "MessageBody": ""}],
        [{"Id": "0", "MessageBody": "\x00"}],
        [{"Id": "0", "MessageBody": "a", "DelaySeconds": 901}],
        [{"Id": str(index), "MessageBody": "a"} for index in range(11)],
        [{"Id": str(index), "MessageBody": "a" * 600_000} for index in range(2)],
    ],
)
def test_the_limit_check_detects_violations(entries):
    assert list(find_violations("SendMessageBatch", {"QueueUrl": "q", "Entries": entries}))
