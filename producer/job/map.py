"""`map`: a result for each row, in input order. A collection is planned, and a stream is not."""

import asyncio
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sized,
)
from typing import Any

from blockq.producer.job.job import Job
from blockq.producer.job.plan import Item
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.image_files import with_image_data
from blockq.producer.sdk.sender import Outgoing
from blockq.protocol import codec
from blockq.protocol.errors import InvalidRequest, Unavailable, shown
from blockq.protocol.fields import INPUTS, applies, over_defaults, owner
from blockq.protocol.request import parse_request
from blockq.protocol.result import Result, refusal_result

TextOrFields = str | Mapping[str, Any]
_Checked = Item[None] | Result


def map_rows(
    core: Core, rows: Iterable[TextOrFields], defaults: Mapping[str, Any]
) -> Generator[Result]:
    _check_defaults(defaults)
    return _results(_job(core, rows), (_checked(row, defaults) for row in rows))


def map_rows_async(
    core: Core,
    rows: Iterable[TextOrFields] | AsyncIterable[TextOrFields],
    defaults: Mapping[str, Any],
) -> AsyncGenerator[Result]:
    _check_defaults(defaults)
    if isinstance(rows, Sized) and not isinstance(rows, AsyncIterable):
        return _results_async(_job(core, rows), (_checked(row, defaults) for row in rows))
    # A generator may belong to the event loop's thread, as a database's cursor does.
    stream = (_checked(row, defaults) async for row in _each(rows))
    return _results_async(_job(core, stream), stream)


def _job(core: Core, rows: object) -> Job[None, Result]:
    total = len(rows) if isinstance(rows, Sized) else None
    return Job(lambda: core, lambda _, result: result, planned=total is not None, total=total)


def _results(job: Job[None, Result], rows: Iterator[_Checked]) -> Generator[Result]:
    try:
        while not job.done:
            yield from _turn(job, rows)
            time.sleep(job.pause())
    finally:
        _end(job)


async def _results_async(
    job: Job[None, Result], rows: Iterator[_Checked] | AsyncIterator[_Checked]
) -> AsyncGenerator[Result]:
    turn, unread = None, rows if isinstance(rows, Iterator) else None
    try:
        while not job.done:
            if isinstance(rows, AsyncIterator):
                await job.read_async(rows)
            turn = asyncio.ensure_future(asyncio.to_thread(_turn, job, unread))
            for result in await asyncio.shield(turn):
                yield result
            await asyncio.sleep(job.pause())
    finally:
        if turn:  # a thread goes on when its task is cancelled
            await asyncio.wait([turn])
        await asyncio.to_thread(_end, job)


def _turn(job: Job[None, Result], rows: Iterator[_Checked] | None) -> list[Result]:
    if rows:
        job.read(rows)
    try:
        job.advance()
    except Unavailable:
        if not job.any_in_queue:  # or else it waits as a Handle does, through any outage
            raise
    ready = job.ready()
    if job.blocked and not ready:
        raise job.blocked
    return ready


def _end(job: Job[None, Result]) -> None:
    job.abandon()
    job.close()


async def _each(
    rows: Iterable[TextOrFields] | AsyncIterable[TextOrFields],
) -> AsyncIterator[TextOrFields]:
    if isinstance(rows, AsyncIterable):
        async for row in rows:
            yield row
    else:
        for row in rows:
            yield row


def _check_defaults(defaults: Mapping[str, Any]) -> None:
    """A wrong default is the caller's mistake, and no row's."""
    if "messages" not in defaults and "prompt_token_ids" not in defaults:
        for kind in {owner(name) for name in defaults}:
            inputs = dict.fromkeys(("prompt",) if kind == "generate" else INPUTS[kind], "-")
            parse_request(inputs | {k: v for k, v in defaults.items() if applies(k, kind)})


def _checked(row: TextOrFields, defaults: Mapping[str, Any]) -> _Checked:
    fields = dict(defaults)
    try:
        if isinstance(row, str):
            fields = over_defaults({"prompt": row}, defaults)
        elif isinstance(row, Mapping):
            fields = over_defaults({k: v for k, v in row.items() if v is not None}, defaults)
        else:
            raise InvalidRequest(f"a row must be text or a dict of fields, not {shown(row)}")
        return Item(None, Outgoing.of(with_image_data(fields)), "id" in fields)
    except InvalidRequest as error:
        kept = codec.salvage(fields)
        return refusal_result(kept.id or "", error, kept.metadata)
