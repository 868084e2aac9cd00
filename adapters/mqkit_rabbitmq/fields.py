"""AMQP header tables, handled as encoded fields.

pika decodes several AMQP types to one Python type, such as every integer width to `int`. A copy
keeps the sender's types only if it reuses the encoded values.
"""

from pika import BasicProperties

type Fields = dict[bytes, bytes]
"""Each header's name, and its encoded value including the type tag."""

_VALUE_SIZES = {
    tag: size
    for size, tags in {0: b"V", 1: b"tbB", 2: b"Uus", 4: b"Iif", 5: b"D", 8: b"LldT"}.items()
    for tag in tags
}
"""By type tag. A value of any other type starts with its length, in four bytes."""


class EncodedProperties(BasicProperties):
    """Properties for publishing, encoded once from `properties` with `fields` as the headers."""

    def __init__(self, properties: BasicProperties, fields: Fields) -> None:
        properties.headers = {} if fields else None
        self.encoded = b"".join(properties.encode())
        if fields:
            self.encoded = replace_fields(self.encoded, fields)

    def encode(self) -> list[bytes]:
        return [self.encoded]


def read_fields(encoded: bytes) -> Fields:
    """Return the headers of the encoded properties, without decoding their values."""
    if not int.from_bytes(encoded[:2]) & BasicProperties.FLAG_HEADERS:
        return {}
    fields, (offset, end) = {}, _find_table(encoded)
    offset += 4
    while offset < end:
        tag_offset = offset + 1 + encoded[offset]
        size = _VALUE_SIZES.get(encoded[tag_offset])
        if size is None:
            size = 4 + int.from_bytes(encoded[tag_offset + 1 : tag_offset + 5])
        name, offset = encoded[offset + 1 : tag_offset], tag_offset + 1 + size
        fields[name] = encoded[tag_offset:offset]
    return fields


def replace_fields(encoded: bytes, fields: Fields) -> bytes:
    """Return the encoded properties, which must have a header table, with `fields` in it."""
    start, end = _find_table(encoded)
    table = b"".join([b"%c%b%b" % (len(name), name, value) for name, value in fields.items()])
    return b"".join((encoded[:start], len(table).to_bytes(4), table, encoded[end:]))


def encode_text(text: str) -> bytes:
    """Encode `text` as a string, or as a byte array if it has surrogate escapes."""
    try:
        tag, value = b"S", text.encode()
    except UnicodeEncodeError:
        tag, value = b"x", text.encode(errors="surrogateescape")
    return tag + len(value).to_bytes(4) + value


def get_string(value: bytes) -> bytes:
    """Return the content of an encoded string, or b"" for a value of another type."""
    return value[5:] if value.startswith(b"S") else b""


def _find_table(encoded: bytes) -> tuple[int, int]:
    """Return the start and end offsets of the header table, including its length prefix."""
    flags, offset = int.from_bytes(encoded[:2]), 2
    for flag in (BasicProperties.FLAG_CONTENT_TYPE, BasicProperties.FLAG_CONTENT_ENCODING):
        if flags & flag:
            offset += 1 + encoded[offset]
    return offset, offset + 4 + int.from_bytes(encoded[offset : offset + 4])
