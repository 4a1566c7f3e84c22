"""Batches that are driven round by round, with no gateway and no pool."""

import json
import time

from blockq.producer.runner.batch.host import HostedBatch
from blockq.store.batch_api import catalog
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.files import CHUNK_BYTES, File, Files
from blockq.store.batch_api.listed import enlist
from blockq.store.batch_api.record import Batch
from blockq.store.batch_api.transaction import Quota, account
from blockq.store.jobs.records import Jobs
from tests.http.services import CHAT, jsonl
from tests.support.servers import eventually


class Driven:
    def __init__(self, core, rows, endpoint=CHAT, tenant="default", quota=1 << 30):
        self.link, self.id = core.link, catalog.new_id("batch_")
        content, files, now = jsonl(rows), Files(core.link), int(time.time())
        file_id, starts = catalog.new_id("file-"), range(0, len(content), CHUNK_BYTES)
        for index, start in enumerate(starts):
            files.write(file_id, index, content[start : start + CHUNK_BYTES])
        shared = {"tenant": tenant, "created_at": now, "expires_at": now + 10**6}
        sizes = {"size": len(content), "chunks": len(starts)}
        file = File(id=file_id, filename="rows.jsonl", purpose="batch", **shared, **sizes)
        files.publish(file)
        shared |= {"defaults": {"priority": "bulk"}, "forced": {"tenant": tenant}}
        shared |= {"completion_window": "24h", "quota": Quota(quota, "--max-stored-mb")}
        batch = Batch(id=self.id, endpoint=endpoint, input=file, **shared)
        Batches(core.link).create(batch)
        enlist(core.link, batch)
        self.hosted = HostedBatch(core, None, batch.offer)

    @property
    def batch(self):
        return Batches(self.link).get(self.id)

    @property
    def job(self):
        return Jobs(self.link).get(self.id)

    def lines(self, output):
        content = Files(self.link).read(output.file_id, range(output.chunks))
        return [json.loads(line) for line in content.splitlines()]


def drive(*batches, until=None):
    """Until all have ended, unless there is another condition."""

    def one_round():
        pauses = [each.hosted.take_turn() for each in batches]
        return until() if until else set(pauses) == {None}

    eventually(one_round)


def charged(link, tenant="default"):
    """The sum in a tenant's account, which must be that of its parts."""
    flat = link.call("HGETALL", account(link, tenant).sizes)
    sizes = dict(zip(flat[::2], map(int, flat[1::2]), strict=True))
    total = sizes.pop(b"", 0)
    assert total == sum(sizes.values())
    return total
