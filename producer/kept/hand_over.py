"""Gives a job to the runners through Redis, a few parts at a time. Only a whole one is listed."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from blockq.producer.kept.content import Content
from blockq.producer.kept.fetch import why_no_part_moves
from blockq.producer.kept.upkeep import settle_broken_off
from blockq.protocol.errors import BlockqError, QueueFull, SetupError, shown
from blockq.store.jobs.record import Heading, JobRecord, Progress
from blockq.store.jobs.records import Jobs
from blockq.store.kept.parts import KEPT, Ledger, Parts
from blockq.store.link import Link

log = logging.getLogger(__name__)

_POLL_SECONDS, _QUIET_SECONDS, _WARN_SECONDS = 0.02, 2.0, 60.0


def hand_over(
    link: Link,
    heading: Heading,
    content: Content,
    rows: int,
    provenance: Mapping[str, Any],
    deadline: float | None,
) -> JobRecord:
    """Returns the new job, or the one of that name which has the same content."""
    jobs, parts, digest = Jobs(link), Parts(link, heading.id), content.digest()
    link.retry(lambda: settle_broken_off(link))
    for rival in link.retry(lambda: jobs.named(heading.name, heading.tenant)):
        if not rival.is_attached:
            return _join(link, rival, digest, deadline)
    try:
        link.retry(lambda: parts.begin(heading.tenant, digest, content.size, content.longest))
        for series, spool in content.spools.items():
            for number, part in enumerate(spool.parts()):
                _stage(parts, series, number, part)
        ledger = link.retry(lambda: _renewed(parts))
    except BaseException:
        with suppress(BlockqError):
            parts.discard()
        raise
    named = link.retry(lambda: jobs.add(heading, Progress(rows=rows), provenance))
    if deadline is not None:
        link.retry(lambda: jobs.set_deadline(heading.id, deadline))
    link.retry(partial(parts.offer, ledger) if named == heading.id else parts.discard)
    if not (record := link.retry(lambda: jobs.get(named))):
        raise SetupError(f"job {shown(heading.name)} has just been removed")
    return record if named == heading.id else _join(link, record, digest, deadline)


def _join(link: Link, rival: JobRecord, digest: str, deadline: float | None) -> JobRecord:
    parts, name = Parts(link, rival.id), shown(rival.heading.name)
    ledger = link.retry(parts.ledger) if rival.heading.kind == KEPT else None
    if not (ledger and ledger.content == digest):
        raise SetupError(
            f"job {name} exists with other content: give another name, or remove it with "
            "`blockq job rm`"
        )
    log.info("job %s exists with the same content, and is %s", name, rival.state)
    if deadline is not None:
        link.retry(lambda: Jobs(link).set_deadline(rival.id, deadline))
    if not rival.ended:  # its own client may have been killed just before this
        link.retry(lambda: parts.offer(ledger))
    return rival


def _stage(parts: Parts, series: str, number: int, part: bytes) -> None:
    """Waits for room, as long as it takes."""
    link, warn_at = parts.link, time.monotonic() + _QUIET_SECONDS
    while True:
        try:
            if (ledger := link.retry(lambda: _renewed(parts))).has_room:
                return link.retry(lambda: parts.stage(series, number, part))
            problem = link.retry(partial(why_no_part_moves, parts, ledger))
        except QueueFull as error:
            problem = str(error)
        if time.monotonic() >= warn_at:
            warn_at = time.monotonic() + _WARN_SECONDS
            log.warning("waiting to hand the job over: %s", problem)
        time.sleep(_POLL_SECONDS)


def _renewed(parts: Parts) -> Ledger:
    parts.stay_pending()
    if not (ledger := parts.ledger()):
        raise SetupError("the hand-over stood still for too long, and was dropped: start it again")
    return ledger
