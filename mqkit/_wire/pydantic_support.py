"""Encoding and validation by pydantic, which is imported only for a type that needs it."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, get_origin

import msgspec

from mqkit._wire.annotations import split_annotated
from mqkit._wire.fields import (
    get_field_names,
    get_field_values,
    get_pydantic_fields,
    is_pydantic_dataclass,
    is_pydantic_model,
    is_secret,
)

_MAX_REPORTED_ERRORS = 5
_SECRET_MASK = "**********"
_METADATA_PACKAGES = ("pydantic", "annotated_types")
_PASSIVE_SCHEMA_KEYS = frozenset(
    """
    type schema items_schema keys_schema values_schema variadic_item_index choices definitions
    cls generic_origin ref schema_ref model_name dataclass_name name fields config title
    extra_behavior extra_fields_behavior frozen slots kw_only strict root_model required total
    validation_alias serialization_alias validate_by_name validate_by_alias serialize_by_alias
    default default_factory default_factory_takes_data microseconds_precision members sub_type
    expected hide_input_in_errors from_attributes metadata
    """.split()  # noqa: SIM905
)
"""The keys of a pydantic core schema that neither change nor reject a value of the right class."""
_DISABLED_SCHEMA_KEYS = ("collect_init_only", "computed_fields", "custom_init", "post_init")
"""The keys that are passive when their value is false."""


def is_pydantic_type(annotation: Any) -> bool:
    """Whether `annotation` is a pydantic model, or a type such as `SecretStr`."""
    return hasattr(get_origin(annotation) or annotation, "__get_pydantic_core_schema__")


def get_pydantic_metadata(member: Any) -> list[Any]:
    """Return the `Annotated` metadata of `member` that only pydantic acts on."""
    return [
        item
        for item in split_annotated(member)[1]
        if hasattr(item, "__get_pydantic_core_schema__")
        or any(cls.__module__.startswith(_METADATA_PACKAGES) for cls in type(item).__mro__)
    ]


def create_adapter(annotation: Any) -> Any:
    """Return a `pydantic.TypeAdapter`. Raises if pydantic cannot validate `annotation`."""
    adapter = import_module("pydantic").TypeAdapter(annotation)
    adapter.rebuild()  # Raises for an unresolved name, which would otherwise fail each message.
    return adapter


get_adapter = lru_cache(256)(create_adapter)


def run_validator(validate: Callable[[Any], Any], data: Any) -> Any:
    """Return `validate(data)`. A validation failure is a `ValueError` that omits the input."""
    try:
        return validate(bytes(data) if type(data) in (msgspec.Raw, memoryview) else data)
    except ValueError as error:
        if not hasattr(error, "errors"):
            raise
        details = error.errors(include_input=False)[:_MAX_REPORTED_ERRORS]
    raise ValueError("; ".join(map(_format_error_detail, details)))


def _format_error_detail(detail: Mapping[str, Any]) -> str:
    message: str = detail["msg"]
    if detail["type"] == "union_tag_invalid":
        message = message.replace(f" '{detail['ctx']['tag']}'", "", 1)
    return f"{'.'.join(map(str, detail['loc']))}: {message}" if detail["loc"] else message


def decode_value(annotation: Any, data: bytes) -> Any:
    """Decode JSON as `annotation`, for which `is_pydantic_type` is true."""
    if is_pydantic_model(annotation):
        return run_validator(annotation.model_validate_json, data)
    return run_validator(get_adapter(annotation).validate_json, data)


@lru_cache(256)
def get_serializer(cls: Any) -> Callable[[Any], bytes]:
    """Return the function that encodes an instance of the pydantic type `cls` as JSON."""
    if not is_pydantic_model(cls):
        return create_serializer(get_adapter(cls))
    if cls.model_dump_json is import_module("pydantic").BaseModel.model_dump_json:
        return create_serializer(get_adapter(cls))
    return lambda model: model.model_dump_json(by_alias=True, round_trip=True).encode()


def create_serializer(adapter: Any) -> Callable[[Any], bytes]:
    # pydantic's warnings quote values, and the round trip detects what they report.
    return partial(adapter.serializer.to_json, by_alias=True, round_trip=True, warnings=False)


def serialize_value(value: Any) -> bytes:
    """Encode any value that pydantic supports, by its runtime class."""
    return get_serializer(Any)(value)


def materialize_iterators(value: Any) -> Any:
    """Return a copy of the model `value` with a list for each iterator, which encoding consumes."""
    if not is_pydantic_model(type(value)):
        return value
    fields = vars(value).items()
    lists = {name: list(item) for name, item in fields if hasattr(item, "__next__")}
    return value.model_copy(update=lists) if lists else value


def convert_to_input_form(value: Any, output: Any) -> Any:
    """Change `output`, the JSON value that pydantic wrote for `value`, into what it would read.

    Secrets replace their masks, and each field is stored under its validation alias.
    """
    cls: type = type(value)
    if is_secret(value):
        if output not in (_SECRET_MASK, str(value)):
            return output  # A custom serializer wrote this.
        secret = value.get_secret_value()
        return convert_to_input_form(secret, msgspec.json.decode(serialize_value(secret)))
    if getattr(cls, "__pydantic_root_model__", False):
        return convert_to_input_form(value.root, output)
    if type(output) is dict and get_field_names(cls) is not None:
        return _convert_fields(value, output)
    if type(output) is dict and isinstance(value, Mapping) and len(value) == len(output):
        items = map(convert_to_input_form, value.values(), output.values(), strict=True)
        return dict(zip(output, items, strict=True))
    if type(output) is list and hasattr(value, "__len__") and len(value) == len(output):
        return list(map(convert_to_input_form, value, output, strict=True))
    return output


def _convert_fields(model: Any, output: dict[str, Any]) -> dict[str, Any]:
    cls: type = type(model)
    fields = get_pydantic_fields(cls)
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    # Other services may read the serialization alias, so it stays if the class ignores it.
    keeps_output_keys = config.get("extra") in (None, "ignore")
    inputs: list[tuple[list[Any], Any]] = []
    for name, value in get_field_values(model).items():
        field = fields.get(name)
        key = (field and field.serialization_alias) or name
        if key not in output:
            continue
        item = output[key] = convert_to_input_form(value, output[key])
        if not keeps_output_keys:
            del output[key]
        elif is_pydantic_dataclass(cls):  # msgspec reads the fields of a dataclass by name.
            output.setdefault(name, item)
        alias = field.validation_alias if field and config.get("validate_by_alias", True) else None
        alias = getattr(alias, "choices", [alias])[0] or name
        inputs.append((getattr(alias, "path", [alias]), item))
    for alias_path, item in inputs:
        _insert_item(output, alias_path, item)
    return output


def _insert_item(container: Any, alias_path: list[Any], item: Any) -> Any:
    if not alias_path:
        return item
    key, *rest = alias_path
    if isinstance(key, int):
        container = container if type(container) is list else []
        container += [None] * ((key + 1 if key >= 0 else -key) - len(container))
    else:
        container = container if type(container) is dict else {}
        container.setdefault(key, None)
    container[key] = _insert_item(container[key], rest, item)
    return container


def has_passive_schema(cls: Any) -> bool:
    """Whether the pydantic class `cls` has no validator, serializer, constraint or exclusion."""
    if is_pydantic_model(cls):
        base_model = import_module("pydantic").BaseModel
        validate = getattr(cls.model_validate_json, "__func__", None)
        if validate is not base_model.model_validate_json.__func__:
            return False
        if cls.model_dump_json is not base_model.model_dump_json:
            return False
    keys: list[Any] = []
    for name, field in get_pydantic_fields(cls).items():
        keys += {name, field.serialization_alias or name}
    return len(keys) == len(set(keys)) and _is_passive([get_adapter(cls).core_schema])


def _is_passive(schemas: Iterable[Any]) -> bool:
    for schema in schemas:
        if not isinstance(schema, dict):
            continue
        if schema.get("extra_fields_behavior") == "allow" or not schema.get("validate_by_alias", 1):
            return False
        if schema.get("validation_alias") != schema.get("serialization_alias"):
            return False
        for key, value in schema.items():
            if key not in _PASSIVE_SCHEMA_KEYS and (value or key not in _DISABLED_SCHEMA_KEYS):
                return False
            if key == "fields" and isinstance(value, dict):
                value = list(value.values())
            if key in ("default", "metadata"):
                continue
            if not _is_passive(value if isinstance(value, list) else [value]):
                return False
    return True
