"""A temporary database, for what is too large to keep in memory."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from blockq.protocol.errors import SetupError

# A small cache, in KiB: a runner has a few of these open for each of its batches.
_SETTINGS = "PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -2048;"


class Scratch:
    """It stays in memory while it is small. Its file has no name, so even a kill leaves none."""

    def __init__(self, schema: str) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)  # asyncio's threads take turns
        self._db.executescript(_SETTINGS + schema)

    def run(self, statement: str, *values: Any) -> int:
        """Returns the number of rows that it changed."""
        with _explained():
            return self._db.execute(statement, values).rowcount

    def run_for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        with _explained():
            self._db.executemany(statement, rows)

    def select(self, query: str, *values: Any) -> Iterator[Any]:
        with _explained():
            cursor = self._db.execute(query, values)
            while rows := cursor.fetchmany(16):
                yield from rows

    def value(self, query: str, *values: Any) -> Any:
        """Of a query that finds one row with one column."""
        with _explained():
            return self._db.execute(query, values).fetchone()[0]

    def close(self) -> None:
        self._db.close()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"cannot keep the job's plan in a temporary file: {error}; "
            "set TMPDIR to a folder with room for three times the input"
        ) from None
