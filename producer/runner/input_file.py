"""Reads the rows of a batch's input file, a chunk at a time."""

import codecs
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from blockq.producer.openai.batch import check_batch_row
from blockq.producer.openai.calls import Json, parse_json
from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.store.batch_api.batches import Batch
from blockq.store.batch_api.files import Files

MOST_ROWS = 1_000_000  # to find doubled ids takes memory for each row
_MOST_ERRORS = 100
_OTHER_FORMATS = {
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    b"\x1f\x8b": "compressed",
    b"[": "a JSON array",
}


class InputLine(NamedTuple):
    row: int  # from 0
    number: int  # from 1, with blank lines counted
    content: bytes  # cut short if it is over the limit

    def parse(self) -> Any:
        if len(self.content) > limits.REQUEST_BYTES:
            message = f"the line is over the limit of {limits.REQUEST_BYTES} bytes"
            raise InvalidRequest(message, Code.TOO_LARGE)
        return parse_json(self.content, "line", "invalid_json_line")


def read_lines(files: Files, batch: Batch) -> Iterator[InputLine]:
    row = number = 0
    begun = bytearray()
    for index in range(batch.input.chunks):
        chunk, last = files.read(batch.input.id, [index]), index == batch.input.chunks - 1
        if last and not chunk.endswith(b"\n"):
            chunk += b"\n"
        at = 0
        while (end := chunk.find(b"\n", at)) >= 0:
            content = (bytes(begun) + chunk[at:end]).removeprefix(codecs.BOM_UTF8)
            begun.clear()
            at, number = end + 1, number + 1
            if content and not content.isspace():
                yield InputLine(row, number, content)
                row += 1
        if len(begun) <= limits.REQUEST_BYTES:
            begun += chunk[at:]


def validate(files: Files, batch: Batch) -> tuple[int, list[Json]]:
    """The number of rows, and what is wrong with the file. A bad body fails only its own row."""
    errors: list[Json] = []
    seen: set[int] = set()
    count = 0
    for line in islice(read_lines(files, batch), MOST_ROWS + 1):
        count += 1
        for start, kind in _OTHER_FORMATS.items() if count == 1 else ():
            if line.content.startswith(start):
                message = f"the file is {kind}; it must be UTF-8 with one JSON object on each line"
                return 0, [problem("invalid_json_line", message, line.number)]
        try:
            custom_id = check_batch_row(line.parse(), batch.endpoint)
            if hash(custom_id) in seen:
                message = f"is {shown(custom_id)}, as on an earlier line"
                raise bad_field("custom_id", message, "duplicate_custom_id")
            seen.add(hash(custom_id))
        except InvalidRequest as error:
            errors.append(problem(error.error_code, str(error), line.number, error.field))
            if len(errors) == _MOST_ERRORS:
                break
    if not count:
        errors.append(problem("empty_file", "the file has no rows"))
    if count > MOST_ROWS:
        errors.append(problem(Code.TOO_LARGE, f"the file has more than {MOST_ROWS} rows"))
    return count, errors


def problem(code: str, message: str, line: int | None = None, field: str | None = None) -> Json:
    return {"code": str(code), "message": message, "param": field, "line": line}
