"""Where a run's lines go, and where its journal lies."""

import hashlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from blockq.producer.job.table.journal import InUse, Journal
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.read.records import RECORD_CHARACTERS
from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.settings.commands import OutputSettings

log = logging.getLogger(__name__)

_KEEP_SECONDS = 30 * 86_400  # the journal of a run to standard output that nobody has resumed
_LINE_BYTES = 8 * RECORD_CHARACTERS


class StreamOutput:
    """A stream, which gets every line on every run."""

    def __init__(self, file: IO[bytes], journal: Journal) -> None:
        self.journal = journal
        self.rows = 0  # that it will hold in the end
        self._file = file

    def write(self, data: bytes) -> None:
        while data:  # under PYTHONUNBUFFERED, standard output may take only a part
            data = data[self._file.write(data) :]
        self._file.flush()


class FileOutput(StreamOutput):
    """Leaves in place what an earlier run wrote, up to the first difference."""

    _matching = True

    def write(self, data: bytes) -> None:
        at = self._file.tell()
        if self._matching and self._file.read(len(data)) == data:
            return
        self.journal.add_lines(data, at_start=at == 0)
        if self._matching:
            self._matching = False
            self._file.seek(at)
            self._file.truncate()
        super().write(data)


@contextmanager
def open_output(
    settings: OutputSettings, source: Input, whole: bool, runs_dir: Path
) -> Iterator[StreamOutput]:
    """Raises SetupError rather than touch a file that is not this input's own output.

    A `whole` file gets its name only once it is complete.
    """
    path = Path(name := settings.output or "-")
    with ExitStack() as cleanup:
        if str(path) in ("-", "/dev/stdout"):
            opened = _to_stream(sys.stdout.buffer, source, runs_dir)
        elif path.is_dir() or os.path.basename(name) in ("", "."):
            raise SetupError(f"{name} is a folder; give the name of a file for the output")
        elif path.exists() and not path.is_file():  # a pipe or a device
            opened = _to_stream(cleanup.enter_context(path.open("wb")), source, runs_dir)
        else:
            opened = _to_file(path, source, whole, settings.overwrite)
        yield cleanup.enter_context(opened)


def earlier_output(name: str | None) -> Path | None:
    """The file of this name, if a run has made it."""
    path = Path(name or "-").resolve()
    return path if name and path.name and _sidecar(path).exists() else None


def _sidecar(path: Path) -> Path:
    return path.with_name(f".{path.name}.blockq")


@contextmanager
def _to_file(name: Path, source: Input, whole: bool, overwrite: bool) -> Iterator[StreamOutput]:
    path = name.resolve()
    existed = path.exists()
    if existed and source.includes(path):
        raise SetupError(f"{name} is the input; give another name for the output")
    if not path.parent.is_dir():
        raise SetupError(f"cannot write {name}: there is no folder {name.parent}")
    occupied = existed and path.stat().st_size > 0
    if occupied and not _sidecar(path).exists() and not overwrite:
        raise _refusal(name, "exists, and is not the output of an earlier run")
    origin = source.seen_from(path.parent)
    with closing(Journal(_sidecar(path))) as journal, journal.explained():
        # A missing output has been deleted, unless it was not to appear before the end.
        same_input = journal.source == origin and (existed or (whole and not journal.was_complete))
        own = same_input and (not occupied or _wrote(journal, path))
        if occupied and not own and not overwrite:
            other = "is the output of another input"
            raise _refusal(name, "has lines that blockq did not write" if same_input else other)
        if not own or (overwrite and journal.was_complete):
            if occupied:
                os.truncate(path, 0)
            journal.restart(origin)
        journal.mark_begun()
        try:
            with (_whole if whole else _by_lines)(path, journal) as output:
                yield output
        except SetupError:
            begun = path.exists() and path.stat().st_size
            if not existed and not begun and journal.is_empty():
                path.unlink(missing_ok=True)
                journal.discard()
            raise
        journal.mark_complete(output.rows)


@contextmanager
def _by_lines(path: Path, journal: Journal) -> Iterator[StreamOutput]:
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        yield FileOutput(file, journal)
        file.truncate()
        os.fsync(file.fileno())


@contextmanager
def _whole(path: Path, journal: Journal) -> Iterator[StreamOutput]:
    draft = path.with_name(f".{path.name}.blockq-part")
    try:
        draft.unlink(missing_ok=True)
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield StreamOutput(file, journal)
            os.fsync(file.fileno())
        journal.add_lines(_as_one_line(draft), at_start=False)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _wrote(journal: Journal, path: Path) -> bool:
    if journal.wrote([_as_one_line(path)]):
        return True
    with path.open("rb") as file:
        return journal.wrote(iter(partial(file.readline, _LINE_BYTES), b""))


def _as_one_line(path: Path) -> bytes:
    """How the journal knows a whole file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode() + b"\n"


def _refusal(name: Path, cause: str) -> SetupError:
    return SetupError(f"{name} {cause}; give another name, or --overwrite")


@contextmanager
def _to_stream(file: IO[bytes], source: Input, runs_dir: Path) -> Iterator[StreamOutput]:
    """Its journal goes once the run is complete, so that the same command runs anew."""
    origin = source.identity()
    try:
        runs_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        for old in runs_dir.iterdir():
            with suppress(FileNotFoundError):
                if old.stat().st_mtime < time.time() - _KEEP_SECONDS:
                    old.unlink()
        journal = Journal(runs_dir / digest(origin))
    except (OSError, InUse) as error:
        log.warning("this run cannot be resumed: %s", error)
        journal = Journal(None)
    complete = False
    try:
        with journal.explained():
            yield StreamOutput(file, journal)
        complete = True
    except BrokenPipeError:  # the reader has all that it wants
        complete = True
        raise
    finally:
        (journal.discard if complete else journal.close)()
