"""Names and versions for payload classes, and the upcasters that convert older versions."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from mqkit.errors import ConfigError

type Upcaster = Callable[[Any], Any]

_SCHEMA_ATTRIBUTE = "__mqkit_schema__"
_MAX_NAME_LENGTH = 128


class Schema(Struct, frozen=True):
    name: str
    version: int
    upcasters: dict[int, Upcaster] = field(default_factory=dict)
    """By the version that each converts from."""

    def check_upcasters(self) -> None:
        """Raise `ConfigError` if a version after the oldest supported one has no upcaster."""
        for version in range(min(self.upcasters, default=self.version), self.version):
            if version not in self.upcasters:
                raise ConfigError(
                    f'schema "{self.name}" has no upcaster from version {version} to '
                    f"{version + 1}; add one with @mqkit.upcaster(..., from_version={version})"
                )


def schema[C: type](name: str, *, version: int = 1) -> Callable[[C], C]:
    """Return a class decorator that sets the type name and version of the class's messages.

    Args:
        name: 1 to 128 printable characters, such as "order.placed".
        version: 1 or more. The default is 1.
    """
    if not isinstance(name, str) or not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
        raise ConfigError(
            f'a schema needs a name of up to {_MAX_NAME_LENGTH} characters: @schema("order.placed")'
        )
    if type(version) is not int or version < 1:
        raise ConfigError(f'the version of schema "{name}" must be 1 or more, not {version!r}')

    def set_schema(cls: C) -> C:
        setattr(cls, _SCHEMA_ATTRIBUTE, Schema(name, version))
        return cls

    return set_schema


def upcaster[F: Upcaster](cls: type, *, from_version: int) -> Callable[[F], F]:
    """Return a decorator that registers a function as an upcaster.

    The function takes the decoded data of one version, usually a dict, and returns that of the
    next version.

    Args:
        cls: The class of the current version, which has a `@schema`.
        from_version: The version that the function takes. It must be less than that of `cls`.
    """
    class_schema = get_schema(cls)
    if class_schema is None:
        raise ConfigError(f"{cls!r} needs @mqkit.schema(name, version=...) to have an upcaster")
    if type(from_version) is not int or not 1 <= from_version < class_schema.version:
        raise ConfigError(
            f'schema "{class_schema.name}" is at version {class_schema.version}, '
            f"so it cannot be upcast from version {from_version!r}"
        )

    def register_upcaster(function: F) -> F:
        if class_schema.upcasters.setdefault(from_version, function) is not function:
            raise ConfigError(f'schema "{class_schema.name}" has two upcasters from {from_version}')
        return function

    return register_upcaster


def get_schema(cls: object) -> Schema | None:
    """Return the `@schema` of `cls` itself. A subclass is another type, and inherits none."""
    return vars(cls).get(_SCHEMA_ATTRIBUTE) if isinstance(cls, type) else None
