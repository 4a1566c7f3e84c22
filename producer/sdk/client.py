"""The SDK for code that blocks."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from blockq.producer.job.map.options import MapOptions, chat_settings
from blockq.producer.job.map.pooled import pooled_values
from blockq.producer.job.map.run import map_rows
from blockq.producer.job.table.options import TableOptions
from blockq.producer.sdk.core import Core, succeeded
from blockq.producer.sdk.job_handle import JobHandle, job_handle, job_handles
from blockq.producer.sdk.signatures import taking
from blockq.producer.sdk.ticket import Ticket
from blockq.producer.tables.prompts.chats import with_chat
from blockq.protocol.result import Result
from blockq.protocol.vectors import Vector
from blockq.settings.deadlines import Deadline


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

    def generate(
        self,
        prompt: str | None = None,
        *,
        chat: bool | None = None,
        system: str | None = None,
        **fields: Any,
    ) -> Result:
        """Submit and wait. Raises RequestFailed unless the status is `done`.

        With `chat` the prompt is a user's message, and `system` puts a system message before it.
        """
        fields = with_chat({"prompt": prompt, **fields}, chat_settings(chat, system))
        return succeeded(self.submit(**fields).result())

    @taking(MapOptions)
    def map(self, options: MapOptions) -> Iterator[Result]:
        """A result of any status for each row, in order, with a bounded number in flight.

        `resume` names a file that keeps the results for the next call.
        """
        return map_rows(self._core, options)

    def embed(self, texts: Iterable[str], **fields: Any) -> list[Vector]:
        """An `array` of 32-bit floats for each text. Raises InvalidRequest or RequestFailed."""
        return pooled_values(self._core, "embed", texts, fields)

    def rerank(self, query: str, documents: Iterable[str], **fields: Any) -> list[float]:
        """How well each document answers the query, in their order. It raises as `embed` does."""
        return pooled_values(self._core, "document", documents, fields | {"query": query})

    @taking(TableOptions)
    def table(self, options: TableOptions) -> Any:
        """A copy of a table, of the same kind, with each row's answer in a new `column`.

        `rows` is a table of pandas, Polars, Arrow or datasets, or a list of dicts. The options are
        those of `blockq run`. `details` adds statuses and token counts, and `resume` names a file
        that keeps the results for the next call. A row that fails has None for its answer.
        """
        from blockq.producer.job.table.in_memory import run_table

        return run_table(self._core, options)

    def start(
        self,
        rows: Any,
        template: str | None = None,
        *,
        name: str | None = None,
        deadline: Deadline | None = None,
        **options: Any,
    ) -> JobHandle:
        """Hand over a table or a path as a kept job, and return once it is safe.

        It takes the options of `table`. A job with this `name` and the same content is joined.
        """
        from blockq.producer.kept.start import start_table

        record = start_table(self._core, TableOptions(rows, template, **options), name, deadline)
        return JobHandle(self._core.link, record)

    def job(self, name: str, *, tenant: str | None = None) -> JobHandle:
        """Any job of the list, by its name. `tenant` chooses among tenants that use that name."""
        return job_handle(self._core.link, name, tenant)

    def jobs(self, *, tenant: str | None = None) -> list[JobHandle]:
        """The unfinished first, and then those that ended last."""
        return job_handles(self._core.link, tenant)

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
