"""Reads what Redis holds about a queue, at a cost that does not grow with the backlog."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from blockq.monitor.batches import unsent_rows
from blockq.monitor.samples import Sample
from blockq.protocol import codec
from blockq.protocol.errors import InvalidRequest
from blockq.protocol.request import PRIORITIES, Priority
from blockq.store.batch_api.batches import Batch, Batches
from blockq.store.durability import server_info
from blockq.store.keys import entry_id
from blockq.store.link import Link
from blockq.store.queue import presence, unsent, view
from blockq.store.queue.roster import WorkerReport, live_aggregators, live_workers
from blockq.store.webhook_hosts import FailingHost, failing_hosts

MOST_LANES = MOST_BATCHES = 1000


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    queue: str
    model: str | None
    now: Sample
    max_backlog: int | None
    inboxes: dict[Priority, int]
    sealed: int
    lanes: Counter[tuple[Priority, str]]  # sealed requests; of about MOST_LANES lanes at most
    oldest_seconds: dict[Priority, float]  # no entry where none was found
    waiting_blocks: int
    held_blocks: int
    dead_letters: int
    workers: list[WorkerReport]
    aggregators: list[str]
    server: dict[str, str]  # Redis's INFO
    disk_has_failed: bool
    unattended: list[str]  # roles whose `blockq up` is frozen
    runners: list[str]
    batches: list[Batch]  # the unfinished ones
    batches_are_held: bool  # whether a job works on any of them
    announced_rows: int  # that files and tables have yet to send
    waiting_webhooks: int
    failing_hosts: list[FailingHost]

    @property
    def unsent_batch_rows(self) -> int:
        return sum(map(unsent_rows, self.batches))

    @property
    def unsent_rows(self) -> int:
        return self.announced_rows + self.unsent_batch_rows

    @property
    def lacks_runner(self) -> bool:
        # A runner of an earlier version does not check in, but it holds its batch.
        return not (self.runners or self.batches_are_held)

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
        taken = sum(worker.running + worker.waiting for worker in self.workers)
        taken = min(taken, self.sealed) if self.waiting_blocks else self.sealed
        return {
            "inbox": sum(self.inboxes.values()),
            "blocks": self.sealed - taken,
            "workers": taken,
        }

    @property
    def memory(self) -> tuple[int | None, int | None]:
        """The bytes that Redis uses, and its limit."""
        used, limit = (int(self.server.get(name, 0)) for name in ("used_memory", "maxmemory"))
        return used or None, limit or None


def take_snapshot(link: Link) -> Snapshot:
    found = view.snapshot(link, MOST_LANES)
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
    workers, aggregators = live_workers(link), live_aggregators(link)
    roles = [worker.name for worker in workers] + aggregators
    store = Batches(link)
    batches = store.unfinished(MOST_BATCHES)
    return Snapshot(
        queue=link.keys.queue,
        model=found.model or None,
        now=Sample(found.now_ms / 1000, backlog, view.counters(found.stats)),
        max_backlog=found.max_backlog or None,
        inboxes=inboxes,
        sealed=found.sealed,
        lanes=Counter({(lane.priority, lane.tenant): lane.requests for lane in found.lanes}),
        oldest_seconds=oldest,
        waiting_blocks=found.waiting_blocks,
        held_blocks=found.held_blocks,
        dead_letters=found.dead_letters,
        workers=workers,
        aggregators=aggregators,
        server=server_info(link),
        disk_has_failed=view.disk_has_failed(link),
        unattended=presence.unattended(link, roles, found.now_ms),
        runners=presence.live_runners(link, found.now_ms),
        batches=batches,
        batches_are_held=bool({batch.id for batch in batches} - {*store.unheld(MOST_BATCHES)}),
        announced_rows=unsent.announced(link),
        waiting_webhooks=view.waiting_webhooks(link),
        failing_hosts=failing_hosts(link),
    )


def read_history(link: Link, now: float, seconds: float) -> list[Sample]:
    """The samples of the `seconds` before `now`.

    Aggregators take them. Where none has run for that long, the last one that there is stands in.
    """
    end = round(now * 1000) - 1
    found = view.history(link, end - round(seconds * 1000), end)
    return [Sample(ms / 1000, counters.pop("backlog", 0), counters) for ms, counters in found]
