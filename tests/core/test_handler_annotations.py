"""How an app reads the annotations of its handlers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import pytest

import mqkit

if TYPE_CHECKING:
    from decimal import Decimal

    from mqkit import Message


@mqkit.schema("invoice")
@dataclass
class Invoice[T]:
    reference: T


@mqkit.schema("refund")
@dataclass
class Refund:
    cents: int


type InvoiceAlias = Invoice[str]
type InvoiceMessage = mqkit.Message[Invoice[str]]

events = mqkit.Queue("events", InvoiceAlias | Refund)


def with_other_names(message: mqkit.Message[Invoice], fee: Decimal | None = None) -> Decimal: ...
def with_unimported_message(message: Message[Invoice]): ...
def with_quotes(message: "Message[Invoice]"): ...  # noqa: UP037
def with_payload_alias(message: mqkit.Message[InvoiceAlias]): ...
def with_message_alias(message: InvoiceMessage): ...
def with_metadata(message: Annotated[mqkit.Message[Annotated[Invoice, 1]], 2]): ...


@pytest.mark.parametrize(
    "handler",
    [
        with_other_names,
        with_unimported_message,
        with_quotes,
        with_payload_alias,
        with_message_alias,
        with_metadata,
    ],
)
def test_every_spelling_selects_the_same_payloads(mqkit_broker, handler):
    app = mqkit.App()
    app.handler(events, on_unknown="dead_letter")(handler)
    mqkit_broker.producer(events).send_batch([Invoice("A1"), Refund(5)])
    mqkit_broker.drain(app)
    assert [entry.type for entry in mqkit_broker.dead(events)] == ["refund"]


def test_a_payload_class_that_is_not_imported_is_found_in_the_destination(mqkit_broker):
    namespace, app = {"mqkit": mqkit}, mqkit.App()
    exec("def handle_refund(message: mqkit.Message[Refund]): ...", namespace)
    app.handler(events, on_unknown="dead_letter")(namespace["handle_refund"])
    mqkit_broker.producer(events).send_batch([Invoice("A1"), Refund(5)])
    mqkit_broker.drain(app)
    assert [entry.type for entry in mqkit_broker.dead(events)] == ["invoice"]


def test_a_payload_class_that_cannot_be_resolved_is_a_config_error(broker):
    def handle_amount(message: mqkit.Message[Decimal]): ...

    app = mqkit.App()
    app.handler("q")(handle_amount)
    with pytest.raises(mqkit.ConfigError, match="'Decimal' is not defined"):
        app.start(broker)
