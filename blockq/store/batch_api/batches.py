"""Stores the batches of the Batch API, and the lines that they write."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from blockq.store import leases
from blockq.store.batch_api import catalog
from blockq.store.batch_api.files import CHUNK_BYTES, ContentLost, File, Files
from blockq.store.batch_api.migrations import BATCH_FORMAT, migrated_batch
from blockq.store.batch_api.record import BATCH_PREFIX, Batch, Output
from blockq.store.batch_api.transaction import transact
from blockq.store.link import Command, Link
from blockq.store.queue.script import Key, script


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
    offer: bool = False  # whether the runners should learn its size anew


@script
def _held_lines(link: Link, held: Key, rows: Sequence[int], budget: int) -> list[bytes]:
    """Of the first rows, until they have filled the budget of bytes."""


class Batches:
    """Every call makes one try, and is safe to repeat."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._files = Files(link)

    def create(self, batch: Batch) -> bool:
        """False if the input file has just been deleted. Raises OverQuota."""
        key, source = self.key(batch.id), self._files.keys(batch.input.id)
        commands = [
            ("HSETNX", key, "record", msgspec.json.encode(batch)),
            ("HSETNX", key, "revision", batch.revision),
            ("SADD", source.readers, batch.id),
            *leases.offering(self._link, batch.offer),
            *catalog.listing(self._index(batch.tenant), BATCH_PREFIX, batch.id),
        ]
        return transact(
            self._link,
            batch.tenant,
            ("EXISTS", source.record),
            1,
            commands,
            files=[source],
            charges=[batch.charge],
            quota=batch.quota,
            even_when_full=False,
        )

    def reserve(self, batch: Batch, size: int) -> None:
        """Set room aside for its lines, before they are made or saved. Raises OverQuota."""
        unchanged = ("HGET", self.key(batch.id), "revision"), batch.revision
        charges = [msgspec.structs.replace(batch, reserved=size).charge]
        transact(self._link, batch.tenant, *unchanged, charges=charges, quota=batch.quota)
        batch.reserved = size  # if the record has changed, this copy will not be saved

    def get(self, batch_id: str) -> Batch | None:
        return self._load([batch_id])[0]

    def of(self, tenant: str, after: str | None) -> Iterator[Batch]:
        return catalog.walk(self._link, self._index(tenant), self._load, after)

    def load(self, ids: list[str]) -> list[Batch]:
        """Those that exist."""
        return list(filter(None, self._load(ids))) if ids else []

    def save(self, batch: Batch, written: Written) -> bool:
        """Store the record and what has been written since, all at once.

        False, with nothing changed in Redis, if somebody else has saved the batch since `get`.
        """
        key, held = self.key(batch.id), self._held(batch.id)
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
        settled, charges = [], []
        if batch.ended:
            files = self._outputs(batch)
            settled = [self._files.keys(file.id) for file in (batch.input, *files)]
            charges = [batch.charge, *(file.charge() for file in files)]
            commands += [command for file in files for command in self._files.publishing(file)]
            commands += [
                ("UNLINK", held),
                ("SREM", settled[0].readers, batch.id),
                ("EXPIRE", key, catalog.KEEP_SECONDS),
            ]
        elif written.offer:
            commands += leases.offering(self._link, batch.offer)
        change = ("HGET", key, "revision"), batch.revision - 1, commands
        return transact(self._link, batch.tenant, *change, files=settled, charges=charges)

    def held_count(self, batch_id: str) -> int:
        return int(self._link.call("HLEN", self._held(batch_id)))

    def are_held(self, batch_id: str, rows: Sequence[int]) -> list[bool]:
        """For each row, whether its line is held back."""
        held = self._held(batch_id)
        return list(map(bool, self._link.pipeline([("HEXISTS", held, row) for row in rows])))

    def held_lines(self, batch: Batch, rows: Sequence[int], budget: int) -> list[OutputLine]:
        """Those of the first rows, until they have filled the budget of bytes."""
        found = _held_lines(self._link, self._held(batch.id), rows, budget)
        if not all(found):
            raise ContentLost(batch.output.file_id)
        pairs = zip(rows, found, strict=False)
        return [OutputLine(row, line.startswith(b"!"), line[1:]) for row, line in pairs]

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

    def key(self, batch_id: str) -> str:
        return self._link.keys[f"batch:record:{batch_id}"]

    def _held(self, batch_id: str) -> str:
        return self._link.keys[f"batch:held:{batch_id}"]

    def _index(self, tenant: str) -> str:
        return self._link.keys[f"batches:of:{tenant}"]

    def _load(self, ids: list[str]) -> list[Batch | None]:
        keys = [self.key(batch_id) for batch_id in ids]
        records = self._link.pipeline([("HGET", key, "record") for key in keys])
        return [
            record and catalog.decode(migrated_batch(self._link, key, record), Batch, BATCH_FORMAT)
            for key, record in zip(keys, records, strict=True)
        ]
