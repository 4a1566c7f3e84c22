"""The SDK for asyncio. It mirrors client.py, where each method is described."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable
from typing import Any, Self

from blockq.producer.job.map.options import MapOptions, chat_settings
from blockq.producer.job.map.pooled import pooled_values_async
from blockq.producer.job.map.run import map_rows_async
from blockq.producer.job.table.options import TableOptions
from blockq.producer.sdk.core import Core, succeeded
from blockq.producer.sdk.job_handle import AsyncJobHandle, JobHandle, job_handle, job_handles
from blockq.producer.sdk.signatures import taking
from blockq.producer.sdk.ticket import Ticket
from blockq.producer.tables.prompts.chats import with_chat
from blockq.protocol.result import Result
from blockq.protocol.vectors import Vector
from blockq.settings.deadlines import Deadline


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
        return await self._ticket.wait_async(timeout)

    async def stream(self, timeout: float | None = None) -> AsyncIterator[str]:
        async for pieces in self._ticket.pieces_async(timeout):
            for piece in pieces:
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

    async def generate(
        self,
        prompt: str | None = None,
        *,
        chat: bool | None = None,
        system: str | None = None,
        **fields: Any,
    ) -> Result:
        fields = with_chat({"prompt": prompt, **fields}, chat_settings(chat, system))
        handle = await self.submit(**fields)
        return succeeded(await handle.result())

    @taking(MapOptions)
    def map(self, options: MapOptions) -> AsyncIterator[Result]:
        return map_rows_async(self._core, options)

    async def embed(self, texts: Iterable[str], **fields: Any) -> list[Vector]:
        return await pooled_values_async(self._core, "embed", texts, fields)

    async def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> list[float]:
        return await pooled_values_async(
            self._core, "document", documents, fields | {"query": query}
        )

    @taking(TableOptions)
    async def table(self, options: TableOptions) -> Any:
        from blockq.producer.job.table.in_memory import run_table

        stop = threading.Event()
        try:
            return await asyncio.to_thread(run_table, self._core, options, stop)
        finally:
            stop.set()  # if this task was cancelled, the thread is still running

    async def start(
        self,
        rows: Any,
        template: str | None = None,
        *,
        name: str | None = None,
        deadline: Deadline | None = None,
        **options: Any,
    ) -> AsyncJobHandle:
        from blockq.producer.kept.start import start_table

        table = TableOptions(rows, template, **options)
        record = await asyncio.to_thread(start_table, self._core, table, name, deadline)
        return AsyncJobHandle(JobHandle(self._core.link, record))

    async def job(self, name: str, *, tenant: str | None = None) -> AsyncJobHandle:
        return AsyncJobHandle(await asyncio.to_thread(job_handle, self._core.link, name, tenant))

    async def jobs(self, *, tenant: str | None = None) -> list[AsyncJobHandle]:
        handles = await asyncio.to_thread(job_handles, self._core.link, tenant)
        return [AsyncJobHandle(handle) for handle in handles]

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
