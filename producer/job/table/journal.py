"""What a run has finished, kept in SQLite so that the run can resume after a kill."""

import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from blockq.producer.job.table import formats
from blockq.producer.job.table.content import RowContent
from blockq.producer.tables.unusable import UNUSABLE
from blockq.protocol import vectors
from blockq.protocol.errors import SetupError
from blockq.protocol.result import Result, present_fields

_SPARE_BYTES = 16 << 20  # with less room than this, it is the journal's disk that is full
_SEEN_IN_MEMORY = 1 << 17  # contents, which take 14 MB. Further ones are counted on disk


class InUse(SetupError):
    """Another run has this journal open."""


class Stored(msgspec.Struct, frozen=True):
    result: Result
    max_tokens: int
    # Of the weights that made it. One from before format 3 has none, until it takes those of all
    # the models that it first resumes under, a line each: its key tells which of them it is for.
    identity: str | None
    final: bool = False  # if its step ends with this failure, it is not tried afresh


class Journal:
    """With no path, it lasts only as long as the process.

    It waits `patience` seconds for another process to let go of the file.
    """

    def __init__(self, path: Path | None, patience: float = 1.0) -> None:
        self.path = path
        self.has_one_model = False  # whether the same weights made all results
        self.has_new_results = False  # since it was opened
        self._resuming = False
        self._seen: dict[str, int] = {}
        if path and not path.exists():
            path.touch(0o600)  # it holds answers
        # asyncio's threads take turns with it.
        self.db = sqlite3.connect(path or "", timeout=patience, check_same_thread=False)
        try:
            with self.explained():
                formats.prepare(self.db, path)
                self._commit_run()
        except BaseException:
            self.db.close()
            raise

    def close(self) -> None:
        self.db.close()

    def discard(self) -> None:
        self.close()
        if self.path:
            self.path.unlink(missing_ok=True)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise _explanation(error, self.path) from None

    def restart(self) -> None:
        """Forget everything. With the new nonce, no request in a queue is this run's either."""
        self._empty(os.urandom(12).hex())
        self._commit_run()

    def take_over(self, other: "Journal", with_output: bool) -> None:
        """Start from the other's results, and `with_output`, from what it has written.

        What it has left in the queue is this one's from now on.
        """
        in_flight = self.in_flight() | other.in_flight()
        self._empty(other.nonce)
        for table in ("results", "notes", *["lines"] * with_output):
            rows = other.db.execute(f"SELECT * FROM {table} ORDER BY rowid")
            places = ", ".join("?" * len(rows.description))
            self.db.executemany(f"INSERT INTO {table} VALUES ({places})", rows)
        if with_output:
            run = other.db.execute("SELECT source, opening, complete, rows FROM run").fetchone()
            self.db.execute("UPDATE run SET source = ?, opening = ?, complete = ?, rows = ?", run)
        else:  # it is to show the same run, with the same failures
            self.db.execute("DELETE FROM notes WHERE name IN ('settled', 'size')")
        self._commit_run()
        self.set_in_flight(in_flight)
        other.db.execute("UPDATE run SET nonce = ?", (os.urandom(12).hex(),))
        other.set_in_flight({})

    def mark_begun(self, source: bytes) -> None:
        self.source = source
        self.db.execute("UPDATE run SET complete = 0, source = ?", (source,))
        self.db.commit()

    def mark_complete(self, rows: int) -> None:
        """The next run tries afresh what has failed so far."""
        self.db.execute("UPDATE run SET complete = 1, rows = ?", (rows,))
        self.note(settled=self.db.execute("SELECT max(rowid) FROM results").fetchone()[0])

    def note(self, **values: str | bytes | int | None) -> None:
        self.db.executemany("REPLACE INTO notes VALUES (?, ?)", values.items())
        self.db.commit()

    def noted(self, name: str) -> Any:
        found = self.db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return found[0] if found else None

    def began_with_scores(self) -> bool:
        """Whether its results are of a release whose rows had them unasked. Ask before a run."""
        if self.noted("scores") is None:
            self.note(scores=not self.is_empty())
        return bool(self.noted("scores"))

    def in_flight(self) -> dict[str, str | None]:
        """The ids of the rows that may be in the queue, each with its webhook."""
        (stored,) = self.db.execute("SELECT requests FROM in_flight").fetchone()
        return msgspec.json.decode(stored, type=dict[str, str | None])

    def set_in_flight(self, requests: Mapping[str, str | None]) -> None:
        self.db.execute("UPDATE in_flight SET requests = ?", (msgspec.json.encode(requests),))
        self.db.commit()

    def is_empty(self) -> bool:
        return not self.db.execute("SELECT 1 FROM results").fetchone()

    def resume(self, model: str, identities: Sequence[str], rows: Iterable[RowContent]) -> None:
        """Make the results ready for `earlier`, given what is known of the models that answer now.

        One that has no identity is known only by its model's name, and an empty name fits any.
        The rows are read only if the file needs them to be migrated.
        """
        formats.rekey_results(self.db, rows)
        same_name = "(:model IN ('', model) OR model = '')"
        if identities:
            self.db.execute(
                f"UPDATE results SET identity = :all WHERE identity IS NULL AND {same_name}",
                {"model": model, "all": "\n".join(identities)},
            )
        self._seen.clear()
        self.db.execute("DELETE FROM seen")
        self.db.execute("DELETE FROM finished")
        indexed = self.db.execute(
            "INSERT INTO finished SELECT key, rowid FROM results "
            f"WHERE identity IS NOT NULL OR {same_name} ORDER BY key, rowid",
            {"model": model},
        )
        self._resuming = indexed.rowcount > 0
        self.db.commit()
        if not identities:
            others = "SELECT DISTINCT identity FROM results WHERE identity IS NOT NULL LIMIT 2"
            self.has_one_model = len(self.db.execute(others).fetchall()) < 2

    def key(self, content: str) -> str:
        """Rows with the same content are told apart by their order, as each may sample anew."""
        if content in self._seen or len(self._seen) < _SEEN_IN_MEMORY:
            times = self._seen[content] = self._seen.get(content, -1) + 1
        elif self.db.execute("INSERT OR IGNORE INTO seen VALUES (?, 0)", (content,)).rowcount:
            times = 0
        else:
            self.db.execute("UPDATE seen SET times = times + 1 WHERE content = ?", (content,))
            query = "SELECT times FROM seen WHERE content = ?"
            (times,) = self.db.execute(query, (content,)).fetchone()
        return f"{content}.{times}" if times else content

    def earlier(self, key: str) -> list[Stored]:
        """The results under this key, oldest first."""
        if not self._resuming:
            return []
        query = (
            "SELECT result, max_tokens, identity, place FROM finished "
            "JOIN results ON results.rowid = place WHERE finished.key = ? ORDER BY place"
        )
        found = []
        for stored, max_tokens, identity, place in self.db.execute(query, (key,)):
            result = _decode_result(stored, identity)
            found.append(Stored(result, max_tokens, identity, self.is_final(result, place)))
        return found

    def is_final(self, failure: Result, place: int) -> bool:
        """Whether a step that ends with this stays failed. `place` counts the results from 1."""
        return failure.error_code in UNUSABLE and place > self._settled

    def add_results(self, results: Sequence[tuple[str, Stored]], model: str) -> None:
        """Each with its key."""
        self.add_encoded(encoded(results, model))

    def add_encoded(self, rows: Iterable[Sequence[Any]]) -> None:
        # sqlite3 is quicker with a bytearray.
        values = ((key, model, bytearray(result), *rest) for key, model, result, *rest in rows)
        self.db.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?)", values)
        self.db.commit()
        self.has_new_results = True

    def _empty(self, nonce: str) -> None:
        for table in ("results", "lines", "notes"):
            self.db.execute(f"DELETE FROM {table}")
        self.db.execute("UPDATE run SET nonce = ?, opening = x'', rows = 0", (nonce,))

    def _commit_run(self) -> None:
        self.db.commit()
        run = self.db.execute("SELECT nonce, source, complete, rows FROM run").fetchone()
        self.nonce, self.source, self.was_complete, self.finished_rows = run
        self._settled: int = self.noted("settled") or 0


