import codecs
import subprocess
import sys

import openai
import pytest
from openai.types import Batch
from rq import Queue
from rq.serializers import JSONSerializer

from blockq.producer.runner.batch.run import AHEAD, BatchRun
from blockq.producer.sdk.core import Core
from blockq.store.batch_api.batches import Batches
from tests.http.services import (
    GatedEngine,
    Services,
    answers,
    await_batch,
    jsonl,
    lines,
    row,
    start_batch,
)
from tests.support.roles import Roles
from tests.support.servers import eventually


def numbered(count, held=()):
    texts = (f"row {n} hold" if n in held else f"row {n}" for n in range(count))
    return [row(str(n), text) for n, text in enumerate(texts)]


def echoed(rows):
    return [(one["custom_id"], one["body"]["messages"][0]["content"]) for one in rows]


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def test_batch_runs_to_two_files_and_leaves_no_results(api, services, gate, link):
    good = [row(f"ü{n}", f"row\u2028{n} " + "x" * 900) for n in range(700)]
    bad = [
        row("field", "a", tools=[{}]),
        row("prefix", "a", prefix="none"),
        row("worker", "a", logprobs=True),
    ]
    content = jsonl([*good[:5], *bad, *good[5:]]).replace(b"\n", b"\r\n\r\n").rstrip()
    batch = start_batch(api, codecs.BOM_UTF8 + content, metadata={"night": "1"})
    assert (batch.status, batch.expires_at - batch.created_at) == ("validating", 86_400)
    api.files.delete(batch.input_file_id)
    services.jobs()

    done = await_batch(api, batch)
    Batch.model_validate(done.to_dict(), strict=True)
    assert (done.status, counts(done), done.metadata) == (
        "completed",
        (703, 700, 3),
        {"night": "1"},
    )
    assert done.created_at <= done.in_progress_at <= done.finalizing_at <= done.completed_at
    assert (done.model, done.usage.output_tokens) == ("blockq:echo", 2100)
    assert answers(api, done) == echoed(good)
    assert [
        (line["custom_id"], line["response"]["status_code"], line["error"]["code"])
        for line in lines(api, done.error_file_id)
    ] == [
        ("field", 400, "invalid_request"),
        ("prefix", 400, "unknown_prefix"),
        ("worker", 400, "unsupported"),
    ]
    assert {file.id for file in api.files.list()} == {done.output_file_id, done.error_file_id}
    assert {request.priority for request in gate.seen} == {"bulk"}
    assert link.call("KEYS", link.keys["out:*"]) == []
    assert link.call("KEYS", link.keys[f"*{batch.input_file_id}"]) == []
    with pytest.raises(openai.ConflictError, match="completed"):
        api.batches.cancel(batch.id)


def test_invalid_file_fails_with_its_lines(api, services):
    services.jobs()
    rows = [row("a", "x"), row("a", "y"), row("b", "z") | {"url": "/v1/completions"}, {"body": {}}]
    files = {
        jsonl(rows) + b"\n{broken\n": [
            (2, "duplicate_custom_id", "custom_id"),
            (3, "invalid_request", "url"),
            (4, "invalid_request", "custom_id"),
            (6, "invalid_json_line", None),
        ],
        jsonl(rows).decode().encode("utf-16"): [(1, "invalid_json_line", None)],
        b"\n \n": [(None, "empty_file", None)],
        b"x" * (17 << 20): [(1, "too_large", None)],
    }
    for content, expected in files.items():
        failed = await_batch(api, start_batch(api, content))
        assert (failed.status, failed.output_file_id) == ("failed", None)
        assert [(error.line, error.code, error.param) for error in failed.errors.data] == expected


def test_wrong_creation_is_refused_by_name(api):
    for options, named in [
        ({"endpoint": "/v1/moderations"}, "'endpoint'"),
        ({"window": "soon"}, "'completion_window'"),
        ({"metadata": {"a": 1}}, "metadata"),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 10**9}}, "seconds"),
    ]:
        with pytest.raises(openai.BadRequestError, match=named):
            start_batch(api, numbered(1), **options)


def test_cancel_keeps_what_is_done_and_accounts_for_every_row(api, services, gate, link, queue):
    services.jobs()
    rows = numbered(3 * AHEAD, held={0, *range(11, 3 * AHEAD)})
    batch = start_batch(api, rows)
    running = await_batch(api, batch, lambda found: found.request_counts.completed == 10)
    assert (running.status, running.output_file_id) == ("in_progress", None)
    jobs = Queue(f"blockq:{queue}:batches", link.client(), serializer=JSONSerializer)
    (job_id,) = eventually(jobs.started_job_registry.get_job_ids)
    eventually(lambda: jobs.fetch_job(job_id).meta["completed"] == 10)

    assert api.batches.cancel(batch.id).status == "cancelling"
    done = await_batch(api, batch)
    assert (done.status, counts(done)) == ("cancelled", (len(rows), 10, len(rows) - 10))
    assert answers(api, done) == echoed(rows[1:11])
    codes = [line["error"]["code"] for line in lines(api, done.error_file_id)]
    assert codes == ["batch_cancelled"] * (len(rows) - 10)
    eventually(lambda: not gate.holding())
    assert api.batches.cancel(batch.id) == done


