"""How much text a sheet of xlsx holds, where many of its cells stand for one long shared text.

It searches the XML as bytes, in a twentieth of the time that parsing takes. What it misses in a
file that is written in an unusual way is counted later, as the rows are read.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator

from blockq.producer.tables.read.workbook.archive import Archive

PART = "xl/sharedStrings.xml"

_LONG_BYTES, _PIECE_BYTES, _MOST_BYTES = 1000, 1 << 20, 16 << 20
_TEXT_END = re.compile(rb"</si>|<si */>")
_TAG = re.compile(r"<[^<>]*>")
_USE = re.compile(rb't="s"[^<>]{0,100}><v>(\d{1,10})</v>')


def long_texts(archive: Archive) -> dict[bytes, int]:
    """The length of each, by its number as a cell gives it."""
    lengths, number = {}, 0
    for piece in _pieces(archive, PART, b"</si>") if PART in archive else ():
        for text in _TEXT_END.split(piece)[:-1]:
            if len(text) > _LONG_BYTES:
                plain = html.unescape(_TAG.sub("", text.decode(errors="replace")))
                lengths[b"%d" % number] = len(plain)
            number += 1
    return lengths


def repeats_past(archive: Archive, part: str, lengths: dict[bytes, int], most: int) -> bool:
    """Whether the cells of this sheet hold more than `most` characters of those texts."""
    for piece in _pieces(archive, part, b"</c>") if lengths else ():
        uses = Counter(_USE.findall(piece))
        if (most := most - sum(lengths.get(each, 0) * n for each, n in uses.items())) < 0:
            return True
    return False


def _pieces(archive: Archive, part: str, ending: bytes) -> Iterator[bytes]:
    """Each has this ending. They stop where there is none for too long."""
    rest = b""
    with archive.open(part) as file:
        while len(rest) < _MOST_BYTES and (more := file.read(_PIECE_BYTES)):
            whole, found, rest = (rest + more).rpartition(ending)
            yield whole + found
