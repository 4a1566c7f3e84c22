"""A batch's output is charged to its tenant, from what it will expand to."""

import openai
import pytest

from blockq.producer.openai.calls import EMBEDDINGS
from blockq.protocol import limits
from blockq.store.batch_api import record
from blockq.store.batch_api.adoption import open_account
from blockq.store.batch_api.files import Files
from blockq.store.batch_api.transaction import LEAST_BYTES, OverQuota, Quota, account
from tests.http.services import CHAT, Services, row, start_batch
from tests.runner.driving import Driven, charged, drive

MB = 1 << 20


def texts(count, **body):
    return {"url": EMBEDDINGS, "body": {"input": ["a"] * count, **body}}


def numbered(line, count):
    return [line | {"custom_id": str(number)} for number in range(count)]


@pytest.mark.parametrize(
    "line",
    [
        texts(200),
        texts(20, dimensions=4096),
        row("", "a", n=128, logprobs=True, top_logprobs=20),
        row("", "a", max_tokens=90_000, ignore_eos=True),
        row("", "a", min_tokens=500, max_tokens=500, n=128),
        row("", "a " * 1000, prompt_logprobs=20),
        {"url": "/v1/completions", "body": {"prompt": "a" * 1000, "n": 128, "echo": True}},
    ],
)
def test_output_that_cannot_fit_fails_the_batch_before_anything_runs(core, link, line):
    driven = Driven(core, numbered(line, 20), line["url"], quota=MB)
    drive(driven)
    (error,) = driven.batch.errors
    assert (driven.batch.status, error["code"]) == ("failed", "quota_exceeded")
    assert "quota of 1 MiB (--max-stored-mb)" in error["message"]
    assert (driven.job.state, driven.job.progress.note) == ("failed", error["message"])
    assert not link.call("XLEN", link.keys["in:bulk"])
    assert charged(link) < LEAST_BYTES + 4096


def test_high_max_tokens_and_bad_rows_refuse_nothing(core, link, echo_pipeline):
    rows = [*numbered(row("", "a", max_tokens=1_000_000, n=2), 200), row("bad", "a", n=10**9)]
    driven = Driven(core, rows, quota=MB)
    drive(driven)
    batch = driven.batch
    assert (batch.status, batch.completed, batch.failed) == ("completed", 200, 1)
    assert 0 < charged(link) - batch.output.size - 2 * LEAST_BYTES < 4096  # and its record


def test_long_answers_end_the_batch_at_the_quota_and_keep_what_is_done(core, link, echo_pipeline):
    driven = Driven(core, numbered(row("", "a" * 1000, n=64), 60), quota=MB)
    drive(driven)
    batch = driven.batch
    assert (batch.status, batch.errors[0]["code"]) == ("failed", "quota_exceeded")
    assert 0.7 * MB < batch.output.size < charged(link) < MB + LEAST_BYTES
    done, refused = driven.lines(batch.output), driven.lines(batch.error_output)
    assert {line["error"]["code"] for line in refused} == {"quota_exceeded"}
    assert sorted(int(line["custom_id"]) for line in done + refused) == list(range(60))
    assert Files(link).get("default", batch.output.file_id)
    assert link.call("KEYS", link.keys["out:*"]) == []


def test_first_vector_shows_that_a_batch_will_not_fit(core, echo_pipeline, monkeypatch):
    monkeypatch.setattr(record, "_USUAL_DIMENSIONS", 8)
    driven = Driven(core, numbered(texts(2), 100), EMBEDDINGS, quota=MB)
    drive(driven)
    assert (driven.batch.status, driven.batch.completed) == ("failed", 0)


def test_row_whose_line_would_be_too_large_fails_alone(core, echo_pipeline, monkeypatch):
    monkeypatch.setattr(limits, "RESULT_BYTES", 100_000)
    rows = [texts(20), texts(20, encoding_format="base64")]
    driven = Driven(core, [each | {"custom_id": str(each)} for each in rows], EMBEDDINGS)
    drive(driven)
    (refused,) = driven.lines(driven.batch.error_output)
    assert (driven.batch.completed, refused["error"]["code"]) == (1, "too_large")
    assert "limit of 100000: give fewer texts" in refused["error"]["message"]


def test_expired_charges_make_room_however_many_they_are(link):
    files, quota = Files(link), Quota(40 * LEAST_BYTES, "a test")
    for number in range(40):
        files.reserve("ann", str(number), 1, quota)
    with pytest.raises(OverQuota):
        files.reserve("ann", "one more", 1, quota)
    link.pipeline([("ZADD", account(link, "ann").ends, 1, number) for number in range(40)])
    files.reserve("ann", "large", quota.size, quota)
    assert charged(link, "ann") == quota.size


def test_what_was_stored_before_there_were_accounts_is_charged(core, link):
    Driven(core, [row("1", "a" * 100_000)])
    before = charged(link)
    link.call("DEL", *account(link, "default"))
    open_account(link, "default")
    assert charged(link) == before > 200_000


def test_tenant_gets_half_of_a_small_redis_and_few_unfinished_batches(own_redis, monkeypatch):
    monkeypatch.setattr("blockq.producer.gateway.routes.batches.MOST_UNFINISHED", 1)
    own_redis.admin.config_set("maxmemory", 8 * MB)
    with Services(own_redis.url, "default") as services:
        api = services.gateway().api()
        with pytest.raises(openai.APIStatusError, match=r"4 MiB \(half of Redis's maxmemory"):
            api.files.create(file=b"x" * 5 * MB, purpose="batch")
        assert own_redis.admin.keys("*stored:*") == own_redis.admin.keys("*file:*") == []
        first = start_batch(api, [row("1", "a")])
        with pytest.raises(openai.APIStatusError, match="1 unfinished batches"):
            api.batches.create(
                input_file_id=first.input_file_id, endpoint=CHAT, completion_window="24h"
            )
