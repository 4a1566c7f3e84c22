"""The batches of the Batch API. A record holds all that is needed to go on with its batch."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from blockq.store import leases
from blockq.store.batch_api import catalog
from blockq.store.batch_api.files import CHUNK_BYTES, ID_PREFIX, File, Files
from blockq.store.batch_api.migrations import BATCH_FORMAT, migrated_batch
from blockq.store.link import Command, Link

BatchStatus = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]

BATCH, BATCH_PREFIX = "batch", "batch_"  # its kind of job, and the start of its id
ACTIVE = "batches:active"  # the key of the unfinished ones


class Output(msgspec.Struct):
    """A file that the batch writes. It is published when the batch ends."""

    file_id: str = msgspec.field(default_factory=lambda: catalog.new_id(ID_PREFIX))
    rows: int = 0
    size: int = 0
    chunks: int = 0


class Batch(msgspec.Struct, kw_only=True):
    format: int = BATCH_FORMAT
    revision: int = 0
    id: str
    tenant: str
    endpoint: str
    input: File
    completion_window: str
    created_at: int
    expires_at: int
    output_seconds: int = catalog.KEEP_SECONDS
    metadata: dict[str, str] | None = None
    defaults: dict[str, Any] = {}  # request fields that a row may override
    forced: dict[str, Any] = {}  # and those that it may not

    status: BatchStatus = "validating"
    times: dict[str, int] = {}  # when each status was reached
    errors: list[dict[str, Any]] = []
    model: str | None = None
    total: int = 0
    completed: int = 0  # these two count the rows that have a line, in a file or held back
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    in_flight: int = 0  # requests, when it was last saved
    first_failure: str | None = None  # why the first row that failed did so
    cut_short: bool = False  # whether a cancel or the end of the window has cost it a row
    output: Output = msgspec.field(default_factory=Output)
    error_output: Output = msgspec.field(default_factory=Output)

    @property
    def ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    @property
    def finished(self) -> int:
        return self.completed + self.failed

    @property
    def rows_in_files(self) -> int:
        return self.output.rows + self.error_output.rows

    @property
    def unsent_rows(self) -> int:
        unsent = self.total - self.finished - self.in_flight
        return max(unsent, 0) if self.status == "in_progress" else 0

    @property
    def offer(self) -> leases.Offer:
        return leases.Offer(BATCH, self.id, self.tenant, self.input.size)

    def enter(self, status: BatchStatus) -> None:
        self.status = status
        self.times[status] = int(time.time())

    def request_id(self, row: int) -> str:
        return f"{self.id}-{row + 1}"


class OutputLine(NamedTuple):
    """A finished row, as it will stand in the output file or in the error file."""

    row: int  # from 0
    failed: bool
    content: bytes


class Written(msgspec.Struct):
    """What is saved together with a record."""

    lines: list[OutputLine] = []  # those that are next in the files
    held: list[OutputLine] = []  # those that must wait for earlier rows
    spent: list[str] = []  # requests whose results are in these lines, and can be deleted


class Batches:
    """Every call makes one try, and is safe to repeat."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._files = Files(link)
        self._all = link.keys["batches:all"]
        self._active = link.keys[ACTIVE]

    def create(self, batch: Batch) -> bool:
        """False if the input file has just been deleted."""
        key, source = self._key(batch.id), self._files.keys(batch.input.id)
        commands = [
            ("HSETNX", key, "record", msgspec.json.encode(batch)),
            ("HSETNX", key, "revision", batch.revision),
            ("SADD", source.readers, batch.id),
            ("ZADD", self._active, 0, batch.id),
            *leases.offering(self._link, batch.offer),
            *catalog.listing(self._all, BATCH_PREFIX, batch.id),
            *catalog.listing(self._index(batch.tenant), BATCH_PREFIX, batch.id),
        ]
        return catalog.transact(self._link, ("EXISTS", source.record), 1, commands, [source])

    def get(self, batch_id: str) -> Batch | None:
        return self._load([batch_id])[0]

    def of(self, tenant: str, after: str | None) -> Iterator[Batch]:
        return catalog.walk(self._link, self._index(tenant), self._load, after)

    def recent(self, limit: int = 20) -> list[Batch]:
        """The newest batches of all tenants."""
        return list(islice(catalog.walk(self._link, self._all, self._load, page=limit), limit))

    def unfinished(self, limit: int | None = None) -> list[Batch]:
        """Of all tenants."""
        ids = self._link.call("ZRANGE", self._active, 0, (limit or 0) - 1)
        return [batch for batch in self._load([*map(bytes.decode, ids)]) if batch] if ids else []

    def save(self, batch: Batch, written: Written) -> bool:
        """Store the record and what has been written since, all at once.

        False, with nothing changed in Redis, if somebody else has saved the batch since `get`.
        """
        key, held = self._key(batch.id), self._held(batch.id)
        commands: list[Command] = [("HDEL", held, line.row) for line in written.lines]
        for output, failed in ((batch.output, False), (batch.error_output, True)):
            contents = [line.content for line in written.lines if line.failed == failed]
            commands += self._appending(output, contents)
        for row, failed, content in written.held:
            commands.append(("HSET", held, row, (b"!" if failed else b"+") + content))
        commands += [("DEL", self._link.keys.out(request_id)) for request_id in written.spent]
        batch.revision += 1
        commands += [
            ("HSET", key, "revision", batch.revision, "record", msgspec.json.encode(batch))
        ]
        settled = []
        if batch.ended:
            files = self._outputs(batch)
            settled = [self._files.keys(file.id) for file in (batch.input, *files)]
            commands += [command for file in files for command in self._files.publishing(file)]
            commands += [
                ("UNLINK", held),
                ("SREM", settled[0].readers, batch.id),
                ("ZREM", self._active, batch.id),
                ("EXPIRE", key, catalog.KEEP_SECONDS),
            ]
        unchanged = ("HGET", key, "revision")
        return catalog.transact(self._link, unchanged, batch.revision - 1, commands, settled, True)

    def held_lines(self, batch_id: str, rows: Sequence[int]) -> list[OutputLine | None]:
        """For each row, its line if that is held back."""
        found = self._link.call("HMGET", self._held(batch_id), *rows)
        pairs = zip(rows, found, strict=True)
        return [line and OutputLine(row, line.startswith(b"!"), line[1:]) for row, line in pairs]

    def cancel(self, batch_id: str) -> Batch | None:
        while (batch := self.get(batch_id)) and batch.status in ("validating", "in_progress"):
            batch.enter("cancelling")
            if self.save(batch, Written()):
                break
        return batch

    def _appending(self, output: Output, lines: Sequence[bytes]) -> list[Command]:
        content, key = b"".join(lines), self._files.keys(output.file_id).content
        commands: list[Command] = []
        for start in range(0, len(content), CHUNK_BYTES):
            commands.append(("HSET", key, output.chunks, content[start : start + CHUNK_BYTES]))
            output.chunks += 1
        output.rows += len(lines)
        output.size += len(content)
        return commands

    def _outputs(self, batch: Batch) -> list[File]:
        now = batch.times[batch.status]
        return [
            File(
                id=output.file_id,
                tenant=batch.tenant,
                filename=f"{batch.id}_{name}.jsonl",
                purpose="batch_output",
                created_at=now,
                expires_at=now + batch.output_seconds,
                size=output.size,
                chunks=output.chunks,
            )
            for name, output in (("output", batch.output), ("error", batch.error_output))
            if output.rows
        ]

    def _key(self, batch_id: str) -> str:
        return self._link.keys[f"batch:record:{batch_id}"]

    def _held(self, batch_id: str) -> str:
        return self._link.keys[f"batch:held:{batch_id}"]

    def _index(self, tenant: str) -> str:
        return self._link.keys[f"batches:of:{tenant}"]

    def _load(self, ids: list[str]) -> list[Batch | None]:
        keys = [self._key(batch_id) for batch_id in ids]
        records = self._link.pipeline([("HGET", key, "record") for key in keys])
        return [
            record and catalog.decode(migrated_batch(self._link, key, record), Batch, BATCH_FORMAT)
            for key, record in zip(keys, records, strict=True)
        ]