def encoded(results: Sequence[tuple[str, Stored]], model: str) -> list[tuple[Any, ...]]:
    """As rows of the journal's table."""
    return [(key, model, _encode_result(s.result), s.max_tokens, s.identity) for key, s in results]


def _encode_result(result: Result) -> bytes:
    """One line of JSON, and after it the bytes of any embedding."""
    fields = present_fields(result)
    fields["identity"], vector = result.identity, fields.pop("embedding", None)
    return msgspec.json.encode(fields) + (b"\n" + vectors.to_bytes(vector) if vector else b"")


def _decode_result(stored: bytes, identity: str | None) -> Result:
    line, _, vector = stored.partition(b"\n")
    fields = msgspec.json.decode(line)
    fields.setdefault("identity", identity)
    return Result(**fields, embedding=vectors.from_bytes(vector) if vector else None)


def _explanation(error: sqlite3.DatabaseError, path: Path | None) -> SetupError:
    if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
        return InUse("another `blockq run` is writing this output")
    what = f"the resume file {path}" if path else "a temporary file"
    # A quota, or a limit on a file's size, shows only as a write that has failed.
    if error.sqlite_errorcode not in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE):
        return SetupError(f"cannot use {what}: {error}")
    disk = "its disk" if path else "the disk of TMPDIR"
    if path and shutil.disk_usage(path.parent).free > _SPARE_BYTES:
        disk = "your quota on its disk, or the disk of TMPDIR,"
    way_out = "make room" + ", and the same command goes on" * bool(path)
    return SetupError(f"cannot write {what}: {disk} is full ({error}); {way_out}")
