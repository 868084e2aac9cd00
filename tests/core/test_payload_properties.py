"""For generated types and values, an equal value arrives or the sender gets a `PayloadError`."""

import dataclasses
import itertools
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, NamedTuple, NewType, TypeAliasType, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine

import mqkit
from mqkit import BatchError, PayloadError, Queue, TaskFailed
from mqkit._wire.models import create_json_encoder, encode_untyped
from mqkit.sql import Outbox, Relay, create_tables

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
_numbers = itertools.count()


class Color(Enum):
    RED = "red"
    BLUE = "blue"


class Case(NamedTuple):
    annotation: Any
    value: Any
    is_valid: bool = True
    """Whether the value must be accepted."""


SCALARS = {
    int: st.integers(),
    float: st.floats(allow_nan=False, allow_infinity=False),
    str: st.text(max_size=3),
    bool: st.booleans(),
    Decimal: st.decimals(allow_nan=False, allow_infinity=False, places=2),
    UUID: st.uuids(),
    date: st.dates(),
    datetime: st.datetimes(timezones=st.sampled_from([None, UTC])),
    Color: st.sampled_from(Color),
}
json_values = st.recursive(
    st.one_of(st.none(), SCALARS[int], SCALARS[float], SCALARS[str]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
non_json_values = st.sampled_from(
    [b"ab", float("nan"), "\ud800", {1: 2}, {1: 2, "1": 3}, [b""], {"a": float("inf")}]
)
scalar_cases = st.one_of(
    *(st.builds(Case, st.just(cls), values) for cls, values in SCALARS.items()),
    st.builds(Case, st.just(Any), json_values),
    st.builds(Case, st.just(pydantic.SecretStr), SCALARS[str].map(pydantic.SecretStr)),
    st.builds(Case, st.just(bytes), st.binary(max_size=3), st.just(False)),
    st.builds(Case, st.just(Any), non_json_values, st.just(False)),
    st.builds(
        Case,
        st.sampled_from(list(SCALARS)),
        st.one_of(non_json_values, *SCALARS.values()),
        st.just(False),
    ),
)


def create_class_name():
    return f"Generated{next(_numbers)}"


def create_dataclass(annotation, value, **options):
    fields = [("item", annotation, dataclasses.field(compare=False))]
    cls = dataclasses.make_dataclass(create_class_name(), fields, **options)
    return cls, cls(value)


def create_struct(annotation, value, **options):
    cls = msgspec.defstruct(create_class_name(), [("item", annotation)], **options)
    return cls, cls(value)


def create_model(annotation, value, **field_options):
    field = pydantic.Field(None, **field_options)
    cls = pydantic.create_model(create_class_name(), item=(annotation, field))
    return cls, cls.model_construct(item=value)


def create_root_model(annotation, value):
    cls = pydantic.RootModel[annotation]
    return cls, cls.model_construct(value)


def create_pydantic_dataclass(annotation, value):
    cls = pydantic.dataclasses.dataclass(create_dataclass(annotation, value)[0])
    instance = object.__new__(cls)
    instance.item = value
    return cls, instance


def create_named_tuple(annotation, value):
    cls = NamedTuple(create_class_name(), [("item", annotation)])  # noqa: UP014
    return cls, cls(value)


def create_subclass_instance(annotation, value):
    base = create_dataclass(annotation, value)[0]
    cls = dataclasses.make_dataclass(create_class_name(), [("extra", int)], bases=(base,))
    return base, cls(value, 1)


def create_union_of_equal_shapes(annotation, value):
    second_class, instance = create_model(annotation, value)
    return create_model(create_model(annotation, value)[0] | second_class, instance)


def wrap_item(self):
    self.item = [self.item]


@dataclasses.dataclass
class Box[T]:
    item: T


type Items[T] = list[T]

LOSSLESS_WRAPPERS = [
    lambda t, v: (list[t], [v, v]),
    lambda t, v: (dict[str, t], {"key": v}),
    lambda t, v: (tuple[t, int], (v, 1)),
    lambda t, v: (Items[t], [v]),
    lambda t, v: (Box[t], Box(v)),
    lambda t, v: (list[t] | None, [v]),
    lambda t, v: (TypeAliasType(create_class_name(), t), v),
    lambda t, v: (NewType(create_class_name(), list[t]), [v]),
    lambda t, v: (Annotated[t, "metadata"], v),
    lambda t, v: (Annotated[list[t], pydantic.Field(min_length=1)], [v]),
    lambda t, v: (Annotated[list[t], pydantic.AfterValidator(list)], [v]),
    lambda t, v: (TypedDict(create_class_name(), {"item": t}), {"item": v}),
    create_named_tuple,
    create_dataclass,
    lambda t, v: create_dataclass(t, v, eq=False, slots=True),
    create_pydantic_dataclass,
    create_model,
    create_root_model,
    lambda t, v: create_model(t, v, alias="Item"),
    lambda t, v: create_model(t, v, serialization_alias="Item"),
    lambda t, v: create_model(t, v, validation_alias="Item"),
]
MSGSPEC_WRAPPERS = [  # Only outermost, because pydantic supports none of them.
    create_struct,
    lambda t, v: create_struct(t, v, array_like=True, tag=True),
    lambda t, v: create_struct(t, v, rename="upper", omit_defaults=True),
    lambda t, v: (Annotated[list[t], msgspec.Meta(min_length=1)], [v]),
]
LOSSY_WRAPPERS = [
    create_subclass_instance,
    create_union_of_equal_shapes,
    lambda t, v: create_dataclass(Any, v, namespace={"__post_init__": wrap_item}),
    lambda t, v: (Annotated[list[t], pydantic.AfterValidator(lambda items: items * 2)], [v]),
    lambda t, v: (dict[Any, t], {1: v}),
]


@st.composite
def generate_cases(draw):
    annotation, value, is_valid = draw(scalar_cases)
    wrappers = draw(st.lists(st.sampled_from(LOSSLESS_WRAPPERS), max_size=3))
    if draw(st.integers(0, 4)) == 4:
        wrappers.insert(draw(st.integers(0, len(wrappers))), draw(st.sampled_from(LOSSY_WRAPPERS)))
        is_valid = False
    wrappers += draw(st.lists(st.sampled_from(MSGSPEC_WRAPPERS), max_size=1))
    for wrap in wrappers:
        annotation, value = wrap(annotation, value)
    return Case(annotation, value, is_valid)


def get_state(value):
    """Return nested built-in values that are equal if all classes and fields of `value` are."""
    if dataclasses.is_dataclass(value):
        return type(value), [get_state(getattr(value, f.name)) for f in dataclasses.fields(value)]
    if isinstance(value, msgspec.Struct):
        return type(value), get_state(value.item)
    if isinstance(value, pydantic.BaseModel):
        return type(value), get_state(vars(value))
    if isinstance(value, dict):
        return {key: get_state(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(get_state, value))
    return value


def send_one(broker, queue, value):
    broker.producer(queue).send(value)


def send_in_batch(broker, queue, value):
    try:
        broker.producer(queue).send_batch([value])
    except BatchError as error:
        raise error.outcomes[0].error from None


@pytest.fixture(scope="module", params=["send", "send_batch", "outbox"])
def send(request, tmp_path_factory):
    if request.param != "outbox":
        yield send_one if request.param == "send" else send_in_batch
        return
    engine = create_engine(f"sqlite:///{tmp_path_factory.mktemp('outbox')}/outbox.db")
    create_tables(engine)

    def send_through_outbox(broker, queue, value):
        with engine.begin() as connection:
            Outbox().add(connection, queue, value)
        assert Relay(broker, engine).drain() == 1

    yield send_through_outbox
    engine.dispose()


@settings(seeded, max_examples=60)
@given(case=generate_cases())
def test_a_payload_arrives_equal_or_is_refused(send, case):
    queue = Queue("q", case.annotation)
    with mqkit.connect(f"memory://properties-{next(_numbers)}") as broker:
        try:
            send(broker, queue, case.value)
        except PayloadError:
            assert not case.is_valid
            return
        with broker.consumer(queue) as consumer:
            (message,) = consumer.receive(timeout=30)
            message.ack()
    assert get_state(message.payload) == get_state(case.value)


@settings(seeded, max_examples=60)
@given(case=generate_cases(), is_nested=st.booleans())
def test_a_result_is_read_equal_or_reported_as_invalid(case, is_nested):
    annotation, value = create_dataclass(case.annotation, case.value)
    if is_nested:
        annotation, value = dict[str, list[annotation]], {"key": [value]}
    queue = Queue("q", results=True)
    with mqkit.connect(f"memory://properties-{next(_numbers)}") as broker:
        broker.consumer(queue).start(lambda message: value)
        try:
            result = broker.producer(queue).send(None).result(timeout=30, type=annotation)
        except TaskFailed as error:
            assert error.reason == "invalid result"
            assert not case.is_valid
            return
    assert get_state(result) == get_state(value)


@settings(seeded, max_examples=60)
@given(sample=json_values, data=st.data())
def test_an_encoder_that_is_specialised_for_one_value_still_checks_others(sample, data):
    def mutate_value(value):
        if data.draw(st.integers(0, 3)) == 3:
            return data.draw(non_json_values | json_values)
        if isinstance(value, dict):
            keys = (data.draw(st.sampled_from([key, key, key, "c", 1])) for key in value)
            return dict(zip(keys, map(mutate_value, value.values()), strict=True))
        return list(map(mutate_value, value)) if isinstance(value, list) else value

    def encode_or_refuse(encode, value):
        with suppress(PayloadError):
            return encode(value)
        return None

    encode = create_json_encoder()
    assert {encode(sample) for _ in range(200)} == {msgspec.json.encode(sample)}
    for _ in range(5):
        value = mutate_value(sample)
        assert encode_or_refuse(encode, value) == encode_or_refuse(encode_untyped, value)
