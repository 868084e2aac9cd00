"""An equal payload arrives, or the sender gets a `PayloadError` that names the field."""

import asyncio
import dataclasses
import json
import traceback
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from msgspec import Raw, Struct
from pydantic import AfterValidator, AliasChoices, AliasPath, BaseModel, Field, SecretStr

import mqkit
import mqkit.aio
from mqkit import PayloadError, Queue
from mqkit._wire.models import Model, encode_untyped
from mqkit._wire.nesting import MAX_NESTING_DEPTH, check_nesting

SECRET = "hunter2"
NOW = datetime(2027, 1, 2, tzinfo=UTC)
REPEATED_HOUR = datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))
ODD_OFFSET = datetime(1900, 1, 1, tzinfo=timezone(timedelta(seconds=1172)))
_serial_numbers = count()


class Login(BaseModel):
    token: SecretStr
    keys: dict[str, list[pydantic.SecretBytes]] = {}
    pin: pydantic.Secret[int] | None = None


class OutputAlias(BaseModel):
    dry_run: bool = Field(False, serialization_alias="dryRun")


class InputAliases(BaseModel, extra="forbid"):
    dry_run: bool = Field(False, validation_alias="dryRun")
    name: str = Field("", validation_alias=AliasPath("names", 1))
    size: int = Field(0, validation_alias=AliasChoices("length", "len"))


class Charge(BaseModel):
    cents: int


class DeferredCharge(Charge):
    days: int


class Refund(BaseModel):
    cents: int


class Order(BaseModel):
    step: Charge | Refund


class Scaled(BaseModel):
    amount: Annotated[int, AfterValidator(lambda amount: amount * 100)]


class Normalized(BaseModel):
    email: Annotated[str, AfterValidator(str.lower)]


class Redacted(BaseModel):
    token: Annotated[str, pydantic.PlainSerializer(lambda _: "***")]


class Extensible(BaseModel, extra="allow"):
    data: dict[str, Any] = {}


class Constants(BaseModel, ser_json_inf_nan="constants"):
    ratio: float


class Excluding(BaseModel):
    name: str
    password: str = Field("", exclude=True)


class Timed(BaseModel):
    at: str | datetime


class Tree(BaseModel):
    children: list[Tree] = []


class Box[T](BaseModel):
    item: T


@pydantic.dataclasses.dataclass
class Account:
    balance: int = Field(0, alias="Balance", ge=0)
    token: SecretStr | None = None


@pydantic.dataclasses.dataclass
class Upload:
    content: bytes
    size: int = Field(1, gt=0)


@dataclass
class Invoice:
    number: str


@dataclass
class DatedInvoice(Invoice):
    due: date


@dataclass
class Holder[T]:
    item: T


@dataclass
class TextHolder(Holder[str]):
    pass


@dataclass
class Price:
    amount: int = field(compare=False)

    def __post_init__(self):
        self.amount *= 100


@dataclass
class Numbered:
    serial: int = field(init=False)

    def __post_init__(self):
        self.serial = next(_serial_numbers)


@dataclass
class Derived:
    cents: int
    dollars: float = field(init=False)

    def __post_init__(self):
        self.dollars = self.cents / 100


@dataclass(eq=False)
class Entity:
    id: int
    at: timedelta


@dataclass
class AliasedOptions:
    dry_run: bool = Field(False, validation_alias="dryRun")


@dataclass
class Undecodable:
    step: Invoice | Derived


class Packed(Struct, array_like=True, tag=True):
    label: str
    total_cents: int


class Renamed(Struct, rename="camel", omit_defaults=True):
    dry_run: bool = False
    note: str | msgspec.UnsetType = msgspec.UNSET


class Mixed(Struct):
    count: Annotated[int, Field(gt=0)]
    login: Login | None = None
    token: SecretStr | None = None


class Row(TypedDict):
    id: int
    name: NotRequired[str]


