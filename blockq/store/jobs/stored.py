"""The parts of a job's record as Redis holds them, and for how long it does."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import msgspec

from blockq.protocol.fields import Priority
from blockq.store.batch_api import catalog
from blockq.store.jobs.record import FORMAT, Controls, Heading, JobRecord, Kind, Progress


class Retention(NamedTuple):
    """How long a job that has ended is listed, and how many of a tenant's are. 0 is no limit."""

    seconds: int
    most: int


RETENTION: dict[Kind, Retention] = {
    "kept": Retention(0, 0),
    "batch": Retention(catalog.KEEP_SECONDS, 1000),
    "run": Retention(7 * catalog.DAY, 50),
    "table": Retention(catalog.DAY, 20),
    "map": Retention(catalog.DAY, 20),
}
_CONTROLS = ("paused", "cancelled", "priority", "deadline")
READ = ("heading", "progress", "outcome", "created", "seen", *_CONTROLS)
ALL = (*READ, "provenance", "requests", "place", "rank")


def encoded(value: object) -> bytes:
    """Users' text may hold half of a surrogate pair, which msgspec would refuse."""
    plain = msgspec.to_builtins(value, enc_hook=str)
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def controls_of(values: Sequence[bytes | None]) -> Controls:
    paused, cancelled, priority, deadline = ((value or b"").decode() for value in values)
    return Controls(
        paused=bool(paused),
        why_paused=paused[1:],
        cancelled=bool(cancelled),
        priority=cast(Priority, priority) or None,
        deadline=float(deadline) if deadline else None,
    )


def record_of(parts: Sequence[Any], now: float) -> JobRecord:
    heading, progress, outcome, created_ms, seen_ms, *controls = parts
    return JobRecord(
        heading=catalog.decode(heading, Heading, FORMAT),
        controls=controls_of(controls),
        progress=msgspec.json.decode(progress or b"{}", type=Progress),
        outcome=outcome and outcome.decode(),
        created_at=int(created_ms) / 1000,
        seen_at=int(seen_ms) / 1000,
        read_at=now,
    )


def has_expired(record: JobRecord) -> bool:
    """Then the next new job removes it."""
    seconds = RETENTION[record.heading.kind].seconds
    return record.ended and 0 < seconds < record.read_at - record.seen_at
