"""Who is working on a queue now.

Workers and aggregators hold leases. Job runners, workers that are still loading and `blockq up`
itself only give signs of life.
"""

import os
import socket

import msgspec

from blockq.store.link import Link
from blockq.store.queue.models import read_catalog
from blockq.store.queue.script import Key, script

_SILENT_MS = 5000  # each checks in once a second
_SUPERVISED_KEPT_MS = 86_400_000  # here it is the silence that matters
_LOADING_FORMAT = 1


class WorkerReport(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker says of itself, about once a second."""

    name: str
    host: str
    pid: int
    model: str
    device: str
    dtype: str
    batching: str
    path: str
    running: int = 0
    waiting: int = 0
    preparing: int = 0  # requests on their way to the engine, also cancelled ones until that stops
    kv_used: float = 0.0
    kv_tokens: int = 0  # of finished requests, that its cache keeps; 0 if unknown
    kv_owner: str = ""  # names the server that has this cache, if other workers may share it
    generated_tokens: int = 0  # since it started
    paused: str = ""  # why it takes no work, if it does not


class LoadingWorker(msgspec.Struct, frozen=True, kw_only=True):
    """One that has started, and takes no work yet."""

    host: str
    pid: int
    model: str
    since: float  # in seconds since 1970, by Redis's clock
    seconds: float = 0.0  # from then until it was read


class _LoadingEntry(msgspec.Struct):
    format: int
    partition: str = ""
    worker: msgspec.Raw = msgspec.Raw(b"")


def process_name() -> str:
    """Unique even where a restarted container gets the same host name and process id."""
    return f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"


def workers_of(link: Link, partition: str) -> list[WorkerReport]:
    names = _since(link, link.keys.of(partition, "workers"))
    reports = link.call("HMGET", link.keys.of(partition, "roster"), *names) if names else []
    return [msgspec.json.decode(report, type=WorkerReport) for report in reports if report]


def kv_tokens_of(link: Link, partition: str) -> int:
    """What its workers' caches keep in all. 0 if none of them tells."""
    caches = {each.kv_owner or each.name: each.kv_tokens for each in workers_of(link, partition)}
    return sum(caches.values())


def live_workers(link: Link) -> list[WorkerReport]:
    """Of all models."""
    partitions = read_catalog(link).partitions
    return [worker for partition in partitions for worker in workers_of(link, partition)]


def loading_workers(link: Link, partition: str | None = None) -> list[LoadingWorker]:
    """Of one model or of all, the earliest first. Later formats are passed over."""
    stored = _since(link, link.keys["loading"], _SILENT_MS)
    entries = (msgspec.json.decode(entry, type=_LoadingEntry) for entry in stored)
    workers = [
        msgspec.json.decode(entry.worker, type=LoadingWorker)
        for entry in entries
        if entry.format <= _LOADING_FORMAT and partition in (None, entry.partition)
    ]
    now = link.now_ms() / 1000 if workers else 0.0
    return [
        msgspec.structs.replace(worker, seconds=round(max(now - worker.since, 0.0), 3))
        for worker in sorted(workers, key=lambda worker: worker.since)
    ]


def live_aggregators(link: Link) -> list[str]:
    return _since(link, link.keys["aggregators"])


def live_runners(link: Link) -> list[str]:
    return _since(link, link.keys["runners"], _SILENT_MS)


def published_tokenizer(link: Link, partition: str) -> bytes:
    return bytes(link.call("GET", link.keys.of(partition, "tokenizer")) or b"")


def tokenizer_is_loaded(link: Link, partition: str) -> bool:
    """Whether an aggregator has the workers' tokenizer, which a first request would wait for."""
    meta = link.keys.of(partition, "meta")
    published, in_use = link.call("HMGET", meta, "tokenizer", "tokenizer_in_use")
    return published in (None, in_use)


def _since(link: Link, register: str, ago_ms: int = 0) -> list[str]:
    """The names whose time there is no further back than that, by Redis's clock."""
    since_ms = link.now_ms() - ago_ms
    return sorted(map(bytes.decode, link.call("ZRANGEBYSCORE", register, since_ms, "+inf")))


@script
def _check_in(link: Link, register: Key, names: list[str], kept_ms: int) -> None:
    """It also forgets names that have been silent for `kept_ms`. It works on a full server."""


def worker_is_loading(link: Link, partition: str, worker: LoadingWorker) -> None:
    _check_in(link, link.keys["loading"], [_loading_entry(partition, worker)], _SILENT_MS)


def loading_has_ended(link: Link, partition: str, worker: LoadingWorker) -> None:
    link.call("ZREM", link.keys["loading"], _loading_entry(partition, worker))


def _loading_entry(partition: str, worker: LoadingWorker) -> str:
    entry = {"format": _LOADING_FORMAT, "partition": partition, "worker": worker}
    return msgspec.json.encode(entry).decode()


def runner_is_here(link: Link, name: str) -> None:
    _check_in(link, link.keys["runners"], [name], _SILENT_MS)


def runner_has_left(link: Link, name: str) -> None:
    link.call("ZREM", link.keys["runners"], name)


def supervisor_is_here(link: Link, roles: list[str]) -> None:
    """`roles` are the names of its workers and its aggregator."""
    _check_in(link, link.keys["supervised"], roles, _SUPERVISED_KEPT_MS)


def unattended(link: Link, live_roles: list[str], now_ms: int) -> list[str]:
    """The roles whose supervisor is silent. It is frozen, since a dead one takes them along."""
    times = link.call("ZMSCORE", link.keys["supervised"], *live_roles) if live_roles else []
    seen = zip(live_roles, times, strict=True)
    return [role for role, at_ms in seen if at_ms and float(at_ms) < now_ms - _SILENT_MS]
