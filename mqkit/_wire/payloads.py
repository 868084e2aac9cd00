"""Selects the schema name, version and encoding of a payload from its destination's type."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from mqkit._wire.annotations import create_union, get_generic_origin, split_annotated
from mqkit._wire.annotations import get_runtime_class as get_runtime_class
from mqkit._wire.annotations import get_union_members as get_union_members
from mqkit._wire.diagnosis import describe_error as describe_error
from mqkit._wire.envelope import JSON
from mqkit._wire.models import (
    UNTYPED_MODEL,
    Model,
    create_json_encoder,
    get_class_model,
    get_declared_schema,
    is_model,
)
from mqkit._wire.pydantic_support import get_pydantic_metadata
from mqkit.codec import Codec
from mqkit.errors import ConfigError, PayloadError
from mqkit.schemas import Schema

JSON_VALUE = "mqkit.json"
BYTES = "mqkit.bytes"
OCTET_STREAM = "application/octet-stream"
TEXT = "text/plain; charset=utf-8"


class Writer(NamedTuple):
    """The event attributes and the encoder for the payloads of one class."""

    type: str
    version: int | None
    content_type: str
    encode: Callable[[Any], bytes]


class _ModelsByName(dict[str, dict[int, Model]]):
    """Also finds a pydantic generic by its class name, such as "Box[int]", without listing it.

    Stored messages have that name in place of the `@schema` name, and always state version 1.
    """

    def __init__(self) -> None:
        self.former_names: dict[str, dict[int, Model]] = {}

    def __missing__(self, name: str) -> dict[int, Model]:
        return self.former_names[name]

    def get(self, name: str, default: Any = None, /) -> Any:
        return super().get(name) or self.former_names.get(name, default)


class Payloads:
    """The payload types of one destination."""

    def __init__(self, payload_type: Any, codec: Codec | None = None) -> None:
        """Raises `ConfigError` if a member of `payload_type` cannot be decoded or upcast."""
        self._codec = codec
        self._writers: dict[type, Writer] = {}
        self.members = members = tuple(map(_strip_inert_metadata, get_union_members(payload_type)))
        """Empty on an untyped destination."""
        self.accepts_bytes = not members or bytes in members
        self.accepts_text = not members or str in members
        self.plain: Model | None = None if members else UNTYPED_MODEL
        """The model of all the members that have no schema name, other than `bytes`."""
        self.models = _ModelsByName()
        """The models of the other members, by schema name and version."""
        self._plain_members = [m for m in members if not is_model(m) and m is not bytes]
        if self._plain_members:
            self.plain = Model(create_union(self._plain_members))
        for member in filter(is_model, members):
            schema = get_schema_or_default(member)
            schema.check_upcasters()
            versions = self.models.setdefault(schema.name, {})
            if schema.version in versions:
                raise ConfigError(f'two payload types are "{schema.name}" v{schema.version}')
            versions[schema.version] = model = Model(member)
            cls = get_runtime_class(member)
            if get_generic_origin(cls) is not cls and schema.version == 1:
                self.models.former_names[cls.__name__] = {1: model}

    def get_writer(self, cls: type) -> Writer:
        """Return the writer for instances of `cls`. Raises `PayloadError` for a wrong class."""
        return self._writers.get(cls) or self._writers.setdefault(cls, self._create_writer(cls))

    def create_type_error(self, cls: type) -> PayloadError:
        expected = " | ".join(map(_format_member, self.members))
        return PayloadError(f"the payload must be {expected}, not {cls.__name__}")

    def _create_writer(self, cls: type) -> Writer:
        if not self.members and (named_class := next(filter(is_model, cls.__mro__), None)):
            schema = get_schema_or_default(named_class)
            encode = get_class_model(cls).encode_value
            if self._codec:
                encode = partial(_encode_untyped_model, self._codec, _create_codec_model(cls))
            return Writer(schema.name, schema.version, self._get_content_type(), encode)
        if model := self._find_model(cls):
            schema = get_schema_or_default(model.annotation)
            return self._create_model_writer(schema.name, schema.version, model)
        if issubclass(cls, bytes | bytearray | memoryview):
            if self.accepts_bytes:
                return Writer(BYTES, None, OCTET_STREAM, bytes)
            # Constrained bytes are sent as JSON, so that the consumer validates them.
            if bytes not in map(get_runtime_class, self._plain_members):
                raise self.create_type_error(cls)
        if self.plain is None:
            raise self.create_type_error(cls)
        if not self.members and not self._codec:
            return Writer(JSON_VALUE, None, JSON, create_json_encoder())
        return self._create_model_writer(JSON_VALUE, None, self.plain)

    def _create_model_writer(self, name: str, version: int | None, model: Model) -> Writer:
        encode = partial(model.encode_with, self._codec) if self._codec else model.encode_value
        return Writer(name, version, self._get_content_type(), encode)

    def _get_content_type(self) -> str:
        return self._codec.content_type if self._codec else JSON

    def _find_model(self, cls: type) -> Model | None:
        """Return the model that is declared for `cls` or its nearest base class."""
        if cls in map(get_runtime_class, self._plain_members):
            return None
        models = [model for versions in self.models.values() for model in versions.values()]
        classes = [(get_runtime_class(model.annotation), model) for model in models]
        for base in cls.__mro__:
            matches = [model for each, model in classes if each is base] or [
                model for each, model in classes if get_generic_origin(each) is base
            ]
            if len(matches) > 1:
                names = " and ".join(_format_member(model.annotation) for model in matches)
                raise PayloadError(f"a {cls.__name__} payload is ambiguous between {names}")
            if matches:
                return matches[0]
        return None


def get_schema_or_default(annotation: Any) -> Schema:
    """Return the schema of a model. Without `@schema`, it is the class name at version 1."""
    base = split_annotated(get_union_members(annotation)[0])[0]
    return get_declared_schema(annotation) or Schema(base.__name__, 1)


def _create_codec_model(cls: type) -> Model:
    try:
        return Model(cls)
    except ConfigError:
        return UNTYPED_MODEL


def _encode_untyped_model(codec: Codec, model: Model, payload: Any) -> bytes:
    try:
        return model.encode_with(codec, payload)
    except PayloadError as error:
        # The codec of an untyped destination need not decode to classes.
        try:
            return UNTYPED_MODEL.encode_with(codec, payload)
        except PayloadError:
            raise error from None


def _strip_inert_metadata(member: Any) -> Any:
    """Reduce `str` or `bytes` with no constraint to its class, which can be sent without JSON."""
    base, metadata = split_annotated(member)
    is_constrained = get_pydantic_metadata(member) or msgspec.Meta in map(type, metadata)
    return base if base in (str, bytes) and not is_constrained else member


def _format_member(member: Any) -> str:
    base = split_annotated(member)[0]
    return base.__name__ if isinstance(base, type) else repr(base)
