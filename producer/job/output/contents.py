"""Finished rows as the bytes of one file, or of a folder's shards."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from blockq.producer.job.provenance import Provenance
from blockq.producer.tables.prompts.rows import Finished, Rows
from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.write.writers import TableWriter, choose_format, open_writer
from blockq.protocol.errors import SetupError
from blockq.settings.commands import OutputSettings
from blockq.settings.formats import OUTPUT_FORMATS

# Bytes for the file that is being written, or the name of a shard, which ends it.
Part = bytes | str


class OneFile:
    """Raises SetupError if the format cannot hold these rows."""

    def __init__(
        self, settings: OutputSettings, rows: Rows, source: Input, provenance: Provenance
    ) -> None:
        self._arguments = settings, rows, source, provenance
        self._writer: TableWriter = open_writer(*self._arguments)

    def add(self, finished: Finished, model: str) -> Iterable[Part]:
        return [self._writer.add(finished, model)]

    def end(self) -> Iterable[Part]:
        return self._writer.end()


class Shards(OneFile):
    """Each is a complete file, with its own header."""

    def __init__(
        self, settings: OutputSettings, rows: Rows, source: Input, provenance: Provenance
    ) -> None:
        self._ending, self._most = ending_of(settings), settings.shard_rows
        self._number = self._rows = 0
        if choose_format(settings).numbers_only:
            raise SetupError("a .npy file is one matrix; for shards, give --output-format parquet")
        super().__init__(replace(settings, output=f"part{self._ending}"), rows, source, provenance)

    def add(self, finished: Finished, model: str) -> Iterator[Part]:
        while finished:
            count = min(max(self._most - self._rows, 1), len(finished))
            taken, finished = finished[:count], finished[count:]
            yield self._writer.add(taken, model)
            self._rows += count
            if self._rows >= self._most and not taken[-1][0].continued:
                yield from self.end()
                self._writer = open_writer(*self._arguments)

    def end(self) -> Iterator[Part]:
        if self._rows:
            yield from self._writer.end()
            yield self._name()

    def _name(self) -> str:
        self._number, self._rows = self._number + 1, 0
        return f"part-{self._number - 1:05}{self._ending}"


class ParquetShards(Shards):
    """Cut from one file: all must have the same types, which are known only after the last row."""

    def add(self, finished: Finished, model: str) -> Iterator[Part]:
        yield self._writer.add(finished, model)

    def end(self) -> Iterator[Part]:
        import pyarrow.parquet as pq

        with ExitStack() as cleanup:
            whole, shard = (cleanup.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            whole.writelines(self._writer.end())
            table = pq.ParquetFile(whole)
            groups = map(table.read_row_group, range(table.num_row_groups))
            rest = next(groups, None)
            while rest is not None:
                with pq.ParquetWriter(shard, table.schema_arrow) as writer:
                    while rest is not None and (room := self._most - self._rows):
                        writer.write_table(rest.slice(0, room))
                        self._rows += min(room, rest.num_rows)
                        rest = rest.slice(room) if rest.num_rows > room else next(groups, None)
                shard.seek(0)
                while block := shard.read(1 << 20):
                    yield block
                shard.seek(0)
                shard.truncate()
                yield self._name()


def ending_of(settings: OutputSettings) -> str:
    """Such as `.csv.gz`."""
    output = (settings.output or "").rstrip("/")
    writer = choose_format(replace(settings, output=output)).writer
    name = next(name for name, each in OUTPUT_FORMATS.items() if each.writer == writer)
    return f".{name}" + ".gz" * output.lower().endswith(".gz")


def shards_of(settings: OutputSettings) -> type[Shards]:
    if (ending := ending_of(settings)) == ".parquet.gz":
        raise SetupError("Parquet is compressed already; name the folder without .gz")
    return ParquetShards if ending == ".parquet" else Shards
