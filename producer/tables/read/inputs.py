"""What a run reads as one table: a file, a pipe, a folder, a glob, a URL, or several of them."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Self

from blockq.producer.tables.read import shards
from blockq.producer.tables.read.records import Needed, Reader, Record, blanks_failed
from blockq.producer.tables.read.source import Source
from blockq.producer.tables.urls import is_url, shown_url
from blockq.protocol.codec import digest
from blockq.protocol.errors import SetupError
from blockq.settings.commands import InputSettings
from blockq.settings.extras import require_extra
from blockq.settings.formats import INPUT_FORMATS
from blockq.settings.temporary import TemporaryFolder, clear_abandoned_folders

log = logging.getLogger(__name__)

Origin = str | bytes | Sequence[str]


class Input:
    """`origin` may be `-` for standard input, or as bytes, the content itself.

    `output` is the output of an earlier run of the same command, which is not to be read.
    """

    def __init__(self, origin: Origin, settings: InputSettings, output: Path | None = None) -> None:
        clear_abandoned_folders()
        self.files: list[Source] = []
        self._settings, self._output = settings, output
        origins: list[str | bytes] = [origin] if isinstance(origin, str | bytes) else list(origin)
        if len(origins) > 1:  # the shell has expanded a glob
            origins = [o for o in origins if not shards.lies_in(os.fsdecode(o), output)] or origins
        with ExitStack() as cleanup:
            for each in origins:
                self._add(each, cleanup)
            self._cleanup = cleanup.pop_all()
        names = [each for each in origins if isinstance(each, str)]
        self.urls = [name for name in names if is_url(name)]
        self.name, self.path = self.files[0].name, self.files[0].path
        if self.urls:
            self.name, self.path = shown_url(self.urls[0]), None
        elif self.path:
            # The first name alone, so that a run resumes after a shard has been added.
            self.path = Path(names[0]).resolve()
            self.name = names[0] if len(names) == 1 else "the input"
        if len(self.files) > 1:
            first, last = self.files[0].name, self.files[-1].name
            log.info("reading %d files, from %s to %s", len(self.files), first, last)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def includes(self, path: Path) -> bool:
        return any(file.path and path.samefile(file.path) for file in self.files)

    def seen_from(self, folder: Path) -> bytes:
        """Tells it from other inputs. A path is relative, so that it can move with the output."""
        if self.urls:
            return self.identity()
        return os.fsencode(os.path.relpath(self.path, folder) if self.path else "-")

    def identity(self) -> bytes:
        if self.urls:
            return digest(os.fsencode(" ".join(map(shown_url, self.urls)))).encode()
        return os.fsencode(self.path) if self.path else self.files[0].content_digest()

    def reader(self, needed: Needed, keep_blank: bool = False) -> Callable[[], Iterator[Record]]:
        """Each call of what it returns gives the records from the start.

        `keep_blank` is for an output in which only its place tells which row an answer is for.
        """
        readers: list[Reader] = []
        for source in self.files:
            own = [choices for choices in needed if source.partition.keys().isdisjoint(choices)]
            empty = len(self.files) > 1 and source.is_empty
            readers.append(tuple if empty else _open_reader(source, self._settings, own or needed))

        def rows(read: Reader) -> Iterator[Record]:
            return blanks_failed(read()) if keep_blank else (r for r in read() if not r.blank)

        if len(self.files) == 1 and not self.files[0].partition:
            return lambda: rows(readers[0])

        def records() -> Iterator[Record]:
            for source, read in zip(self.files, readers, strict=True):
                for record in rows(read):
                    more = {k: v for k, v in source.partition.items() if k not in record.values}
                    unit = f"{source.name}, {record.unit}"
                    yield record._replace(values=record.values | more, unit=unit)

        return records

    def _add(self, origin: str | bytes, cleanup: ExitStack) -> None:
        encoding = self._settings.encoding
        if isinstance(origin, bytes) or origin == "-":
            self.files.append(cleanup.enter_context(Source(origin, encoding)))
            return
        folder = None
        if is_url(origin):
            folder = str(cleanup.enter_context(TemporaryFolder()))
            origin = shards.fetch(origin, folder)
        for file in shards.find_files(origin, self._output):
            name = os.path.relpath(file, folder) if folder else file
            source = cleanup.enter_context(Source(file, encoding, name))
            source.partition = {} if file == origin else shards.partition_of(file, _root(origin))
            self.files.append(source)


def _open_reader(source: Source, settings: InputSettings, needed: Needed) -> Reader:
    """A binary format is known by a file's first bytes, whatever the file is called."""
    named = source.named_format(settings.input_format)
    if named and INPUT_FORMATS[named].signatures and not source.binary_format:
        if source.is_empty:
            raise SetupError(f"{source.name} holds no rows")
        raise SetupError(
            f"{source.name} is not in the format {named}; if it is text, give --input-format"
        )
    name = source.binary_format or named or "text"
    if settings.sheet is not None and name != "xlsx":
        raise SetupError(f"--sheet is for a workbook, which {source.name} is not")
    if library := INPUT_FORMATS[name].library:
        require_extra("tables", f"reading the format {name}", library)
    module = import_module(f"{__package__}.{INPUT_FORMATS[name].reader}")
    reader: Reader = module.open_reader(source, settings, needed)
    return reader


def _root(origin: str) -> str:
    """The folder itself, or that in which a glob starts."""
    return origin if os.path.isdir(origin) else os.path.dirname(origin.partition("*")[0]) or "."
