"""What blockq has written into an output, so that it can tell its own work from a user's."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial

from blockq.producer.job.output.place import Place
from blockq.producer.job.table.journal import Journal
from blockq.producer.tables.read.records import RECORD_CHARACTERS

_OPENING_BYTES = 4096
_LINE_BYTES = 8 * RECORD_CHARACTERS


class Written:
    """The journal has a digest of each line. A whole file counts as one line: its SHA-256."""

    def __init__(self, journal: Journal) -> None:
        self._db = journal.db

    def add_lines(self, data: bytes, at_start: bool) -> None:
        """Call before `data` goes into the output."""
        if at_start:
            self._db.execute("UPDATE run SET opening = ?", (data[:_OPENING_BYTES],))
        self._db.executemany("INSERT INTO lines VALUES (?)", map(_digest, data.split(b"\n")[:-1]))
        self._db.commit()

    def add_file(self, sha256: str) -> None:
        self.add_lines(f"{sha256}\n".encode(), at_start=False)

    def covers(self, place: Place, names: Iterable[str]) -> bool:
        """Whether all that these files hold came from here."""
        if self._has(f"{place.digest(name)}\n".encode() for name in names):
            return True
        if not (place.path and place.file):  # only such a file grows line by line
            return False
        with place.folder.open(place.file) as file:
            return self._has(iter(partial(file.readline, _LINE_BYTES), b""))

    def _has(self, lines: Iterable[bytes]) -> bool:
        """A kill may have cut the last one short."""
        cut = b""
        opening: bytes = self._db.execute("SELECT opening FROM run").fetchone()[0]
        self._db.executescript(
            "CREATE TEMP TABLE IF NOT EXISTS found (digest INTEGER); DELETE FROM found;"
        )

        def whole() -> Iterator[tuple[int]]:
            nonlocal cut
            for line in lines:
                if line.endswith(b"\n"):
                    yield _digest(line[:-1])
                else:
                    cut = line

        count = self._db.executemany("INSERT INTO found VALUES (?)", whole()).rowcount
        self._db.commit()
        if not count:
            return opening.startswith(cut[:_OPENING_BYTES])
        if cut and opening.startswith(b"{") and not cut.startswith(b"{"):
            return False
        foreign = "SELECT digest FROM found EXCEPT SELECT digest FROM lines LIMIT 1"
        return self._db.execute(foreign).fetchone() is None


def _digest(line: bytes) -> tuple[int]:
    return (int.from_bytes(hashlib.blake2b(line, digest_size=8).digest(), signed=True),)
