"""What a kill leaves in Redis, and a disk that fills."""

import errno
import os
from pathlib import Path

import pytest

from blockq.producer.job import schedule
from blockq.producer.job.output import files
from blockq.producer.job.table import formats
from blockq.producer.job.table.journal import Journal
from blockq.producer.sdk.sender import Sender
from blockq.protocol.errors import Unavailable
from tests.cli.test_resume import RUN, texts, write
from tests.support.servers import eventually


def result_keys(link):
    return link.call("KEYS", link.keys.out("*"))


def kill(*_):
    """This leaves the journal and Redis as a kill does."""
    raise KeyboardInterrupt


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_next_run_clears_away_the_results_of_a_killed_one(
    blockq, engine, link, monkeypatch, stored, output
):
    write("a", "b", "c")
    with monkeypatch.context() as patch:
        if not stored:
            patch.setattr(Journal, "add_results", kill)
        patch.setattr(Sender, "forget", lambda self, ids: ids and kill())
        assert blockq(*RUN).status == 130
    assert result_keys(link)
    assert (blockq("run", "a.csv", "-o", output).status, result_keys(link)) == (0, [])
    assert sorted(engine.prompts) == ["a", "b", "c"]


def test_results_that_an_outage_kept_in_redis_stay_noted_while_more_rows_are_sent(
    blockq, engine, link, monkeypatch
):
    write(*"abcdef")
    sends, take = [], schedule.Schedule.take

    def take_two(self, now):
        self.window = 2
        sends.extend(rows := take(self, now))
        return rows

    def forget(self, ids):
        if ids:
            raise Unavailable("away") if len(sends) < 4 else KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(schedule.Schedule, "take", take_two)
        patch.setattr(Sender, "forget", forget)
        assert blockq(*RUN).status == 130
    assert (blockq(*RUN).status, result_keys(link)) == (0, [])


def test_request_that_an_equal_row_makes_needless_is_taken_out(blockq, engine, link, monkeypatch):
    engine.holding = True
    Path("a.csv").write_text("id,prompt\n2,slow\n")
    words = (*RUN, "--temperature", 0)
    with monkeypatch.context() as patch:
        patch.setattr(Sender, "results", kill)
        assert blockq(*words).status == 130
    eventually(lambda: engine.held)
    engine.holding, held, engine.held = False, engine.held, []
    Path("a.csv").write_text("id,prompt\n1,slow\n2,slow\n")
    assert blockq(*words).status == 0
    engine.held = held
    eventually(lambda: not link.call("HLEN", link.keys["records"]))
    assert result_keys(link) == []


@pytest.mark.parametrize("output", ["out.jsonl", "out.json", "parts/"])
def test_full_disk_under_an_output_is_named_and_loses_nothing(blockq, engine, monkeypatch, output):
    def write_half(file, data):
        file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write("a", "b")
    with monkeypatch.context() as patch:
        patch.setattr(files, "_write_all", write_half)
        stopped = blockq("run", "a.csv", "-o", output)
    assert stopped.status == 2 and f"cannot write {output}: the disk is full" in stopped.err
    assert not list(Path().rglob("*blockq-part"))
    assert (blockq("run", "a.csv", "-o", output).status, sorted(engine.prompts)) == (0, ["a", "b"])


def test_full_disk_under_a_resume_file_is_named_and_loses_nothing(
    blockq, engine, link, monkeypatch
):
    write(long := "a" * 20_000)
    prepare = formats.prepare

    def with_no_room(db, path):
        prepare(db, path)
        db.execute("PRAGMA max_page_count = 1")

    with monkeypatch.context() as patch:
        patch.setattr(formats, "prepare", with_no_room)
        stopped = blockq(*RUN)
    assert stopped.status == 2 and ".out.jsonl.blockq" in stopped.err and "is full" in stopped.err
    assert (blockq(*RUN).status, texts(), engine.prompts) == (0, [long], [long])
    assert result_keys(link) == []
