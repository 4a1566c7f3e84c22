"""An input that is saved again while it is being read."""

import gzip
import io
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blockq.producer.tables.read.inputs import Input
from blockq.producer.tables.read.source import Source
from blockq.protocol.errors import SetupError
from blockq.settings.commands import InputSettings

COUNT = 3000


def saved(name, word):
    """Larger than any buffer, and of one size for all words of a length."""
    texts = [f"{word} {number} {os.urandom(400).hex()}" for number in range(COUNT)]
    if name.endswith(".parquet"):
        content = io.BytesIO()
        pq.write_table(pa.table({"prompt": texts}), content, row_group_size=300)
        return content.getvalue()
    content = "\n".join(["prompt", *texts]).encode()
    return gzip.compress(content, 0) if name.endswith(".gz") else content


def words(records):
    return (record.values["prompt"][:3] for record in records)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet"])
def test_file_that_is_overwritten_stops_the_run_before_any_new_row(tmp_path, name):
    (path := tmp_path / name).write_bytes(saved(name, "old"))
    before = path.stat()
    with Input(str(path), InputSettings()) as table:
        rows = words(table.reader([])())
        seen = {next(rows)}
        path.write_bytes(saved(name, "new"))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` may
        while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock of files is coarse
            path.chmod(before.st_mode)
        with pytest.raises(SetupError, match="has changed during the run"):
            seen.update(rows)
    assert seen == {"old"}


def test_file_that_is_overwritten_is_not_read_at_one_go_as_a_workbook_is(tmp_path):
    (path := tmp_path / "a.xlsx").write_bytes(b"old")
    with Source(str(path)) as source, source.binary() as file:
        path.write_bytes(b"newer")
        with pytest.raises(SetupError, match="has changed during the run"):
            file.read()


def test_file_that_is_replaced_is_read_to_its_old_end_and_not_again(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(saved("a.csv", "old"))
    with Input(str(path), InputSettings()) as table:
        read = table.reader([])
        next(rows := words(read()))
        (tmp_path / "draft").write_bytes(saved("a.csv", "new"))
        (tmp_path / "draft").replace(path)
        assert list(rows) == ["old"] * (COUNT - 1)
        with pytest.raises(SetupError, match="has changed during the run"):
            next(read())


def test_shard_that_is_gone_before_its_turn_stops_the_run(tmp_path):
    for name in ("1.csv", "2.csv"):
        (tmp_path / name).write_text("prompt\nold")
    with Input(str(tmp_path), InputSettings()) as table:
        next(rows := table.reader([])())
        (tmp_path / "2.csv").unlink()
        with pytest.raises(SetupError, match=r"2\.csv has changed during the run"):
            next(rows)
