"""Data on standard output: UTF-8 whatever the locale, and harmless to a terminal."""

import sys

from blockq.cli.logs import escaped
from blockq.protocol.values import json_line


def print_json(value: object) -> None:
    _write(json_line(value))


def print_text(text: str, end: str = "\n") -> None:
    """A pipe or a file gets the text exactly as it is."""
    if sys.stdout.isatty():
        lines = (map(escaped, line.split("\t")) for line in text.split("\n"))
        text = "\n".join("\t".join(cells) for cells in lines)
    _write((text + end).encode(errors="replace"))


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
