"""JSON for whatever is read by lines."""

import re

import msgspec

# Valid in JSON as they are, but `str.splitlines` breaks at some and a terminal obeys others.
_UNSAFE = re.compile(rb"\xe2\x80[\xa8\xa9]|\xc2[\x80-\x9f]")


def json_line(value: object) -> bytes:
    line = msgspec.json.encode(value)
    if not line.isascii():
        line = _UNSAFE.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), line)
    return line + b"\n"
