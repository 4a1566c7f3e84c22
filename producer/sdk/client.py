"""The SDK for code that blocks."""

import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Self

from blockq.producer.job.map import TextOrFields, map_rows
from blockq.producer.job.pooled import pooled_values
from blockq.producer.sdk.core import Core, succeeded
from blockq.producer.sdk.ticket import Ticket
from blockq.producer.tables.frames import refuse_unless_rows
from blockq.protocol.result import Result
from blockq.protocol.vectors import Vector


class Handle:
    """One request. `Client.handle(id)` gives it again, in any process."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket

    def __repr__(self) -> str:
        return f"Handle({self.id!r})"

    @property
    def id(self) -> str:
        return self._ticket.id

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the result, of any status. TimeoutError leaves the request running."""
        return self._ticket.wait(timeout)

    def stream(self, timeout: float | None = None) -> Iterator[str]:
        """The text from its start, as it is made. Raises RequestFailed at the end of a failure.

        `timeout` bounds the wait for each piece. With `n`, this is the first variant.
        """
        for pieces in self._ticket.pieces(timeout):
            yield from (piece.text for piece in pieces if piece.text and not piece.index)
        succeeded(self.result())

    def cancel(self) -> bool:
        """End the request wherever it is. False if it has finished, or does not exist."""
        return self._ticket.sender.cancel(self.id)


class Client:
    """Sends requests to a queue. Safe to share between threads.

    With `replicas`, a request counts as accepted once that many Redis replicas have it.
    """

    def __init__(
        self, url: str | None = None, queue: str = "default", *, replicas: int = 0
    ) -> None:
        self._core = Core(url, queue, replicas)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, prompt: str | None = None, **fields: Any) -> Handle:
        """Return once Redis has the request. Raises InvalidRequest, QueueFull or Unavailable."""
        return Handle(self._core.submit({"prompt": prompt, **fields}))

    def generate(self, prompt: str | None = None, **fields: Any) -> Result:
        """Submit and wait. Raises RequestFailed unless the status is `done`."""
        return succeeded(self.submit(prompt, **fields).result())

    def map(self, rows: Iterable[TextOrFields], **defaults: Any) -> Iterator[Result]:
        """A result of any status for each row, in order, with a bounded number in flight."""
        refuse_unless_rows(rows)
        return map_rows(self._core, rows, defaults)

    def embed(self, texts: Iterable[str], **fields: Any) -> list[Vector]:
        """An `array` of 32-bit floats for each text. Raises InvalidRequest or RequestFailed."""
        return pooled_values(self._core, "embed", texts, fields)

    def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> list[float]:
        """How well each document answers the query, in their order. It raises as `embed` does."""
        return pooled_values(self._core, "document", documents, fields | {"query": query})

    def table(
        self,
        rows: Any,
        template: str | None = None,
        *,
        image: str | None = None,
        column: str = "answer",
        chat: bool | None = None,
        system: str | None = None,
        spread: bool = False,
        details: bool = False,
        data: Collection[str] = (),
        fields: Collection[str] = (),
        limit: int | None = None,
        resume: str | os.PathLike[str] | None = None,
        **defaults: Any,
    ) -> Any:
        """A copy of a table, of the same kind, with each row's answer in a new `column`.

        `rows` is a table of pandas, Polars, Arrow or datasets, or a list of dicts. The options are
        those of `blockq run`. `details` adds statuses and token counts, and `resume` names a file
        that keeps the results for the next call. A row that fails has None for its answer.
        """
        from blockq.producer.job.table.in_memory import run_table
        from blockq.producer.job.table.options import TableOptions

        options = TableOptions(
            rows,
            template,
            image=image,
            column=column,
            chat=chat,
            system=system,
            spread=spread,
            details=details,
            data=data,
            fields=fields,
            limit=limit,
            resume=resume,
            **defaults,
        )
        return run_table(self._core, options)

    def handle(self, id: str) -> Handle:
        return Handle(self._core.ticket(id))

    def flush(self) -> None:
        """Have `static` workers run what has been sent, without waiting for a full batch."""
        self._core.sender.flush()

    def add_prompt(self, name: str, text: str) -> None:
        """Store a named prompt, or replace it. Requests that are accepted keep the old text."""
        self._core.add_prompt(name, text)

    def list_prompts(self) -> dict[str, str]:
        """Each name, with its text."""
        return self._core.list_prompts()

    def remove_prompt(self, name: str) -> bool:
        """False if there is no such name."""
        return self._core.remove_prompt(name)

    def close(self) -> None:
        """Close the connections. Requests go on."""
        self._core.close()
