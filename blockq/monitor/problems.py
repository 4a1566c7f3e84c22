"""What is wrong with a queue, and what to change, in words."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from blockq.monitor import outages
from blockq.monitor.job_problems import job_problems, runner_problems
from blockq.monitor.samples import Change
from blockq.monitor.snapshot import Partition, QueueSnapshot, Workload
from blockq.monitor.words import Problem, counted, duration, loading_words, percent, start_command
from blockq.store.durability import risks

_TREND_SECONDS = 45  # of samples, before anything is said about a trend
_NEARLY_FULL = 0.9
_FAILING_SHARE, _FAILING_COUNT = 0.1, 5
_PREEMPTED_SHARE = 0.1
_INTERACTIVE_SECONDS = 120  # bulk work waits for hours by design, and has no such limit


def find_problems(snapshot: QueueSnapshot, tenant: str | None) -> list[Problem]:
    """The worst first. A tenant is not told the hosts of webhooks, which may be another's."""
    refusals, found = list(_refusals(snapshot)), []
    # Each model is judged by itself, so that one that is well does not hide another that is not.
    for partition in snapshot.partitions:
        own = list(_kv_cache(partition.workload))
        if not refusals:
            own = [*_workers(snapshot, partition), *_trends(snapshot, partition.workload), *own]
        where = "" if snapshot.has_one_model else f"Queue {partition.label}: "
        found += [replace(problem, message=where + problem.message) for problem in own]
    # Under a refusal no role can say that it is there, and starting more would not help.
    found += refusals or [*_roles(snapshot), *runner_problems(snapshot)]
    found += job_problems(snapshot, tenant)
    found += [*_room(snapshot), *_results(snapshot), *_webhooks(snapshot, tenant is not None)]
    found += [Problem("warning", "redis_unsafe", f"{risk}.") for risk in risks(snapshot.server)]
    return sorted(found, key=lambda problem: problem.severity != "critical")


def _refusals(snapshot: QueueSnapshot) -> Iterator[Problem]:
    """Why Redis takes no writes."""
    server = snapshot.server
    if snapshot.disk_has_failed or outages.cannot_save(server):
        yield Problem("critical", "redis_disk", outages.DISK_FULL)
    elif not snapshot.aggregators:  # one that is heard from can write
        if server.get("role") == "slave":
            yield Problem("critical", "redis_read_only", outages.READ_ONLY)
        elif server.get("min_slaves_good_slaves") == "0":
            yield Problem("critical", "redis_read_only", outages.NO_REPLICAS)


def _roles(snapshot: QueueSnapshot) -> Iterator[Problem]:
    for host in sorted({role.rsplit(":", 2)[0] for role in snapshot.unattended}):
        yield Problem(
            "warning",
            "up_frozen",
            f"`blockq up` on {host} is frozen, as after Ctrl-Z. It restarts no role that dies, and "
            "its roles stop once their logs back up: resume it with `fg` or `kill -CONT`.",
        )
    if not snapshot.aggregators:
        yield Problem(
            "critical",
            "no_aggregator",
            "No aggregator is running, so new requests reach no worker: start `blockq aggregator`.",
        )
    has_work = snapshot.total.now.backlog or snapshot.jobs
    if not (snapshot.max_backlog or snapshot.default_model or has_work):
        message = "Nothing has ever used this queue: check --queue and --redis."
        yield Problem("warning", "unused_queue", message)


def _workers(snapshot: QueueSnapshot, partition: Partition) -> Iterator[Problem]:
    workload, command = partition.workload, start_command("worker", partition.name)
    if workload.loading and not workload.workers:
        message = f"Requests wait while {loading_words(workload.loading)}."
        yield Problem("warning", "worker_loading", message)
    elif not workload.workers:
        # A queue that has scaled to zero has no worker either, and is well.
        yield Problem(
            "critical" if snapshot.left_for(partition) else "warning",
            "no_worker",
            f"No worker is running, so no request is answered: start {command}.",
        )
    for reason, count in Counter(each.paused for each in workload.workers if each.paused).items():
        who = "A worker is paused" if count == 1 else f"{count} workers are paused"
        yield Problem(
            "critical" if workload.now.backlog and _all_paused(workload) else "warning",
            "worker_paused",
            f"{who}: {reason}. Requests wait, and go on once that is mended. "
            "The worker's log says more.",
        )


def _all_paused(workload: Workload) -> bool:
    return all(worker.paused for worker in workload.workers)


