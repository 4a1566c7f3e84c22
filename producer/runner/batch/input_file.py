"""Reads the rows of a batch's input file, a chunk at a time."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from blockq.producer.openai.calls import parse_json
from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest
from blockq.store.batch_api.files import File, Files

_FILLED = re.compile(rb"\S.*")  # a line from its first sign on


class InputLine(NamedTuple):
    row: int  # from 0
    number: int  # from 1, with blank lines counted
    content: bytes  # cut short if it is over the limit

    def parse(self) -> Any:
        if len(self.content) > limits.REQUEST_BYTES:
            message = f"the line is over the limit of {limits.REQUEST_BYTES} bytes"
            raise InvalidRequest(message, Code.TOO_LARGE)
        return parse_json(self.content, "line", "invalid_json_line")


def read_chunks(files: Files, file: File) -> Iterator[bytes]:
    return (files.read(file.id, [index]) for index in range(file.chunks))


def read_lines(chunks: Iterable[bytes]) -> Iterator[list[InputLine]]:
    """The rows that end in each chunk. Millions of blank lines cost next to nothing."""
    row, number, begun = 0, 1, bytearray()
    for chunk in chain(chunks, [b"\n"]):
        ended, newline, rest = chunk.rpartition(b"\n")
        text, at = bytes(begun) + ended + newline if newline else b"", 0
        lines: list[InputLine] = []
        while found := _FILLED.search(text, at):
            number += text.count(b"\n", at, found.start())
            if (content := found[0].removeprefix(codecs.BOM_UTF8)) and not content.isspace():
                lines.append(InputLine(row + len(lines), number, content))
            at = found.end()
        number, row = number + text.count(b"\n", at), row + len(lines)
        if newline:
            begun.clear()
        if len(begun) <= limits.REQUEST_BYTES:
            begun += rest
        yield lines
