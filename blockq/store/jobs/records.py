"""Stores the records of jobs, finds them, and keeps those that have ended from piling up.

One hash holds every part of every record, as the field `ID:PART`. A sorted set lists each job
under its tenant and kind, and once more under its kind alone. Another finds it by its name.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import msgspec

from blockq.protocol.fields import Priority
from blockq.store.batch_api import catalog
from blockq.store.jobs import stored
from blockq.store.jobs.record import (
    ATTACHED,
    SILENT_SECONDS,
    Controls,
    Heading,
    JobRecord,
    Kind,
    Outcome,
    Progress,
    clipped,
)
from blockq.store.link import Link
from blockq.store.queue.script import Key, script

KINDS: tuple[Kind, ...] = get_args(Kind)


_PAGE = 256


class _JobKeys(NamedTuple):
    records: Key
    groups: Key
    names: Key
    open: Key  # unfinished jobs, by the time until which they count as such
    expiries: Key


class _Entry(NamedTuple):
    id: str
    kind: str
    tenant: str
    name: str
    heading: bytes
    attached: bool
    silent_ms: int
    retention: stored.Retention


class Fence(NamedTuple):
    """A write counts only while this key has this value: a runner's lease."""

    key: Key
    holder: str


class _Written(NamedTuple):
    verdict: Literal["made", "updated", "taken", "refused"]
    controls: list[bytes]
    rival: str  # the job that has the name
    stale: list[str]  # jobs to remove


@script
def _write_job(
    link: Link,
    keys: _JobKeys,
    job: _Entry,
    is_new: bool,
    progress: bytes,
    provenance: bytes,
    outcome: str,
    fences: list[Fence],
) -> _Written:
    """An empty part stays as it is. It works on a full server."""


@script
def _control_job(link: Link, keys: _JobKeys, id: str, part: str, value: str) -> bool:
    """An empty value deletes the control. It works on a full server."""


@script
def _reopen_job(link: Link, keys: _JobKeys, id: str, progress: bytes) -> bool:
    """It works on a full server."""


@script
def _remove_jobs(link: Link, keys: _JobKeys, ids: list[str], parts: Sequence[str]) -> None:
    """With their names."""


def new_id() -> str:
    return catalog.new_id("job_")


