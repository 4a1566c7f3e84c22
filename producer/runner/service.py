"""`blockq jobs`: turns unfinished batches and due webhooks into RQ jobs, and runs them."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from redis import OutOfMemoryError, Redis, RedisError
from rq import Queue, Retry, get_current_job

from blockq.producer.runner.batch_run import BatchRun
from blockq.producer.runner.deliveries import DELIVER_WEBHOOK, Deliveries
from blockq.producer.runner.rq_parts import ThreadWorker, enqueue_due_retries, job_class, open_queue
from blockq.producer.runner.webhooks import Webhooks
from blockq.producer.sdk.core import Core
from blockq.protocol.errors import BlockqError, QueueFull, SetupError, Unavailable
from blockq.settings.folders import default_url
from blockq.settings.http import JobsSettings
from blockq.settings.queue import QueueSettings
from blockq.store import webhook_hosts
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.catalog import DAY
from blockq.store.durability import server_info
from blockq.store.link import Link
from blockq.store.queue import presence
from blockq.store.queue.roster import process_name

log = logging.getLogger(__name__)

RUN_BATCH = "blockq.run_batch"  # jobs in Redis carry this name, so it stays as it is

_BATCH_THREADS = 4
_BATCH_RETRY_SECONDS = [1, 5, 30]
_TURN_SECONDS = 0.5  # how long a job keeps its thread while other batches wait for one
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_DISPATCH_SECONDS, _TIDY_SECONDS, _EXIT_SECONDS = 0.2, 5.0, 2.0


def run_jobs(queue: QueueSettings, settings: JobsSettings, stop: threading.Event) -> None:
    """Return when `stop` is set. It waits for a Redis that is not there yet."""
    for name in ("rq", "rq.worker", "httpx"):  # they log every job, and whole URLs
        logging.getLogger(name).setLevel(logging.WARNING)
    url = queue.redis or default_url()
    with (
        closing(Webhooks(settings)) as webhooks,
        closing(Core(url, queue.queue)) as core,
        closing(Link(settings.rq_redis or url, queue.queue)) as rq_link,
        suppress(Unavailable),  # raised only once `stop` is set
    ):
        if (
            rq_link.retry_until_back(lambda: server_info(rq_link), stop=stop).get("cluster_enabled")
            == "1"
        ):
            raise SetupError(
                f"RQ cannot run on the Redis Cluster at {rq_link.address.shown}: "
                "give --rq-redis the URL of a single Redis; the queue stays on the Cluster"
            )
        log.info("running the batches and webhooks of queue %r", queue.queue)
        _JobService(core, rq_link, webhooks, stop).run()


def rq_queue_name(queue: str, kind: str) -> str:
    return f"blockq:{queue}:{kind}"


class _JobService:
    def __init__(
        self, core: Core, rq_link: Link, webhooks: Webhooks, stop: threading.Event
    ) -> None:
        self._link, self._rq_link, self._stop = core.link, rq_link, stop
        self._core, self._batches = core, Batches(core.link)
        self._webhook_hosts = webhooks.hosts
        self._deliveries = Deliveries(core, webhooks, self._attempt, stop)
        self._jobs = job_class(
            {RUN_BATCH: self._run_batch, DELIVER_WEBHOOK: self._deliveries.deliver}
        )
        self._local = threading.local()
        self._complaint_at = 0.0

    def run(self) -> None:
        deliveries = self._deliveries
        loops: list[tuple[str, Callable[[Queue], None]]] = [
            ("batches", self._dispatch_batches),
            ("batches", partial(self._tend, lambda queue: [queue])),
            *[("batches", self._work)] * _BATCH_THREADS,
            ("webhooks", deliveries.relay),
            ("webhooks", deliveries.staff),
            ("webhooks", partial(self._tend, deliveries.queues_in_use)),
        ]
        threads = [threading.Thread(target=self._keep, args=loop, daemon=True) for loop in loops]
        for thread in threads:
            thread.start()
        self._show_presence()
        deadline = time.monotonic() + _EXIT_SECONDS  # what is cut off is taken up as after a kill
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _show_presence(self) -> None:
        """Until `stop` is set."""
        name = process_name()
        while not self._stop.is_set():
            with suppress(BlockqError, RedisError):  # again and again, since Redis may lose it
                webhook_hosts.publish(self._link, self._webhook_hosts)
            with suppress(BlockqError, RedisError):
                presence.runner_is_here(self._link, name)
            self._stop.wait(1)
        with suppress(BlockqError, RedisError):
            presence.runner_has_left(self._link, name)

    def _keep(self, kind: str, loop: Callable[[Queue], None]) -> None:
        """Run a loop, with a new connection after each failure: the master may be another."""
        while not self._stop.is_set():
            self._attempt(rq_queue_name(self._link.keys.queue, kind), loop)

    def _attempt(self, queue_name: str, loop: Callable[[Queue], None]) -> None:
        connection: Redis | None = None
        try:
            connection = self._rq_link.client()
            loop(open_queue(queue_name, connection, self._jobs))
        except Exception as error:
            if time.monotonic() >= self._complaint_at and not self._stop.is_set():
                self._complaint_at = time.monotonic() + 10
                known = isinstance(error, BlockqError | RedisError)
                log.warning("%s; trying again", error, exc_info=not known)
            self._stop.wait(0.5)
        finally:
            if connection:
                connection.connection_pool.disconnect()

    def _work(self, queue: Queue) -> None:
        self._local.worker = ThreadWorker(queue)
        self._local.worker.work_until(self._stop)

    def _tend(self, family: Callable[[Queue], list[Queue]], first: Queue) -> None:
        tidy_at = 0.0
        while not self._stop.wait(1):
            if first.connection.set(f"{first.key}:tending", 1, nx=True, px=900):  # one process does
                queues = family(first)
                for queue in queues:
                    enqueue_due_retries(queue)
                if time.monotonic() >= tidy_at:
                    tidy_at = time.monotonic() + _TIDY_SECONDS
                    for queue in queues:
                        ThreadWorker(queue).tidy()

    def _dispatch_batches(self, queue: Queue) -> None:
        while not self._stop.wait(_DISPATCH_SECONDS):
            unheld = self._batches.unheld(256)
            if not unheld:
                continue
            try:
                if queue.count:  # those that wait go first, unless a full Redis is why they wait
                    queue.connection.set(f"{queue.key}:writable", 1, px=1)
                    continue
                for batch_id in unheld[:_BATCH_THREADS]:
                    self._enqueue_batch(queue, batch_id)
            except (QueueFull, OutOfMemoryError):
                self._work_without_rq(unheld)

    def _enqueue_batch(self, queue: Queue, batch_id: str) -> None:
        job_id = f"{batch_id}-{os.urandom(4).hex()}"
        if self._batches.hold(batch_id, job_id):
            queue.enqueue_call(
                RUN_BATCH,
                (batch_id,),
                job_id=job_id,
                description=f"batch {batch_id}",
                retry=Retry(len(_BATCH_RETRY_SECONDS), _BATCH_RETRY_SECONDS),
                result_ttl=60,
                failure_ttl=DAY,
            )

    def _work_without_rq(self, batch_ids: list[str]) -> None:
        """RQ stops at maxmemory, but a batch must be able to end: only that frees its input."""
        for batch_id in batch_ids:
            run = BatchRun(self._core)
            while (batch := self._batches.get(batch_id)) and not batch.ended:
                if not run.advance(batch) or self._stop.is_set():
                    break

    def _run_batch(self, batch_id: str) -> None:
        """Work on a batch until it ends, or until another needs the thread."""
        job, worker, run = get_current_job(), self._local.worker, BatchRun(self._core)
        assert job
        turn_ends, pause = time.monotonic() + _TURN_SECONDS, _SHORTEST_PAUSE
        while self._batches.hold(batch_id, job.id):
            batch = self._batches.get(batch_id)
            if batch is None or batch.ended:
                return self._batches.release(batch_id, finished=True)
            busy = run.advance(batch)
            counts = {"total": batch.total, "completed": batch.completed, "failed": batch.failed}
            worker.report(job, {"status": batch.status, **counts})
            if batch.ended:
                done = (batch_id, batch.status, batch.completed, batch.failed)
                log.info("batch %s is %s: %d rows done, %d failed", *done)
                continue
            pause = _SHORTEST_PAUSE if busy else min(2 * pause, _LONGEST_PAUSE)
            stopping = self._stop.wait(0 if busy else pause)
            if stopping or (time.monotonic() >= turn_ends and worker.queues[0].count):
                return self._batches.release(batch_id, finished=False)
        return None
