"""The entry parser and the encoding of copies. No server is involved."""

from itertools import chain

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mqkit.adapter import ConfigError, Record
from mqkit_redis.entries import BODY, SPREAD, StreamSource, encode_copy, encode_fields

BODY_FIELDS = [BODY, b"data", SPREAD]
NAMES = [*BODY_FIELDS, b"content-type", b"mqkit", b"mqkit-key", b"mqkit-headers", b"mqkit-field"]
VALUES = [
    *BODY_FIELDS,
    b'{"a":"b"}',
    b'{"a":"\\ud800"}',
    b'{"\\udfff":"a"}',
    b'{"a":"\\udcff"}',
    b'{"a":"\xed\xa0\x80"}',
    b'{"a":1}',
    b"[" * 2000,
    b"9" * 5000,
    b"application/cloudevents+json",
    b'{"specversion":"1.0"}',
]
field_pairs = st.lists(
    st.tuples(
        st.sampled_from(NAMES) | st.binary(max_size=3),
        st.sampled_from(VALUES) | st.binary(max_size=12),
    ),
    min_size=1,
    max_size=8,
)


def decode_fields(fields, body_field=BODY, key=b"events"):
    [delivery] = StreamSource(key, body_field).decode_entries([(b"1-0", fields)])
    return delivery


def copy_delivery(delivery, note):
    content = (delivery.body, delivery.key, delivery.content_type, note, delivery.headers)
    return Record(*content, native=delivery.native)


def get_content(delivery):
    return delivery.body, delivery.key, delivery.content_type, delivery.headers


@settings(max_examples=200, derandomize=True, deadline=None)
@given(field_pairs, st.sampled_from(BODY_FIELDS))
@example([(b"*", b"1")], SPREAD)
@example([(b"mqkit", b"x")], b"data")
@example([(b"body", b"1"), (b"mqkit-field", b"data")], BODY)
def test_any_entry_is_read_and_its_copies_are_read_alike(pairs, body_field):
    original = delivery = decode_fields([*chain(*pairs)], body_field)
    kept = [*chain.from_iterable(pair for pair in pairs if pair[0] != b"mqkit")]
    is_a_copy = [name for name, _ in pairs[-3:]] == [b"body", b"mqkit-field", b"mqkit"]

    for note in ("retry", "dead", None):
        fields = encode_copy(copy_delivery(delivery, note))
        delivery = decode_fields(fields)
        assert (get_content(delivery), delivery.note) == (get_content(original), note)
        assert is_a_copy or fields[: len(kept)] == kept
    encode_fields(copy_delivery(original, "moved"), BODY, keyed=True)


def test_the_trailer_of_a_copy_keeps_its_format():
    stored = [b"data", b"1", b"body", b"1", b"mqkit-field", b"data", b"mqkit", b"metadata"]

    assert encode_copy(copy_delivery(decode_fields([b"data", b"1"], b"data"), "metadata")) == stored
    assert get_content(decode_fields(stored)) == (b"1", None, None, None)


def test_a_field_named_like_the_spread_option_is_an_ordinary_member():
    assert decode_fields([b"*", b"1"], SPREAD).body == b'{"*": "1"}'


def test_equal_entry_ids_in_different_streams_give_different_message_ids():
    assert decode_fields([BODY, b"1"], key=b"a").id != decode_fields([BODY, b"1"], key=b"b").id


@pytest.mark.parametrize(
    ("record", "body_field"),
    [
        (Record(b"1", headers={"a": "\ud800"}), BODY),
        (Record(b"1", headers={"body": "\ud800"}), BODY),
        (Record(b'{"a":"\\ud800"}'), SPREAD),
        (Record(b'{"a":"\xff"}'), SPREAD),
        (Record(b'{"\xff":"a"}'), SPREAD),
    ],
)
def test_text_that_cannot_be_stored_is_a_config_error(record, body_field):
    with pytest.raises(ConfigError, match=r"surrogate|UTF-8|must be an object"):
        encode_fields(record, body_field, keyed=True)
