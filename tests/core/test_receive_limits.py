"""A message past a limit is a dead letter that can be listed and redriven."""

import json

import pytest

import mqkit
from mqkit._wire.envelope import (
    MAX_HEADER_BYTES,
    MAX_HEADER_COUNT,
    MAX_ID_LENGTH,
    MAX_RECEIVED_KEY_LENGTH,
)
from mqkit._wire.metadata import MAX_ATTEMPT
from mqkit._wire.nesting import MAX_NESTING_DEPTH
from mqkit.adapter import ENVELOPE_TYPE, NOTE_ROOM
from mqkit.testing import TestBroker

ATTRIBUTES = {"specversion": "1.0", "id": "e1", "source": "s", "type": "t"}


def create_event(**members):
    return {"body": json.dumps(ATTRIBUTES | members).encode(), "content_type": ENVELOPE_TYPE}


def create_envelope(**members):
    return create_event(mqkitversion=1, **members)


def create_headers(count):
    return {f"h{index}": "" for index in range(count)}


def create_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


RECORD_FACTORIES = {
    "bare nesting": (MAX_NESTING_DEPTH, lambda depth: {"body": b"[" * depth + b"]" * depth}),
    "event nesting": (
        MAX_NESTING_DEPTH,
        lambda depth: create_event(data=create_nested_list(depth)),
    ),
    "native header count": (MAX_HEADER_COUNT, lambda count: {"headers": create_headers(count)}),
    "extension count": (MAX_HEADER_COUNT, lambda count: create_event(**create_headers(count - 1))),
    "envelope header count": (
        MAX_HEADER_COUNT,
        lambda count: create_envelope(mqkitheaders=json.dumps(create_headers(count))),
    ),
    "header bytes": (MAX_HEADER_BYTES, lambda size: {"headers": {"é": "x" * (size - 2)}}),
    "envelope id": (MAX_ID_LENGTH, lambda length: create_envelope(id="x" * length)),
    "event source": (MAX_ID_LENGTH, lambda length: create_event(source="x" * length)),
    "idempotency key": (MAX_ID_LENGTH, lambda length: create_event(idempotencykey="x" * length)),
    "key": (MAX_RECEIVED_KEY_LENGTH, lambda length: {"key": "x" * length}),
    "metadata size": (NOTE_ROOM, lambda length: {"note": '{"v":1}'.ljust(length)}),
    "attempt": (MAX_ATTEMPT, lambda attempt: {"note": json.dumps({"v": 1, "attempt": attempt})}),
}


def reject_message(message):
    raise mqkit.Reject("handled")


def create_dead_letter(send_raw_record, fields):
    """Consume one record, check that its dead letter can be redriven, and return that."""
    app, fields = mqkit.App(), {"body": b"1"} | fields
    app.handler("q")(reject_message)
    with TestBroker() as broker:
        send_raw_record(broker, "q", **fields)
        broker.drain(app)
        (dead_letter,) = broker.dead_letters("q").list()
        assert dead_letter.body == fields["body"]
        assert broker.dead_letters("q").redrive(ids=[dead_letter.id]) == 1
        broker.drain(app)
        assert [each.body for each in broker.dead_letters("q")] == [fields["body"]]
        return dead_letter


@pytest.mark.parametrize("name", RECORD_FACTORIES)
def test_a_message_is_handled_at_a_limit_and_refused_past_it(send_raw_record, name):
    limit, create_record = RECORD_FACTORIES[name]
    assert create_dead_letter(send_raw_record, create_record(limit)).reason == "handled"
    dead_letter = create_dead_letter(send_raw_record, create_record(limit + 1))
    assert dead_letter.reason == "invalid"
    assert str(limit) in dead_letter.error.replace(",", "")


@pytest.mark.parametrize(
    "header",
    [
        '{"v":1,"event":{"a":' + "[" * 985 + "]" * 985 + "}}",
        '{"v":1,"attempt":' + "9" * 4300 + "}",
        '{"v":1,"attempt":' + "9" * 4000 + "}",
        '{"v":1,"event":{"a":"' + "x" * 4070 + '"}}',
        '{"v":1,"event":{"a":"' + "💥" * 400 + '"}}',
        '{"v":1,"event":{"\\ud800":1},"\\ud800":1}',
        '{"v":1,"due":NaN}',
        '{"v":true}',
        "[" * 4096,
    ],
    ids=range(9),
)
def test_a_malformed_metadata_header_is_replaced_on_the_dead_letter(send_raw_record, header):
    dead_letter = create_dead_letter(send_raw_record, {"note": header})
    assert dead_letter.reason == "invalid" and "mqkit header" in dead_letter.error


@pytest.mark.parametrize("create_record", [create_event, create_envelope])
def test_nesting_that_would_overflow_the_stack_is_refused(send_raw_record, create_record):
    record = create_record(data=0)
    record["body"] = record["body"].replace(b": 0}", b": " + b"[" * 10**6 + b"]" * 10**6 + b"}")
    assert f"{MAX_NESTING_DEPTH} levels deep" in create_dead_letter(send_raw_record, record).error


def test_an_envelope_from_before_the_nesting_limit_is_handled(send_raw_record):
    record = create_envelope(data=create_nested_list(MAX_NESTING_DEPTH + 100))
    assert create_dead_letter(send_raw_record, record).reason == "handled"