def _room(snapshot: QueueSnapshot) -> Iterator[Problem]:
    used, limit = snapshot.memory
    if used and limit and used >= _NEARLY_FULL * limit:
        yield Problem(
            "critical" if used >= limit else "warning",
            "redis_full",
            f"Redis uses {percent(used / limit)} of its maxmemory, where it refuses new requests: "
            "raise it, or give results a shorter `ttl`.",
        )
    backlog, most = snapshot.total.now.backlog, snapshot.max_backlog
    if most and backlog >= _NEARLY_FULL * most:
        yield Problem(
            "critical" if backlog >= most else "warning",
            "backlog_full",
            f"The backlog is at {percent(backlog / most)} of --max-backlog, where new requests "
            "are refused: add workers, or raise it.",
        )


def _results(snapshot: QueueSnapshot) -> Iterator[Problem]:
    change = snapshot.total.change
    counters, lately = change.counters, f"in the last {duration(change.seconds)}"
    if snapshot.dead_letters:
        yield Problem(
            "warning",
            "dead_letters",
            f"{counted(snapshot.dead_letters, 'dead letter')}, set aside after killing workers: "
            "see `blockq dead list`, then `retry` or `drop`.",
        )
    waited = snapshot.total.oldest_seconds.get("interactive", 0)
    if waited > _INTERACTIVE_SECONDS and snapshot.total.workers and snapshot.aggregators:
        yield Problem(
            "warning",
            "interactive_slow",
            f"An interactive request is unfinished after {duration(waited)}: add workers, or "
            "send long jobs with the priority `bulk`.",
        )
    if counters["leases_lost"]:
        yield Problem(
            "warning",
            "workers_lost",
            f"{counted(counters['leases_lost'], 'worker')} died or went silent {lately}: "
            "look in the logs for a crash or a lack of memory.",
        )
    results = _result_count(change)
    for status, code, verb, remedy in (
        ("error", "failing", "failed", "their results' `error` says why"),
        ("expired", "expiring", "expired", "add workers, or raise their `timeout`"),
    ):
        if counters[status] >= max(_FAILING_COUNT, _FAILING_SHARE * results):
            message = f"{counters[status]:,} of {results:,} requests {verb} {lately}: {remedy}."
            yield Problem("warning", code, message)


def _kv_cache(workload: Workload) -> Iterator[Problem]:
    change = workload.change
    preempted = change.counters["preemptions"]
    if preempted >= max(_FAILING_COUNT, _PREEMPTED_SHARE * _result_count(change)):
        yield Problem(
            "warning",
            "kv_full",
            f"The KV cache ran out, and {preempted:,} sequences had to start again in the last "
            f"{duration(change.seconds)}: raise --kv-memory-mb, or lower --max-sequences.",
        )


def _result_count(change: Change) -> int:
    return sum(change.counters[status] for status in ("done", "error", "expired"))


def _webhooks(snapshot: QueueSnapshot, for_tenant: bool) -> Iterator[Problem]:
    if for_tenant and snapshot.failing_hosts:
        message = "Webhooks to some hosts fail, and are tried again: `blockq status` names them."
        yield Problem("warning", "webhook_failing", message)
    for host in () if for_tenant else snapshot.failing_hosts:
        lasting = duration(max(snapshot.total.now.time - host.since_ms / 1000, 1))
        yield Problem(
            "warning",
            "webhook_failing",
            f"Webhooks to {host.host} have failed {counted(host.failures, 'time')} in {lasting} "
            f"({host.reason}): check that server. They are tried again.",
        )
    if dropped := snapshot.total.change.counters["webhooks_dropped"]:
        yield Problem(
            "warning",
            "webhook_dropped",
            f"{counted(dropped, 'webhook')} went unsent lately, for a host that is not allowed: "
            "add it to --webhook-hosts. The log of `blockq jobs` names it.",
        )


def _trends(snapshot: QueueSnapshot, workload: Workload) -> Iterator[Problem]:
    samples, change = workload.samples, workload.change
    first, last = samples[0], samples[-1]
    if change.seconds < _TREND_SECONDS or not workload.workers or _all_paused(workload):
        return
    if not last.did_work_since(first):
        # With no aggregator, requests wait for that reason.
        if snapshot.aggregators and all(sample.backlog for sample in samples):
            yield Problem(
                "critical",
                "stalled",
                f"Requests wait, but no token was computed for {duration(change.seconds)}: a "
                "worker has only just started, is stuck, or waits for its upstream server.",
            )
        return
    # One burst is no trend: the backlog must have grown in each quarter of the time.
    quarters = [samples[(len(samples) - 1) * part // 4].backlog for part in range(5)]
    growth, done = last.backlog - first.backlog, change.counters["done"]
    if done and growth > done / 10 and all(a < b for a, b in pairwise(quarters)):
        yield Problem(
            "warning",
            "falling_behind",
            f"Requests arrive {(done + growth) / done:.1f} times as fast as they finish, so the "
            "backlog grows: add workers.",
        )