def test_batch_expires_at_the_end_of_its_window(api, services, roles, link):
    roles.aggregator()
    services.jobs()
    done = await_batch(api, start_batch(api, numbered(3), window="2s"))
    assert (done.status, counts(done), done.output_file_id) == ("expired", (3, 0, 3), None)
    assert done.expired_at >= done.expires_at
    assert {line["error"]["code"] for line in lines(api, done.error_file_id)} == {"batch_expired"}
    assert not link.call("HLEN", link.keys["records"])


def test_batches_are_paged_newest_first(api):
    ids = [start_batch(api, numbered(1)).id for _ in range(5)][::-1]
    assert [batch.id for batch in api.batches.list(limit=2)] == ids


def test_more_long_batches_than_threads_do_not_hold_up_another(api, services, gate):
    services.jobs()
    long = [start_batch(api, numbered(1, held={0})) for _ in range(6)]
    eventually(lambda: gate.holding() == len(long))
    assert await_batch(api, start_batch(api, numbered(2))).status == "completed"


def test_long_batch_sends_little_ahead_of_busy_workers(api, roles, link):
    run = BatchRun(Core(roles.url, roles.queue))
    roles.aggregator()
    batch, batches = start_batch(api, numbered(4 * AHEAD)), Batches(link)
    while not batches.get(batch.id).in_flight:
        run.advance(batches.get(batch.id))
    for _ in range(10):
        run.advance(batches.get(batch.id))
    eventually(lambda: link.call("HLEN", link.keys["records"]) == AHEAD)
    assert batches.get(batch.id).in_flight == AHEAD


def test_two_runners_in_the_same_round_write_each_row_once(api, echo_pipeline, roles, link):
    runs = [BatchRun(Core(roles.url, roles.queue)) for _ in range(2)]
    rows = numbered(300)
    batch, batches = start_batch(api, rows), Batches(link)

    def race():
        for run, copy in [(run, batches.get(batch.id)) for run in runs]:
            run.advance(copy)
        return batches.get(batch.id).ended

    eventually(race)
    assert answers(api, api.batches.retrieve(batch.id)) == echoed(rows)


def test_killed_runner_is_followed_by_another(api, services, gate, redis_url, queue):
    rows = numbered(2 * AHEAD, held=range(100, 2 * AHEAD))
    batch = start_batch(api, rows)
    command = [sys.executable, "-m", "blockq", "jobs", "--redis", redis_url, "--queue", queue]
    with subprocess.Popen(command) as runner:
        try:
            await_batch(api, batch, lambda found: found.request_counts.completed == 100)
        finally:
            runner.kill()
    gate.open.set()
    services.jobs()
    assert answers(api, await_batch(api, batch)) == echoed(rows)
    assert len(gate.seen) == len(rows)


def test_batch_can_be_cancelled_to_free_a_full_redis(own_redis):
    with Services(own_redis.url, "default") as services:
        api = services.gateway().api()
        batch = start_batch(api, numbered(2 * AHEAD))
        own_redis.admin.config_set("maxmemory", 1)
        services.jobs()
        await_batch(api, batch, lambda found: found.status == "in_progress")
        api.files.delete(batch.input_file_id)
        api.batches.cancel(batch.id)
        assert await_batch(api, batch).status == "cancelled"
        assert own_redis.admin.keys(f"*{batch.input_file_id}") == []


def test_batch_goes_on_after_redis_restarts(own_redis, monkeypatch):
    monkeypatch.setattr("blockq.store.leases.LEASE_MS", 1000)
    rows, gate = numbered(2 * AHEAD, held=range(100, 2 * AHEAD)), GatedEngine()
    roles = Roles(own_redis.url, "default")
    with Services(own_redis.url, "default") as services:
        services.callback(roles.close)
        roles.aggregator()
        roles.worker(gate)
        services.jobs()
        api = services.gateway().api()
        batch = start_batch(api, rows)
        await_batch(api, batch, lambda found: found.request_counts.completed == 100)
        own_redis.restart()
        gate.open.set()
        assert answers(api, await_batch(api, batch)) == echoed(rows)
