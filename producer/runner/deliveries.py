"""Takes due webhooks through RQ. Each host has its own queue and threads, and delays no other."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from redis import RedisError
from rq import Queue, Retry
from rq.exceptions import DuplicateJobError

from blockq.producer.runner.rq_parts import ThreadWorker, open_queue
from blockq.producer.runner.webhooks import NotDelivered, Webhooks
from blockq.producer.sdk.core import Core
from blockq.protocol import codec
from blockq.protocol.errors import BlockqError, Code, InvalidRequest
from blockq.protocol.result import error_result
from blockq.store import webhook_hosts
from blockq.store.batch_api.catalog import DAY
from blockq.store.queue.results import DueWebhook, due_webhooks, webhook_is_taken

log = logging.getLogger(__name__)

DELIVER_WEBHOOK = "blockq.deliver_webhook"  # jobs in Redis carry this name, so it stays as it is
RETRY_SECONDS = [1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400]

_THREADS_PER_HOST = 8
_SHARED_THREADS = 64  # beyond these, a host gets only one
_MOST_THREADS = 256
_LOOK_SECONDS = 0.2

Attempt = Callable[[str, Callable[[Queue], None]], None]


class Deliveries:
    """`attempt` runs a function on the RQ queue of some name, with a connection of its own.

    The `common` queue is where earlier releases put all webhooks. The hosts' are named after it.
    """

    def __init__(
        self, core: Core, webhooks: Webhooks, attempt: Attempt, stop: threading.Event
    ) -> None:
        self._core, self._webhooks, self._attempt, self._stop = core, webhooks, attempt, stop
        self._threads: dict[str, list[threading.Thread]] = {}
        self._enqueued = threading.Event()

    def deliver(self, message_id: str, url: str, body: str) -> None:
        """The job."""
        link, host = self._core.link, self._webhooks.hosts.check(url)
        try:
            self._webhooks.deliver(message_id, url, body)
        except NotDelivered as error:
            with suppress(BlockqError, RedisError):
                webhook_hosts.note_failure(link, host, str(error))
            raise
        with suppress(BlockqError, RedisError):  # or else the webhook would be sent again
            webhook_hosts.note_delivery(link, host)

    def relay(self, common: Queue) -> None:
        """An entry is deleted only once RQ has its job, whose id stops it being enqueued twice."""
        while not self._stop.is_set():
            for due in due_webhooks(self._core.link, 1000):
                self._enqueue(common, due)
                webhook_is_taken(self._core.link, due)

    def staff(self, common: Queue) -> None:
        """Start threads for the queues in which jobs wait. A thread ends when it finds none."""
        while not self._stop.is_set():
            self._enqueued.clear()
            queues = _queues(common)
            with common.connection.pipeline(transaction=False) as pipeline:
                for queue in queues:
                    pipeline.llen(queue.key)
                for queue, waiting in zip(queues, pipeline.execute(), strict=True):
                    if waiting:
                        self._add_thread(queue.name)
            self._enqueued.wait(_LOOK_SECONDS)
        for threads in self._threads.values():
            for thread in threads:
                thread.join()

    def queues_in_use(self, common: Queue) -> list[Queue]:
        """A host's queue is forgotten a day after its last job."""
        queues, connection, now = _queues(common), common.connection, time.time()
        for queue in queues[1:]:
            registries = (queue.scheduled_job_registry, queue.started_job_registry)
            if connection.exists(queue.key, *(registry.key for registry in registries)):
                connection.zadd(_index(common), {queue.name: now})
        connection.zremrangebyscore(_index(common), "-inf", now - DAY)
        return queues

    def _add_thread(self, name: str) -> None:
        alive = {key: [*filter(threading.Thread.is_alive, t)] for key, t in self._threads.items()}
        self._threads = {key: threads for key, threads in alive.items() if threads}
        own, total = self._threads.setdefault(name, []), sum(map(len, alive.values()))
        if len(own) < _THREADS_PER_HOST and total < (_SHARED_THREADS if own else _MOST_THREADS):
            own.append(threading.Thread(target=self._attempt, args=(name, self._work), daemon=True))
            own[-1].start()

    def _work(self, queue: Queue) -> None:
        ThreadWorker(queue).work_until(self._stop, or_idle=True)

    def _enqueue(self, common: Queue, due: DueWebhook) -> None:
        link, request_id = self._core.link, due.request_id
        try:
            name = f"{common.name}:{self._webhooks.hosts.check(due.url)}"
        except InvalidRequest as error:  # it was accepted before the queue knew these hosts
            log.warning("the webhook of request %r is dropped: %s", request_id, error)
            webhook_hosts.note_drop(link)
            return
        message_id = "msg_" + codec.digest(" ".join([link.keys["webhooks"], *due]).encode())
        # The job carries the result, because its retries may outlast the result's ttl.
        result = self._core.sender.results([request_id])[0] or error_result(
            request_id, Code.NOT_FOUND, "the request has ended, but its result has expired since"
        )
        common.connection.zadd(_index(common), {name: time.time()})
        with suppress(DuplicateJobError):
            open_queue(name, common.connection, common.job_class).enqueue_call(
                DELIVER_WEBHOOK,
                (message_id, due.url, msgspec.json.encode(result.to_dict()).decode()),
                job_id=message_id,
                unique=True,
                description=f"the webhook of request {request_id!r}",
                retry=Retry(len(RETRY_SECONDS), RETRY_SECONDS),
                result_ttl=60,
                failure_ttl=7 * DAY,
            )
        self._enqueued.set()


def _queues(common: Queue) -> list[Queue]:
    names: Any = common.connection.zrange(_index(common), 0, -1)
    hosts = (open_queue(name.decode(), common.connection, common.job_class) for name in names)
    return [common, *hosts]


def _index(common: Queue) -> str:
    return f"{common.key}:hosts"
