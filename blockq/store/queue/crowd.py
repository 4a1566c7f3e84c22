"""What a job meets in a model's partition, by which it sizes its window."""

from typing import NamedTuple

from blockq.protocol.fields import PRIORITIES, Priority
from blockq.store.link import Link
from blockq.store.queue.roster import kv_tokens_of, workers_of


class Crowd(NamedTuple):
    kv_tokens: int = 0  # that the workers' caches keep; 0 if they do not say
    running: int = 0  # requests, in all workers
    in_lane: int = 0  # unfinished requests of one tenant and priority, which are served in order
    workers: int = 1


def crowd_in(link: Link, partition: str, priority: Priority, tenant: str) -> Crowd:
    lane = f"{PRIORITIES.index(priority) + 1}{tenant}"
    workers = workers_of(link, partition)
    return Crowd(
        kv_tokens_of(link, partition),
        sum(worker.running for worker in workers),
        int(link.call("HGET", link.keys.of(partition, "backlog"), lane) or 0),
        max(len(workers), 1),
    )
