"""Functions to enqueue on your own RQ workers. Arguments and return values are plain JSON.

They send to the queue at `redis`, else at `BLOCKQ_REDIS`, else in the Redis that RQ itself uses.
"""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode

from redis import Redis, SSLConnection
from rq import get_current_job
from rq.job import Job

from blockq.producer.job.map.options import TextOrFields
from blockq.producer.sdk.client import Client
from blockq.settings.queue import QueueSettings

__all__ = ["generate", "generate_many"]

_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs")


def generate(
    prompt: str | None = None, *, redis: str | None = None, queue: str | None = None, **fields: Any
) -> dict[str, Any]:
    """The result of one request. Raises RequestFailed, which fails the job, unless it is done."""
    job = get_current_job()
    with _client(job, redis, queue) as client:
        return client.generate(prompt, **_identity(job, 0) | fields).to_dict()


def generate_many(
    rows: Sequence[TextOrFields],
    *,
    redis: str | None = None,
    queue: str | None = None,
    **defaults: Any,
) -> list[dict[str, Any]]:
    """A result of any status for each row, in order. The job's `meta` shows the progress."""
    if isinstance(rows, str | Mapping):
        raise TypeError("generate_many takes many rows; for one request, enqueue generate")
    job = get_current_job()
    results: list[dict[str, Any]] = []
    failed, report_at = 0, 0.0
    named = (_named(row, _identity(job, number)) for number, row in enumerate(rows))
    with _client(job, redis, queue) as client:
        for result in client.map(named, **{"priority": "bulk", **defaults}):
            results.append(result.to_dict())
            failed += result.status != "done"
            if job and (time.monotonic() >= report_at or len(results) == len(rows)):
                report_at = time.monotonic() + 1
                job.meta.update(total=len(rows), completed=len(results) - failed, failed=failed)
                job.save_meta()
    return results


def _identity(job: Job | None, number: int) -> dict[str, Any]:
    """With the same ids, a retry finds the work of the try before. Users reuse job ids."""
    return {"id": f"rq-{job.id[:128]}-{job.created_at.timestamp():.6f}-{number}"} if job else {}


def _named(row: TextOrFields, identity: dict[str, Any]) -> TextOrFields:
    if isinstance(row, Mapping):
        return {**identity, **row}
    return {**identity, "prompt": row} if isinstance(row, str) else row


def _client(job: Job | None, url: str | None, queue: str | None) -> Client:
    url = url or os.environ.get("BLOCKQ_REDIS") or (_url_of(job.connection) if job else None)
    return Client(url, queue or os.environ.get("BLOCKQ_QUEUE") or QueueSettings.queue)


def _url_of(connection: Redis) -> str:
    pool = connection.connection_pool
    options = pool.connection_kwargs
    user, password = (quote(options.get(name) or "", safe="") for name in ("username", "password"))
    login = f"{user}:{password}@" if user or password else ""
    query = {"db": options.get("db") or 0}
    if path := options.get("path"):
        return f"unix://{login}{quote(str(path))}?{urlencode(query)}"
    if hasattr(pool, "get_master_address"):  # Sentinel
        host, port = pool.get_master_address()
    else:
        host, port = options.get("host", "localhost"), options.get("port", 6379)
    scheme = "rediss" if issubclass(pool.connection_class, SSLConnection) else "redis"
    query |= {name: options[name] for name in _TLS_OPTIONS if isinstance(options.get(name), str)}
    return f"{scheme}://{login}{f'[{host}]' if ':' in host else host}:{port}?{urlencode(query)}"
