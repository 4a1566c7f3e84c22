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
            return _join(link, rival, heading, digest, deadline)
    try:
        link.retry(lambda: parts.begin(heading.tenant, digest, content.size, content.longest))
        _stage(parts, content)
    except BaseException:
        with suppress(BlockqError):
            parts.discard()
        raise

    def enlist() -> JobRecord | None:
        """All of it again after an outage, in which Redis may have lost its last writes."""
        ledger = _stage(parts, content)
        named = jobs.add(heading, Progress(rows=rows), provenance)
        if named != heading.id:
            return jobs.get(named)
        if deadline is not None:
            jobs.set_deadline(heading.id, deadline)
        parts.offer(ledger)
        return jobs.get(named)

    record = link.retry(enlist)
    if record and record.id == heading.id:
        return record
    link.retry(parts.discard)
    if not record:
        raise SetupError(f"job {shown(heading.name)} has just been removed")
    return _join(link, record, heading, digest, deadline)


def _join(
    link: Link, rival: JobRecord, own: Heading, digest: str, deadline: float | None
) -> JobRecord:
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
    if own.priority != rival.heading.priority:
        link.retry(lambda: Jobs(link).set_priority(rival.id, own.priority))
    if not rival.ended:  # its own client may have been killed just before this
        link.retry(lambda: parts.offer(ledger))
    return rival


def _stage(parts: Parts, content: Content) -> Ledger:
    """Every part that the ledger lacks, also one that it has lost. It waits for room."""
    link, warn_at = parts.link, time.monotonic() + _QUIET_SECONDS
    counts = {series: spool.count_parts() for series, spool in content.spools.items()}
    while True:
        try:
            ledger = link.retry(lambda: _renewed(parts))
            lacking = [each for each, count in counts.items() if ledger.parts.get(each, 0) < count]
            if not lacking:
                return ledger
            if ledger.has_room:
                series, number = lacking[0], ledger.parts.get(lacking[0], 0)
                part = content.spools[series].part(number)
                link.retry(partial(parts.stage, series, number, part))
                warn_at = max(warn_at, time.monotonic() + _QUIET_SECONDS)
                continue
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
        raise SetupError(
            "the hand-over has stood still for too long, or Redis has lost it: try again"
        )
    return ledger
