"""A kept job's content: numbered parts, in a few series. A part never changes.

Whoever makes a part stages it in Redis, and a runner moves it into the job store. So clients need
no access to that store, and a runner that has lost its job can write nothing new into it.
"""

from collections.abc import Iterator, Mapping
from typing import Final, Literal, NamedTuple

import msgspec

from blockq.protocol.errors import BlockqError, SetupError
from blockq.store import leases
from blockq.store.leases import Offer
from blockq.store.link import Link
from blockq.store.queue.script import Key, script

FORMAT = 1
KEPT: Final = "kept"  # the kind of job
RESULTS = "results"  # the one series that grows while the job runs
PART_BYTES = 512 << 10
MOST_JOBS = 10_000  # of one tenant, since each has its record in Redis
DEFAULT_QUOTA_BYTES = 100 << 30  # until a runner has said its own
PENDING_MS = 30_000  # of silence, after which a hand-over or a retry counts as broken off
# What may be staged: of a job that has a store, of one that has none yet, and of a tenant.
WINDOW_BYTES, EARLY_WINDOW_BYTES, TENANT_WINDOW_BYTES = 2 << 20, 32 << 20, 64 << 20


class Superseded(BlockqError):
    """Another runner has taken the job, or it has been removed, or Redis has gone back in time."""


class KeptKeys(NamedTuple):
    """docs/architecture.md says what each holds."""

    id: str
    ledger: Key
    staged: Key
    open: Key
    holder: Key
    usage: Key
    unmoved: Key
    pending: Key
    removed: Key

    @classmethod
    def of(cls, link: Link, job_id: str) -> "KeptKeys":
        own = (link.keys[f"kept:{name}:{job_id}"] for name in cls._fields[1:5])
        return cls(job_id, *own, *(link.keys[f"kept:{name}"] for name in cls._fields[5:]))


class Ledger(msgspec.Struct, frozen=True, kw_only=True):
    """What there is of a job, and where."""

    tenant: str
    content: str  # a digest, by which the same job is known again
    store: str = ""  # the id of the job store, from the first move on
    store_name: str = ""
    trouble: str = ""  # why its last move has failed
    stored: int = 0  # bytes, before compression
    longest: int = 0  # bytes of a row
    staged: int = 0  # bytes
    written: int = 0  # bytes of results
    retries: int = 0  # how often its failed rows have been asked for again
    parts: dict[str, int] = {}  # how many each series has
    tenant_stored: int = 0
    tenant_staged: int = 0
    quota: int = DEFAULT_QUOTA_BYTES

    @property
    def has_room(self) -> bool:
        """In Redis, for more to be staged."""
        if self.store:
            return self.staged < WINDOW_BYTES
        return self.staged < EARLY_WINDOW_BYTES and self.tenant_staged < TENANT_WINDOW_BYTES

    def names(self, series: str) -> Iterator[str]:
        return (f"{series}-{number}" for number in range(self.parts.get(series, 0)))


@script
def _read_kept(link: Link, job: KeptKeys) -> list[str]:
    """The names and values of a Ledger's fields."""


@script
def _begin_kept(
    link: Link,
    job: KeptKeys,
    format: int,
    tenant: str,
    content: str,
    size: int,
    longest: int,
    default_quota: int,
    most_jobs: int,
    ms: int,
) -> Literal["", "quota", "jobs"]: ...


@script
def _stage_kept(link: Link, job: KeptKeys, series: str, number: int, part: bytes) -> None: ...


@script
def _append_kept(
    link: Link, job: KeptKeys, holder: str, at: int, data: bytes, size: int, seal_at: int
) -> bool:
    """It works on a full server, where only this lets results be taken out of the queue."""


@script
def _hold_kept(link: Link, job: KeptKeys, holder: str, takes: bool, in_flight: bytes) -> bool:
    """Whether the job is the holder's, who then notes its rows in flight, if any are given."""


@script
def _retry_kept(link: Link, job: KeptKeys, retries: int, ms: int) -> None: ...


@script
def _discard_kept(link: Link, job: KeptKeys) -> bytes:
    """Returns the rows that it had in flight."""


