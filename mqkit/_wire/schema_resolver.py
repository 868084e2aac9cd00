"""Selects the class and the upcasters for an event, by its type and version."""

import sys
from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import msgspec

from mqkit._wire.envelope import ConvertedEvent, Event
from mqkit._wire.metadata import NewerVersion, UnknownSchema
from mqkit._wire.models import Model
from mqkit._wire.payloads import BYTES, JSON_VALUE, Payloads, get_schema_or_default
from mqkit._wire.transient_errors import is_transient
from mqkit.codec import Codec
from mqkit.errors import ConfigError, PayloadError

MAX_CACHE_SIZE = 256

_SCHEMALESS_TYPES = (JSON_VALUE, BYTES, "")

type Reader = Callable[[Any], Any]


class _Origin(IntEnum):
    MQKIT = auto()
    COMPATIBLE = auto()
    """Another producer that follows the envelope format."""
    FOREIGN = auto()


class Candidate(NamedTuple):
    """One way to read an event's data."""

    read: Reader
    version: int | None
    """The version that `read` takes the data to have. None if the data has no schema."""
    ambiguity: str | None = None
    """If the data's version cannot be known: the text of the error."""
    is_fallback: bool = False


class SchemaResolver:
    def __init__(self, payloads: Payloads, codec: Codec | None, bare_version: int | None) -> None:
        """Raises `ConfigError` if no class of `payloads` can read `bare_version`."""
        self._payloads = payloads
        self._codec = codec
        self._bare_version = bare_version
        self._latest_version = max(map(max, payloads.models.values()), default=None)
        self._cache: dict[tuple[str, int | None, _Origin, bool], list[Candidate]] = {}
        if bare_version and self._latest_version:
            try:
                if bare_version > self._latest_version:
                    raise PayloadError(f"the latest payload version is {self._latest_version}")
                self._list_schema_candidates(bare_version, use_codec=False)
            except PayloadError as error:
                raise ConfigError(f"bare_version={bare_version} is unusable: {error}") from None

    def get_candidates(self, event: Event, *, use_codec: bool = False) -> list[Candidate]:
        """Return the ways to read the data of `event`, or raise `PayloadError` if it has none."""
        key = (event.type, event.dataversion, _get_origin(event), use_codec)
        if (candidates := self._cache.get(key)) is None:
            candidates = self._list_candidates(*key)
            if len(self._cache) < MAX_CACHE_SIZE:
                self._cache[key] = candidates
        return candidates

    def decode_data(self, event: Event, data: Any, *, use_codec: bool = False) -> Any:
        """Decode `data`, and set `event.dataversion` if `bare_version` supplied it."""
        candidates = self.get_candidates(event, use_codec=use_codec)
        if len(candidates) == 1:
            candidate = candidates[0]
            if candidate.ambiguity and not use_codec:
                msgspec.json.decode(data, type=msgspec.Raw)  # Only JSON has a version.
            payload = None if candidate.ambiguity else candidate.read(data)
        else:
            candidate, payload = _find_only_match(candidates, data)
        if candidate.ambiguity:
            raise PayloadError(candidate.ambiguity)
        if not event.dataversion and (candidate.version or 1) > 1:
            event.dataversion = candidate.version
        return payload

    def _list_candidates(
        self, name: str, version: int | None, origin: _Origin, use_codec: bool
    ) -> list[Candidate]:
        payloads = self._payloads
        if versions := payloads.models.get(name):
            if not version:
                bare_version = self._bare_version and min(self._bare_version, max(versions))
                if origin is _Origin.FOREIGN and not bare_version and max(versions) > 1:
                    raise PayloadError(_describe_ambiguity(name, max(versions)))
                version = (origin is not _Origin.MQKIT and bare_version) or 1
            return [self._create_candidate(name, version, use_codec)]
        models = [model for versions in payloads.models.values() for model in versions.values()]
        # A single class with no schema has no name that another service could use.
        accepts_any_type = len(models) == 1 and models[0].schema is None and payloads.plain is None
        is_named = name not in _SCHEMALESS_TYPES
        if is_named and models and (origin is _Origin.MQKIT or not accepts_any_type):
            raise UnknownSchema(
                f"its type {name!r:.140} is not among {sorted(payloads.models)}; "
                'add a class for it to payload_type, or set on_unknown="skip"'
            )
        candidates = []
        if models and not (payloads.plain and name):
            if version and version > (self._latest_version or 1) and not accepts_any_type:
                raise NewerVersion(f"it is v{version!s:.20}, newer than v{self._latest_version}")
            candidates = self._list_schema_candidates(version or self._bare_version, use_codec)
        if payloads.plain:
            read = self._create_decoder(payloads.plain, use_codec)
            is_unversioned = models or origin is _Origin.MQKIT
            version = None if is_unversioned else self._bare_version
            candidates.append(Candidate(read, version, is_fallback=True))
        if not candidates:
            raise PayloadError("the payload must be bytes, not JSON")
        return candidates

    def _list_schema_candidates(self, version: int | None, use_codec: bool) -> list[Candidate]:
        """Return the candidates of every schema, for data that names none."""
        candidates, errors = [], []
        for name, versions in self._payloads.models.items():
            if version:
                try:
                    own_version = min(version, max(versions))
                    candidates.append(self._create_candidate(name, own_version, use_codec))
                except PayloadError as error:
                    errors.append(str(error))
                continue
            for own_version, model in versions.items():
                ambiguity = _describe_ambiguity(name, own_version) if own_version > 1 else None
                candidates.append(Candidate(self._create_decoder(model, use_codec), 1, ambiguity))
        if not candidates:
            raise PayloadError(errors[0])
        return candidates

    def _create_candidate(self, name: str, version: int, use_codec: bool) -> Candidate:
        versions = self._payloads.models[name]
        if version > max(versions):
            raise NewerVersion(f'it is "{name}" v{version!s:.20}, newer than v{max(versions)}')
        model = versions[min(known for known in versions if known >= version)]
        if version in versions:
            return Candidate(self._create_decoder(model, use_codec), version)
        schema = get_schema_or_default(model.annotation)
        if version not in schema.upcasters:
            raise PayloadError(f'"{name}" has no upcaster from version {version!s:.20}')
        upcasters = [schema.upcasters[step] for step in range(version, schema.version)]
        decode = self._create_decoder(Model(Any), use_codec)
        return Candidate(partial(_upcast_payload, decode, upcasters, model), version)

    def _create_decoder(self, model: Model, use_codec: bool) -> Reader:
        codec = self._codec
        if not use_codec or codec is None:
            return model.decode
        return partial(model.decode_with, codec)


