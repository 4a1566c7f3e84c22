"""Batches are driven round by round here, with no gateway and no RQ."""

import codecs
import json
import time
from contextlib import closing
from itertools import groupby
from pathlib import Path

import pytest

from blockq.producer.job import job
from blockq.producer.openai.calls import EMBEDDINGS
from blockq.producer.runner.batch import rows as batch_rows
from blockq.producer.runner.batch.run import BatchRun
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Sender
from blockq.store.batch_api.batches import Batches
from blockq.store.batch_api.files import CHUNK_BYTES, File, Files
from blockq.store.batch_api.record import Batch
from blockq.worker import work_line
from tests.http.services import CHAT, GatedEngine, jsonl, row
from tests.http.test_samples import load
from tests.plan.test_order import document
from tests.support.roles import Roles
from tests.support.servers import RedisServer, eventually

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def core(redis_url, queue):
    core = Core(redis_url, queue)
    yield core
    core.close()


def create(link, content, endpoint=CHAT):
    files, now = Files(link), int(time.time())
    starts = range(0, len(content), CHUNK_BYTES)
    for index, start in enumerate(starts):
        files.write("file-1", index, content[start : start + CHUNK_BYTES])
    times = {"tenant": "default", "created_at": now, "expires_at": now + 10**9}
    sizes = {"size": len(content), "chunks": len(starts)}
    file = File(id="file-1", filename="rows.jsonl", purpose="batch", **times, **sizes)
    files.publish(file)
    Batches(link).create(
        Batch(id="batch_1", endpoint=endpoint, input=file, completion_window="24h", **times)
    )


def advance(core, until=lambda batch: batch.ended, anew=False):
    """With `anew`, each round is another job's, as after a kill."""
    run, batches = BatchRun(core), Batches(core.link)

    def one_round():
        (BatchRun(core) if anew else run).advance(batches.get("batch_1"))
        return until(batches.get("batch_1"))

    eventually(one_round)
    return batches.get("batch_1")


def written(link, output):
    content = Files(link).read(output.file_id, range(output.chunks)) if output.chunks else b""
    return [json.loads(line) for line in content.splitlines()]


def text(line):
    return line["response"]["body"]["choices"][0]["message"]["content"]


@pytest.mark.parametrize("anew", [False, True])
def test_batch_runs_by_document_and_is_written_in_input_order(core, link, roles, anew, monkeypatch):
    monkeypatch.setattr(job, "_READ_SECONDS", 60)  # one round plans it, however slow the machine
    monkeypatch.setattr(work_line, "SLOW_SECONDS", 60)  # and no request is overtaken in the worker
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    texts = [f"{document(n % 60) * 12} é{n}" for n in range(300)]  # some lie across two chunks
    rows = [row(str(n), each) for n, each in enumerate(texts)]
    rows[7:7] = [row("bad", "a", max_tokens=-1), row("refused", texts[0], logprobs=True)]
    create(link, codecs.BOM_UTF8 + jsonl(rows).replace(b"\n", b"\r\n\r\n").rstrip())
    batch = advance(core, anew=anew)
    assert (batch.status, batch.completed, batch.failed) == ("completed", 300, 2)
    assert [text(line) for line in written(link, batch.output)] == texts
    assert [line["custom_id"] for line in written(link, batch.error_output)] == ["bad", "refused"]
    assert batch.failures[0].row == "line 15"
    assert len(list(groupby(request.messages[0]["content"][:80] for request in engine.seen))) == 60
    assert link.call("KEYS", link.keys["out:*"]) == []
    assert link.call("KEYS", link.keys["batch:*"]) == [link.keys["batch:record:batch_1"].encode()]


def test_copies_in_a_batch_run_once(core, link, roles):
    roles.aggregator()
    roles.worker(engine := GatedEngine())
    create(link, jsonl([row(str(n), f"row {n % 2}", temperature=0) for n in range(600)]))
    batch = advance(core)
    lines = written(link, batch.output)
    assert [text(line) for line in lines] == ["row 0", "row 1"] * 300
    assert len({line["id"] for line in lines}) == 600
    assert (len(engine.seen), batch.prompt_tokens, batch.cached_tokens) == (2, 1200, 1196)


