"""Handing a job over."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blockq import InvalidRequest
from blockq.producer.kept import hand_over
from blockq.store.kept import parts
from tests.kept.staff import answers, await_why, kept_keys, prompts, texts
from tests.support.pictures import picture
from tests.support.servers import eventually


def noise(count):
    """Rows that no compression makes small."""
    return [{"prompt": f"row {at}", "noise": os.urandom(100_000)} for at in range(count)]


def test_job_is_safe_before_any_role_runs_and_needs_no_input_file(blockq, request):
    Path("a.csv").write_text("text\none\ntwo\n")
    started = blockq("run", "a.csv", "--template", "Say {text}", "--detach", "--name", "night")
    assert (started.status, started.out) == (0, "night\n")
    assert "start `blockq jobs`" in started.err
    Path("a.csv").unlink()
    request.getfixturevalue("runner"), request.getfixturevalue("engine")
    assert blockq("job", "wait", "night").status == 0
    assert [row["text"] for row in blockq("job", "get", "night").rows] == ["Say one", "Say two"]


def test_detach_stops_where_no_queue_would_outlive_it(command):
    Path("a.txt").write_text("one\n")
    refused = command("run", "a.txt", "--detach")
    assert refused.status == 2
    assert "start `blockq up`, or give --redis" in refused.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--template", "{txet}"], "txet"),
        (["--template", "{text}", "-o", "out.jsonl"], "blockq job get"),
        (["--template", "{text}", "--name", "a\tb"], "name"),
    ],
)
def test_mistake_is_refused_before_there_is_a_job(blockq, client, link, flags, words):
    Path("a.csv").write_text("text,stars\none,1\n")
    refused = blockq("run", "a.csv", "--detach", *flags)
    assert refused.status == 2
    assert words in refused.err
    assert not (client.jobs() or kept_keys(link))


def test_function_is_refused_since_a_runner_executes_no_code(client):
    with pytest.raises(InvalidRequest, match="executes none of your code"):
        client.start(prompts(1), check=lambda answer, row: True)


def test_same_content_joins_and_other_content_is_refused(client):
    first = client.start(prompts(3), name="night")
    assert (
        client.start(prompts(3), name="night", priority="normal").status().id == first.status().id
    )
    assert first.status().priority == "normal"
    for rows, options in [(prompts(4), {}), (prompts(3), {"max_tokens": 1})]:
        with pytest.raises(InvalidRequest, match="other content"):
            client.start(rows, name="night", **options)
    assert len(client.jobs()) == 1


def test_clients_that_start_one_job_at_once_get_the_same(client, link):
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda _: client.start(prompts(3), name="night"), range(4)))
    assert len({job.status().id for job in jobs}) == 1
    assert link.call("HGET", link.keys["kept:usage"], "jobs:default") == b"1"


def test_name_is_no_path_and_each_tenant_has_its_own(client, engine, runner, store, tmp_path):
    name = "../../up"
    ann, bob = (client.start(prompts(1, who), name=name, tenant=who) for who in ("ann", "../bob"))
    assert (answers(ann), answers(bob)) == (["ann 0"], ["../bob 0"])
    folders = {path.parent for path in tmp_path.rglob("*") if path.is_file()}
    assert folders == {store / "ids", *(store / "jobs" / job.status().id for job in (ann, bob))}


def test_large_job_waits_for_a_runner_in_a_bounded_window(
    client, link, engine, runners, store, monkeypatch, caplog
):
    monkeypatch.setattr(parts, "EARLY_WINDOW_BYTES", 1 << 20)
    monkeypatch.setattr(hand_over, "_QUIET_SECONDS", 0)
    rows = noise(40)
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(client.start, rows)
        eventually(lambda: "no runner has a job store" in caplog.text)
        staged = int(link.call("HGET", link.keys["kept:usage"], "staged:default"))
        listed = client.jobs()
        runners.start(store)
    assert staged < (1 << 20) + parts.PART_BYTES
    assert not listed
    assert starting.result().table() == [row | {"answer": row["prompt"]} for row in rows]


class Killed(BaseException):
    pass


def kill(*_):
    raise Killed


def test_hand_over_that_is_killed_halfway_leaves_nothing(client, link, runner, store, monkeypatch):
    def once_a_part_is_stored(*_):
        eventually(lambda: list(store.glob("jobs/*/records-0")))
        monkeypatch.setattr(parts, "PENDING_MS", 0)
        parts.Parts(link, next(store.glob("jobs/*")).name).stay_pending()
        kill()

    monkeypatch.setattr(hand_over.Jobs, "add", once_a_part_is_stored)
    with pytest.raises(Killed):
        client.start(prompts(3), name="night")
    eventually(lambda: not list(store.glob("jobs/*")))
    assert not (client.jobs() or kept_keys(link))
    assert link.call("HKEYS", link.keys["kept:usage"]) == [b"quota"]


def test_job_whose_client_is_killed_just_after_listing_it_runs(
    client, engine, runners, store, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(parts, "PENDING_MS", 0)
        patch.setattr(parts.Parts, "offer", kill)
        client.start(prompts(2), name="night")
    runners.start(store)
    assert answers(client.job("night")) == texts(prompts(2))


def test_images_travel_with_the_job_and_a_runner_opens_no_file(client, engine, runners, store):
    picture(1).save("here.png")
    job = client.start([{"file": "here.png"}, {"file": "later.png"}], "Look", image="{file}")
    Path("here.png").rename("later.png")
    runners.start(store)
    seen, missing = job.table()
    assert seen["answer"] == "[image]\nLook"
    assert "'later.png', which cannot be read" in missing["answer_error"]
    (request,) = engine.requests
    assert request.messages[0]["content"][0]["image_url"]["url"].startswith("data:image/png")


def test_quota_counts_rows_and_results_until_a_job_is_removed(client, link, engine, runners, store):
    runners.start(store, job_quota_mb=0.25)
    eventually(lambda: link.call("HEXISTS", link.keys["kept:usage"], "quota"))
    with pytest.raises(InvalidRequest, match=r"0\.25 MiB that --job-quota-mb allows"):
        client.start(noise(3))
    first = client.start(noise(2))
    first.wait(60)
    second = client.start(prompts(300))  # whose rows fit, and whose results do not
    engine.allowed = 200
    await_why(second, "--job-quota-mb")
    engine.allowed = 1000
    assert answers(client.start(prompts(1), tenant="bob")) == ["row 0"]
    assert second.status().state == "running"
    first.remove()
    assert answers(second) == texts(prompts(300))
