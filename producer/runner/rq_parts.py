"""RQ, set up to run in threads and to run nothing but the functions that it is handed."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from redis import Redis
from rq import Queue, SimpleWorker
from rq.exceptions import DequeueTimeout
from rq.job import Job
from rq.registry import clean_registries
from rq.serializers import JSONSerializer
from rq.timeouts import TimerDeathPenalty
from rq.worker_registration import clean_worker_registry

from blockq.protocol.errors import BlockqError
from blockq.protocol.request import shown

log = logging.getLogger(__name__)

ABANDONED_SECONDS = 20  # longer than a webhook takes; after this RQ retries a killed runner's job


def job_class(functions: Mapping[str, Callable[..., None]]) -> type[Job]:
    class OwnJob(Job):
        """A plain job imports and calls whatever its data in Redis names, callbacks included."""

        success_callback = failure_callback = stopped_callback = None

        @property
        def func(self) -> Callable[..., None]:
            name = self.func_name or ""
            if name not in functions:
                raise BlockqError(f"the function {shown(name)} is not one of blockq's own")
            return functions[name]

        def send_webhooks(self, *_: Any, **__: Any) -> None:
            """RQ's own, which would go to any host."""

    return OwnJob


def open_queue(name: str, connection: Redis, jobs: type[Job]) -> Queue:
    return Queue(
        name,
        connection,
        default_timeout=-1,  # each function bounds its own waits
        job_class=jobs,
        serializer=JSONSerializer,
        death_penalty_class=TimerDeathPenalty,
    )


class ThreadWorker(SimpleWorker):
    death_penalty_class = TimerDeathPenalty  # the default needs the main thread

    def __init__(self, queue: Queue) -> None:
        super().__init__(
            [queue],
            connection=queue.connection,
            job_class=queue.job_class,
            serializer=JSONSerializer,
            worker_ttl=ABANDONED_SECONDS,
        )

    def work_until(self, stop: threading.Event, or_idle: bool = False) -> None:
        """In place of `work`, which takes over the signals and hides Redis's errors."""
        beat_at = 0.0
        while not stop.is_set():
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + ABANDONED_SECONDS / 4
                if not self.connection.hexists(self.key, "birth"):  # at first, or after a FLUSHALL
                    self.connection.delete(self.key)
                    self.register_birth()  # type: ignore[no-untyped-call]
                self.heartbeat()
            found = None
            with suppress(DequeueTimeout):
                found = Queue.dequeue_any(
                    self.queues,
                    1,
                    self.connection,
                    self.job_class,
                    self.serializer,
                    self.death_penalty_class,
                )
            if found:
                self.execute_job(*found)
            elif or_idle:
                break
        self.register_death()  # type: ignore[no-untyped-call]

    def get_heartbeat_ttl(self, job: Job, working_time: float = 0.0) -> int:
        return ABANDONED_SECONDS

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        """RQ's own logs the job's arguments, and a webhook's hold the generated text."""
        error, then = exc_info[1], "it will be retried" if job.retries_left else "giving up"
        trace = None if isinstance(error, BlockqError) else error
        log.warning("%s failed: %s; %s", job.description, error, then, exc_info=trace)

    def report(self, job: Job, progress: Mapping[str, Any]) -> None:
        """Show a long job's progress in its `meta`, and that it is alive."""
        job.meta.update(progress)
        job.save_meta()
        if self.execution:
            self.maintain_heartbeats(job, self.execution)

    def tidy(self) -> None:
        """Retry the jobs of dead runners. RQ's own takes a lock that outlives a kill by 15 min."""
        (queue,) = self.queues
        clean_registries(queue)
        clean_worker_registry(queue)
        queue.intermediate_queue.cleanup(self, queue)


def enqueue_due_retries(queue: Queue) -> None:
    """The work of RQ's scheduler, which would need a process of its own."""
    registry = queue.scheduled_job_registry
    for job_id in registry.get_jobs_to_schedule():
        job = queue.fetch_job(job_id)
        with queue.connection.pipeline() as pipeline:
            pipeline.multi()
            registry.remove(job_id, pipeline=pipeline)
            if job:
                queue.enqueue_job(job, pipeline=pipeline)
            pipeline.execute()
