"""Find secrets in text and replace them with `***`.

Known secrets are found by value, and others by their context, such as `password=`. Each pattern
consumes what it scans or scans a bounded length, so the time is linear in the length of the text.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

_PASSWORD_KEY = r"pass(?:word|wd|phrase)|pwd|(?<![a-z])pass"
_SECRET_KEY = (
    rf"{_PASSWORD_KEY}|secret|token|signature|(?<![a-z])sig|authorization"
    r"|(?:api|access|account|private|secret)[_-]?key"
)
_KEY_FRAGMENTS = ("pass", "pwd", "secret", "token", "sig", "authorization", "key")
# In a nested repr, a backslash before a quote makes the end ambiguous: take the rest of the line.
_QUOTED_VALUE = (
    r"""b?'(?:\\'.*|''|[^'\n])*+'?|b?"(?:\\".*|""|[^"\n])*+"?|\\++['"].*|\{(?:\}\}|[^}\n])*+\}?"""
)
_ORDINARY_WORD = r"(?-i:[A-Za-z][a-z]{0,11})(?=[,.:]?(?!\S))"
# Text may be redacted twice, and the second pass must not remove what follows the first's `***`.
_NOT_REDACTED = r"(?!\*\*\*[;,)\]}])"
# Group 1 of each pattern is the secret.
_ASSIGNMENT_PATTERNS = (
    # URL queries, libpq and keyword arguments: `password=x`, `password = 'x y'`, but not `==`.
    # An unquoted value ends only at whitespace, since it may contain `&`, `;` and `,`.
    rf"(?:{_SECRET_KEY})(?:=|%3D|[ \t]++=[ \t]*+)(?![=>]\s)"
    rf"{_NOT_REDACTED}({_QUOTED_VALUE}|(?:\\.|\S)++)",
    # JSON and dict reprs: `"password": "x"`.
    rf"""(?:{_SECRET_KEY})\\*+['"]\s*+:\s*+({_QUOTED_VALUE}|\d++)""",
    # Header pairs, hash literals and XML: `('Authorization', 'x')`, `password => 'x'`.
    rf"""\(b?['"][\w-]{{0,32}}?(?:{_SECRET_KEY})['"],[ ]?({_QUOTED_VALUE})(?=\))""",
    rf"""(?:{_SECRET_KEY})['"]?[ ]?=>[ ]?({_QUOTED_VALUE})""",
    rf"<(?:{_SECRET_KEY})>([^<\n]++)</",
    # YAML and HTTP headers: `password: x1`. Not prose, such as `invalid password: too short`.
    rf"(?:{_SECRET_KEY})[:=][ \t]++(?:(?:Basic|Bearer)[ ])?+(?!{_ORDINARY_WORD})"
    rf"{_NOT_REDACTED}({_QUOTED_VALUE}|\S++)",
    # SQL and command lines: `PASSWORD 'x'`, `--password x`, `['--password', 'x']`.
    rf"""(?:password[ ](?=['"])|--password(?:[ ]|['"],[ ]))"""
    rf"{_NOT_REDACTED}({_QUOTED_VALUE}|\S++)",
    # ODBC, where an unquoted value may contain spaces: `;PWD=x y;` and `PWD=x y;UID=z`.
    rf"""[;][ ]?(?:{_PASSWORD_KEY})=(?![{{'"])([^;\n]++)""",
    rf"(?:{_PASSWORD_KEY})=([^;=\n]{{1,128}}+);[ ]?[\w ]{{1,32}}=",
)
# Group 1 is all that follows `scheme://user:`. The password ends at the last `@` in it.
_USERINFO_PATTERNS = (
    r""":\\?/\\?/(?!\[)[^\s:/]*+:((?:(?!",")\S)*+)""",
    r"://[^\s:/\[]*+:(?!\d++\b)([^\s@]{1,128}+[ ][^\n@]{0,128}+@)",
    r"%3A%2F%2F(?:(?!%3A|%2F)\S)*+%3A(\S*+)",
)
# The end of a backslash escape, a percent escape or a command-line flag such as `-p`.
_AFTER_ESCAPE = r"(?<=\\[0a-z])|(?<=\\x\w\w)|(?<=\\u\w{4})|(?<=%\w\w)|(?<=%25\w\w)|(?<=\s-[a-zA-Z])"
_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}

type _Span = tuple[int, int]


def redact_secrets(text: str, secrets: Iterable[str] = ()) -> str:
    """Return `text` with `secrets`, and every value that is labelled as a secret, replaced."""
    known_spans = (
        match.span() for secret in secrets for match in _compile_secret(secret).finditer(text)
    )
    # All spans are found before any is replaced: one replacement could hide another's context.
    parts: list[str] = []
    copied_to = 0
    for start, end in sorted(chain(known_spans, _find_labelled_spans(text))):
        if start > copied_to or not parts:
            parts += text[copied_to:start], "***"
        copied_to = max(copied_to, end)
    return "".join(parts) + text[copied_to:]


def find_secrets(text: str) -> list[str]:
    """Return the values in `text` that are labelled as secrets, without their quotes."""
    values = (text[start:end].strip("'\"{};") for start, end in _find_labelled_spans(text))
    return [value for value in values if value]


def _find_labelled_spans(text: str) -> Iterator[_Span]:
    if "@" in text or "%40" in text:
        for pattern in _USERINFO_PATTERNS:
            for match in re.finditer(pattern, text, re.IGNORECASE):
                start, end = match.span(1)
                end = max(text.rfind("@", start, end), text.rfind("%40", start, end))
                if end > start:
                    yield start, end
    # Most text has no label, and a substring search is much faster than the patterns.
    if any(map(text.casefold().__contains__, _KEY_FRAGMENTS)):
        for pattern in _ASSIGNMENT_PATTERNS:
            yield from (m.span(1) for m in re.finditer(pattern, text, re.IGNORECASE))


@lru_cache(maxsize=256)
def _compile_secret(secret: str) -> re.Pattern[str]:
    """Compile a pattern that matches `secret` as it is, percent-encoded or backslash-escaped."""
    # Each level of repr doubles the backslashes.
    forms = dict.fromkeys(secret.replace("\\", "\\" * count) for count in (4, 2, 1))
    encoded_patterns = ("".join(map(_build_character_pattern, form)) for form in forms)
    pattern = "|".join([*encoded_patterns, re.escape(secret)])
    if re.fullmatch(r"[A-Za-z][a-z]{0,9}|[A-Za-z0-9]{1,5}", secret):
        # It may be an ordinary word, so `guest` must not match in `guest_checkout` or `guests`.
        pattern = rf"(?={secret})(?:(?<!\w)(?<!\w[-.])|{_AFTER_ESCAPE}){secret}(?![-.]?\w)"
    return re.compile(pattern)


def _build_character_pattern(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    utf8 = character.encode(errors="surrogatepass")
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    hex_forms = [
        *("".join(f"{prefix}{byte:02x}" for byte in utf8) for prefix in ("%25", "%", r"\\{1,4}x")),
        "".join(rf"\\{{1,4}}u{unit}" for unit in utf16),
        rf"\\{{1,4}}(?:x{ord(character):02x}|U{ord(character):08x})",
    ]
    literal = re.escape(character)
    escaped = "" if character == "\\" else rf"\\{{1,3}}{_ESCAPES.get(character, literal)}|"
    plus = r"|\+" if character == " " else ""
    # Atomic, because alternatives that share a prefix would backtrack exponentially.
    return rf"(?>(?i:{'|'.join(hex_forms)})|{escaped}{literal}{plus})"
