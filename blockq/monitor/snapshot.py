"""Reads what Redis holds about a queue, at a cost that does not grow with the backlog."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from blockq.monitor.jobs import Staff, job_store
from blockq.monitor.samples import (
    Change,
    CounterSample,
    added_up,
    since_load_came,
    since_work_began,
    summed,
)
from blockq.protocol import codec
from blockq.protocol.catalog import DEFAULT_PARTITION, ServedModel
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store import leases
from blockq.store.durability import server_info
from blockq.store.gateways import TenantWork, gateway_work
from blockq.store.jobs.record import JobRecord
from blockq.store.keys import entry_id
from blockq.store.link import Link
from blockq.store.queue import dead, roster, view
from blockq.store.queue.models import read_catalog
from blockq.store.queue.roster import LoadingWorker, WorkerReport
from blockq.store.webhook_hosts import FailingHost, failing_hosts

MOST_LANES = MOST_JOBS = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """The requests and the workers of one partition, or of all together."""

    samples: Sequence[CounterSample]  # the last is of now
    inboxes: dict[Priority, int]
    sealed: int
    lanes: Counter[tuple[Priority, str]]  # sealed requests; of about MOST_LANES lanes at most
    oldest_seconds: dict[Priority, float]  # no entry where none was found
    waiting_blocks: int
    held_blocks: int
    workers: list[WorkerReport]
    loading: Sequence[LoadingWorker] = ()

    @classmethod
    def total(cls, parts: Sequence["Workload"]) -> "Workload":
        waits = {
            p: [w.oldest_seconds[p] for w in parts if p in w.oldest_seconds] for p in PRIORITIES
        }
        earlier = added_up([part.samples for part in parts])[:-1]
        return cls(
            samples=[*earlier, summed([part.now for part in parts])],
            inboxes={p: sum(part.inboxes[p] for part in parts) for p in PRIORITIES},
            sealed=sum(part.sealed for part in parts),
            lanes=sum((part.lanes for part in parts), Counter()),
            oldest_seconds={priority: max(some) for priority, some in waits.items() if some},
            waiting_blocks=sum(part.waiting_blocks for part in parts),
            held_blocks=sum(part.held_blocks for part in parts),
            workers=[worker for part in parts for worker in part.workers],
            loading=sorted((w for part in parts for w in part.loading), key=lambda w: w.since),
        )

    @property
    def now(self) -> CounterSample:
        return self.samples[-1]

    @property
    def change(self) -> Change:
        return Change.between(self.samples[0], self.now)

    @property
    def under_load(self) -> Change:
        return since_work_began(since_load_came(self.samples))

    def lanes_of(self, tenant: str | None) -> Counter[tuple[Priority, str]]:
        """None stands for every tenant."""
        return Counter({lane: n for lane, n in self.lanes.items() if tenant in (None, lane[1])})

    @property
    def by_priority(self) -> dict[str, int]:
        counts: dict[str, int] = {priority: self.inboxes[priority] for priority in PRIORITIES}
        for (priority, _), requests in self.lanes.items():
            counts[priority] += requests
        if unlisted := self.sealed - self.lanes.total():
            counts["unlisted"] = unlisted
        return counts

    @property
    def by_stage(self) -> dict[str, int]:
        # Workers report sequences, and up to a second late.
        taken = sum(worker.running + worker.waiting + worker.preparing for worker in self.workers)
        taken = min(taken, self.sealed) if self.waiting_blocks else self.sealed
        return {
            "inbox": sum(self.inboxes.values()),
            "blocks": self.sealed - taken,
            "workers": taken,
        }


@dataclass(frozen=True, slots=True)
class Partition:
    name: str
    label: str
    model: ServedModel | None  # None until a worker has come
    workload: Workload


@dataclass(frozen=True, kw_only=True)
class QueueSnapshot:
    queue: str
    default_model: str | None
    partitions: list[Partition]
    total: Workload
    max_backlog: int | None
    dead_letters: int  # the reader's own, if that is a tenant
    aggregators: list[str]
    server: dict[str, str]  # Redis's INFO
    disk_has_failed: bool
    unattended: list[str]  # roles whose `blockq up` is frozen
    runners: list[str]
    gateway_work: list[TenantWork]
    jobs: list[JobRecord]  # the unfinished ones
    jobs_are_held: bool  # whether a runner works on any of them
    waiting_webhooks: int
    failing_hosts: list[FailingHost]

    @property
    def has_one_model(self) -> bool:
        return len(self.partitions) == 1

    @cached_property
    def unsent(self) -> Counter[str]:
        """The requests that running jobs have yet to send, by partition."""
        served, unsent = {each.name for each in self.partitions}, Counter[str]()
        for job in self.jobs:
            for partition, count in job.unsent.items():
                unsent[partition if partition in served else DEFAULT_PARTITION] += count
        return unsent

    @property
    def active_jobs(self) -> list[JobRecord]:
        """A batch that is cancelled has yet to write a line for each row."""
        return [
            job
            for job in self.jobs
            if job.state == "running" or (job.state, job.heading.kind) == ("cancelled", "batch")
        ]

    @property
    def staff(self) -> Staff:
        return Staff(
            runner=bool(self.runners),
            aggregator=bool(self.aggregators),
            worker=bool(self.total.workers),
            loading=self.total.loading,
        )

    def jobs_of(self, tenant: str | None) -> list[JobRecord]:
        """None stands for every tenant."""
        return [job for job in self.jobs if tenant in (None, job.heading.tenant)]

    def left_for(self, partition: Partition) -> int:
        return partition.workload.now.backlog + self.unsent[partition.name]

    @property
    def memory(self) -> tuple[int | None, int | None]:
        """The bytes that Redis uses, and its limit."""
        used, limit = (int(self.server.get(name, 0)) for name in ("used_memory", "maxmemory"))
        return used or None, limit or None


def take_snapshot(link: Link, seconds: float = 0, tenant: str | None = None) -> QueueSnapshot:
    """With the samples of the last `seconds`."""
    catalog = read_catalog(link)
    views = {name: view.snapshot(link, name, MOST_LANES) for name in catalog.partitions}
    partitions = [
        Partition(
            name,
            link.keys.label(name),
            catalog.models.get(name),
            _workload(link, name, found, seconds),
        )
        for name, found in views.items()
    ]
    total = Workload.total([partition.workload for partition in partitions])
    shared = next(iter(views.values()))  # each view has what the partitions share
    aggregators = roster.live_aggregators(link)
    roles = [worker.name for worker in total.workers] + aggregators
    jobs = job_store(link).unfinished(MOST_JOBS)
    hosted = [job.id for job in jobs if not job.is_attached]
    is_filtered = tenant is not None and shared.dead_letters
    return QueueSnapshot(
        queue=link.keys.queue,
        default_model=catalog.default_name or None,
        partitions=partitions,
        total=total,
        max_backlog=shared.max_backlog or None,
        dead_letters=dead.count_of(link, tenant or "") if is_filtered else shared.dead_letters,
        aggregators=aggregators,
        server=server_info(link),
        disk_has_failed=view.disk_has_failed(link),
        unattended=roster.unattended(link, roles, shared.now_ms),
        runners=roster.live_runners(link),
        jobs=jobs,
        jobs_are_held=any(leases.holders(link, hosted)),
        gateway_work=gateway_work(link),
        waiting_webhooks=view.waiting_webhooks(link),
        failing_hosts=failing_hosts(link),
    )


def whole_history(link: Link, now: float, seconds: float) -> list[CounterSample]:
    """The samples of the `seconds` before `now`, for all models together."""
    return added_up([_history(link, at, now, seconds) for at in read_catalog(link).partitions])


def _workload(link: Link, partition: str, found: view.PartitionView, seconds: float) -> Workload:
    codec.check_format(found.format)
    inboxes, oldest = {}, {}
    for priority, (length, head, payloads) in zip(PRIORITIES, found.priorities, strict=True):
        inboxes[priority] = length
        accepted = [entry_id(head)[0]] if head else []
        for payload in payloads:
            with suppress(InvalidRequest):  # its worker will report the damage
                accepted.append(codec.decode_sealed(payload).accepted_ms)
        if accepted:
            oldest[priority] = max(found.now_ms - min(accepted), 0) / 1000
    backlog = found.sealed + sum(inboxes.values())
    now = CounterSample(found.now_ms / 1000, backlog, view.counters(found.stats))
    return Workload(
        samples=[*(_history(link, partition, now.time, seconds) if seconds else ()), now],
        inboxes=inboxes,
        sealed=found.sealed,
        lanes=Counter({(lane.priority, lane.tenant): lane.requests for lane in found.lanes}),
        oldest_seconds=oldest,
        waiting_blocks=found.waiting_blocks,
        held_blocks=found.held_blocks,
        workers=roster.workers_of(link, partition),
        loading=roster.loading_workers(link, partition),
    )


def _history(link: Link, partition: str, now: float, seconds: float) -> list[CounterSample]:
    """Aggregators take the samples. Where none has run for that long, the last one stands in."""
    end = round(now * 1000) - 1
    found = view.history(link, partition, end - round(seconds * 1000), end)
    return [CounterSample(ms / 1000, counts.pop("backlog", 0), counts) for ms, counts in found]
