"""Encodes a value so that it decodes equal, or raises `PayloadError` and names the field.

A value that `fast_check` cannot prove is decoded as the consumer would decode it, and compared.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from mqkit._wire.annotations import flatten_union, get_generic_origin, split_annotated
from mqkit._wire.comparison import Comparator
from mqkit._wire.diagnosis import check_json_scalars, explain_decode_error, explain_encode_error
from mqkit._wire.fast_check import compile_check, compile_sample_check, is_json_value
from mqkit._wire.fields import FieldPath, create_field_error, get_field_names, is_pydantic_model
from mqkit._wire.nesting import check_nesting
from mqkit._wire.pydantic_support import materialize_iterators, serialize_value
from mqkit._wire.serializers import (
    Decode,
    Encode,
    create_inline_validator,
    create_serializer,
    encode_json,
    encode_json_input_form,
)
from mqkit._wire.type_graph import TypeNode
from mqkit.codec import Codec
from mqkit.errors import ConfigError, PayloadError
from mqkit.schemas import Schema, get_schema

_FIRST_COMPILATION = 100
"""The number of values after which compiling a check is likely to save time."""

_validate_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class Model:
    """Encodes, decodes and validates the values of one type."""

    def __init__(self, annotation: Any) -> None:
        """Raises `ConfigError` if `annotation` cannot be decoded from JSON."""
        self.annotation = annotation
        self.schema = get_declared_schema(annotation)
        try:
            self._node = TypeNode(flatten_union(annotation))
            self._serializer = create_serializer(annotation, self._node)
        except RecursionError:
            raise ConfigError(
                f"{annotation!r} cannot be a payload type: a recursive type alias cannot be "
                "combined with a msgspec Struct, msgspec.Meta or an attrs class; use Any instead"
            ) from None
        except ImportError:
            raise ConfigError(
                f"the payload type {annotation!r} has a recursive type alias or annotated_types "
                "constraints, which need pydantic; install python-mqkit[pydantic]"
            ) from None
        except (TypeError, ValueError, NameError, RuntimeError) as error:
            raise ConfigError(f"{annotation!r} cannot be a payload type: {error}") from None
        self.decode: Decode = self._serializer.decode
        self._encode_unchecked = self._serializer.encoders[0]

    def convert_value(self, value: Any) -> Any:
        """Validate `value`, such as the result of an upcaster, as if it had been received."""
        data = encode_json_input_form(value)
        if data.find(b"null") >= 0:  # The encoders write NaN and infinity as null.
            check_json_scalars(value)
        return self.decode(data)

    def encode_value(self, value: Any) -> bytes:
        """Return JSON that `decode` turns into an equal value, or raise `PayloadError`."""
        try:
            if self._is_lossless(value):
                return self._encode_unchecked(value)
        except Exception:  # The round trip raises it again, and names the field.
            pass
        if self._serializer.uses_pydantic:
            value = materialize_iterators(value)
        errors = []
        for encode in self._serializer.encoders:
            try:
                return self._encode_verified(encode, value)
            except PayloadError as error:
                errors.append(str(error))
        check_json_scalars(value)
        raise PayloadError(errors[-1])

    def decode_with(self, codec: Codec, data: bytes) -> Any:
        """Decode `data` by `codec`, and run the type's validation that a codec may ignore."""
        value = codec.decode(data, self.annotation)
        return self._inline_validator(value) if self._inline_validator else value

    def encode_with(self, codec: Codec, value: Any) -> bytes:
        """Return data that `decode_with` turns into an equal value, or raise `PayloadError`."""
        try:
            data = codec.encode(value)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise explain_encode_error(value, error, codec.encode) from None
        try:
            received = self.decode_with(codec, data)
        except NotImplementedError, OSError:  # Decoding needs a key or service that is absent.
            return data
        except Exception as error:
            raise explain_decode_error(value, error) from None
        if not (self._node.is_untyped and is_json_value(value) and received == value):
            self._check_equal(value, received)
        return data

    @cached_property
    def _is_lossless(self) -> Callable[[Any], bool]:
        return compile_check(self.annotation, uses_pydantic=self._serializer.uses_pydantic)

    @cached_property
    def _inline_validator(self) -> Decode | None:
        return create_inline_validator(self.annotation, self._node)

    def _encode_verified(self, encode: Encode, value: Any) -> bytes:
        uses_pydantic = self._serializer.uses_pydantic
        try:
            data = encode(value)
        except Exception as error:  # Serializers are the user's code.
            encode_field = serialize_value if uses_pydantic else encode
            raise explain_encode_error(value, error, encode_field) from None
        check_nesting(data)
        try:
            if uses_pydantic:  # It can write and read a bare NaN, which the envelope cannot hold.
                _validate_syntax(data)
            received = self.decode(data)
        except Exception as error:
            raise explain_decode_error(value, error) from None
        self._check_equal(value, received)
        return data

    def _check_equal(self, sent: Any, received: Any) -> None:
        try:
            _comparator.check_equal(sent, received, self._node)
        except PayloadError:
            raise
        except Exception as error:  # `__eq__` and properties are the user's code.
            problem = f"cannot be compared with its decoded copy: {type(error).__name__}"
            raise create_field_error((), problem) from None


