"""What a run has finished, kept in SQLite so that the run can resume after a kill."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from blockq.producer.job.table import migrations
from blockq.producer.job.table.content import RowContent
from blockq.producer.tables.unusable import UNUSABLE
from blockq.protocol import vectors
from blockq.protocol.errors import SetupError
from blockq.protocol.result import Result, present_fields

FORMAT = 3
_APPLICATION_ID = 0x626C6B71  # "blkq"

# These tables only grow at their end, which keeps a commit small. Their indexes are temporary.
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE run (nonce TEXT, source BLOB, opening BLOB, complete INTEGER, rows INTEGER);
CREATE TABLE results (key TEXT, model TEXT, result BLOB, max_tokens INTEGER, identity TEXT);
CREATE TABLE lines (digest INTEGER);
CREATE TABLE in_flight (requests BLOB);
INSERT INTO run VALUES (lower(hex(randomblob(12))), NULL, x'', 0, 0);
INSERT INTO in_flight VALUES ('{{}}');
COMMIT;
"""
_INDEXES = """
PRAGMA temp.journal_mode = OFF;
CREATE TEMP TABLE finished (key TEXT, place INTEGER, PRIMARY KEY (key, place)) WITHOUT ROWID;
CREATE TEMP TABLE seen (content TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID;
CREATE TEMP TABLE found (digest INTEGER);
"""
_OPENING_BYTES = 4096


class InUse(SetupError):
    """Another run has this journal open."""


class Stored(NamedTuple):
    result: Result
    max_tokens: int
    # Of the weights that made it. One from before format 3 has none, until it takes those of all
    # the models that it first resumes under, a line each: its key tells which of them it is for.
    identity: str | None
    final: bool = False  # if its step ends with this failure, it is not tried afresh


