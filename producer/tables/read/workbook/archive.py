"""The ZIP archive of a workbook, and its XML, read a piece at a time."""

import shutil
import zipfile
from collections.abc import Callable, Iterable
from typing import IO
from xml.parsers import expat

from blockq.producer.tables.read.bounds import mebibytes
from blockq.producer.tables.read.records import RECORD_CHARACTERS

Attributes = dict[str, str]

_PIECE = 1 << 16
_FREE_BYTES, _RATIO = 256 << 20, 200  # a real sheet packs up to 50 times
_DEPTH = 100_000


class TooLarge(Exception):
    """Its message goes on from the name of a sheet or of a workbook."""


class Archive:
    """Programs differ in the case and the slashes of the parts' names."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        self._parts = {_plain(part.filename): part for part in self._zip.infolist()}
        self._parser: expat.XMLParserType

    def __contains__(self, name: str) -> bool:
        return _plain(name) in self._parts

    @property
    def offset(self) -> int:
        """For a handler of `parse`: where its tag starts in the part."""
        return self._parser.CurrentByteIndex

    def open(self, name: str) -> IO[bytes]:
        part = self._parts[_plain(name)]
        if part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed in a way that spreadsheet programs do not use")
        if part.file_size > (most := max(_FREE_BYTES, _RATIO * part.compress_size)):
            raise TooLarge(
                f"unpacks to {mebibytes(part.file_size)}, over the limit of {mebibytes(most)} "
                "for a file of its size"
            )
        return self._zip.open(part)

    def parse(
        self,
        name: str,
        start: Callable[[str, Attributes], None],
        end: Callable[[str], None] | None = None,
        text: Callable[[str], None] | None = None,
    ) -> None:
        parser = self._parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler, parser.buffer_text = text, True
        parser.EntityDeclHandler = _refuse_entity
        fed = depth = 0
        with self.open(name) as file:
            # The parser starts again on a tag that was cut, so a long one needs long pieces.
            while piece := file.read(max(_PIECE, fed - self.offset)):
                parser.Parse(piece)
                fed += len(piece)
                depth += piece.count(b"<") - 2 * piece.count(b"</") - piece.count(b"/>")
                if depth > _DEPTH or fed - self.offset > RECORD_CHARACTERS:
                    raise TooLarge("holds XML that is nested too deeply, or has too long a tag")
        parser.Parse(b"", True)

    def copy_ods(self, target: IO[bytes], cuts: Iterable[range]) -> None:
        """What calamine reads of an ods file, without these bytes of its content."""
        with zipfile.ZipFile(target, "w") as copy:
            for name in ("mimetype", "META-INF/manifest.xml", "content.xml"):
                with self.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                    for cut in cuts if name == "content.xml" else ():
                        while piece := old.read(min(_PIECE, cut.start - old.tell())):
                            new.write(piece)
                        old.seek(cut.stop)
                    shutil.copyfileobj(old, new)


def _plain(name: str) -> str:
    return name.replace("\\", "/").lower()


def _refuse_entity(*_: object) -> None:
    raise ValueError("its XML declares entities, which no spreadsheet program does")
