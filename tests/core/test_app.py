"""How an `App` routes messages to handlers, and what it refuses at start."""

from __future__ import annotations

from dataclasses import dataclass

import pytest

import mqkit
from mqkit import ConfigError, Message


@mqkit.schema("opened")
@dataclass
class Opened:
    account: str


@mqkit.schema("closed")
@dataclass
class Closed:
    account: str


accounts = mqkit.Topic("accounts", Opened | Closed, groups=["audit", "welcome"])


def test_sync_and_async_handlers_of_a_group_are_selected_by_annotation(mqkit_broker):
    app, calls = mqkit.App(), []

    @app.handler(accounts, group="audit", concurrency=2)
    def audit_opened(message: Message[Opened]):
        calls.append(("opened", message.payload))

    @app.handler(accounts, group="audit")
    async def audit_closed(message: Message[Closed]):
        calls.append(("closed", message.payload))

    @app.handler(accounts, group="welcome", on_unknown="skip")
    def send_welcome(message: Message[Opened]):
        calls.append(("welcome", message.payload))

    mqkit_broker.producer(accounts).send_batch([Opened("a"), Closed("b")])
    mqkit_broker.drain(app)
    assert sorted(calls) == [
        ("closed", Closed("b")),
        ("opened", Opened("a")),
        ("welcome", Opened("a")),
    ]
    assert mqkit_broker.stats(accounts) == mqkit.Stats(0, 0, 0, 0)


@pytest.mark.parametrize(
    ("destination", "options", "expected_reasons"),
    [
        (accounts, {"group": "welcome"}, []),
        (accounts, {"group": "welcome", "on_unknown": "dead_letter"}, ["unknown"]),
        (mqkit.Queue("accounts", Opened | Closed), {}, ["unknown"]),
    ],
)
def test_only_a_group_skips_a_declared_type_that_it_has_no_handler_for(
    mqkit_broker, destination, options, expected_reasons
):
    app = mqkit.App()

    @app.handler(destination, **options)
    def send_welcome(message: Message[Opened]):
        raise AssertionError("the handler for Opened received another payload type")

    mqkit_broker.producer(destination).send(Closed("b"))
    mqkit_broker.drain(app)
    group = options.get("group")
    assert [entry.reason for entry in mqkit_broker.dead(destination, group)] == expected_reasons
    assert mqkit_broker.stats(destination, group) == mqkit.Stats(0, 0, 0, len(expected_reasons))


def handle_opened(message: Message[Opened]): ...
def handle_opened_duplicate(message: Message[Opened]): ...
def handle_str(message: Message[str]): ...
def handle_bare_payload(message: Opened): ...


@pytest.mark.parametrize(
    ("handlers", "error_pattern"),
    [
        ([], "no handlers"),
        ([handle_opened, handle_opened_duplicate], "two handlers for Opened"),
        ([handle_str], "takes str"),
        ([handle_bare_payload], r"mqkit.Message\[...\]"),
    ],
)
def test_missing_ambiguous_or_mistyped_handlers_are_refused_at_start(
    broker, handlers, error_pattern
):
    app = mqkit.App()
    for handler in handlers:
        app.handler(accounts, group="audit")(handler)
    with pytest.raises(ConfigError, match=error_pattern):
        app.start(broker)


def test_handlers_that_share_a_consumer_cannot_have_conflicting_options():
    app = mqkit.App()
    app.handler(accounts, group="audit", concurrency=2)(handle_opened)
    with pytest.raises(ConfigError, match="differ in concurrency"):
        app.handler(accounts, group="audit", concurrency=3)(handle_str)


def test_an_apps_destinations_include_the_groups_of_its_handlers():
    app = mqkit.App()
    app.handler(accounts, group="fraud")(handle_opened)
    (topic,) = app.destinations
    assert {group.name for group in topic.listed_groups} == {"audit", "welcome", "fraud"}
