"""A pytest plugin that checks every Pub/Sub request against the documented limits.

The emulators accept many requests that the service refuses. tests/pubsub loads this plugin, so a
full run also checks the contract suite. For that suite alone, pass `-p
tests.pubsub.request_limits`.
"""

import re

import pytest

from mqkit_pubsub.connection import Connection

PATH = re.compile(r"projects/[^/]+/(topics|subscriptions)/(?!goog)[A-Za-z][\w.~+%-]{2,254}")
CLIENT_ATTRIBUTES = (b"googclient_traceparent", b"googclient_tracestate")
"""The reserved names that Google's own client publishes."""

violations = []


def find_violations(request):
    """Yield a description of each limit that the request exceeds."""
    for field in ("name", "topic", "subscription", "resource"):
        if hasattr(request, field) and not PATH.fullmatch(getattr(request, field)):
            yield f"{field} is {getattr(request, field)!r}"
    match type(request).__name__:
        case "PublishRequest":
            yield from _check_publish(request)
        case "AcknowledgeRequest" | "ModifyAckDeadlineRequest":
            # The service's ack ids are much longer than the emulator's.
            if not 0 < 250 * len(request.ack_ids) <= 512_000:
                yield f"{len(request.ack_ids)} ack ids"
            if not 0 <= getattr(request, "ack_deadline_seconds", 0) <= 600:
                yield f"a deadline of {request.ack_deadline_seconds}"
        case "PullRequest" if not 1 <= request.max_messages <= 1000:
            yield f"max_messages is {request.max_messages}"
        case "Subscription":
            attempts = request.dead_letter_policy.max_delivery_attempts or 5
            retention = request.message_retention_duration.seconds
            if not (10 <= request.ack_deadline_seconds <= 600 and 5 <= attempts <= 100):
                yield "the ack deadline or the delivery limit is out of range"
            if not 600 <= retention <= 31 * 86400:
                yield f"a retention of {retention}"


def _check_publish(request):
    if request.ByteSize() > 10_000_000 or not 1 <= len(request.messages) <= 1000:
        yield f"{len(request.messages)} messages in {request.ByteSize()} bytes"
    keys = {message.ordering_key for message in request.messages}
    if len(keys) > 1 or any(len(key.encode()) > 1024 for key in keys):
        yield "several ordering keys, or a long one"
    for message in request.messages:
        pairs = [(name.encode(), value.encode()) for name, value in message.attributes.items()]
        if not (pairs or message.data):
            yield "an empty message"
        if len(pairs) > 100 or sum(len(name) + len(value) for name, value in pairs) > 61_440:
            yield "too many attributes, or too many bytes of them"
        for name, value in pairs:
            is_reserved = name.lower().startswith(b"goog") and name not in CLIENT_ATTRIBUTES
            if not 1 <= len(name) <= 256 or is_reserved or len(value) > 1024:
                yield f"attribute {name!r:.50} has an illegal name or a long value"


def _wrap_with_check(function):
    def check_and_call(connection, method, requests, *args, **options):
        for request in requests if isinstance(requests, list) else [requests]:
            violations.extend(
                f"{method.path}: {violation}" for violation in find_violations(request)
            )
        return function(connection, method, requests, *args, **options)

    return check_and_call


Connection.send_request = _wrap_with_check(Connection.send_request)
Connection.send_requests = _wrap_with_check(Connection.send_requests)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    yield
    found, violations[:] = set(violations), []
    assert not found, f"Pub/Sub would refuse these requests: {found}"
