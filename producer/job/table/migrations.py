"""Brings a resume file of an earlier format to the current one."""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from blockq.producer.job.table.content import RowContent
from blockq.producer.tables.unusable import is_cut_off
from blockq.protocol import codec
from blockq.protocol.fields import PROMPT_MAX_TOKENS
from blockq.protocol.request import Request
from blockq.protocol.result import Result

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


def table_changes(version: int) -> str:
    """The statements that give a file of this format the current tables."""
    return "".join(step for old, step in _STEPS.items() if old >= version)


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
