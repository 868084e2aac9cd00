"""However a payload type is declared, its schema, its upcasters and its validation apply."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NewType, TypedDict

import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

import mqkit
from mqkit import ConfigError, PayloadError, Queue
from mqkit._wire.models import Model
from mqkit._wire.payloads import get_runtime_class, get_union_members


@mqkit.schema("invoice", version=1)
@dataclass
class InvoiceV1:
    reference: str
    amount: int


@mqkit.schema("invoice", version=2)
@dataclass
class Invoice[T]:
    reference: T
    amount: int


@mqkit.schema("invoice", version=2)
class PydanticInvoice[T](BaseModel):
    reference: T
    amount: int


@mqkit.upcaster(Invoice, from_version=1)
@mqkit.upcaster(PydanticInvoice, from_version=1)
def convert_to_cents(old):
    return {**old, "amount": old["amount"] * 100}


@mqkit.schema("refund")
@dataclass
class Refund:
    reference: str
    amount: int


@mqkit.schema("box")
class Box[T](BaseModel):
    item: T


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


@pydantic.dataclasses.dataclass
class Quantity:
    count: int = Field(gt=0)


@dataclass
class Constrained:
    count: Annotated[int, Field(gt=0)]


class Count(msgspec.Struct):
    count: int


class Shipment(msgspec.Struct):
    quantities: dict[str, list[Quantity]]


class Row(TypedDict):
    count: Annotated[int, Field(gt=0)]


class Node(msgspec.Struct):
    children: Nodes


def check_count(value):
    if value.count <= 0:
        raise ValueError("count must be greater than 0")
    return value


type InvoiceAlias = Invoice
type GenericAlias[T] = Annotated[Invoice[T], "metadata"]
type Event = InvoiceAlias | Refund
type Nodes = Node | list[Nodes]

INVOICE_TYPES = [
    InvoiceAlias,
    GenericAlias[str],
    Annotated[Invoice, "metadata"],
    Annotated[Invoice, AfterValidator(lambda invoice: invoice)],
    Invoice[str],
    NewType("NewInvoice", Invoice),
    Annotated[InvoiceAlias | None, "metadata"],
    PydanticInvoice[str],
]


def receive_payload(broker, queue):
    with broker.consumer(queue) as consumer:
        (message,) = consumer.receive(timeout=60)
        message.ack()
        return message.payload


def receive_dead_letter(broker, queue, wait_until):
    payloads = []
    with broker.consumer(queue, on_unknown="dead_letter") as consumer:
        consumer.start(lambda message: payloads.append(message.payload))
        wait_until(lambda: payloads or broker.stats(queue).dead)
    assert payloads == []
    (entry,) = broker.dead_letters(queue).list()
    return entry


@pytest.mark.parametrize("payload_type", INVOICE_TYPES)
def test_a_wrapped_type_is_upcast_and_sent_with_its_version(broker, payload_type):
    queue = Queue("q", payload_type)
    broker.producer(Queue("q", InvoiceV1)).send(InvoiceV1("A1", 12))
    invoice = receive_payload(broker, queue)
    assert invoice.amount == 1200

    broker.producer(queue).send(invoice)
    assert receive_payload(broker, Queue("q", Invoice)) == Invoice("A1", 1200)


@pytest.mark.parametrize("payload_type", INVOICE_TYPES)
def test_a_wrapped_type_does_not_take_another_schema(broker, wait_until, payload_type):
    broker.producer(Queue("q", Refund)).send(Refund("A1", 12))
    assert receive_dead_letter(broker, Queue("q", payload_type), wait_until).reason == "unknown"


@pytest.mark.parametrize(
    ("payload_type", "payload"),
    [
        (Event, Refund("A1", 12)),
        (Event, Invoice("A1", 12)),
        (Annotated[Cat | Dog, Field(discriminator="kind")], Dog()),
        (Annotated[bytes, "metadata"] | Event, b"\xff"),
        (list[Annotated[Cat | Dog, Field(discriminator="kind")]], [Dog(), Cat()]),
    ],
)
def test_a_wrapped_union_delivers_each_member(broker, payload_type, payload):
    queue = Queue("q", payload_type)
    broker.producer(queue).send(payload)
    assert receive_payload(broker, queue) == payload


def test_a_stored_pydantic_generic_is_read_by_its_class_name(broker, send_raw_record):
    event = {"specversion": "1.0", "id": "1", "source": "/mqkit/q", "mqkitversion": 1}
    event |= {"type": "Box[int]", "dataversion": 1, "data": {"item": 1}}
    send_raw_record(broker, "q", json.dumps(event).encode())
    assert receive_payload(broker, Queue("q", Box[int])) == Box(item=1)


@pytest.mark.parametrize(
    ("payload_type", "data"),
    [
        (Quantity, {"count": 0}),
        (Constrained, {"count": 0}),
        (Row, {"count": 0}),
        (list[Quantity], [{"count": 0}]),
        (Shipment, {"quantities": {"a": [{"count": 0}]}}),
        (Annotated[Count, AfterValidator(check_count)], {"count": 0}),
        (Annotated[int, Field(gt=0)], 0),
        (dict[Annotated[int, Field(gt=0)], Count], {"0": {"count": 1}}),
        (pydantic.RootModel[pydantic.PositiveInt], 0),
    ],
)
def test_the_consumer_runs_the_validation_of_a_type(broker, wait_until, payload_type, data):
    broker.producer("q").send(data)
    entry = receive_dead_letter(broker, Queue("q", payload_type), wait_until)
    assert entry.reason == "invalid"
    assert "greater than 0" in entry.error


def test_a_validator_converts_the_data_of_another_service(broker):
    broker.producer("q").send("1,2")
    payload_type = Annotated[list[int], BeforeValidator(lambda text: text.split(","))]
    assert receive_payload(broker, Queue("q", payload_type)) == [1, 2]


def test_validation_also_runs_after_a_codec():
    class MessagePack:
        def decode(self, data, payload_type):
            return msgspec.msgpack.decode(data, type=payload_type)

    with pytest.raises(ValueError, match="greater than 0"):
        Model(Quantity).decode_with(MessagePack(), msgspec.msgpack.encode({"count": 0}))


def test_a_type_argument_is_checked(broker):
    with pytest.raises(PayloadError, match="`reference`"):
        broker.producer(Queue("q", GenericAlias[str])).send(Invoice(17, 12))


@pytest.mark.parametrize("payload_type", [Nodes, list[Invoice | Refund], Invoice[int] | Event])
def test_a_type_that_cannot_be_decoded_is_refused_at_start(broker, payload_type):
    with pytest.raises(ConfigError, match="payload type"):
        broker.producer(Queue("q", payload_type))


def test_members_and_their_runtime_classes():
    type Untyped = Any
    members = get_union_members(Event | Invoice | GenericAlias[int] | Row | Literal["a"] | None)
    classes = [Invoice, Refund, Invoice, dict, str, type(None)]
    assert list(map(get_runtime_class, members)) == classes
    assert get_union_members(Untyped) == get_union_members(None) == ()


def test_text_without_an_envelope_is_checked_against_the_payload_type(broker):
    queue = Queue("q", Literal["a"], envelope=False)
    with pytest.raises(PayloadError, match="would fail validation"):
        broker.producer(queue).send("b")
    broker.producer(queue).send("a")
    assert receive_payload(broker, queue) == "a"


def test_a_consumer_with_a_codec_runs_the_validation_of_a_type(broker, wait_until):
    class MessagePack:
        content_type = "application/msgpack"
        encode = staticmethod(msgspec.msgpack.encode)

        def decode(self, data, payload_type):
            return msgspec.msgpack.decode(data, type=payload_type)

    broker.producer(Queue("q", codec=MessagePack())).send({"count": 0})
    entry = receive_dead_letter(broker, Queue("q", Quantity, codec=MessagePack()), wait_until)
    assert "greater than 0" in entry.error
