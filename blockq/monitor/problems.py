"""What is wrong with a queue, and what to change, in words."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal

import msgspec

from blockq.monitor.samples import Change, Sample
from blockq.monitor.snapshot import Snapshot
from blockq.monitor.words import counted, duration, percent
from blockq.store.durability import risks

_TREND_SECONDS = 45  # of samples, before anything is said about a trend
_NEARLY_FULL = 0.9
_FAILING_SHARE, _FAILING_COUNT = 0.1, 5
_PREEMPTED_SHARE = 0.1
_INTERACTIVE_SECONDS = 120  # bulk work waits for hours by design, and has no such limit


class Problem(msgspec.Struct, frozen=True):
    severity: Literal["critical", "warning"]  # critical: requests wait in vain, or are refused
    code: str
    message: str


def find_problems(snapshot: Snapshot, samples: Sequence[Sample], no_runner: bool) -> list[Problem]:
    """The worst first."""
    found = [*_roles(snapshot, no_runner), *_room(snapshot), *_results(snapshot, samples)]
    found += _trends(snapshot, samples)
    found += [Problem("warning", "redis_unsafe", f"{risk}.") for risk in risks(snapshot.server)]
    return sorted(found, key=lambda problem: problem.severity != "critical")


def _roles(snapshot: Snapshot, no_runner: bool) -> Iterator[Problem]:
    if not snapshot.workers:
        # A queue that has scaled to zero has no worker either, and is well.
        yield Problem(
            "critical" if snapshot.now.backlog else "warning",
            "no_worker",
            "No worker is running, so no request is answered: start `blockq worker`, "
            "or wait for one to load its model.",
        )
    if not snapshot.aggregators:
        yield Problem(
            "critical",
            "no_aggregator",
            "No aggregator is running, so new requests reach no worker: start `blockq aggregator`.",
        )
    if not (snapshot.max_backlog or snapshot.model or snapshot.now.backlog):
        message = "Nothing has ever used this queue: check --queue and --redis."
        yield Problem("warning", "unused_queue", message)
    if no_runner:
        message = "No job runner has taken up the waiting batches: start `blockq jobs`."
        yield Problem("critical", "no_job_runner", message)


def _room(snapshot: Snapshot) -> Iterator[Problem]:
    used, limit = snapshot.memory
    if used and limit and used >= _NEARLY_FULL * limit:
        yield Problem(
            "critical" if used >= limit else "warning",
            "redis_full",
            f"Redis uses {percent(used / limit)} of its maxmemory, where it refuses new requests: "
            "raise it, or give results a shorter `ttl`.",
        )
    backlog, most = snapshot.now.backlog, snapshot.max_backlog
    if most and backlog >= _NEARLY_FULL * most:
        yield Problem(
            "critical" if backlog >= most else "warning",
            "backlog_full",
            f"The backlog is at {percent(backlog / most)} of --max-backlog, where new requests "
            "are refused: add workers, or raise it.",
        )
    if snapshot.server.get("aof_last_write_status") == "err":
        message = "Redis cannot write its append-only file, and refuses writes: check its disk."
        yield Problem("critical", "redis_disk", message)


def _results(snapshot: Snapshot, samples: Sequence[Sample]) -> Iterator[Problem]:
    change = Change.between(samples[0], samples[-1])
    counters, lately = change.counters, f"in the last {duration(change.seconds)}"
    if snapshot.dead_letters:
        yield Problem(
            "warning",
            "dead_letters",
            f"{counted(snapshot.dead_letters, 'dead letter')}, set aside after killing workers: "
            "see `blockq dead list`, then `retry` or `drop`.",
        )
    waited = snapshot.oldest_seconds.get("interactive", 0)
    if waited > _INTERACTIVE_SECONDS and snapshot.workers and snapshot.aggregators:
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
    results = counters["done"] + counters["error"] + counters["expired"]
    for status, code, verb, remedy in (
        ("error", "failing", "failed", "their results' `error` says why"),
        ("expired", "expiring", "expired", "add workers, or raise their `timeout`"),
    ):
        if counters[status] >= max(_FAILING_COUNT, _FAILING_SHARE * results):
            message = f"{counters[status]:,} of {results:,} requests {verb} {lately}: {remedy}."
            yield Problem("warning", code, message)
    if counters["preemptions"] >= max(_FAILING_COUNT, _PREEMPTED_SHARE * results):
        yield Problem(
            "warning",
            "kv_full",
            f"The KV cache ran out, and {counters['preemptions']:,} sequences had to start again "
            f"{lately}: raise --kv-memory-mb, or lower --max-sequences.",
        )


def _trends(snapshot: Snapshot, samples: Sequence[Sample]) -> Iterator[Problem]:
    first, last = samples[0], samples[-1]
    change = Change.between(first, last)
    if change.seconds < _TREND_SECONDS or not snapshot.workers:
        return
    if not last.did_work_since(first):
        # With no aggregator, requests wait for that reason.
        if snapshot.aggregators and all(sample.backlog for sample in samples):
            yield Problem(
                "critical",
                "stalled",
                f"Requests wait, but no token was computed for {duration(change.seconds)}: a "
                "worker has only just started, is stuck, or cannot reach its upstream server.",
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
