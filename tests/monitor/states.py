"""Puts a queue into the states that an operator meets."""

import resource
import signal
from contextlib import contextmanager

from blockq.protocol import codec
from blockq.protocol.request import Request
from blockq.store.batch_api.files import File
from blockq.store.batch_api.record import Batch
from blockq.store.jobs.record import Controls, Heading, JobRecord, Progress
from tests.support.servers import eventually


def await_sealed(link, count):
    eventually(lambda: link.call("HLEN", link.keys["records"]) == count)


def bury(link, **fields):
    """A dead letter. tests/faults makes real ones, by killing workers."""
    sealed = codec.Sealed(codec.FORMAT, Request(**fields), 1000 * int(link.call("TIME")[0]))
    link.call("HSET", link.keys["dead"], fields["id"], codec.encode_sealed(sealed))


def send_in_the_past(link, seconds, inbox="in", **fields):
    accepted = 1000 * (int(link.call("TIME")[0]) - seconds)
    flat = [part for pair in fields.items() for part in pair]
    link.call("XADD", link.keys[inbox], f"{accepted}-0", *flat)


def send_many(link, count, tenants=1):
    stream = link.keys["in"]
    link.pipeline(
        [("XADD", stream, "*", "prompt", "a", "tenant", f"t{n % tenants}") for n in range(count)]
    )


def job_record(name, rows, sent=0, kind="batch", seen_at=0):
    return JobRecord(
        heading=Heading(id=name, kind=kind, tenant="t", name=name),
        controls=Controls(),
        progress=Progress(rows=rows, unsent={"": rows - sent}),
        outcome=None,
        created_at=0,
        seen_at=seen_at,
        read_at=seen_at,
    )


def batch_record(name, total, **fields):
    file = File(
        id="f",
        tenant="t",
        filename="f",
        purpose="batch",
        created_at=0,
        expires_at=0,
        size=0,
        chunks=0,
    )
    fixed = {"endpoint": "", "input": file, "completion_window": "24h", "expires_at": 0}
    usual = {"tenant": "t", "status": "in_progress", "created_at": 0}
    return Batch(id=name, total=total, **fixed, **usual | fields)


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def survive_a_full_disk(server):
    """Starts it again, without the signal that ends a process whose file is over the limit."""
    server._command = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh", *server._command]
    server.restart()


@contextmanager
def full_disk(server):
    pid = server.process.pid
    before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
