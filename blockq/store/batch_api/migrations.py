"""Brings the record of a batch from an earlier format to the current one."""

from typing import Any

import msgspec

from blockq.store.batch_api import catalog
from blockq.store.batch_api.transaction import transact
from blockq.store.link import Link

BATCH_FORMAT = 4


def migrated_batch(link: Link, key: str, record: bytes) -> bytes:
    """The record in the current format, which then replaces the stored one."""
    if catalog.format_of(record) >= BATCH_FORMAT:
        return record
    batch: dict[str, Any] = msgspec.json.decode(record)
    if batch["format"] < 3:
        _count_lines(batch)
    _tell_failures_apart(batch)
    record = msgspec.json.encode(batch | {"format": BATCH_FORMAT})
    plan = link.keys[f"batch:order:{batch['id']}"]  # of format 2; a runner makes its own
    commands = [("UNLINK", plan), ("HSET", key, "record", record)]
    transact(link, batch["tenant"], ("HGET", key, "revision"), batch["revision"], commands)
    return record


def _count_lines(batch: dict[str, Any]) -> None:
    """Formats 1 and 2 had the rows from `head` to `tail` in the queue.

    They counted those of them that had finished. The rows before `head` are those with a line.
    """
    (with_line, *_), (sent, *_) = batch.pop("head"), batch.pop("tail")
    failed = batch["error_output"]["rows"] + batch.pop("held_failures", 0)
    batch |= {"in_flight": sent - with_line, "completed": with_line - failed, "failed": failed}


def _tell_failures_apart(batch: dict[str, Any]) -> None:
    """Up to format 3 there was one failure's text, and no count of the rows that a cancel cost.

    Such a batch has no quota either, since it was accepted without one.
    """
    row, _, error = (batch.pop("first_failure", None) or "").partition(": ")
    was_cancelled = batch.get("cut_short") and "cancelling" in batch["times"]
    batch["cancelled"] = batch["failed"] if was_cancelled else 0
    batch["failures"] = [{"row": row, "error_code": "", "error": error}] if row else []
    batch["line_bytes"] = batch["output"]["size"] + batch["error_output"]["size"]