class Jobs:
    """Every call makes one try, and is safe to repeat. A control is False if the job has ended."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._keys = _JobKeys._make(link.keys[f"jobs:{name}"] for name in _JobKeys._fields)

    def add(
        self, heading: Heading, progress: Progress, provenance: Mapping[str, Any] | None = None
    ) -> str:
        """Returns the id of the tenant's job with that name: this one's, unless it was taken.

        A new job takes the name of an attached one, and replaces its record.
        """
        return self._write(heading, True, progress, provenance).rival or heading.id

    def report(
        self,
        heading: Heading,
        progress: Progress | None = None,
        provenance: Mapping[str, Any] | None = None,
        outcome: Outcome | None = None,
        fence: Fence | None = None,
    ) -> Controls | None:
        """For the job's driver. None if the job is removed or has ended, or the fence is broken.

        An attached job that is not listed, as after a loss of data, is listed by this.
        """
        written = self._write(heading, False, progress, provenance, outcome, fence)
        return None if written.verdict == "refused" else stored.controls_of(written.controls)

    def pause(self, job_id: str, why: str = "") -> bool:
        return self._control(job_id, "paused", f"!{clipped(why)}")

    def resume(self, job_id: str) -> bool:
        return self._control(job_id, "paused", "")

    def cancel(self, job_id: str) -> bool:
        return self._control(job_id, "cancelled", "!")

    def set_priority(self, job_id: str, priority: Priority) -> bool:
        return self._control(job_id, "priority", priority)

    def set_deadline(self, job_id: str, deadline: float | None) -> bool:
        return self._control(job_id, "deadline", "" if deadline is None else repr(deadline))

    def note_requests(self, job_id: str, ids: Sequence[str]) -> None:
        """For its driver: those that it has in the queue, for the case that it goes."""
        self._control(job_id, "requests", msgspec.json.encode(ids).decode() if ids else "")

    def requests(self, job_id: str) -> list[str]:
        found = self._link.call("HGET", self._keys.records, f"{job_id}:requests")
        return msgspec.json.decode(found or b"[]", type=list[str])

    def reopen(self, job_id: str, progress: Progress) -> bool:
        """A job that a runner drives is running again, whatever it was. False if it is removed."""
        return _reopen_job(self._link, self._keys, job_id, stored.encoded(progress))

    def remove(self, *ids: str) -> None:
        _remove_jobs(self._link, self._keys, list(ids), stored.ALL)

    def get(self, job_id: str) -> JobRecord | None:
        return next(iter(self.load([job_id])), None)

    def provenance(self, job_id: str) -> dict[str, Any]:
        """What was run. It may hold long templates, so it is not read with the rest."""
        found = self._link.call("HGET", self._keys.records, f"{job_id}:provenance")
        return dict(json.loads(found or "{}"))

    def named(self, name: str, tenant: str | None = None) -> list[JobRecord]:
        """At most one of each tenant. An id serves as a name too."""
        start = f"{name}\t" if tenant is None else f"{name}\t{tenant}\t"
        members = self._link.call(*_starting(self._keys.names, start, _PAGE))
        records = self.load([name, *map(_id_in, members)])
        own = [record for record in records if tenant in (None, record.heading.tenant)]
        return own[:1] if own and own[0].id == name else own

    def unfinished(self, most: int = -1) -> list[JobRecord]:
        """Of all tenants."""
        since = self._link.now_ms()
        ids = self._link.call("ZRANGEBYSCORE", self._keys.open, since, "+inf", "LIMIT", 0, most)
        return [each for each in self.load([*map(bytes.decode, ids)]) if not each.ended]

    def newest(
        self, tenant: str | None = None, most: int = -1, kinds: Sequence[Kind] = KINDS
    ) -> list[JobRecord]:
        """Of a tenant, or of all: of each kind, the `most` that were made or ended last."""
        groups = [f"{tenant or ''}\t{kind}\t" for kind in kinds]
        found = self._link.pipeline([_starting(self._keys.groups, each, most) for each in groups])
        return self.load([_id_in(member) for members in found for member in members])

    def load(self, ids: Sequence[str]) -> list[JobRecord]:
        """Those that exist."""
        ids, records = list(dict.fromkeys(ids)), []
        for start in range(0, len(ids), _PAGE):
            fields = [
                f"{each}:{part}" for each in ids[start : start + _PAGE] for part in stored.READ
            ]
            reads = [("HMGET", self._keys.records, *fields), ("TIME",)]
            values, (seconds, microseconds) = self._link.pipeline(reads)
            now = int(seconds) + int(microseconds) / 1e6
            each_job = (
                values[at : at + len(stored.READ)] for at in range(0, len(values), len(stored.READ))
            )
            records += [stored.record_of(each, now) for each in each_job if each[0]]
        return [record for record in records if not stored.has_expired(record)]

    def _control(self, job_id: str, part: str, value: str) -> bool:
        return _control_job(self._link, self._keys, job_id, part, value)

    def _write(
        self,
        heading: Heading,
        is_new: bool,
        progress: Progress | None,
        provenance: Mapping[str, Any] | None,
        outcome: Outcome | None = None,
        fence: Fence | None = None,
    ) -> _Written:
        kind = heading.kind
        names = heading.id, kind, heading.tenant, heading.name, msgspec.json.encode(heading)
        entry = _Entry(*names, kind in ATTACHED, SILENT_SECONDS * 1000, stored.RETENTION[kind])
        values = (
            stored.encoded(progress) if progress else b"",
            stored.encoded(provenance) if provenance else b"",
            outcome or "",
        )
        fences = [fence] if fence else []
        written = _write_job(self._link, self._keys, entry, is_new, *values, fences)
        if written.stale:
            self.remove(*written.stale)
        return written


def _starting(key: str, start: str, most: int) -> tuple[Any, ...]:
    """The command for the members that start so, the last first. `start` ends with a tab."""
    return "ZREVRANGEBYLEX", key, f"({start[:-1]}\n", f"({start}", "LIMIT", 0, most


def _id_in(member: bytes) -> str:
    return member.rpartition(b"\t")[2].decode()
