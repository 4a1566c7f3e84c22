"""Shows running batches and failed webhooks as RQ jobs, for RQ's tools. Nothing runs these jobs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis import Redis, RedisError
from rq import Queue
from rq.executions import Execution
from rq.job import JobStatus
from rq.results import Result
from rq.serializers import JSONSerializer

from blockq.protocol.errors import BlockqError
from blockq.store.batch_api.record import Batch
from blockq.store.link import Link
from blockq.store.webhook_schedule import Webhook

log = logging.getLogger(__name__)

RUN_BATCH, DELIVER_WEBHOOK = "blockq.run_batch", "blockq.deliver_webhook"

_BATCH_SECONDS = 60  # how long a batch is shown after its last round
FAILED_SECONDS = 7 * 86_400


class RqView:
    """`link` is to the Redis that holds RQ's keys."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._connection: Redis | None = None
        self._unwritten: dict[str, tuple[bool, dict[str, Any]]] = {}

    @contextmanager
    def queue(self, kind: str) -> Iterator[Queue]:
        """After a failure it has a new connection: the master may be another."""
        connection = self._connection = self._connection or self._link.client()
        try:
            name = f"blockq:{self._link.keys.queue}:{kind}"
            yield Queue(name, connection, serializer=JSONSerializer)
        except RedisError:
            self.close()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.connection_pool.disconnect()

    def note_progress(self, batch: Batch) -> None:
        """It waits for `write_progress`, so that RQ's Redis cannot hold up a batch."""
        meta = {name: getattr(batch, name) for name in ("status", "total", "completed", "failed")}
        self._unwritten[batch.id] = batch.ended, meta

    def write_progress(self) -> None:
        for batch_id in list(self._unwritten):
            ended, meta = self._unwritten.pop(batch_id)
            with self.queue("batches") as queue, queue.connection.pipeline() as pipeline:
                job = queue.create_job(
                    RUN_BATCH,
                    (batch_id,),
                    job_id=batch_id,
                    description=f"batch {batch_id}",
                    meta=meta,
                    status=JobStatus.FINISHED if ended else JobStatus.STARTED,
                )
                job.save(pipeline)
                job.cleanup(_BATCH_SECONDS, pipeline)
                execution = Execution("runner", job.id, queue.connection)
                if ended:
                    queue.started_job_registry.remove_execution(execution, pipeline=pipeline)
                    queue.finished_job_registry.cleanup()
                    queue.finished_job_registry.add(job, _BATCH_SECONDS, pipeline)
                else:
                    # Longer than the job lasts, or RQ would call a killed runner's batch failed.
                    seconds = 2 * _BATCH_SECONDS
                    queue.started_job_registry.add_execution(execution, pipeline, seconds)
                pipeline.sadd(queue.redis_queues_keys, queue.key)
                pipeline.execute()

    def keep_failed(self, webhook: Webhook, reason: str) -> None:
        try:
            with self.queue(f"webhooks:{webhook.host}") as queue:
                job = queue.create_job(
                    DELIVER_WEBHOOK,
                    (webhook.id, webhook.url, webhook.body),
                    job_id=webhook.id,
                    description=webhook.description,
                    status=JobStatus.FAILED,
                )
                queue.failed_job_registry.cleanup()
                queue.failed_job_registry.add(job, FAILED_SECONDS, reason)
                Result.create_failure(job, FAILED_SECONDS, reason)
                queue.connection.sadd(queue.redis_queues_keys, queue.key)
        except (BlockqError, RedisError) as error:
            log.warning("%s is not kept in RQ's failed registry: %s", webhook.description, error)