class Point(NamedTuple):
    x: int
    y: float


class Color(Enum):
    RED = "red"


class Level(IntEnum):
    HIGH = 2


class Size(StrEnum):
    LARGE = "large"


class Html(str):
    def __str__(self):
        return self


class Identifier(int):
    pass


UserId = NewType("UserId", int)
type Json = dict[str, Json] | list[Json] | str | int | None
type Pair[T] = tuple[T, T]


class MessagePack:
    content_type = "application/msgpack"

    def encode(self, payload):
        return msgspec.msgpack.encode(payload)

    def decode(self, data, payload_type):
        return msgspec.msgpack.decode(data, type=payload_type)


def create_nested_list(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def create_tree(depth):
    tree = Tree()
    for _ in range(depth - 1):
        tree = Tree(children=[tree])
    return tree


def create_cycle():
    value = []
    value += [value] * 1000
    return value


def receive_message(broker, queue):
    with broker.consumer(queue) as consumer:
        (message,) = consumer.receive(timeout=60)
        message.ack()
        return message


def round_trip(broker, queue, payload):
    broker.producer(queue).send(payload)
    return receive_message(broker, queue).payload


LOGIN = Login(token=SECRET, keys={"a": [b"key"]}, pin=1234)
EQUAL_CASES = {
    "secrets": (Login, LOGIN),
    "secret": (SecretStr, SecretStr(SECRET)),
    "secrets-in-list": (list[Login], [LOGIN]),
    "secrets-in-dataclass": (Holder[Login], Holder(LOGIN)),
    "secrets-in-struct": (Mixed, Mixed(1, LOGIN, SecretStr(SECRET))),
    "output-alias": (OutputAlias, OutputAlias(dry_run=True)),
    "input-aliases": (InputAliases, InputAliases(dryRun=True, names=["", "Ada"], len=3)),
    "idempotent-validator": (Normalized, Normalized(email="Ada@Example.com")),
    "derived-field": (Derived, Derived(150)),
    "extra-fields": (Extensible, Extensible(data={"a": [None]}, other=1)),
    "union-of-models": (list[Charge | Login], [Charge(cents=1), LOGIN]),
    "generic-model": (Box[int], Box(item=1)),
    "parametrised-instance": (Box, Box[int](item=1)),
    "pydantic-dataclass": (Account, Account(Balance=5, token=SECRET)),
    "pydantic-dataclass-bytes": (Upload, Upload(b"\xff")),
    "array-like": (Packed, Packed("a", 1)),
    "omitted-defaults": (list[Renamed], [Renamed(), Renamed(True, "a")]),
    "int-as-float": (Holder[float], Holder(1)),
    "typed-dict": (list[Row], [{"id": 1}, {"id": 2, "name": "a"}]),
    "named-tuple": (Point, Point(1, 2)),
    "new-type": (dict[UserId, Pair[Decimal]], {1: (Decimal("1.10"), Decimal(2))}),
    "recursive-alias": (Json, {"a": [1, None, {"b": "2"}]}),
    "abstract-containers": (Mapping[str, Sequence[Color]], {"a": [Color.RED]}),
    "set": (frozenset[tuple[int, date]], frozenset((n, NOW.date()) for n in range(50))),
    "constrained-bytes": (Annotated[bytes, msgspec.Meta(max_length=1)], b"\xff"),
    "constrained-optional": (Annotated[int | None, Field(gt=0)], None),
    "validated-struct": (Annotated[Packed, AfterValidator(lambda value: value)], Packed("a", 1)),
    "object-field": (Holder[dict[str, object]], Holder({"a": [1]})),
    "raw-field": (Holder[Raw], Holder(Raw(b"[1]"))),
    "str-subclass": (None, Html("<b>")),
    "str-subclass-field": (Invoice, Invoice(Html("<b>"))),
    "str-subclass-type": (Html, Html("<b>")),
    "subclasses": (None, {Html("a"): Identifier(1), Size.LARGE: [Level.HIGH, Counter("ab")]}),
    "ordered-dict": (None, OrderedDict(a=1)),
    "large-int": (None, [10**4299, -(10**4298)]),
    "deepest": (None, create_nested_list(MAX_NESTING_DEPTH)),
    "deepest-tree": (Tree, create_tree(MAX_NESTING_DEPTH // 2)),
}


@pytest.mark.parametrize(("payload_type", "payload"), EQUAL_CASES.values(), ids=EQUAL_CASES)
def test_a_payload_arrives_equal(broker, payload_type, payload):
    assert round_trip(broker, Queue("q", payload_type), payload) == payload


JSON_FORM_CASES = {
    "scalars": (
        None,
        [(1,), {2}, NOW.date(), Decimal("1.10"), UUID(int=1), Color.RED, timedelta(seconds=1)],
        [[1], [2], "2027-01-02", "1.10", str(UUID(int=1)), "red", "PT1S"],
    ),
    "models": (
        None,
        {"a": [Invoice("1"), Packed("a", 1)], "b": Login(token=SECRET)},
        {
            "a": [{"number": "1"}, ["Packed", "a", 1]],
            "b": {"token": SECRET, "keys": {}, "pin": None},
        },
    ),
    "undecodable-model": (None, Undecodable(Invoice("1")), {"step": {"number": "1"}}),
    "both-aliases": (None, OutputAlias(dry_run=True), {"dryRun": True, "dry_run": True}),
    "raw": (None, {"a": Raw(b" [1] ")}, {"a": [1]}),
    "untyped-field": (
        Extensible,
        Extensible(data={"a": (NOW, Color.RED)}),
        Extensible(data={"a": ["2027-01-02T00:00:00Z", "red"]}),
    ),
    "tuple-as-list": (Holder[list[int]], Holder((1, 2)), Holder([1, 2])),
    "excluded-field": (Excluding, Excluding(name="a", password=SECRET), Excluding(name="a")),
    "repeated-hour": (set[datetime], {REPEATED_HOUR}, {REPEATED_HOUR.astimezone(UTC)}),
}


@pytest.mark.parametrize(
    ("payload_type", "payload", "expected"), JSON_FORM_CASES.values(), ids=JSON_FORM_CASES
)
def test_a_documented_form_is_not_refused(broker, payload_type, payload, expected):
    assert round_trip(broker, Queue("q", payload_type), payload) == expected


def test_a_class_without_equality_is_compared_by_its_fields(broker):
    entities = {Entity(n, timedelta(n)) for n in range(20)}
    received = round_trip(broker, Queue("q", set[Entity]), entities)
    assert sorted(map(dataclasses.astuple, received)) == sorted(map(dataclasses.astuple, entities))


REFUSED_CASES = {
    "nested-subclass": (Order, Order(step=DeferredCharge(cents=5, days=3)), "`step`.*as Charge"),
    "same-shape": (Order, Order(step=Refund(cents=5)), "`step` is of type Refund.*as Charge"),
    "subclass": (Invoice, DatedInvoice("1", NOW.date()), "DatedInvoice.*as Invoice"),
    "subclass-in-list": (list[Invoice], [DatedInvoice("1", NOW.date())], r"`\[0\]`"),
    "wrong-type": (Invoice, Invoice(17), "`number`.*Expected `str`"),
    "wrong-type-untyped": (None, Invoice(17), "`number`"),
    "wrong-type-in-dict": (None, {"a": [Invoice(17)]}, r"`a\[0\].number`"),
    "wrong-type-inherited": (TextHolder, TextHolder(17), "`item`"),
    "wrong-type-array-like": (Packed, Packed("a", SECRET), "`total_cents`"),
    "wrong-type-renamed": (Renamed, Renamed(SECRET), "`dry_run`"),
    "wrong-type-named-tuple": (Point, Point(1, SECRET), "`y`"),
    "wrong-literal": (Holder[Literal["a"]], Holder(SECRET), "`item`"),
    "literal-or-float": (Holder[Literal[1] | float], Holder(2), "`item`"),
    "alias-in-dataclass": (Box[AliasedOptions], Box(item=AliasedOptions(True)), "`item.dry_run`"),
    "uuid-as-str": (Holder[str], Holder(UUID(int=1)), "`item` is of type UUID"),
    "datetime-as-str": (Timed, Timed(at=NOW), "`at` is of type datetime"),
    "unvalidated-model": (Charge, Charge.model_construct(cents=SECRET), "cents"),
    "post-init": (Price, Price(5), "`amount`.*idempotent"),
    "init-false": (Numbered, Numbered(), "`serial`"),
    "validator": (Scaled, Scaled(amount=5), "`amount`.*idempotent"),
    "validator-untyped": (None, [Scaled(amount=5)], r"`\[0\].amount`"),
    "lossy-serializer": (Redacted, Redacted(token=SECRET), "`token`"),
    "nan": (Extensible, Extensible(data={"a": float("nan")}), "`data.a` is not finite"),
    "nan-constant": (Constants, Constants(ratio=float("inf")), "`ratio` is not finite"),
    "inexact-float": (Holder[float], Holder(2**60 + 1), "`item`"),
    "offset-seconds": (None, {"at": ODD_OFFSET}, "`at`"),
    "undeclared-key": (Row, {"id": 1, "other": SECRET}, "`other` would not arrive"),
    "duplicates": (Holder[set[int]], Holder([1, 1]), "`item`"),
    "constraint": (Mixed, Mixed(0), "`count`.*greater than 0"),
    "constraint-in-list": (list[Annotated[int, Field(gt=0)]], [1, 0], "1: .*greater than 0"),
    "int-key": (None, {"a": {1: SECRET}}, "`a` has a key of type int"),
    "colliding-keys": (None, {"a": {1: 1, "1": 2}}, "`a` has a key of type int"),
    "tuple-key": (None, {"a": {(1, 2): SECRET}}, "`a` cannot be encoded"),
    "nested-bytes": (None, {"a b": [SECRET.encode()]}, r"`\['a b'\]\[0\]` is of type bytes"),
    "nested-bytes-in-model": (Extensible, Extensible(data={"a": b"x"}), "`data.a`"),
    "bare-secret": (None, {"a": SecretStr(SECRET)}, "`a` is of type SecretStr"),
    "object": (None, {"a": [object()]}, r"`a\[0\]`.*no JSON form"),
    "object-in-model": (Extensible, Extensible(data={"a": object()}), "`data.a`"),
    "surrogate": (Invoice, Invoice(SECRET + "\ud800"), "`number`.*surrogates"),
    "huge-int": (None, {"a": 10**4300}, "`a` is an integer"),
    "huge-negative-int": (None, {"a": -(10**4299)}, "`a` is an integer"),
    "malformed-raw": (None, {"a": Raw(b'1,"b":2')}, "`a` is a msgspec.Raw"),
    "too-deep": (None, create_nested_list(MAX_NESTING_DEPTH + 1), "nested more than 200"),
    "too-deep-raw": (None, Raw(b"[" * 201 + b"]" * 201), "nested more than 200"),
    "too-deep-field": (Holder[Any], Holder(create_nested_list(200)), "nested more than 200"),
    "too-deep-tree": (Tree, create_tree(150), "nested more than 200"),
    "cycle": (None, create_cycle(), "nested more than 200"),
}


@pytest.mark.parametrize(
    ("payload_type", "payload", "pattern"), REFUSED_CASES.values(), ids=REFUSED_CASES
)
def test_a_payload_that_would_differ_is_refused(broker, payload_type, payload, pattern):
    queue = Queue("q", payload_type)
    broker.declare(queue)
    with pytest.raises(PayloadError, match=pattern) as raised:
        broker.producer(queue).send(payload)
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert broker.stats(queue).ready == 0


def test_the_async_api_makes_the_same_checks(url):
    async def send_and_receive():
        async with mqkit.aio.connect(url) as broker:
            queue = Queue("q", Login | Invoice)
            producer = broker.producer(queue)
            with pytest.raises(PayloadError, match="`number`"):
                await producer.send(Invoice(17))
            await producer.send(LOGIN)
            async with broker.consumer(queue) as consumer:
                return [message.payload for message in await consumer.receive(timeout=60)]

    assert asyncio.run(send_and_receive()) == [LOGIN]


def test_an_iterator_arrives_whole_or_is_refused():
    class Export(BaseModel):
        tokens: Iterable[SecretStr]

    assert encode_untyped(Export(tokens=iter("ab"))) == b'{"tokens":["a","b"]}'
    with pytest.raises(PayloadError, match=r"`export\.tokens` is an iterator"):
        encode_untyped({"export": Export(tokens=iter("ab"))})


def test_a_model_that_overrides_its_serializer_is_not_bypassed():
    class Masking(BaseModel):
        token: str

        def model_dump_json(self, **options):
            return '{"token":""}'

    with pytest.raises(PayloadError, match="`token`"):
        encode_untyped(Masking(token=SECRET))


def test_a_pydantic_dataclass_is_stored_by_field_name_with_base64_bytes():
    assert json.loads(encode_untyped(Account(Balance=5))) == {"balance": 5, "token": None}
    assert json.loads(encode_untyped(Upload(b"abc"))) == {"content": "YWJj", "size": 1}
    assert Model(Account).decode(b'{"Balance": 5}') == Account(Balance=5)
    assert Model(Upload).decode(b'{"content": "YWJj"}') == Upload(b"abc")


@pytest.mark.parametrize(
    ("payload_type", "payload"),
    [
        (None, {1: b"\xff", "ratio": float("inf"), "at": NOW}),
        (Holder[dict[int, bytes]], Holder({1: b"\xff"})),
        (Invoice | Pair[int], (1, 2)),
    ],
)
def test_a_codec_carries_what_json_cannot(broker, payload_type, payload):
    assert round_trip(broker, Queue("q", payload_type, codec=MessagePack()), payload) == payload


@pytest.mark.parametrize(
    ("payload_type", "payload", "pattern"),
    [
        (Invoice, Invoice(17), "`number`"),
        (Price, Price(5), "`amount`"),
        (None, Price(5), "`amount`"),
        (list[int], ["a"], r"`\[0\]`"),
        (None, {"a": 2**70}, "`a` cannot be encoded"),
        (Mixed, Mixed(0), "`count`"),
        (None, create_nested_list(MAX_NESTING_DEPTH + 1), "nested more than 200"),
    ],
)
def test_a_payload_that_a_codec_would_change_is_refused(broker, payload_type, payload, pattern):
    with pytest.raises(PayloadError, match=pattern):
        broker.producer(Queue("q", payload_type, codec=MessagePack())).send(payload)


@pytest.mark.parametrize("error_class", [NotImplementedError, ConnectionError])
def test_a_codec_that_cannot_decode_in_the_producer_is_not_checked(broker, error_class):
    class EncodeOnly(MessagePack):
        def decode(self, data, payload_type):
            raise error_class

    broker.producer(Queue("q", Invoice, codec=EncodeOnly())).send(Invoice("1"))
    assert receive_message(broker, Queue("q", Invoice, codec=MessagePack())).payload == Invoice("1")


def test_brackets_in_strings_are_not_nesting():
    strings = json.dumps(["[" * 300, '\\"{' * 300, "\\", "[" * 300]).encode()
    check_nesting(b"[" * 199 + strings + b"]" * 199)
    with pytest.raises(PayloadError, match="nested more than 200"):
        check_nesting(b"[" * 200 + strings + b"]" * 200)
