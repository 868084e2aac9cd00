"""For any input, a parser returns a value or raises an mqkit error."""

import contextlib
import json
from dataclasses import dataclass
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mqkit
from mqkit._wire.envelope import Event
from mqkit._wire.metadata import DeliveryMetadata, decode_metadata
from mqkit.adapter import ENVELOPE_TYPE, NOTE_ROOM, URL, Record
from mqkit.testing import TestBroker, message

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)
json_values = st.recursive(
    scalars | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
any_text = st.text(st.characters())
edge_values = scalars | st.sampled_from(
    ["", "x", "2", "0001-01-01", "9999-12-31T23:59:59-23:00", "{}", [], {}]
)
VALID_EVENT = {"specversion": "1.0", "id": "1", "source": "s", "type": "point", "data": {"x": 1}}
events = st.dictionaries(st.sampled_from(Event.__struct_fields__), edge_values, max_size=3)
envelopes = events.map(lambda changes: json.dumps(VALID_EVENT | changes).encode())
corrupted_envelopes = st.tuples(envelopes, st.integers(0, 90), st.binary(max_size=2)).map(
    lambda parts: parts[0][: parts[1]] + parts[2] + parts[0][parts[1] + 1 :]
)
metadata_headers = st.dictionaries(
    st.sampled_from(["v", *DeliveryMetadata.__struct_fields__]), edge_values | events, max_size=2
).map(lambda fields: json.dumps({"v": 1} | fields))
header_names = st.sampled_from(
    ["ce_specversion", "ce_id", "ce-time", "ce_dataversion", "ce_data", "x"]
)
records = st.builds(
    Record,
    body=st.binary()
    | envelopes
    | corrupted_envelopes
    | json_values.map(lambda value: json.dumps(value).encode()),
    key=st.none() | any_text,
    content_type=st.sampled_from([None, ENVELOPE_TYPE, "application/json", "text/plain", "x"]),
    note=st.none() | metadata_headers | st.text(),
    headers=st.none() | st.dictionaries(header_names, any_text | st.just("\udcff")),
)


@mqkit.schema("point")
@dataclass
class Point:
    x: int


def consume_records(record_batch, payload_type):
    queue, app, handled = mqkit.Queue("q", payload_type, dedupe=False), mqkit.App(), []

    @app.handler(queue, on_unknown="dead_letter")
    def record_message(received):
        properties = ("body", "headers", "sent_at", "key", "type", "version")
        handled.append((*(getattr(received, name) for name in properties), repr(received)))

    with TestBroker() as broker:
        broker.declare(queue)
        bound = broker._bind_destination(queue)
        bound.handle.adapter.send(bound.channels[0], record_batch, 1)
        broker.drain(app, advance=False)
        dead = broker.dead(queue)
        assert all(entry.reason and repr(entry.message) for entry in dead)
        return [row[0] for row in handled], dead, broker.stats(queue).delayed


@settings(seeded, max_examples=40)
@given(st.lists(records, min_size=10, max_size=30), st.sampled_from([None, Point]))
def test_any_record_is_handled_delayed_or_dead_lettered(record_batch, payload_type):
    handled, dead, delayed = consume_records(record_batch, payload_type)
    assert len(handled) + len(dead) + delayed == len(record_batch)
    assert {*handled, *(entry.body for entry in dead)} <= {record.body for record in record_batch}


@pytest.mark.parametrize(
    "template", [b"%s", json.dumps(VALID_EVENT).encode().replace(b'{"x": 1}', b"%s")]
)
@pytest.mark.parametrize(
    "data",
    [b"[" * 100_000 + b"]" * 100_000, b'{"x": ' + b"9" * 100_000 + b"}"],
    ids=["deep", "huge"],
)
def test_deep_nesting_and_huge_numbers_are_dead_lettered(template, data):
    _, dead, _ = consume_records([Record(template % data, content_type="application/json")], None)
    assert [(entry.reason, entry.body) for entry in dead] == [("invalid", template % data)]


@seeded
@given(json_values | st.binary(), st.dictionaries(st.text(), st.text()), st.text(min_size=1))
def test_payloads_headers_and_keys_round_trip(payload, headers, key):
    received = message(payload, destination="q", headers=headers, key=key)
    assert (received.payload, received.headers, received.key) == (payload, headers, key)


@seeded
@given(any_text, st.integers(1, 5000))
def test_a_metadata_header_is_ascii_and_within_its_limit_for_any_error_text(text, repeat_count):
    text = text.encode(errors="backslashreplace").decode() * repeat_count
    header = DeliveryMetadata(3, failed=1.0, reason=text, error=text, traceback=text).encode_header(
        b""
    )
    assert header.isascii() and header.isprintable() and len(header) <= NOTE_ROOM
    assert decode_metadata(header, b"").attempt == 3


@settings(seeded, max_examples=300)
@given(st.text() | st.text("ab:/@?#=&,%[]1 ").map("redis://".__add__))
def test_any_url_is_parsed_or_refused(text):
    with contextlib.suppress(mqkit.ConfigError):
        assert "@" not in "".join(host for host, _ in URL.parse(text).hosts)


@seeded
@given(st.text(min_size=1))
def test_any_password_survives_percent_encoding_and_is_redacted(text):
    password = f"pw{text}"
    url = URL.parse(f"amqp://user:{quote(password, safe='')}@One:1,[::1]/v%2Fhost?x=a+b")
    assert (url.password, url.hosts) == (password, (("One", 1), ("::1", None)))
    assert (url.path, url.query) == ("v/host", {"x": "a+b"})
    assert repr(url) == "amqp://One:1,[::1]/v/host"
    assert url.redact(f"login {password} failed") == "login *** failed"
