"""A pytest plugin that checks every SQS and SNS request against the documented limits.

The emulators accept many requests that the service refuses. tests/sqs loads this plugin, so a full
run also checks the contract suite. For that suite alone, pass `-p tests.sqs.request_limits`.
"""

import json
import re

import botocore.handlers
import pytest
from botocore.validate import ParamValidator

TEXT = re.compile("[\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]+")
TOKEN = re.compile(r"[!-~]{1,128}")
RANGES = {
    "DelaySeconds": (0, 900),
    "MaxNumberOfMessages": (1, 10),
    "MaximumMessageSize": (1024, 1_048_576),
    "MessageRetentionPeriod": (60, 1_209_600),
    "VisibilityTimeout": (0, 43_200),
    "WaitTimeSeconds": (0, 20),
    "maxReceiveCount": (1, 1000),
}

violations = []


def find_violations(operation, params):
    """Yield a description of each limit that the request exceeds."""
    entries = params.get("Entries", params.get("PublishBatchRequestEntries"))
    settings = params.get("Attributes", {})
    redrive = json.loads(settings.get("RedrivePolicy", "{}"))
    for fields in (params, settings, redrive, *(entries or ())):
        for name, (low, high) in RANGES.items():
            if name in fields and not low <= int(fields[name]) <= high:
                yield f"{name} is {fields[name]}"
    if entries is not None:
        ids = {entry["Id"] for entry in entries if re.fullmatch(r"[\w-]{1,80}", entry["Id"])}
        if not 1 <= len(entries) <= 10 or len(ids) < len(entries):
            yield f"{len(entries)} entries with {len(ids)} good ids"
    if operation in ("SendMessageBatch", "PublishBatch"):
        yield from _check_messages(params.get("QueueUrl") or params["TopicArn"], entries)
    if operation == "SendMessage":
        yield from _check_messages(params["QueueUrl"], [params])
    if operation in ("CreateQueue", "CreateTopic"):
        yield from _check_creation(params, settings, redrive)


def _check_messages(target, entries):
    size = 0
    for entry in entries:
        body = entry.get("MessageBody", entry.get("Message"))
        attributes = entry.get("MessageAttributes", {})
        values = [
            value["StringValue"] for value in attributes.values() if "BinaryValue" not in value
        ]
        types = [value["DataType"] for value in attributes.values()]
        size += len("".join([body, *attributes, *values, *types]).encode(errors="replace"))
        if not all(TEXT.fullmatch(text) for text in (body, *values)):
            yield "a body or value is empty or has a forbidden character"
        if len(attributes) > 10:
            yield f"{len(attributes)} attributes"
        for name in attributes:
            illegal = re.search(r"^aws\.|^amazon\.|^\.|\.\.|\.$", name.lower())
            if illegal or not re.fullmatch(r"[A-Za-z0-9_.-]{1,256}", name):
                yield f"an attribute is called {name!r}"
        tokens = [entry.get(name, "") for name in ("MessageGroupId", "MessageDeduplicationId")]
        if target.endswith(".fifo"):
            if "DelaySeconds" in entry or not all(map(TOKEN.fullmatch, tokens)):
                yield "a FIFO message has a delay, or lacks a good group or deduplication id"
        elif tokens[1]:
            yield "a standard message has a deduplication id"
    if size > (262_144 if target.startswith("arn:") else 1_048_576):
        yield f"{size} bytes"


def _check_creation(params, settings, redrive):
    name, longest = (params["Name"], 256) if "Name" in params else (params["QueueName"], 80)
    fifo = name.endswith(".fifo")
    if len(name) > longest or not re.fullmatch(r"[A-Za-z0-9_-]+(\.fifo)?", name):
        yield f"the name is {name!r}"
    if fifo != ("true" in (settings.get("FifoQueue"), settings.get("FifoTopic"))):
        yield "the name and the attributes disagree on FIFO"
    if redrive and redrive["deadLetterTargetArn"].endswith(".fifo") != fifo:
        yield "the dead-letter queue is of another type"


def _record_violations(params, model, **_):
    found = list(find_violations(model.name, params))
    if (report := ParamValidator().validate(params, model.input_shape)).has_errors():
        found.append(report.generate_report())
    violations.extend(f"{model.name}: {violation}" for violation in found)


botocore.handlers.BUILTIN_HANDLERS += [
    (f"provide-client-params.{service}", _record_violations) for service in ("sqs", "sns")
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    yield
    found, violations[:] = set(violations), []
    assert not found, f"AWS would refuse these requests: {found}"