def _get_origin(event: Event) -> _Origin:
    if event.mqkitversion:
        return _Origin.MQKIT
    if not isinstance(event, ConvertedEvent):
        return _Origin.COMPATIBLE
    return _Origin.COMPATIBLE if event.follows_envelope_format else _Origin.FOREIGN


def _describe_ambiguity(name: str, version: int) -> str:
    return (
        f'it states no version that mqkit can read, and "{name}" is at version {version}; '
        "set bare_version= on the destination to the version that its sender writes"
    )


def _upcast_payload(decode: Reader, upcasters: list[Reader], model: Model, data: Any) -> Any:
    value = decode(data)
    for upcaster in upcasters:
        value = upcaster(value)
    return model.convert_value(value)


def _find_only_match(candidates: list[Candidate], data: Any) -> tuple[Candidate, Any]:
    """Return the one candidate that can read `data`, and its payload."""
    matches: list[tuple[Candidate, Any]] = []
    outer_error = sys.exception()
    for candidate in candidates:
        if matches and candidate.is_fallback:
            break
        try:
            matches.append((candidate, candidate.read(data)))
        except Exception as error:  # An upcaster raises anything on another schema's data.
            if is_transient(error, outer_error):
                raise
    if len(matches) == 1:
        return matches[0]
    ambiguity = next((each.ambiguity for each in candidates if each.ambiguity), None)
    advice = ambiguity if ambiguity and not matches else "check the destination's payload_type"
    raise msgspec.ValidationError(
        f"it names no type, and fits {len(matches)} of the union's members; {advice}"
    )
