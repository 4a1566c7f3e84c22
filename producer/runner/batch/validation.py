"""Checks a batch's input before anything runs, and finds what it will expand to."""

import codecs
import hashlib
import time
from array import array
from contextlib import suppress

from blockq.producer.openai.batch import check_batch_row, parse_batch_row
from blockq.producer.openai.calls import Json
from blockq.producer.runner.batch.expansion import EXPANDING, check_line_size, expansion_of
from blockq.producer.runner.batch.input_file import InputLine, read_chunks, read_lines
from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown
from blockq.protocol.request import parse_request
from blockq.store.batch_api.files import Files
from blockq.store.batch_api.record import Batch, Expansion

MOST_ROWS = 1_000_000  # to find doubled ids takes memory for each row
ROUND_SECONDS = 0.03
_MOST_ERRORS = 100
_LEAST_ROW_BYTES = 40
_OTHER_FORMATS = {
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    b"\x1f\x8b": "compressed",
    b"[": "a JSON array",
}


class _SeenIds:
    """Their hashes, in a table of 16 bytes a row. A set would take five times that."""

    def __init__(self, most: int) -> None:
        self._slots = array("q", [0]) * (2 * most)

    def add(self, custom_id: str) -> bool:
        """Whether it is new."""
        slots, hashed = self._slots, hash(custom_id) or 1
        at = hashed % len(slots)
        while slots[at] and slots[at] != hashed:
            at = (at + 1) % len(slots)
        is_new, slots[at] = not slots[at], hashed
        return is_new


class Validation:
    """A bad body is no fault of the file: it fails only its own row, later."""

    def __init__(self, files: Files, batch: Batch) -> None:
        self.rows = self.longest = 0
        self.expansion, self.has_lists = Expansion(), False
        self.errors: list[Json] = []
        self._endpoint, self._hash = batch.endpoint, hashlib.sha256()
        self._chunks = read_lines(map(self._hashed, read_chunks(files, batch.input)))
        self._seen = _SeenIds(min(batch.input.size // _LEAST_ROW_BYTES + 1, MOST_ROWS))

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    def advance(self) -> bool:
        """Check some more of the file. Returns whether there is a verdict."""
        until = time.monotonic() + ROUND_SECONDS
        for lines in self._chunks:
            if not all(map(self._check, lines)):
                return True
            if time.monotonic() >= until:
                return False
        if not self.rows:
            self.errors.append(problem("empty_file", "the file has no rows"))
        return True

    def _hashed(self, chunk: bytes) -> bytes:
        self._hash.update(chunk)
        return chunk

    def _check(self, line: InputLine) -> bool:
        """Returns whether to go on."""
        self.rows, self.longest = self.rows + 1, max(self.longest, len(line.content))
        for start, kind in _OTHER_FORMATS.items() if self.rows == 1 else ():
            if line.content.startswith(start):
                message = f"the file is {kind}; it must be UTF-8 with one JSON object on each line"
                self.errors.append(problem("invalid_json_line", message, line.number))
                return False
        if self.rows > MOST_ROWS:
            self.errors.append(problem(Code.TOO_LARGE, f"the file has more than {MOST_ROWS} rows"))
            return False
        try:
            self._check_row(line.parse())
        except InvalidRequest as error:
            self.errors.append(problem(error.error_code, str(error), line.number, error.field))
        return len(self.errors) < _MOST_ERRORS

    def _check_row(self, row: Json) -> None:
        custom_id = check_batch_row(row, self._endpoint)
        if not self._seen.add(custom_id):
            message = f"is {shown(custom_id)}, as on an earlier line"
            raise bad_field("custom_id", message, "duplicate_custom_id")
        if not EXPANDING.isdisjoint(row["body"]):
            with suppress(InvalidRequest):
                call = parse_batch_row(row)
                own = expansion_of(call, parse_request(call.requests[0]))
                check_line_size(call, own.size(0))
                self.expansion = Expansion(*map(sum, zip(self.expansion, own, strict=True)))
                self.longest = max(self.longest, own.size(0))
                self.has_lists |= len(call.requests) > 1


def problem(code: str, message: str, line: int | None = None, field: str | None = None) -> Json:
    return {"code": str(code), "message": message, "param": field, "line": line}
