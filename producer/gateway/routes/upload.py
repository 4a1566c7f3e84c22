"""Reads a multipart upload as it arrives, holding little of it."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.store.batch_api.files import CHUNK_BYTES

_PARTS = 16
_TEXT_BYTES = 4096  # of a header, or of a field other than the file


class Upload:
    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequest("the body must be multipart/form-data, with `file` and `purpose`")
        self.filename: str | None = None
        self.size = 0
        self._fields: dict[str, bytearray] = {}
        self._content = self._target = bytearray()
        self._name, self._value, self._disposition = bytearray(), bytearray(), b""
        self._parts = 0
        self._complete = False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": lambda data, start, end: _add(self._name, data[start:end]),
                    "on_header_value": lambda data, start, end: _add(self._value, data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._take,
                    "on_end": self._end,
                },
            )
        except (FormParserError, ValueError) as error:
            raise _malformed(error) from None

    def feed(self, data: bytes) -> list[bytes]:
        """The chunks of the file that `data` completes."""
        try:
            self._parser.write(data)
        except FormParserError as error:
            raise _malformed(error) from None
        chunks = []
        while len(self._content) >= (1 if self._complete else CHUNK_BYTES):
            chunks.append(bytes(self._content[:CHUNK_BYTES]))
            del self._content[:CHUNK_BYTES]
        return chunks

    def finish(self) -> dict[str, str]:
        """The other fields."""
        if not self._complete:
            raise _malformed("it ends before its last boundary")
        if not self.size:
            raise bad_field("file", f"is {'empty' if self.filename else 'missing'}")
        return {name: value.decode(errors="replace") for name, value in self._fields.items()}

    def _end_header(self) -> None:
        if self._name.lower() == b"content-disposition":
            self._disposition = bytes(self._value)
        self._name.clear()
        self._value.clear()

    def _begin_part(self) -> None:
        options = parse_options_header(self._disposition)[1]
        name, self._disposition = options.get(b"name", b"").decode(errors="replace"), b""
        self._parts += 1
        if self._parts > _PARTS:
            raise _malformed(f"it has more than {_PARTS} parts")
        if name != "file":
            self._target = self._fields[name] = bytearray()
        elif self.filename is None:
            self.filename = options.get(b"filename", b"").decode(errors="replace") or "upload"
            self._target = self._content
        else:
            raise bad_field("file", "is given twice")

    def _take(self, data: bytes, start: int, end: int) -> None:
        if self._target is self._content:
            self._content += data[start:end]
            self.size += end - start
        else:
            _add(self._target, data[start:end])

    def _end(self) -> None:
        self._complete = True


def _add(text: bytearray, more: bytes) -> None:
    text += more
    if len(text) > _TEXT_BYTES:
        raise _malformed(f"a header or a field other than `file` is over {_TEXT_BYTES} bytes")


def _malformed(cause: object) -> InvalidRequest:
    return InvalidRequest(f"the multipart body is not valid: {cause}", Code.MALFORMED)
