"""The whole queue's metrics. They are read from Redis, so every gateway gives the same ones."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, product

from prometheus_client import generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from redis import RedisError

from blockq.monitor.jobs import job_statuses
from blockq.monitor.samples import bucket_counts
from blockq.monitor.snapshot import Partition, QueueSnapshot, Workload, take_snapshot
from blockq.monitor.status import MOST_TENANTS, STATUSES
from blockq.protocol.errors import BlockqError
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.durability import risks
from blockq.store.jobs.records import KINDS
from blockq.store.link import Link
from blockq.store.queue.roster import WorkerReport
from blockq.store.queue.usage import BUCKETS_MS

_Series = Iterable[tuple[Mapping[str, str], float]]

_MOST_JOBS = 20

# By their field in the `stats` hash.
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of finished requests."),
    "cached_tokens": ("cached_tokens", "Prompt tokens that came from the prefix cache."),
    "completion_tokens": ("completion_tokens", "Output tokens of finished requests."),
    "computed_tokens": ("computed_tokens", "Tokens that went through a model."),
    "generated_tokens": ("generated_tokens", "Output tokens, counted as they are made."),
    "preemptions": ("preemptions", "Sequences that started again as the KV cache was full."),
    "leases_lost": ("leases_lost", "Workers that died or went silent."),
    "webhooks_delivered": ("webhooks_delivered", "Webhooks that arrived."),
    "webhooks_failed": ("webhooks_failed", "Tries to send a webhook that failed."),
    "webhooks_dropped": ("webhooks_dropped", "Webhooks for a host that is not allowed."),
    "sealed": ("sealed_requests", "Requests put into blocks."),
    "blocks": ("sealed_blocks", "Blocks made."),
    "block_slots": ("block_slots", "Requests that those blocks had room for."),
}
_HISTOGRAMS = {
    "queue_ms": ("queue_wait_seconds", "From acceptance to a request's first step."),
    "first_token_ms": ("first_token_seconds", "From acceptance to a request's first token."),
    "total_ms": ("request_duration_seconds", "From acceptance to a request's result."),
}


def render_metrics(link: Link, tenant: str | None = None) -> bytes:
    """With a `tenant`, no other tenant is named."""
    return generate_latest(_Collector(link, tenant))


@dataclass(frozen=True)
class _Collector(Collector):
    link: Link
    tenant: str | None

    def collect(self) -> Iterable[Metric]:
        try:
            snapshot = take_snapshot(self.link, tenant=self.tenant)
        except (BlockqError, RedisError):  # such as a refused password
            return _Families(self.link.keys.queue, self.tenant).shared(None)
        families = {f.name: f for f in _Families(snapshot.queue, self.tenant).shared(snapshot)}
        for partition in snapshot.partitions:
            for family in _Families(partition.label, self.tenant).own(snapshot, partition):
                if (known := families.setdefault(family.name, family)) is not family:
                    known.samples += family.samples
        return families.values()


@dataclass(frozen=True)
class _Families:
    """Makes the metrics that have one value of the label `queue`."""

    queue: str
    tenant: str | None

    def shared(self, snapshot: QueueSnapshot | None) -> Iterator[Metric]:
        """What all models have in common stands once, under the queue's own name."""
        yield self._gauge("redis_up", "Whether the queue can be read.", snapshot is not None)
        if not snapshot:
            return
        yield self._gauge("unsent_rows", "Rows that are yet to be sent.", snapshot.unsent.total())
        batches = sum(job.heading.kind == "batch" for job in snapshot.jobs)
        yield self._gauge("unfinished_batches", "Batches that have not ended.", batches)
        yield self._gauge("dead_letters", "Requests that killed workers.", snapshot.dead_letters)
        yield self._gauge("job_runners", "Live job runners.", len(snapshot.runners))
        hosts = len(snapshot.failing_hosts)
        yield self._gauge("failing_webhook_hosts", "Hosts whose last webhook failed.", hosts)
        yield from self._jobs(snapshot)
        calls = {
            state: sum(getattr(work, state) for work in snapshot.gateway_work)
            for state in ("running", "waiting")
        }
        yield self._gauge(
            "gateway_large_calls", "Large calls in gateways.", _labelled("state", calls)
        )
        yield from self._server(snapshot)

    def own(self, snapshot: QueueSnapshot, partition: Partition) -> Iterator[Metric]:
        model, workload = partition.model, partition.workload
        facts = [({"model": model.name, "kinds": ",".join(model.kinds)}, 1)] if model else []
        yield self._gauge("model_info", "The model of each queue.", facts)
        # These two are shared, but alerts match them with the others by the label `queue`.
        yield self._gauge("backlog_limit_requests", "The --max-backlog.", snapshot.max_backlog)
        yield self._gauge("aggregators", "Live aggregators.", len(snapshot.aggregators))
        yield from self._backlog(workload)
        yield from self._results(workload.now.counters)
        yield from self._timings(workload.now.counters)
        yield from self._workers(workload.workers)
        yield self._gauge("loading_workers", "Workers that load a model.", len(workload.loading))

    def _jobs(self, snapshot: QueueSnapshot) -> Iterator[Metric]:
        jobs = job_statuses(snapshot.jobs, snapshot.staff, self.tenant)
        counts = Counter[tuple[str, str]]((job.kind, job.state) for job in jobs)
        groups = product(KINDS, ("running", "paused"))
        series = (({"kind": kind, "state": state}, counts[kind, state]) for kind, state in groups)
        yield self._gauge("unfinished_jobs", "Jobs that have not ended.", series)
        late = sum(job.meets_deadline is False and job.state != "cancelled" for job in jobs)
        yield self._gauge("late_jobs", "Unfinished jobs that miss their deadline.", late)
        stuck = sum(job.progress.stuck for job in snapshot.jobs_of(self.tenant))
        yield self._gauge("stuck_jobs", "Jobs that wait for something to be mended.", stuck)
        # The label `job` is Prometheus's own. Two processes may run under one name.
        largest = {(job.tenant, job.name): job for job in sorted(jobs, key=lambda job: job.rows)}
        named = [({"tenant": t, "name": name}, job) for (t, name), job in largest.items()]
        for name, field, text in (
            ("job_rows", "rows", f"Rows of each of the {_MOST_JOBS} largest unfinished jobs."),
            ("job_done_rows", "done", "Those that have their answer."),
            ("job_failed_rows", "failed", "Those that have failed."),
            ("job_seconds_left", "seconds_left", "The time left, if there is an estimate."),
        ):
            values = ((labels, getattr(job, field)) for labels, job in named[-_MOST_JOBS:])
            yield self._gauge(name, text, [each for each in values if each[1] is not None])

    def _backlog(self, workload: Workload) -> Iterator[Metric]:
        by_priority = _labelled("priority", workload.by_priority)
        yield self._gauge("backlog_requests", "Unfinished requests.", by_priority)
        by_stage = _labelled("stage", workload.by_stage)
        yield self._gauge("stage_requests", "Unfinished requests, by where they are.", by_stage)
        lanes = workload.lanes_of(self.tenant).most_common(MOST_TENANTS)
        yield self._gauge(
            "tenant_backlog_requests",
            f"Unfinished requests in the {MOST_TENANTS} longest lanes.",
            (
                ({"priority": priority, "tenant": tenant}, count)
                for (priority, tenant), count in lanes
            ),
        )
        yield self._gauge(
            "oldest_wait_seconds",
            "Age of the oldest unfinished request.",
            (({"priority": each}, workload.oldest_seconds.get(each, 0)) for each in PRIORITIES),
        )

    def _results(self, counters: Counter[str]) -> Iterator[Metric]:
        by_status = _labelled("status", {status: counters[status] for status in STATUSES})
        yield self._family("counter", "requests", "Requests that have a result.", by_status)
        for field, (name, text) in _COUNTERS.items():
            yield self._family("counter", name, text, [({}, counters[field])])

    def _timings(self, counters: Counter[str]) -> Iterator[Metric]:
        for timing, (name, text) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"blockq_{name}", text, labels=["queue", "priority"])
            for priority in PRIORITIES:
                family.add_metric([self.queue, priority], *_histogram(counters, timing, priority))
            yield family

    def _workers(self, workers: list[WorkerReport]) -> Iterator[Metric]:
        yield self._gauge("workers", "Live workers.", len(workers))
        facts = ("model", "device", "dtype", "batching")
        yield self._gauge(
            "worker_info",
            "What each worker runs.",
            (({"worker": w.name} | {fact: getattr(w, fact) for fact in facts}, 1) for w in workers),
        )
        for name, field, text in (
            ("worker_running_sequences", "running", "Sequences in a worker's batch."),
            ("worker_waiting_sequences", "waiting", "Sequences that wait in a worker."),
            ("worker_preparing_requests", "preparing", "Requests that a worker is preparing."),
            ("worker_kv_usage_ratio", "kv_used", "Share of a worker's KV pages in use."),
        ):
            values = {worker.name: getattr(worker, field) for worker in workers}
            yield self._gauge(name, text, _labelled("worker", values))

    def _server(self, snapshot: QueueSnapshot) -> Iterator[Metric]:
        used, limit = snapshot.memory
        durable = not risks(snapshot.server) if snapshot.server else None
        yield self._gauge("redis_memory_bytes", "Memory that Redis uses.", used)
        yield self._gauge("redis_memory_limit_bytes", "Redis's maxmemory.", limit)
        yield self._gauge("redis_durable", "Whether Redis persists and never evicts.", durable)
        failed = snapshot.disk_has_failed
        yield self._gauge("redis_disk_failed", "Whether Redis cannot write to its disk.", failed)

    def _gauge(self, name: str, text: str, value: float | _Series | None) -> Metric:
        series = [({}, value)] if isinstance(value, int | float) else value or ()
        return self._family("gauge", name, text, series)

    def _family(self, kind: str, name: str, text: str, series: _Series) -> Metric:
        family = Metric(f"blockq_{name}", text, kind)
        sample = family.name + ("_total" if kind == "counter" else "")
        for labels, value in series:
            family.add_sample(sample, {"queue": self.queue, **labels}, value)
        return family


def _histogram(
    counters: Counter[str], timing: str, priority: Priority
) -> tuple[list[tuple[str, int]], float]:
    """Its buckets and its sum."""
    bounds = [*(str(bound / 1000) for bound in BUCKETS_MS), "+Inf"]
    buckets = zip(bounds, accumulate(bucket_counts(counters, timing, [priority])), strict=True)
    return list(buckets), counters[f"{priority}:{timing}:sum"] / 1000


def _labelled(label: str, values: Mapping[str, float]) -> _Series:
    return [({label: name}, value) for name, value in values.items()]
