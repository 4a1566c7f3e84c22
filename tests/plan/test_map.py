import asyncio
import math

import pytest

from blockq import AsyncClient, QueueFull
from blockq.monitor.status import read_status
from blockq.producer.job import plan
from blockq.producer.job.job import Job
from blockq.producer.job.plan import Item
from blockq.producer.sdk.core import Core
from blockq.producer.sdk.sender import Outgoing
from tests.plan.test_order import document
from tests.queue.test_order import Recorder
from tests.support.servers import eventually


def sealed(link):
    return int(link.call("HGET", link.keys["stats"], "sealed"))


def test_copies_are_computed_once_and_keep_their_own_id_and_metadata(
    client, link, echo_pipeline, monkeypatch
):
    monkeypatch.setattr(plan, "_AFTER_SECONDS", math.inf)  # or any copy may be the one that runs
    rows = [{"prompt": f"row {n % 2} here", "metadata": n} for n in range(9000)]
    results = list(client.map(rows, temperature=0))
    assert [(r.text, r.metadata) for r in results] == [(r["prompt"], r["metadata"]) for r in rows]
    assert [r.cached_tokens for r in results] == [0, 0] + [3] * 8998
    assert len({r.id for r in results}) == 9000
    assert sealed(link) == 2


def test_table_in_memory_is_planned(client, link, roles):
    roles.aggregator(buffer_size=1)  # so that it sorts nothing
    roles.worker(engine := Recorder())
    rows = [{"text": document(n % 2), "question": n % 6} for n in range(8)]
    answered = client.table(rows, template="{text} {question}", temperature=0, max_tokens=999)
    assert [row["answer"] for row in answered] == [f"{r['text']} {r['question']}" for r in rows]
    assert [task.request.messages[0]["content"][-1] for task in engine.tasks] == list("024135")


def test_stream_is_not_planned(client, link, echo_pipeline):
    assert len(list(client.map(iter(["a"] * 3), temperature=0))) == sealed(link) == 3


def test_row_with_an_id_can_be_fetched_by_it_and_the_first_row_keeps_an_id(client, echo_pipeline):
    rows = [{"prompt": "a", "id": name} for name in "xy"]
    rows += [f"{document(1)} 0", {"prompt": "first", "id": "z"}]
    rows += [{"prompt": f"{document(1)} 1", "id": "z"}]
    results = list(client.map(rows, temperature=0))
    assert [client.handle(name).result().text for name in "xyz"] == ["a", "a", "first"]
    assert results[-1].error_code == "id_conflict"


def test_results_of_a_shuffled_job_come_in_input_order(client, echo_pipeline):
    rows = [f"{document(n % 700)} {n}" if n % 1000 else 7 for n in range(2500)]
    assert [r.text or 7 for r in client.map(rows)] == rows


def test_workers_start_while_rows_are_still_added(
    redis_url, queue, link, echo_pipeline, monkeypatch, caplog
):
    caplog.set_level("INFO", "blockq")
    monkeypatch.setattr(plan, "_AFTER_SECONDS", 0)
    core, results = Core(redis_url, queue), []
    job = Job(lambda: core, lambda *finished: results.append(finished), total=600)
    for number in range(512):
        job._add(Item(number, Outgoing.of({"prompt": f"row {number % 100}", "seed": 1})))
    eventually(lambda: job.advance() or results)
    assert 590 < job.unsent()[""] < 600
    job.read(iter(()))
    assert f"the plan is made; {len(results)} rows have finished" in caplog.text
    eventually(lambda: job.advance() or job.all_finished)
    job.close()
    assert sorted((n, r.text) for n, r in results) == [(n, f"row {n % 100}") for n in range(512)]
    assert sealed(link) == 100


def test_unsent_rows_are_announced_and_a_cancelled_task_leaves_nothing(redis_url, queue, link):
    def unsent_rows():
        return read_status(link).backlog.unsent_rows

    async def main():
        async with AsyncClient(redis_url, queue) as client:
            rows = [str(number) for number in range(4500)]
            task = asyncio.ensure_future(anext(client.map(rows)))
            await asyncio.to_thread(eventually, lambda: unsent_rows() == 4500 - 4096)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    assert unsent_rows() == link.call("XLEN", link.keys["in"]) == 0


def test_map_raises_when_only_others_could_make_room(client, roles):
    roles.aggregator(max_backlog=1)
    client.submit("fits")
    with pytest.raises(QueueFull):
        list(client.map(["does not"]))


def test_embed_makes_one_request_of_equal_texts_and_needs_no_plan(
    client, echo_pipeline, monkeypatch
):
    """A plan would hold up the workers, and keep early vectors in Redis, for no better order."""
    made, of = [], Outgoing.of
    monkeypatch.setattr(Outgoing, "of", lambda fields: made.append(fields["embed"]) or of(fields))
    monkeypatch.delattr(plan, "Order")
    first, other, copy = client.embed(["a", "b", "a"])
    assert made == ["a", "b"]
    assert first == copy != other and first is not copy
