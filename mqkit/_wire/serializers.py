"""Chooses the functions that encode and decode a type as JSON: msgspec's or pydantic's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from mqkit._wire import pydantic_support
from mqkit._wire.annotations import get_runtime_class, split_annotated
from mqkit._wire.fields import get_pydantic_fields, is_pydantic_dataclass, is_pydantic_model
from mqkit._wire.inline_validator import InlineValidator
from mqkit._wire.type_graph import TypeNode, iterate_types

type Encode = Callable[[Any], bytes]
type Decode = Callable[[Any], Any]

_SCALAR_CONVERTERS: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}
"""Each returns the exact built-in value of a subclass instance, whatever that overrides."""


class Serializer(NamedTuple):
    encoders: tuple[Encode, ...]
    """In order of preference. A payload is sent by the first whose output decodes equal."""
    decode: Decode
    uses_pydantic: bool
    """Whether pydantic decodes the whole payload."""


def create_serializer(annotation: Any, node: TypeNode) -> Serializer:
    """Raises if neither msgspec nor pydantic can decode `annotation`, whose node is `node`."""
    if is_pydantic_model(annotation):
        encoders = (pydantic_support.get_serializer(annotation), _encode_model_input_form)
        decode = partial(pydantic_support.run_validator, annotation.model_validate_json)
        return Serializer(encoders, decode, uses_pydantic=True)
    members = list(iterate_types(annotation))
    classes = [get_runtime_class(member) for member in members]
    needs_msgspec = any(map(_needs_msgspec, members))
    has_inline_validation = any(map(_has_inline_validation, members))
    # pydantic reads bytes as UTF-8, but outside its own models they are stored as base64.
    if has_inline_validation and not needs_msgspec and {bytes, bytearray}.isdisjoint(classes):
        return _create_pydantic_serializer(annotation, classes)
    try:
        decode_json = msgspec.json.Decoder(annotation, dec_hook=_decode_custom).decode
    except (TypeError, RecursionError) as error:
        # pydantic also supports recursive aliases, and unions of its own models.
        uses_pydantic = has_inline_validation or any(
            map(pydantic_support.is_pydantic_type, classes)
        )
        if needs_msgspec or not (uses_pydantic or isinstance(error, RecursionError)):
            raise
        return _create_pydantic_serializer(annotation, classes)
    if not has_inline_validation:
        return Serializer(_MSGSPEC_ENCODERS, decode_json, uses_pydantic=False)
    validate = InlineValidator(members, node).validate_value
    return Serializer(_MSGSPEC_ENCODERS, lambda data: validate(decode_json(data)), False)


def create_inline_validator(annotation: Any, node: TypeNode) -> Decode | None:
    """Return the validation of `annotation` that a codec's `decode` may have skipped, if any."""
    members = list(iterate_types(annotation))
    if any(map(_has_inline_validation, members)):
        return InlineValidator(members, node).validate_value
    return None


def _create_pydantic_serializer(annotation: Any, classes: list[type]) -> Serializer:
    adapter = pydantic_support.create_adapter(annotation)
    encode = partial(_encode_input_form, pydantic_support.create_serializer(adapter))
    has_exclusions = any(
        field.exclude or field.exclude_if
        for cls in filter(is_pydantic_dataclass, classes)
        for field in get_pydantic_fields(cls).values()
    )
    # msgspec's output is the stored form of these types. It has field names, not aliases.
    validate = partial(adapter.validate_json, by_name=True)
    return Serializer(
        (encode,) if has_exclusions else (encode_json, encode),
        partial(pydantic_support.run_validator, validate),
        uses_pydantic=True,
    )


def _needs_msgspec(member: Any) -> bool:
    cls = get_runtime_class(member)
    return (
        issubclass(cls, msgspec.Struct | msgspec.Raw | msgspec.UnsetType)
        or hasattr(cls, "__attrs_attrs__")
        or any(type(item) is msgspec.Meta for item in split_annotated(member)[1])
    )


def _has_inline_validation(member: Any) -> bool:
    has_metadata = bool(pydantic_support.get_pydantic_metadata(member))
    return has_metadata or is_pydantic_dataclass(get_runtime_class(member))


def _encode_model_input_form(model: Any) -> bytes:
    cls: type = type(model)
    return _encode_input_form(pydantic_support.get_serializer(cls), model)


def _encode_input_form(serialize: Encode, value: Any) -> bytes:
    output = msgspec.json.decode(serialize(value))
    return encode_json(pydantic_support.convert_to_input_form(value, output))


def _encode_custom(value: Any, *, input_form: bool = False) -> Any:
    cls: type = type(value)
    for base, convert in _SCALAR_CONVERTERS.items():
        if isinstance(value, base):
            return convert(value)
    if input_form and pydantic_support.is_pydantic_type(cls):
        serialize: Encode = pydantic_support.serialize_value
        if is_pydantic_model(cls):
            serialize = pydantic_support.get_serializer(cls)
        return msgspec.Raw(_encode_input_form(serialize, value))
    if is_pydantic_model(cls):
        return msgspec.Raw(pydantic_support.get_serializer(cls)(value))
    raise TypeError(
        f"{cls.__name__} objects have no JSON form; "
        "send JSON values, bytes, dataclasses, msgspec Structs or pydantic models"
    )


def _decode_custom(annotation: Any, value: Any) -> Any:
    if pydantic_support.is_pydantic_type(annotation):
        return pydantic_support.decode_value(annotation, encode_json(value))
    if annotation is object:
        return value
    cls = get_runtime_class(annotation)
    if type(value) in _SCALAR_CONVERTERS and issubclass(cls, type(value)):
        return cls(value)
    raise TypeError(f"{annotation!r} has no JSON form")


encode_json: Encode = msgspec.json.Encoder(enc_hook=_encode_custom).encode
encode_json_input_form: Encode = msgspec.json.Encoder(
    enc_hook=partial(_encode_custom, input_form=True)
).encode
_MSGSPEC_ENCODERS = (encode_json, encode_json_input_form)
