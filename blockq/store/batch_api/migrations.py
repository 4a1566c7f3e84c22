"""Brings the record of a batch from an earlier format to the current one."""

from typing import Any

import msgspec

from blockq.store.batch_api import catalog
from blockq.store.link import Link

BATCH_FORMAT = 3


def migrated_batch(link: Link, key: str, record: bytes) -> bytes:
    """The record in the current format, which then replaces the stored one."""
    if catalog.format_of(record) >= BATCH_FORMAT:
        return record
    batch: dict[str, Any] = msgspec.json.decode(record)
    # Formats 1 and 2 had the rows from `head` to `tail` in the queue, and counted those of them
    # that had finished. The rows before `head` are those with a line, in a file or held back.
    (with_line, *_), (sent, *_) = batch.pop("head"), batch.pop("tail")
    failed = batch["error_output"]["rows"] + batch.pop("held_failures", 0)
    batch |= {"format": BATCH_FORMAT, "in_flight": sent - with_line}
    batch |= {"completed": with_line - failed, "failed": failed}
    record = msgspec.json.encode(batch)
    plan = link.keys[f"batch:order:{batch['id']}"]  # of format 2; a runner makes its own
    commands = [("UNLINK", plan), ("HSET", key, "record", record)]
    catalog.transact(link, ("HGET", key, "revision"), batch["revision"], commands, (), True)
    return record
