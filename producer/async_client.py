"""The SDK for asyncio. It mirrors client.py, where each method is described."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from concurrent.futures import Future
from typing import Any, Self

from blockq.producer.core import Core, succeeded
from blockq.producer.ticket import Reading, Ticket, remaining
from blockq.producer.watcher import Entries, Missing
from blockq.producer.window import Row, Window
from blockq.result import Piece, Result


class AsyncHandle:
    """One request. `AsyncClient.handle(id)` gives it again, in any process."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket

    def __repr__(self) -> str:
        return f"AsyncHandle({self.id!r})"

    @property
    def id(self) -> str:
        return self._ticket.id

    async def result(self, timeout: float | None = None) -> Result:
        return await wait_for_result(self._ticket, timeout)

    async def stream(self, timeout: float | None = None) -> AsyncIterator[str]:
        async for piece in read_pieces(self._ticket, timeout):
            if piece.text and not piece.index:
                yield piece.text
        succeeded(await self.result())

    async def cancel(self) -> bool:
        return await asyncio.to_thread(self._ticket.sender.cancel, self.id)


class AsyncClient:
    """Like Client. Any number of tasks can wait at once, on a few connections."""

    def __init__(
        self, url: str | None = None, queue: str = "default", *, replicas: int = 0
    ) -> None:
        self._core = Core(url, queue, replicas)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def submit(self, prompt: str | None = None, **fields: Any) -> AsyncHandle:
        ticket = await asyncio.to_thread(self._core.submit, {"prompt": prompt, **fields})
        return AsyncHandle(ticket)

    async def generate(self, prompt: str | None = None, **fields: Any) -> Result:
        handle = await self.submit(prompt, **fields)
        return succeeded(await handle.result())

    def map(
        self, rows: Iterable[Row] | AsyncIterable[Row], **defaults: Any
    ) -> AsyncIterator[Result]:
        if isinstance(rows, str | dict):
            raise TypeError("map takes many rows; for one request, call generate")
        source = aiter(rows) if isinstance(rows, AsyncIterable) else _each(rows)
        return _drain(self._core.window(defaults), source)

    def handle(self, id: str) -> AsyncHandle:
        return AsyncHandle(self._core.ticket(id))

    async def flush(self) -> None:
        await asyncio.to_thread(self._core.sender.flush)

    async def add_prompt(self, name: str, text: str) -> None:
        await asyncio.to_thread(self._core.add_prompt, name, text)

    async def list_prompts(self) -> dict[str, str]:
        return await asyncio.to_thread(self._core.list_prompts)

    async def remove_prompt(self, name: str) -> bool:
        return await asyncio.to_thread(self._core.remove_prompt, name)

    async def close(self) -> None:
        self._core.close()


async def wait_for_result(ticket: Ticket, timeout: float | None = None) -> Result:
    started = time.monotonic()
    while ticket.result is None:
        try:
            ticket.absorb(await _wait(ticket.watch(), remaining(started, timeout)))
        except Missing:
            await asyncio.to_thread(ticket.recover)
        except TimeoutError:
            await asyncio.to_thread(ticket.give_up, timeout)
    return ticket.result


async def read_pieces(ticket: Ticket, timeout: float | None = None) -> AsyncIterator[Piece]:
    reading = Reading(ticket)
    while not reading.done:
        try:
            pieces = reading.absorb(await _wait(ticket.watch(reading.after), timeout))
        except Missing:
            pieces = await asyncio.to_thread(reading.recover)
        except TimeoutError:
            await asyncio.to_thread(ticket.give_up, timeout)
            pieces = reading.recover()
        for piece in pieces:
            yield piece


async def _drain(window: Window, rows: AsyncIterator[Row]) -> AsyncIterator[Result]:
    try:
        while not window.finished():
            if window.has_room():
                async for row in rows:
                    if not window.add(row):
                        break
                else:
                    window.exhausted = True
            for result in await asyncio.to_thread(window.advance):
                yield result
            if ticket := window.blocker():
                try:
                    ticket.absorb(await _wait(ticket.watch(), None))
                except Missing:
                    await asyncio.to_thread(window.recover)
    finally:
        await asyncio.to_thread(window.abandon)


async def _each(rows: Iterable[Row]) -> AsyncIterator[Row]:
    for row in rows:
        yield row


async def _wait(future: Future[Entries], timeout: float | None) -> Entries:
    return await asyncio.wait_for(asyncio.wrap_future(future), timeout)
