"""`blockq jobs`: runs a queue's kept jobs and batches, and sends its webhooks."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from redis import RedisError

from blockq.producer.runner.batch.host import BatchHost
from blockq.producer.runner.deliveries import Deliveries
from blockq.producer.runner.kept.host import KeptHost
from blockq.producer.runner.loops import Loops
from blockq.producer.runner.pool import Pool
from blockq.producer.runner.rq_migration import migrate_webhooks
from blockq.producer.runner.rq_view import RqView
from blockq.producer.runner.webhooks import Webhooks
from blockq.producer.sdk.core import Core
from blockq.producer.threads import tune_for_threads
from blockq.protocol.errors import BlockqError, Unavailable
from blockq.settings.folders import default_url
from blockq.settings.queue import QueueSettings
from blockq.settings.runner import JobsSettings
from blockq.store import webhook_hosts
from blockq.store.batch_api.adoption import adopt_batches
from blockq.store.batch_api.record import BATCH
from blockq.store.durability import server_info
from blockq.store.kept.parts import KEPT
from blockq.store.link import Link
from blockq.store.queue.roster import process_name, runner_has_left, runner_is_here

log = logging.getLogger(__name__)

_VIEW_SECONDS, _MIGRATION_SECONDS = 0.5, 10.0
_EXIT_SECONDS = 2.0  # what is cut off after this is taken up as after a kill


def run_jobs(queue: QueueSettings, settings: JobsSettings, stop: threading.Event) -> None:
    """Return when `stop` is set. It waits for a Redis that is not there yet."""
    logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs whole URLs
    tune_for_threads()
    name, loops = process_name(), Loops(stop)
    with (
        suppress(Unavailable),  # raised only once `stop` is set
        closing(Webhooks(settings)) as webhooks,
        closing(Core(queue.redis or default_url(), queue.queue)) as core,
        _open_view(core.link, settings, stop) as view,
        closing(BatchHost(core.link, view)) as batches,
    ):
        log.info("running the kept jobs, batches and webhooks of queue %r", queue.queue)
        link = core.link
        kept = KeptHost(core, name, settings)
        kept.start(loops)
        pool = Pool(link, name, loops, {BATCH: batches.open, KEPT: kept.open})
        pool.start()
        loops.start(partial(adopt_batches, link), _MIGRATION_SECONDS)
        Deliveries(link, webhooks, loops, view, settings.max_webhooks_mb).start()
        if view:
            loops.start(view.write_progress, _VIEW_SECONDS)
            loops.start(partial(migrate_webhooks, view, link), _MIGRATION_SECONDS)
        while not stop.is_set():
            with suppress(BlockqError, RedisError):  # again and again, since Redis may lose it
                webhook_hosts.publish(link, webhooks.hosts)
            with suppress(BlockqError, RedisError):
                runner_is_here(link, name)
            stop.wait(1)
        loops.join(_EXIT_SECONDS)
        with suppress(BlockqError, RedisError):
            pool.close()
            runner_has_left(link, name)


@contextmanager
def _open_view(
    link: Link, settings: JobsSettings, stop: threading.Event
) -> Iterator[RqView | None]:
    """None on a Cluster with no other Redis beside it, since RQ cannot keep its keys there."""
    info = link.retry_until_back(lambda: server_info(link), stop=stop)
    if info.get("cluster_enabled") == "1" and not settings.rq_redis:
        yield None
        return
    with (
        closing(Link(settings.rq_redis or link.url, link.keys.queue)) as rq_link,
        closing(RqView(rq_link)) as view,
    ):
        yield view
