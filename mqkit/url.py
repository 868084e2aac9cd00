"""Broker and store URLs, which are parsed once and printed without their secrets."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import msgspec

from mqkit._redaction import find_secrets, redact_secrets
from mqkit.errors import ConfigError

_URL_PATTERN = r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)(?:/([^?#]*))?(?:\?([^#]*))?"
_SECRET_NAME_PATTERN = (
    r"(?i)pass|pwd|secret|token|credential|authorization|^sig$|(?<!_)key(?!file)|_key$"
)
_AT_SIGN_NAME_PATTERN = r"user|file|url|cert"
"""The options, besides secrets, whose values may contain an unencoded `@`."""
_MAX_OPTION_DEPTH = 8
_MALFORMED_MESSAGE = (
    "the URL is not of the form scheme://[user:password@]host[:port][,host...][/path][?options]; "
    "percent-encode any of @ : / ? # , & in a password or an option's value"
)


@dataclass(frozen=True, repr=False)
class URL:
    """A parsed URL. `str` and `repr` omit the user name, the password and the query."""

    scheme: str
    hosts: tuple[tuple[str, int | None], ...]
    username: str | None
    password: str | None
    path: str
    """Percent-decoded, without the leading slash."""
    query: Mapping[str, str]
    secrets: tuple[str, ...]
    """The values that `redact` replaces."""

    @classmethod
    def parse(cls, text: str, client_options: Mapping[str, object] | None = None) -> URL:
        """Parse `text`, or raise a `ConfigError` that does not quote it.

        Secrets at any depth of `client_options` (default none) are added to `secrets`.
        """
        try:
            return cls._parse_text(text, client_options or {})
        except ValueError:
            pass  # Not chained, because its message may quote the password.
        raise ConfigError(_MALFORMED_MESSAGE)

    @classmethod
    def _parse_text(cls, text: str, client_options: Mapping[str, object]) -> URL:
        # `urlsplit` refuses a list of hosts that contains an IPv6 address, so it gets one each.
        match = re.fullmatch(_URL_PATTERN, re.sub(r"[\t\r\n]", "", text.strip()))
        if match is None:
            raise ValueError
        scheme, authority, path, query_text = match.groups("")
        members = [urlsplit(f"//{member}") for member in authority.split(",")]
        raw_options = [option.partition("=")[::2] for option in query_text.split("&") if option]
        if _has_misplaced_password(authority, path, raw_options):
            raise ValueError
        query = {unquote(name): unquote(value) for name, value in raw_options}
        if len(query) < len(raw_options):
            raise ConfigError("the URL gives an option twice; keep one of them")
        username, password = members[0].username, members[0].password
        raw_secrets = {password or "", *_collect_secrets(dict(raw_options))}
        secrets = {*raw_secrets, *map(unquote, raw_secrets)}
        secrets.update(_collect_secrets(query), _collect_secrets(client_options))
        hosts = ((_get_host(member.netloc), member.port) for member in members)
        return cls(
            scheme=scheme.lower(),
            hosts=tuple((host, port) for host, port in hosts if host),
            username=unquote(username) if username else None,
            password=unquote(password) if password else None,
            path=unquote(path),
            query=query,
            secrets=tuple(sorted(filter(None, secrets))),
        )

    def options[S: msgspec.Struct](self, kind: type[S]) -> S:
        """Convert the query to `kind`, a Struct with one field for each valid option.

        Raises `ConfigError` for an unknown option or an invalid value.
        """
        self.check_option_names([field.encode_name for field in msgspec.structs.fields(kind)])
        try:
            return msgspec.convert(self.query, kind, strict=False)
        except msgspec.ValidationError as error:
            problem = self.redact(str(error)).replace("`$.", "option `")
        raise ConfigError(f"bad {self.scheme}:// URL: {problem}")

    def check_option_names(self, valid_names: Collection[str]) -> None:
        """Raise `ConfigError` if the query has an option that is not in `valid_names`."""
        # After an unencoded `?` or `&` in a password, the name is part of that password.
        may_be_secret = any("@" in value for value in self.query.values())
        for name in self.query:
            if name not in valid_names:
                problem = (
                    "has an unknown option, or a password with an unencoded ? or &"
                    if may_be_secret
                    else f"has no option {name!r}"
                )
                valid_list = ", ".join(sorted({*valid_names, "timeout"}))
                raise ConfigError(f"{self.scheme}:// {problem}; its options are {valid_list}")
            may_be_secret = may_be_secret or _is_secret_name(name)

    def redact(self, text: str) -> str:
        """Return `text` with `***` for this URL's secrets and for any other labelled password."""
        return redact_secrets(text, self.secrets)

    def __str__(self) -> str:
        hosts = ",".join(
            (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
            for host, port in self.hosts
        )
        return f"{self.scheme}://{hosts}{'/' if self.path else ''}{redact_secrets(self.path)}"

    __repr__ = __str__


def _get_host(netloc: str) -> str:
    # Not `hostname`, which lower-cases: the host may be a project or a memory broker's name.
    host = netloc.rpartition("@")[2]
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _has_misplaced_password(authority: str, path: str, options: list[tuple[str, str]]) -> bool:
    """Return whether part of a password would be parsed as a host, the path or an option."""
    if not all(re.fullmatch(r"[\w.-]+", unquote(name)) for name, _ in options):
        return True
    if not authority:
        return False
    members = [member.rpartition("@") for member in authority.split(",")]
    first_userinfo = members[0][0]
    for userinfo, separator, host in members:
        if separator and (userinfo != first_userinfo or not members[0][1]):  # An unencoded `,`.
            return True
        if re.search("[=;]", unquote(host)):  # A connection string: `host:6380,password=x`.
            return True
    # An unencoded `/`, or `/db;password=x`, where the value may have been cut off at a `?`.
    if "@" in path or find_secrets(f"{unquote(path)}0"):
        return True
    return ":" in authority and any(  # An unencoded `?`.
        "@" in value and not (_is_secret_name(name) or re.search(_AT_SIGN_NAME_PATTERN, name))
        for name, value in options
    )


def _is_secret_name(name: object) -> bool:
    return isinstance(name, str) and re.search(_SECRET_NAME_PATTERN, name) is not None


def _collect_secrets(value: object, name: object = "", depth: int = 0) -> Iterator[str]:
    """Yield the secrets in the option `name`, and in the containers and URLs nested in it."""
    if depth > _MAX_OPTION_DEPTH:
        return
    if isinstance(value, str | bytes):
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        if _is_secret_name(name):
            yield text
        for secret in find_secrets(text):
            yield from (secret, unquote(secret))
    elif isinstance(value, list | tuple):
        if str(name).endswith("auth") and len(value) == 2:  # (user, password)
            value, name = value[1:], "password"
        for item in value:
            yield from _collect_secrets(item, name, depth + 1)
    elif isinstance(value, Mapping) or _is_secret_name(name):
        # An object such as `credentials=PlainCredentials(...)` has its secrets in attributes.
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for item_name, item in items.items():
            yield from _collect_secrets(item, item_name, depth + 1)