class Journal:
    """With no path, it lasts only as long as the process."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.has_one_model = False  # whether the same weights made all results
        self._resuming = False
        if path:
            path.touch(0o600)  # it holds answers
        self._db = sqlite3.connect(path or "", timeout=1.0)
        try:
            with self.explained():
                self._prepare()
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def discard(self) -> None:
        self.close()
        if self.path:
            self.path.unlink(missing_ok=True)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InUse("another `blockq run` is writing this output") from None
            raise SetupError(f"cannot use the resume file {self.path}: {error}") from None

    def restart(self, source: bytes) -> None:
        """Forget everything. With the new nonce, no request in a queue is this run's either."""
        self.nonce, self.source, self._opening = os.urandom(12).hex(), source, b""
        self.finished_rows = 0
        self._db.execute("DELETE FROM results")
        self._db.execute("DELETE FROM lines")
        self._db.execute(
            "UPDATE run SET nonce = ?, source = ?, opening = x'', rows = 0", (self.nonce, source)
        )
        self._db.commit()

    def mark_begun(self) -> None:
        self._db.execute("UPDATE run SET complete = 0")
        self._db.commit()

    def mark_complete(self, rows: int) -> None:
        self._db.execute("UPDATE run SET complete = 1, rows = ?", (rows,))
        self._db.commit()

    def in_flight(self) -> dict[str, str | None]:
        """The ids of the rows that may be in the queue, each with its webhook."""
        (stored,) = self._db.execute("SELECT requests FROM in_flight").fetchone()
        return msgspec.json.decode(stored, type=dict[str, str | None])

    def set_in_flight(self, requests: Mapping[str, str | None]) -> None:
        self._db.execute("UPDATE in_flight SET requests = ?", (msgspec.json.encode(requests),))
        self._db.commit()

    def is_empty(self) -> bool:
        return not self._db.execute("SELECT 1 FROM results").fetchone()

    def resume(self, model: str, identities: Sequence[str], rows: Iterable[RowContent]) -> None:
        """Make the results ready for `earlier`, given what is known of the models that answer now.

        One that has no identity is known only by its model's name, and an empty name fits any.
        The rows are read only if the file needs them to be migrated.
        """
        migrations.rekey_results(self._db, rows)
        same_name = "(:model IN ('', model) OR model = '')"
        if identities:
            self._db.execute(
                f"UPDATE results SET identity = :all WHERE identity IS NULL AND {same_name}",
                {"model": model, "all": "\n".join(identities)},
            )
        self._db.execute("DELETE FROM seen")
        self._db.execute("DELETE FROM finished")
        indexed = self._db.execute(
            "INSERT INTO finished SELECT key, rowid FROM results "
            f"WHERE identity IS NOT NULL OR {same_name} ORDER BY key, rowid",
            {"model": model},
        )
        self._resuming = indexed.rowcount > 0
        self._db.commit()
        if not identities:
            others = "SELECT DISTINCT identity FROM results WHERE identity IS NOT NULL LIMIT 2"
            self.has_one_model = len(self._db.execute(others).fetchall()) < 2

    def key(self, content: str) -> str:
        """Rows with the same content are told apart by their order, as each may sample anew."""
        name = (content,)
        if self._db.execute("INSERT OR IGNORE INTO seen VALUES (?, 0)", name).rowcount:
            return content
        self._db.execute("UPDATE seen SET times = times + 1 WHERE content = ?", name)
        (times,) = self._db.execute("SELECT times FROM seen WHERE content = ?", name).fetchone()
        return f"{content}.{times}"

    def earlier(self, key: str) -> list[Stored]:
        """The results under this key, oldest first."""
        if not self._resuming:
            return []
        query = (
            "SELECT result, max_tokens, identity FROM finished "
            "JOIN results ON results.rowid = place WHERE finished.key = ? ORDER BY place"
        )
        found = self._db.execute(query, (key,))
        return [self._stored(_decode_result(result), *rest) for result, *rest in found]

    def _stored(self, result: Result, max_tokens: int, identity: str | None) -> Stored:
        final = not self.was_complete and result.error_code in UNUSABLE
        return Stored(result, max_tokens, identity, final)

    def add_results(self, results: Sequence[tuple[str, Stored]], model: str) -> None:
        """Each with its key."""
        values = (
            (k, model, _encode_result(s.result), s.max_tokens, s.identity) for k, s in results
        )
        self._db.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?)", values)
        self._db.commit()

    def add_lines(self, data: bytes, at_start: bool) -> None:
        """Call before `data` goes into the output."""
        if at_start:
            self._opening = data[:_OPENING_BYTES]
            self._db.execute("UPDATE run SET opening = ?", (self._opening,))
        self._db.executemany("INSERT INTO lines VALUES (?)", map(_digest, data.split(b"\n")[:-1]))
        self._db.commit()

    def wrote(self, lines: Iterable[bytes]) -> bool:
        """Whether each line came from here. A kill may have cut the last one short."""
        cut = b""
        self._db.execute("DELETE FROM found")

        def whole() -> Iterator[tuple[int]]:
            nonlocal cut
            for line in lines:
                if line.endswith(b"\n"):
                    yield _digest(line[:-1])
                else:
                    cut = line

        if not self._db.executemany("INSERT INTO found VALUES (?)", whole()).rowcount:
            return self._opening.startswith(cut[:_OPENING_BYTES])
        if cut and self._opening.startswith(b"{") and not cut.startswith(b"{"):
            return False
        foreign = "SELECT digest FROM found EXCEPT SELECT digest FROM lines LIMIT 1"
        return self._db.execute(foreign).fetchone() is None

    def _prepare(self) -> None:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")  # which also makes WAL work on NFS
        (application,) = self._db.execute("PRAGMA application_id").fetchone()
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        fresh = not self._db.execute("SELECT 1 FROM sqlite_master").fetchone()
        if not fresh and application != _APPLICATION_ID:
            raise SetupError(f"{self.path} is in the way, and is not a resume file of blockq")
        if version > FORMAT:
            raise SetupError(
                f"{self.path} has format {version}, newer than {FORMAT}: upgrade blockq"
            )
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        steps = migrations.table_changes(version)
        opening = f"BEGIN EXCLUSIVE; {steps} PRAGMA user_version = {FORMAT}; COMMIT;"
        self._db.executescript((_SCHEMA if fresh else opening) + _INDEXES)
        run = self._db.execute("SELECT nonce, source, opening, complete, rows FROM run").fetchone()
        self.nonce, self.source, self._opening, self.was_complete, self.finished_rows = run


def _encode_result(result: Result) -> bytes:
    """One line of JSON, and after it the bytes of any embedding."""
    fields = present_fields(result)
    vector = fields.pop("embedding", None)
    return msgspec.json.encode(fields) + (b"\n" + vectors.to_bytes(vector) if vector else b"")


def _decode_result(stored: bytes) -> Result:
    line, _, vector = stored.partition(b"\n")
    embedding = vectors.from_bytes(vector) if vector else None
    return Result(**msgspec.json.decode(line), embedding=embedding)


def _digest(line: bytes) -> tuple[int]:
    return (int.from_bytes(hashlib.blake2b(line, digest_size=8).digest(), signed=True),)