def encode_untyped(value: Any) -> bytes:
    """Encode a value that has no declared type, or raise `PayloadError` and name the field.

    JSON values arrive equal. A model arrives as JSON that its own class decodes to an equal model.
    """
    try:
        if is_json_value(value):
            return encode_json(value)
    except UnicodeError:  # The round trip names the field.
        pass
    cls: type = type(value)
    return get_class_model(cls).encode_value(value)


def create_json_encoder() -> Encode:
    """Return an `encode_untyped` that is faster for a series of values with the same keys."""
    check: Callable[[Any], bool] | None = None
    miss_count, next_compilation = 0, _FIRST_COMPILATION

    def encode_value(value: Any) -> bytes:
        nonlocal check, miss_count, next_compilation
        try:
            if check and check(value):
                return encode_json(value)
        except KeyError, UnicodeError:
            pass
        miss_count += 1
        if miss_count >= next_compilation and is_json_value(value):
            next_compilation = 4 * miss_count  # Bounds the cost when the keys keep changing.
            check = compile_sample_check(value)
        return encode_untyped(value)

    return encode_value


@lru_cache(1024)
def get_class_model(cls: type) -> Model:
    """Return the model that checks untyped instances of `cls`: its own, or else that of `Any`."""
    if get_field_names(cls) is not None:
        with suppress(ConfigError):
            return Model(cls)
    return UNTYPED_MODEL


def get_declared_schema(annotation: Any) -> Schema | None:
    """Return the `@schema` of the class that `annotation` refers to, however it is wrapped."""
    members = flatten_union(annotation)
    if len(members) != 1:
        return None
    base = split_annotated(members[0])[0]
    return get_schema(base) or get_schema(get_generic_origin(base))


def is_model(annotation: Any) -> bool:
    """Whether `annotation` refers to a class that messages identify by name."""
    cls = get_generic_origin(split_annotated(annotation)[0])
    return isinstance(cls, type) and bool(
        dataclasses.is_dataclass(cls)
        or issubclass(cls, msgspec.Struct)
        or is_pydantic_model(cls)
        or get_schema(cls)
    )


def _restore_model(value: Any, cls: type, path: FieldPath) -> Any:
    model = get_class_model(cls)
    if model is UNTYPED_MODEL:
        return msgspec.UNSET
    try:
        return model.decode(encode_json(value))
    except Exception as error:
        raise explain_decode_error(value, error, path) from None


_comparator = Comparator(_restore_model)
UNTYPED_MODEL = Model(Any)
