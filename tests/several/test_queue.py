"""Several models behind one queue name, from the SDK, plain Redis and the command line."""

import asyncio
import json
from pathlib import Path

import pytest

from blockq import AsyncClient, InvalidRequest, RequestFailed
from blockq.monitor.metrics import render_metrics
from blockq.monitor.status import read_status
from blockq.protocol.catalog import Route
from blockq.store.queue import dead, results
from blockq.store.queue.models import add_model, read_catalog
from tests.cli.shell import json_lines
from tests.http.services import GatedEngine
from tests.support.servers import eventually

SECOND = "acme/second"
SAMPLES = Path(__file__).parents[1] / "samples"


def test_each_call_of_the_sdk_reaches_its_model(served, client):
    client.add_prompt("hello", "Hello, ")
    assert client.generate("you", prefix="hello", model=SECOND).text == "Hello, you"
    assert "".join(client.submit("a b", model=SECOND, stream=True).stream(60)) == "a b"
    rows = [{"prompt": "one"}, {"prompt": "two", "model": SECOND}, {"embed": "three"}]
    assert [result.status for result in client.map(rows)] == ["done"] * 3
    assert len(client.embed(["a"], model="acme/embedder")[0]) == 384
    assert client.rerank("a", ["b", "a"]) == [0, 1]
    assert client.table([{"x": "y"}], "{x}", model=SECOND) == [{"x": "y", "answer": "y"}]
    assert served.counts() == {"first": 1, "second": 4, "embedder": 2, "reranker": 2}


def test_async_client_routes_too(served, redis_url, queue):
    async def ask():
        async with AsyncClient(redis_url, queue) as client:
            await client.generate("hi", model=SECOND)
            await client.embed(["hi"], model="acme/embedder")
            await client.rerank("hi", ["hi"], model="acme/reranker")

    asyncio.run(ask())
    assert served.counts() == {"second": 1, "embedder": 1, "reranker": 1}


def test_plain_xadd_names_its_model_and_finds_the_result_in_the_usual_place(served, link, client):
    link.call("XADD", link.keys["in"], "*", "id", "raw", "prompt", "hi", "model", SECOND)
    link.call("XADD", link.keys["in"], "*", "id", "typo", "prompt", "hi", "model", "secnod")
    assert client.handle("raw").result(60).text == "hi"
    assert client.handle("typo").result(60).error_code == "model_not_found"
    assert served.counts() == {"second": 1}


def test_an_id_is_one_requests_among_all_models(served, client, link):
    client.submit("hold", id="one", model=SECOND)
    eventually(lambda: results.progress(link, "one") == "running")
    with pytest.raises(InvalidRequest, match="other content"):
        client.submit("hold", id="one")
    assert client.handle("one").cancel()
    assert client.handle("one").result(60).status == "cancelled"
    eventually(lambda: not served.second.holding())
    assert read_status(link).backlog.total == 0


def test_model_with_no_worker_holds_up_no_other_and_its_requests_wait(served, roles, client, link):
    served.stop_second()
    waiting = client.submit("later", model=SECOND)
    assert client.submit("hurry", model=SECOND, timeout=0.05).result(60).status == "expired"
    assert client.generate("now").text == "now"
    with pytest.raises(TimeoutError, match=r"#acme/second' has no worker.*--extra-model"):
        waiting.result(0.05)
    status = read_status(link)
    assert (status.health, status.drain_seconds, status.backlog.total) == ("critical", None, 1)
    assert SECOND in status.problems[0].message and SECOND in status.summary
    assert {each.model: each.backlog for each in status.models if each.backlog} == {SECOND: 1}
    roles.extra_worker(SECOND)
    assert waiting.result(60).text == "later"


def test_block_of_an_extra_worker_that_leaves_goes_to_its_successor(served, roles, client):
    handle = client.submit("a hold b", model=SECOND, stream=True)
    next(handle.stream(60))
    served.stop_second()
    roles.extra_worker(SECOND)
    assert "".join(handle.stream(60)) == "a hold b"
    assert served.counts() == {"second": 1}


