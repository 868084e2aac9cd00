"""The limit on how deeply a payload's arrays and objects may be nested."""

from itertools import accumulate

from mqkit.errors import PayloadError

MAX_NESTING_DEPTH = 200
"""Equal to the limit of pydantic's JSON parser, so that one limit holds for every type."""

_UNSTRUCTURED_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_nesting(data: bytes) -> None:
    """Raise `PayloadError` if the JSON `data` is deeper than `MAX_NESTING_DEPTH`.

    Takes linear time and does not recurse. Accepts any buffer, such as `msgspec.Raw`.
    """
    if len(data) <= MAX_NESTING_DEPTH:
        return
    data = bytes(data)
    # `replace` with a maximum uses memchr, and is 5 to 25 times as fast as `count`.
    limit = MAX_NESTING_DEPTH + 1
    if len(data) - len(data.replace(b"[", b"", limit).replace(b"{", b"", limit)) < limit:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = unescaped.translate(_DEPTH_CHANGES, _UNSTRUCTURED_BYTES).split(b'"')[::2]
    depths = accumulate(memoryview(b"".join(outside_strings)).cast("b"))
    if any(map(MAX_NESTING_DEPTH.__lt__, depths)):
        raise create_nesting_error()


def create_nesting_error() -> PayloadError:
    return PayloadError(f"the payload is nested more than {MAX_NESTING_DEPTH} levels deep")
