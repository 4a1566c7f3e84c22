"""What only a kept job can have done to it: running its failed rows again, and removing it."""

import time
from functools import partial

from msgspec.structs import replace

from blockq.producer.sdk.sender import Outgoing, Sender
from blockq.protocol.errors import SetupError, shown
from blockq.protocol.request import Request
from blockq.store.jobs.record import JobRecord
from blockq.store.jobs.records import Jobs
from blockq.store.kept import transfer
from blockq.store.kept.parts import KEPT, Ledger, Parts, broken_off
from blockq.store.link import Link
from blockq.store.queue.roster import live_runners

_DELETE_SECONDS = 3.0  # for which `remove` waits to see the store freed


def ledger_of(link: Link, record: JobRecord) -> Ledger:
    name, kind = shown(record.heading.name), record.heading.kind
    if kind != KEPT:
        raise SetupError(
            f"job {name} is a {kind}, whose results are not kept here; "
            "a kept job comes from `blockq run --detach` or `client.start`"
        )
    if not (ledger := link.retry(Parts(link, record.id).ledger)):
        raise SetupError(f"job {name} has been removed")
    return ledger


def retry(link: Link, record: JobRecord) -> None:
    """Its failed rows run again, and those that it has not come to, whatever its state."""
    ledger, parts = ledger_of(link, record), Parts(link, record.id)
    progress = replace(record.progress, failed=0, failures=[], note="", stuck=False)
    link.retry(lambda: parts.retry(ledger.retries + 1))
    link.retry(lambda: Jobs(link).reopen(record.id, progress))
    link.retry(lambda: parts.offer(ledger))


def remove(link: Link, record: JobRecord) -> None:
    """The record goes last, so that a removal which is cut off can be seen, and repeated."""
    parts = Parts(link, record.id)
    withdraw(Sender(link), link.retry(parts.discard))
    link.retry(lambda: Jobs(link).remove(record.id))
    until = time.monotonic() + _DELETE_SECONDS * bool(link.retry(lambda: live_runners(link)))
    while time.monotonic() < until and not link.retry(partial(transfer.is_deleted, parts)):
        time.sleep(0.05)


def withdraw(sender: Sender, in_flight: dict[str, str | None]) -> None:
    """Take a job's rows out of the queue, with their results."""
    requests = (Request(id=each, webhook=webhook) for each, webhook in in_flight.items())
    sender.cancel_sent([Outgoing(each.id or "", each, b"") for each in requests])
    sender.forget([each for each, webhook in in_flight.items() if not webhook])


def settle_broken_off(link: Link) -> None:
    """A job that has reached the list is offered to the runners. Of any other, nothing stays."""
    for job_id in broken_off(link):
        parts = Parts(link, job_id)
        if Jobs(link).get(job_id) and (ledger := parts.ledger()):
            parts.offer(ledger)
        else:
            parts.discard()