class Parts:
    """Of one job. Every call is safe to repeat."""

    def __init__(self, link: Link, job_id: str) -> None:
        self.link, self.id = link, job_id
        self.keys = KeptKeys.of(link, job_id)

    def ledger(self) -> Ledger | None:
        if not (flat := _read_kept(self.link, self.keys)):
            return None
        found = dict(zip(flat[::2], flat[1::2], strict=True))
        check_format(int(found["format"]))
        parts = {name[6:]: count for name, count in found.items() if name.startswith("parts:")}
        return msgspec.convert({**found, "parts": parts}, Ledger, strict=False)

    def snapshot(self) -> tuple[Ledger | None, bytes]:
        """With the results that are in no part yet."""
        ledger = self.ledger()
        while True:
            unsealed = self.link.call("GET", self.keys.open) or b""
            before, ledger = ledger, self.ledger()
            if not (before and ledger) or before.parts == ledger.parts:
                return ledger, unsealed

    def staged(self, name: str) -> bytes | None:
        """None once it lies in the store."""
        part: bytes | None = self.link.call("HGET", self.keys.staged, name)
        return part

    def begin(self, tenant: str, content: str, size: int, longest: int) -> None:
        """Start a hand-over of `size` bytes, which count against the quota from here on."""
        sizes = size, longest, DEFAULT_QUOTA_BYTES, MOST_JOBS, PENDING_MS
        if not (past := _begin_kept(self.link, self.keys, FORMAT, tenant, content, *sizes)):
            return
        way_out = "remove some with `blockq job rm`"
        if past == "jobs":
            raise SetupError(f"tenant {tenant!r} has the limit of {MOST_JOBS:,} jobs; {way_out}")
        used, quota = self.link.call("HMGET", self.keys.usage, f"stored:{tenant}", "quota")
        used, quota = int(used or 0), int(quota or DEFAULT_QUOTA_BYTES)
        raise SetupError(f"this job takes {_mib(size)}, and {quota_problem(tenant, used, quota)}")

    def stay_pending(self) -> None:
        due = self.link.now_ms() + PENDING_MS
        self.link.call("ZADD", self.keys.pending, "XX", due, self.id)

    def stage(self, series: str, number: int, part: bytes) -> None:
        _stage_kept(self.link, self.keys, series, number, part)

    def offer(self, ledger: Ledger) -> None:
        """To the runners, once the job is in the list. It is then no longer pending."""
        size = 2 * ledger.stored if not ledger.written else ledger.stored  # results are to come
        commands = leases.offering(
            self.link, Offer(KEPT, self.id, ledger.tenant, size, longest=ledger.longest)
        )
        self.link.pipeline([*commands, ("ZREM", self.keys.pending, self.id)])

    def hold(self, holder: str) -> bool:
        """From here on, no earlier holder can write. False if the job has been removed."""
        return _hold_kept(self.link, self.keys, holder, True, b"")

    def append(self, holder: str, at: int, data: bytes, size: int, seal: bool = False) -> None:
        """Add to the results, of which `at` bytes are there. `size` counts against the quota."""
        if not _append_kept(
            self.link, self.keys, holder, at, data, size, 1 if seal else PART_BYTES
        ):
            raise Superseded

    def in_flight(self) -> dict[str, str | None]:
        """The ids of the rows that may be in the queue, each with its webhook."""
        return _in_flight(self.link.call("HGET", self.keys.ledger, "in_flight"))

    def set_in_flight(self, holder: str, requests: Mapping[str, str | None]) -> None:
        if not _hold_kept(self.link, self.keys, holder, False, msgspec.json.encode(requests)):
            raise Superseded

    def retry(self, retries: int) -> None:
        """Its holder loses it, and it is pending until it is offered again."""
        _retry_kept(self.link, self.keys, retries, PENDING_MS)

    def discard(self) -> dict[str, str | None]:
        """Free its quota, and leave its parts for a runner to delete. Returns `in_flight`."""
        return _in_flight(_discard_kept(self.link, self.keys))


def broken_off(link: Link) -> list[str]:
    """Jobs whose client has gone in the middle of a hand-over or a retry."""
    due = link.call("ZRANGEBYSCORE", link.keys["kept:pending"], 0, link.now_ms(), "LIMIT", 0, 64)
    return [job_id.decode() for job_id in due]


def publish_quota(link: Link, size: int) -> None:
    link.call("HSET", link.keys["kept:usage"], "quota", size)


def quota_problem(tenant: str, used: int, quota: int) -> str:
    return (
        f"the jobs of tenant {tenant!r} hold {_mib(used)} of the {_mib(quota)} that "
        "--job-quota-mb allows; remove some with `blockq job rm`"
    )


def check_format(format: int) -> None:
    if format > FORMAT:
        raise SetupError(f"a kept job has format {format}, newer than {FORMAT}: upgrade blockq")


def _in_flight(stored: bytes | None) -> dict[str, str | None]:
    return msgspec.json.decode(stored or b"{}", type=dict[str, str | None])


def _mib(size: int) -> str:
    return f"{size / 2**20:,.2f} MiB"
