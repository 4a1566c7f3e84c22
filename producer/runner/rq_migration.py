"""Moves webhooks that wait as RQ jobs into the schedule.

Earlier releases kept them there: at first in one queue, and then in one for each host, named after
it. A failed job that somebody requeues waits there too.
"""

import re
import time
from collections.abc import Iterator
from contextlib import suppress

from rq import Queue
from rq.exceptions import DeserializationError
from rq.job import Job
from rq.serializers import JSONSerializer

from blockq.producer.runner.deliveries import RETRY_SECONDS
from blockq.producer.runner.rq_view import DELIVER_WEBHOOK, RqView
from blockq.store import webhook_schedule
from blockq.store.link import Link
from blockq.store.webhook_hosts import address_of
from blockq.store.webhook_schedule import Webhook

_HOST = (
    r"(:([^:]+|[0-9a-f:.]+):\d+)?"  # exact, since another queue's name may begin with this one's
)


def migrate_webhooks(view: RqView, link: Link) -> None:
    """A job is deleted only once the schedule has its webhook, so this is safe to repeat."""
    with view.queue("webhooks") as common:
        for queue in Queue.all(common.connection, serializer=JSONSerializer):
            if re.fullmatch(re.escape(common.name) + _HOST, queue.name):
                _migrate_queue(queue, link)
        common.connection.delete(f"{common.key}:hosts")


def _migrate_queue(queue: Queue, link: Link) -> None:
    now = time.time()
    for job_id, due_at in _unfinished(queue):
        job = queue.fetch_job(job_id)
        if job and (webhook := _webhook_of(job)):
            webhook_schedule.add(link, webhook, max(0, due_at - now))
            job.delete()
        queue.intermediate_queue.remove(job_id)
    # The marks of killed runners. RQ's own `cleanup` would call whatever callback a job names.
    queue.connection.zremrangebyscore(queue.started_job_registry.key, 0, now)


def _unfinished(queue: Queue) -> Iterator[tuple[str, float]]:
    """Each job's id, and when it is due."""
    taken = queue.started_job_registry.get_job_ids(cleanup=False)
    for job_id in (*taken, *queue.intermediate_queue.get_job_ids(), *queue.get_job_ids()):
        yield job_id, 0
    for raw_id, due_at in queue.connection.zscan_iter(queue.scheduled_job_registry.key):
        yield raw_id.decode(), due_at


def _webhook_of(job: Job) -> Webhook | None:
    """None for any other job. Its function's name is only compared, and never imported."""
    with suppress(DeserializationError, ValueError):
        match job.func_name == DELIVER_WEBHOOK and job.args:
            case [str(message_id), str(url), str(body)]:
                host, port = address_of(url)
                return Webhook(
                    id=message_id,
                    host=f"{host}:{port}",
                    url=url,
                    body=body,
                    description=job.description or message_id,
                    failures=len(RETRY_SECONDS) - (job.retries_left or 0),
                )
    return None
