"""What tells equal requests of a later step apart in the journal, as each may sample anew.

First steps are numbered in the input's order. Later ones are made as results come, in no certain
order, so each row gets its places when it is read.
"""

from collections import Counter
from collections.abc import Iterable

from blockq.producer.job.table.journal import Journal
from blockq.producer.tables.prompts.rows import Answer, Row
from blockq.protocol import codec

_TABLES = """
CREATE TEMP TABLE IF NOT EXISTS places (place TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP TABLE IF NOT EXISTS orphans (key TEXT PRIMARY KEY) WITHOUT ROWID;
DELETE FROM places;
DELETE FROM orphans;
"""
# Such a key is the request's digest, the place, and any exploded items, with slashes between.
_FIND_ORPHANS = """
INSERT OR IGNORE INTO orphans
SELECT key FROM (SELECT key, substr(key, instr(key, '/') + 1) || '/' AS rest FROM finished)
WHERE instr(key, '/') AND substr(rest, 1, instr(rest, '/') - 1) NOT IN places
"""
_FIRST_ORPHAN = "SELECT min(key) FROM orphans WHERE key > :digest || '/' AND key < :digest || '0'"


class Places:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._db = journal, journal.db
        self._resuming, self._orphans = not journal.is_empty(), 0
        self._db.executescript(_TABLES)

    def of(self, row: Row, column: str | None, made_of: Iterable[str]) -> str:
        """It goes by the cells that the prompt is `made_of`, so no other cell or row changes it."""
        assert row.record
        cells = map(row.record.values.get, made_of)
        texts = [each for each in cells if isinstance(each, str | int | float | list | dict)]
        told = ascii([column, row.id if row.named else texts])
        place = self._journal.key(codec.digest(told.encode()))
        if self._resuming:
            self._db.execute("INSERT INTO places VALUES (?)", (place,))
        return place

    def end_input(self) -> None:
        if self._resuming:
            self._resuming, self._orphans = False, self._db.execute(_FIND_ORPHANS).rowcount

    def take_orphan(self, digest: str) -> str | None:
        """The key of the same request in a place that no row has any more.

        An edit to a row or to an earlier step may change the place, and leave the prompt as it was.
        """
        if not self._orphans:
            return None
        key: str | None = self._db.execute(_FIRST_ORPHAN, {"digest": digest}).fetchone()[0]
        self._orphans -= self._db.execute("DELETE FROM orphans WHERE key = ?", (key,)).rowcount
        return key


def item_places(answers: Iterable[Answer | None]) -> list[str]:
    """By their texts, so that an item keeps its later answers when others come or go."""
    seen, names = Counter[str](), []
    for answer in answers:
        seen[text := answer.result.text if answer else ""] += 1
        names.append(f"{codec.digest(text.encode())[:12]}.{seen[text]}")
    return names
