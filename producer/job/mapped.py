"""`map` over a collection, as a planned job."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator

from blockq.producer.job.job import Job
from blockq.protocol.result import Result


def job_results(job: Job[None]) -> Iterator[Result]:
    try:
        while not job.done:
            yield from _turn(job)
            time.sleep(job.pause())
    finally:
        _abandon(job)


async def job_results_async(job: Job[None]) -> AsyncIterator[Result]:
    turn = None
    try:
        while not job.done:
            turn = asyncio.ensure_future(asyncio.to_thread(_turn, job))
            for result in await asyncio.shield(turn):
                yield result
            await asyncio.sleep(job.pause())
    finally:
        if turn:  # a thread goes on when its task is cancelled
            await asyncio.wait([turn])
        await asyncio.to_thread(_abandon, job)


def _turn(job: Job[None]) -> list[Result]:
    job.read()
    finished = job.advance()
    ready = [result for _, result in job.ready()]
    if job.planned is not None:
        job.planned.kept()
        if not (finished or ready) and (full := job.planned.blocked):
            raise full
    return ready


def _abandon(job: Job[None]) -> None:
    if job.planned:
        job.planned.cancel()
    job.close()
