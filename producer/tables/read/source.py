"""One input file that can be read more than once: unzipped, and as text with \\n line ends."""

import gzip
import hashlib
import io
import os
import re
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

from blockq.producer.tables.read.text.encodings import Encoding, choose_encoding
from blockq.protocol import limits
from blockq.protocol.errors import SetupError, shown
from blockq.settings.formats import INPUT_FORMATS
from blockq.settings.temporary import naming_full_disk

_BY_SUFFIX = {suffix: name for name, each in INPUT_FORMATS.items() for suffix in each.suffixes}
# By their first bytes: the format that reads each, if there is one, and what to call it.
_NOT_TEXT: dict[bytes, tuple[str | None, str]] = {
    **{
        start: (name, described)
        for name, each in INPUT_FORMATS.items()
        for start, described in each.signatures.items()
    },
    b"%PDF-": (None, "a PDF"),
    b"\xfd7zXZ": (None, "compressed with xz"),
    b"\x28\xb5\x2f\xfd": (None, "compressed with zstd"),
}


class Source:
    """`origin` is a path, `-` for standard input, or the content itself."""

    def __init__(
        self, origin: str | bytes, encoding: str | None = None, name: str | None = None
    ) -> None:
        self.name = name or (origin if isinstance(origin, str) and origin != "-" else "the input")
        self.path: Path | None = None  # of a regular file
        self.partition: dict[str, str | None] = {}  # columns that all of its rows share
        self.suffix = suffix_of(self.name)
        self._origin, self._given_encoding = origin, encoding
        self._digest: bytes | None = None
        self._copy = self._copy_unless_regular(origin)
        self._saved = None if self._copy else os.stat(origin)
        with self._saved_bytes() as file:
            self.size = file.seek(0, os.SEEK_END)  # as it is saved
        with self.binary() as file:
            start = file.read(max(map(len, _NOT_TEXT)))
        self.is_empty = not start
        found = (kind for magic, kind in _NOT_TEXT.items() if start.startswith(magic))
        self.binary_format, self._described = next(found, (None, ""))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._copy:
            self._copy.close()

    def named_format(self, given: str) -> str | None:
        """The format that --input-format gives, or else the one that its name suggests."""
        if given != "auto":
            return given
        # Many programs export a text table under the name of a workbook, so that one may be text.
        return None if self.suffix == ".xls" else format_by_suffix(self.name)

    @cached_property
    def _encoding(self) -> Encoding:
        if self._described:
            raise SetupError(f"{self.name} is {self._described}: save it as CSV, JSONL or text")
        with self.binary() as file:
            return choose_encoding(file, self.name, self._given_encoding)

    @contextmanager
    def open(self, keep_line_ends: bool = False) -> Iterator[IO[str]]:
        """From the start. Damaged bytes in a known encoding become lone surrogates."""
        encoding, certain = self._encoding
        with self.binary() as file:
            errors = "surrogateescape" if certain else "strict"
            text = io.TextIOWrapper(file, encoding, errors, "" if keep_line_ends else None)
            try:
                yield text
            except UnicodeError as error:
                raise SetupError(
                    f"{self.name} is not valid {encoding}{_around(error)}. Save it as UTF-8, or "
                    "give --encoding, such as cp1252 for Western text from Windows"
                ) from None
            finally:
                if not file.closed:
                    text.detach()

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """From the start, and unzipped."""
        with self._saved_bytes() as file:
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            try:
                yield gzip.GzipFile(None, "rb", fileobj=file) if zipped else file  # type: ignore[misc]
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise SetupError(f"{self.name} is a damaged or cut gzip file: {error}") from None

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """A real file, for a reader that jumps about: gzip would start anew at each step back."""
        with self.binary() as file, ExitStack() as cleanup:
            if isinstance(file, gzip.GzipFile | io.BytesIO):
                file = cleanup.enter_context(_temporary_copy(file, self.name))
                file.seek(0)
            yield file

    def content_digest(self) -> bytes:
        """SHA-256 of the file as it is saved."""
        if self._digest is None:
            with self._saved_bytes() as file:
                self._digest = hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
        return self._digest

    @contextmanager
    def _saved_bytes(self) -> Iterator[IO[bytes]]:
        """A regular file is open only meanwhile, since there may be thousands."""
        with ExitStack() as cleanup:
            file = self._copy or cleanup.enter_context(self._open_unchanged())
            file.seek(0)
            yield file

    def _copy_unless_regular(self, origin: str | bytes) -> IO[bytes] | None:
        if isinstance(origin, bytes):
            return io.BytesIO(origin)
        with ExitStack() as cleanup:
            file = sys.stdin.buffer if origin == "-" else cleanup.enter_context(open(origin, "rb"))
            if origin != "-" and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                self.path = Path(origin).resolve()
                return None
            return _temporary_copy(file, self.name)

    def _open_unchanged(self) -> IO[bytes]:
        assert self._saved
        try:
            return io.BufferedReader(_Unchanged(self._origin, self._saved, self.name), 1 << 16)
        except FileNotFoundError:
            raise _changed(self.name) from None


class _Unchanged(io.FileIO):
    """Looks at the file after each read, so that no byte of a later version gets through."""

    def __init__(self, path: str | bytes, saved: os.stat_result, name: str) -> None:
        super().__init__(path)
        self._saved, self._name = saved, name

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._check()
        return count

    def readall(self) -> bytes:
        content = super().readall()
        self._check()
        return content

    def _check(self) -> None:
        now, saved = os.fstat(self.fileno()), self._saved
        same = (now.st_size, now.st_mtime_ns) == (saved.st_size, saved.st_mtime_ns)
        # A copy can keep those two, but not ctime. A file that has lost its name is as it was.
        if not same or (now.st_nlink and now.st_ctime_ns != saved.st_ctime_ns):
            raise _changed(self._name)


def _temporary_copy(file: IO[bytes], name: str) -> IO[bytes]:
    with naming_full_disk(f"a copy of {name}"), ExitStack() as cleanup:
        copy = cleanup.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(file, copy)
        copy.flush()
        cleanup.pop_all()
        return copy


def _changed(name: str) -> SetupError:
    return SetupError(
        f"{name} has changed during the run. Give the same command again: it reads the new "
        "version, and keeps the answers to the rows that are the same"
    )


def _around(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return f" ({error})"
    near = error.object[max(0, error.start - 30) : error.end + 30]
    return f" where it reads {near.decode(error.encoding, 'replace')!r}"


def suffix_of(name: str) -> str:
    """`.csv` for `A.CSV.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def format_by_suffix(name: str) -> str | None:
    return _BY_SUFFIX.get(suffix_of(name))


def text_or_file(option: str, text: str | None) -> str | None:
    """`@FILE` stands for that file's text, less the line end that editors add. `@@` is an `@`."""
    if text is None or not text.startswith("@"):
        return text
    if text.startswith("@@"):
        return text[1:]
    if not os.path.exists(path := os.path.expanduser(text[1:])):
        if re.search(r"[\s{]", text) and not re.search(r"\.\w{1,5}$", text):
            return text  # it only starts with an @, as in "@{user} wrote"
        raise SetupError(f"{option}: there is no file {shown(text[1:])}; for an @, write @@")
    return read_text(path).removesuffix("\n")


def read_text(path: str, encoding: str | None = None) -> str:
    """For a request's field. Of a file that is too long for one, only enough to be refused."""
    with Source(path, encoding) as source, source.open() as file:
        return file.read(limits.REQUEST_BYTES + 1)