def test_dead_letter_is_retried_on_its_own_model(served, roles, client, link):
    served.stop_second()
    handle = client.submit("hi", model="second")
    payload = eventually(lambda: results.find(link, handle.id).payload)
    handle.cancel()
    link.call("HSET", link.keys["dead"], handle.id, payload)
    engine, _ = roles.extra_worker(SECOND, engine=GatedEngine())
    assert dead.retry(link, handle.id)
    assert client.handle(handle.id).result(60).text == "hi" and len(engine.seen) == 1


def test_requests_wait_for_a_model_that_is_loading(echo_pipeline, roles, client, link):
    add_model(link, "slow")
    handle = client.submit("hi", model="slow")
    eventually(lambda: read_status(link).models[1].backlog)
    roles.extra_worker("slow")
    assert handle.result(60).text == "hi"


def test_wrong_kind_names_the_model_that_can(served, client):
    with pytest.raises(RequestFailed, match=r"cannot generate text.*'acme/second'"):
        client.generate("hi", model="acme/embedder")


def test_status_and_metrics_show_every_model(served, client, link, blockq, queue):
    client.generate("one")
    client.embed(["a", "b"])
    status = blockq("status", "--json").rows[0]
    done = {each["model"]: each["totals"]["done"] for each in status["models"]}
    assert done == {"blockq:echo": 1, "acme/embedder": 2, "acme/reranker": 0, SECOND: 0}
    assert (status["totals"]["done"], len(status["workers"])) == (3, 4)
    assert "acme/reranker  rerank" in blockq("status").out
    metrics = render_metrics(link).decode()
    assert f'requests_total{{queue="{queue}#acme/embedder",status="done"}} 2.0' in metrics
    assert metrics.count("# TYPE blockq_workers ") == metrics.count("\nblockq_dead_letters{") == 1
    assert metrics.count("\nblockq_model_info{") == 4


def test_model_is_removed_only_when_nothing_needs_it(served, client, link, blockq):
    assert "still has workers" in blockq("model", "rm", SECOND).err
    served.stop_second()
    handle = client.submit("hi", model=SECOND)
    eventually(lambda: results.find(link, handle.id).stage == "sealed")
    assert "unfinished requests" in blockq("model", "rm", SECOND).err
    handle.cancel()
    assert blockq("model", "rm", SECOND).status == 0
    assert SECOND not in [row["model"] for row in blockq("model", "list").rows]
    assert client.submit("hi", model=SECOND).result(60).error_code == "model_not_found"


def test_rows_of_a_file_choose_their_models(served, blockq, tmp_path):
    def run(name, rows, *flags):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return json_lines(blockq("run", name, *flags).out)

    rows = [{"prompt": "a", "model": SECOND}, {"prompt": "b"}, {"prompt": "c", "model": "typo"}]
    assert [row["status"] for row in run("rows.jsonl", rows)] == ["done", "done", "error"]
    assert served.counts() == {"first": 1, "second": 1}
    (car,) = run("cars.jsonl", [{"prompt": "d", "model": "Beetle"}], "--model", SECOND)
    assert (car["status"], car["model"]) == ("done", "Beetle")
    call = {"custom_id": "x", "url": "/v1/completions", "body": {"prompt": "e", "model": SECOND}}
    assert run("batch.jsonl", [call])[0]["response"]["body"]["model"] == SECOND
    assert blockq("submit", "f", "--model", SECOND, "--wait").status == 0
    assert served.counts() == {"first": 1, "second": 4}


def test_catalog_of_format_1_opens(link):
    sample = (SAMPLES / "models-1.jsonl").read_text().splitlines()
    for command, key, *values in map(json.loads, sample):
        link.call(command, link.keys.prefix + key, *values)
    catalog = read_catalog(link)
    assert catalog.names == ["acme/chat", "legal", "acme/embedder"]
    assert catalog.models["acme/embedder"].kinds == ("embed",)
    assert catalog.find("legal") == Route("", "legal", "legal", identity="", chat=None)
