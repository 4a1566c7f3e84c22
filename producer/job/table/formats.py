"""The tables of a resume file, and the way from each earlier format to the current one."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from blockq.producer.job.table.content import RowContent
from blockq.producer.tables.unusable import is_cut_off
from blockq.protocol import codec
from blockq.protocol.errors import SetupError
from blockq.protocol.fields import PROMPT_MAX_TOKENS
from blockq.protocol.request import Request
from blockq.protocol.result import Result

FORMAT = 4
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
CREATE TABLE notes (name TEXT PRIMARY KEY, value);
INSERT INTO run VALUES (lower(hex(randomblob(12))), NULL, x'', 0, 0);
INSERT INTO in_flight VALUES ('{{}}');
COMMIT;
"""
_INDEXES = """
PRAGMA temp.journal_mode = OFF;
CREATE TEMP TABLE finished (key TEXT, place INTEGER, PRIMARY KEY (key, place)) WITHOUT ROWID;
CREATE TEMP TABLE seen (content TEXT PRIMARY KEY, times INTEGER) WITHOUT ROWID;
"""
# From each format to the next.
_STEPS = {
    1: "ALTER TABLE results ADD COLUMN max_tokens INTEGER;",
    2: """
    ALTER TABLE results ADD COLUMN identity TEXT;
    ALTER TABLE run ADD COLUMN rows INTEGER;
    UPDATE run SET rows = complete * (SELECT count(DISTINCT key) FROM results);
    CREATE TABLE in_flight (requests BLOB);
    INSERT INTO in_flight VALUES ('{}');
    """,
    3: """
    CREATE TABLE notes (name TEXT PRIMARY KEY, value);
    INSERT INTO notes SELECT 'settled', max(rowid) FROM results;
    """,
}
_OLD_RESULTS = """
CREATE TEMP TABLE old AS SELECT key, rowid AS place FROM results WHERE max_tokens IS NULL;
CREATE INDEX temp.old_keys ON old (key);
"""
_UNDER_KEY = """
SELECT place, result FROM old JOIN results ON results.rowid = place
WHERE old.key = ? AND max_tokens IS NULL
"""
_ADOPT = "UPDATE results SET key = ?, max_tokens = ? WHERE rowid = ?"


def prepare(db: sqlite3.Connection, path: Path | None) -> None:
    """Gives a new file, or one of an earlier format, the current tables."""
    db.execute("PRAGMA locking_mode = EXCLUSIVE")  # which also makes WAL work on NFS
    (application,) = db.execute("PRAGMA application_id").fetchone()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    fresh = not db.execute("SELECT 1 FROM sqlite_master").fetchone()
    if not fresh and application != _APPLICATION_ID:
        raise SetupError(f"{path} is in the way, and is not a resume file of blockq")
    if version > FORMAT:
        raise SetupError(f"{path} has format {version}, newer than {FORMAT}: upgrade blockq")
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
    steps = "".join(step for old, step in _STEPS.items() if old >= version)
    opening = f"BEGIN EXCLUSIVE; {steps} PRAGMA user_version = {FORMAT}; COMMIT;"
    db.executescript((_SCHEMA if fresh else opening) + _INDEXES)


def rekey_results(db: sqlite3.Connection, rows: Iterable[RowContent]) -> None:
    """Give the results of format 1 their current keys, and the `max_tokens` that they lack.

    A key is a digest, so this takes the rows that they answer. A result whose row is not among
    them stays as it is, for a later run.
    """
    if not db.execute("SELECT 1 FROM results WHERE max_tokens IS NULL").fetchone():
        return
    db.executescript(_OLD_RESULTS)
    seen, seen_old = Counter[str](), Counter[str]()
    for content in rows:
        request, key = content.request, _numbered(content.digest(), seen)
        # Old keys cover `max_tokens`, so only one with the default can equal a current key.
        for place, _ in db.execute(_UNDER_KEY, (key,)).fetchall():
            db.execute(_ADOPT, (key, PROMPT_MAX_TOKENS, place))
        # They cover neither the model nor the order of a schema's keys.
        unordered = codec.fingerprint(replace(request, model=None)).partition(".")[0]
        old_key = _numbered(content.digest(unordered), seen_old)
        for place, stored in db.execute(_UNDER_KEY, (old_key,)).fetchall():
            if _still_answers(Result(**msgspec.json.decode(stored)), request):
                db.execute(_ADOPT, (key, request.output_limit, place))
    db.executescript("DROP TABLE old;")


def _numbered(digest: str, seen: Counter[str]) -> str:
    seen[digest] += 1
    return digest if seen[digest] == 1 else f"{digest}.{seen[digest] - 1}"


def _still_answers(result: Result, request: Request) -> bool:
    # In format 1, a request without `max_tokens` was cut at 256.
    cut_too_early = request.open_ended and is_cut_off(result)
    return not cut_too_early and _keeps_order(result, request.json_schema)


def _keeps_order(result: Result, schema: dict[str, Any] | None) -> bool:
    """False if an object in the answer has its keys in another order than the schema's."""
    declared = (part.get("properties") for part in _objects(schema))
    orders = [list(names) for names in declared if isinstance(names, dict)]
    try:
        answer = msgspec.json.decode(result.text) if orders else None
    except (msgspec.DecodeError, RecursionError):
        return True
    for found in _objects(answer):
        fitting = [order for order in orders if found.keys() <= set(order)]
        if fitting and list(found) not in ([key for key in o if key in found] for o in fitting):
            return False
    return True


def _objects(value: object) -> Iterator[dict[str, Any]]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