def test_cancelled_batch_keeps_the_rows_that_were_held_back(core, link, roles):
    roles.aggregator()
    roles.worker(GatedEngine())
    texts = [f"{document(n % 2)} {'hold' if n % 2 else 'go'} {n}" for n in range(6)]
    create(link, jsonl([row(str(n), each) for n, each in enumerate(texts)]))
    assert advance(core, lambda batch: batch.completed == 3).rows_in_files == 1
    Batches(link).cancel("batch_1")
    batch = advance(core)
    assert (batch.status, batch.completed, batch.failed) == ("cancelled", 3, 3)
    assert [line["custom_id"] for line in written(link, batch.output)] == ["0", "2", "4"]
    assert [line["custom_id"] for line in written(link, batch.error_output)] == ["1", "3", "5"]


def test_batch_whose_held_lines_are_lost_fails(core, link, roles):
    roles.aggregator()
    roles.worker(GatedEngine())
    create(link, jsonl([row("0", "hold"), row("1", "go")]))
    advance(core, lambda batch: batch.completed)
    link.call("DEL", link.keys["batch:held:batch_1"])
    assert advance(core).errors[0]["code"] == "file_lost"


def test_row_of_several_texts_is_one_line_with_each_in_its_place(core, link, echo_pipeline):
    texts = [[f"text {n % 3}" for n in range(count)] for count in (400, 1, 3)]
    rows = [
        {"custom_id": str(len(each)), "url": EMBEDDINGS, "body": {"input": each}} for each in texts
    ]
    create(link, jsonl(rows), EMBEDDINGS)
    lines = written(link, advance(core).output)
    many, one, three = ([d["embedding"] for d in x["response"]["body"]["data"]] for x in lines)
    assert len({tuple(vector) for vector in three}) == 3
    assert (many, one) == ([three[n % 3] for n in range(400)], three[:1])
    assert link.call("KEYS", link.keys["out:*"]) == []


@pytest.mark.parametrize(("version", "runs"), [(2, 2), (3, 1)])
def test_stored_batch_goes_on(core, link, roles, version, runs):
    """Of its six rows, one is written, some are held back, and one is a copy."""
    roles.aggregator()
    roles.worker(engine := GatedEngine(), alias="any")  # the model that its rows name
    engine.open.set()
    load(link, (SAMPLES / f"batch-{version}.jsonl").read_text("utf-8"))
    batch = advance(core)
    words = [text(line).split()[1] for line in written(link, batch.output)]
    assert words == ["first", "hold", "early", "hold", "last"]
    assert [line["custom_id"] for line in written(link, batch.error_output)] == ["bad"]
    assert (batch.completed, batch.failed, len(engine.seen)) == (5, 1, runs)
    assert link.call("KEYS", link.keys["batch:*"]) == [link.keys["batch:record:batch_1"].encode()]


def test_batch_whose_input_is_lost_ends_although_a_cancel_came_first(core, link):
    create(link, jsonl([row("0", "a")]))
    run, batches = BatchRun(core), Batches(link)
    before_cancel = advance(core, lambda batch: batch.total)
    link.call("DEL", Files(link).keys("file-1").content)
    batches.cancel("batch_1")
    run.advance(before_cancel)
    run.advance(batches.get("batch_1"))
    assert batches.get("batch_1").errors[0]["code"] == "file_lost"


def test_rows_that_an_earlier_runner_sent_are_not_sent_again(core, link, roles, monkeypatch):
    """Another release may make other requests of the same lines."""
    roles.aggregator()
    create(link, jsonl([row(str(n), f"row {n}") for n in range(3)]))
    with monkeypatch.context() as earlier:
        earlier.setattr(batch_rows, "DEFAULT_TTL", 1234)
        earlier.setattr(Sender, "flush", lambda _: None)  # it was killed before that
        advance(core, lambda batch: batch.in_flight)
    roles.worker(batching="static", alias="any")
    batch = advance(core)
    assert [text(line) for line in written(link, batch.output)] == ["row 0", "row 1", "row 2"]


def test_next_runner_collects_finished_rows_from_a_full_redis(tmp_path):
    with (
        RedisServer(tmp_path) as own_redis,
        closing(Core(own_redis.url, "default")) as core,
        closing(Roles(own_redis.url, "default")) as roles,
    ):
        create(core.link, jsonl([row(str(n), "a") for n in range(3)]))
        advance(core, lambda batch: batch.in_flight)
        roles.aggregator()
        roles.worker(GatedEngine())
        eventually(lambda: all(core.sender.results([f"batch_1-{n}" for n in (1, 2, 3)])))
        own_redis.admin.config_set("maxmemory", 1)
        assert advance(core).completed == 3
