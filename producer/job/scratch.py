"""A temporary database, for what is too large to keep in memory."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from blockq.protocol.errors import SetupError
from blockq.settings.temporary import full_disk

# A small cache, in KiB: a runner has a few of these open for each of its batches.
_SETTINGS = "PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -2048;"


class Scratch:
    """It stays in memory while it is small. Its file has no name, so even a kill leaves none."""

    def __init__(self, schema: str) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)  # asyncio's threads take turns
        self._db.executescript(_SETTINGS + schema)

    def run(self, statement: str, *values: Any) -> int:
        """Returns the number of rows that it changed."""
        with _explained:
            return self._db.execute(statement, values).rowcount

    def run_for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        with _explained:
            self._db.executemany(statement, rows)

    def select(self, query: str, *values: Any) -> Iterator[Any]:
        with _explained:
            cursor = self._db.execute(query, values)
            while rows := cursor.fetchmany(16):
                yield from rows

    def value(self, query: str, *values: Any) -> Any:
        """Of a query that finds one row with one column."""
        with _explained:
            return self._db.execute(query, values).fetchone()[0]

    def close(self) -> None:
        self._db.close()


class _Explained:
    """Not a `contextmanager`, which would take as long as a row's query."""

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, sqlite3.OperationalError):
            return
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            what = "the job's plan, which takes up to three times the input"
            raise full_disk(what, _folder()) from None
        raise SetupError(
            f"cannot keep the job's plan in a temporary file in {_folder()}: {error}; "
            "set TMPDIR to a folder with room for three times the input"
        ) from None


_explained = _Explained()


def _folder() -> str:
    """The one that SQLite chooses, which is not Python's."""
    named = (os.environ.get(name, "") for name in ("SQLITE_TMPDIR", "TMPDIR"))
    return next((each for each in (*named, "/var/tmp", "/tmp") if os.access(each, os.W_OK)), ".")
