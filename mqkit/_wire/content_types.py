"""Interprets a body's content type, charset, byte order mark and content encoding."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from encodings import aliases, normalize_encoding
from functools import lru_cache
from typing import NamedTuple

from mqkit.errors import PayloadError

RAW_BYTES_ADVICE = "set payload_type=bytes to get the data undecoded"

_MAX_LABEL_LENGTH = 1024
_PARAMETER = re.compile(r';\s*([^\s;=]+)\s*=\s*(?:"([^"]*)"|([^\s;]*))')
# An allowlist, because looking up a codec imports a module, and some codecs are not charsets.
_SUPPORTED_CHARSET = re.compile(
    r"utf_(8|(16|32)(_[bl]e)?)|latin_1|iso8859_\d\d?|cp\d{3,4}|koi8_[ru]|mac_roman|tis_620"
    r"|shift_jis|euc_(jp|kr)|iso2022_(jp|kr)|gb(2312|k|18030)|big5(hkscs)?"
)
_UTF8_CHARSETS = ("ascii", "utf8mb4", "binary")
_IDENTITY_ENCODINGS = ("", "identity", "none", "binary", "7bit", "8bit")
_ENCODING_HEADERS = ("content-encoding", "amqp.content_encoding")
# UTF-32 is first, because its little-endian mark starts with that of UTF-16.
_BOM_CHARSETS = {
    codecs.BOM_UTF32_LE: "utf_32",
    codecs.BOM_UTF32_BE: "utf_32",
    codecs.BOM_UTF16_LE: "utf_16",
    codecs.BOM_UTF16_BE: "utf_16",
    codecs.BOM_UTF8: "utf_8_sig",
}
BYTE_ORDER_MARKS = tuple(_BOM_CHARSETS)


class ContentType(NamedTuple):
    """A parsed content type. The media type and the parameters' names are in lower case."""

    media_type: str
    parameters: Mapping[str, str]
    charset: str | None
    is_json: bool
    is_text: bool

    def is_compatible_with(self, other: ContentType) -> bool:
        """Return whether the media types, and each parameter that both have, are equal.

        `charset` is not compared, because text can be converted.
        """
        return self.media_type == other.media_type and all(
            name == "charset" or other.parameters.get(name, value).lower() == value.lower()
            for name, value in self.parameters.items()
        )


def parse_content_type(label: str | None) -> ContentType:
    """Parse a content type header. None gives an empty `media_type`."""
    return _parse_label(label[:_MAX_LABEL_LENGTH] if label else "")


@lru_cache(maxsize=256)
def _parse_label(label: str) -> ContentType:
    media_type = label.partition(";")[0].strip().lower()
    parameters = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(label)}
    is_json = media_type.endswith(("/json", "+json", "/x-json"))
    charset = parameters.get("charset") or None
    return ContentType(media_type, parameters, charset, is_json, media_type.startswith("text/"))


def find_encodings(headers: Mapping[str, str]) -> tuple[str | None, str | None]:
    """Return the content encoding and the charset that `headers` declare, each possibly None.

    AMQP clients such as kombu and Spring put a charset in the content encoding property.
    """
    encoding = charset = None
    for name, value in headers.items():
        if name.lower() in _ENCODING_HEADERS:
            if (label := value.strip().lower()) in _IDENTITY_ENCODINGS:
                continue
            if _find_python_codec(label[:64]):
                charset = label
            else:
                encoding = value
        elif name == "compression" and value.startswith("application/"):  # From kombu.
            encoding = value
    return encoding, charset


def convert_charset(data: bytes, charset: str | None, target_charset: str | None = None) -> bytes:
    """Convert text from `charset` to `target_charset`, both UTF-8 if None.

    A byte order mark overrides `charset` and is removed. Raises `PayloadError` if a charset is
    unsupported or `data` is invalid in it. UTF-8 that needs no conversion is not validated.
    """
    if data.startswith(BYTE_ORDER_MARKS):
        source = next(name for mark, name in _BOM_CHARSETS.items() if data.startswith(mark))
    elif charset == target_charset:
        return data
    elif (source := _get_python_codec(charset)) in ("utf_16", "utf_32"):
        # The standard byte order is big-endian, but .NET writes little-endian under these names.
        source += "_le" if data[1::2].count(0) > data[::2].count(0) else "_be"
    if source == (target := _get_python_codec(target_charset)):
        return data
    try:
        return data.decode(source).encode(target)
    except UnicodeError:
        raise create_charset_error(source) from None


def create_charset_error(charset: str) -> PayloadError:
    name = charset.removesuffix("_sig").replace("_", "-")
    return PayloadError(f"its data is not valid text in the charset {name}; {RAW_BYTES_ADVICE}")


def _get_python_codec(charset: str | None) -> str:
    if charset is None:
        return "utf_8"
    if name := _find_python_codec(charset[:64]):
        return name
    raise PayloadError(f"its charset {charset!r:.60} is not supported; {RAW_BYTES_ADVICE}")


@lru_cache(maxsize=256)
def _find_python_codec(charset: str) -> str | None:
    name = normalize_encoding(charset.lower()) if charset.isascii() else ""
    name = aliases.aliases.get(name, name)
    if name in _UTF8_CHARSETS:
        return "utf_8"
    if _SUPPORTED_CHARSET.fullmatch(name):
        with suppress(LookupError):
            codecs.lookup(name)
            return name
    return None
