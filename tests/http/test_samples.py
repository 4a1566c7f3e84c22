"""Stored formats that every later release must open. A sample is never changed."""

import json
import re
from contextlib import closing
from pathlib import Path

import openai
import pytest

from blockq.producer.runner.rq_migration import migrate_webhooks
from blockq.producer.runner.rq_view import RqView
from blockq.producer.runner.webhooks import Webhooks
from blockq.store import webhook_schedule
from blockq.store.link import Link
from tests.http.services import Services, answers, await_batch, lines
from tests.runner.driving import charged
from tests.support.servers import eventually

# The Redis commands that rebuild a file, and a batch of which one row in three is written.
SAMPLE = Path(__file__).parents[1] / "samples" / "batch-1.jsonl"


def load(link, text):
    for line in text.splitlines():
        command, key, *arguments = json.loads(line)
        link.call(command, link.keys[key], *arguments)


def test_stored_file_opens_and_its_batch_goes_on(api, services, echo_pipeline, link):
    load(link, SAMPLE.read_text("utf-8"))
    (file,), (batch,) = api.files.list(), api.batches.list()
    assert (file.filename, batch.input_file_id) == ("rows.jsonl", file.id)
    assert [row["custom_id"] for row in lines(api, file.id)] == ["written", "waiting", "refused"]
    assert (batch.status, batch.metadata) == ("in_progress", {"night": "1"})
    services.jobs()
    done = await_batch(api, batch)
    assert answers(api, done) == [("written", "first é"), ("waiting", "second hold")]
    assert [line["error"]["code"] for line in lines(api, done.error_file_id)] == ["invalid_request"]


def test_newer_format_asks_for_an_upgrade(api, link):
    load(link, SAMPLE.read_text("utf-8").replace(r"\"format\":1", r"\"format\":99"))
    for listing in (api.files.list, api.batches.list):
        with pytest.raises(openai.InternalServerError, match="upgrade blockq"):
            listing()


def test_stored_responses_open_and_their_conversation_goes_on(api, gate, link):
    text = SAMPLE.with_name("responses-1.jsonl").read_text("utf-8")
    first, background = dict.fromkeys(re.findall(r"resp_[0-9a-f]+", text))
    load(link, text)
    response = api.responses.retrieve(first)
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert (response.instructions, response.metadata) == ("Be brief.", {"night": "1"})
    assert api.responses.retrieve(background).output_text == "later"
    api.responses.create(model="any", input="Danke", previous_response_id=first)
    assert [m["content"] for m in gate.seen[0].messages] == [*["Wetter in Köln?"] * 2, "Danke"]
    load(link, text.splitlines()[0].replace(r"\"format\":1", r"\"format\":2"))
    with pytest.raises(openai.InternalServerError, match="upgrade blockq"):
        api.responses.retrieve(first)


@pytest.fixture
def sent(monkeypatch):
    """The id and the body of each webhook, by its URL. None leaves the process."""
    found = {}
    monkeypatch.setattr(
        Webhooks, "deliver", lambda _, id, url, body: found.update({url: (id, body.decode())})
    )
    return found


def test_webhooks_that_were_rq_jobs_are_migrated_and_sent(own_redis, sent):
    # RQ's own keys, with a character for each byte. Times and tries are those of a real runner.
    for line in SAMPLE.with_name("webhooks-rq.jsonl").read_text().splitlines():
        command, *words = (word.encode("latin-1") for word in json.loads(line))
        if words[0].startswith(b"rq:scheduled:"):
            words[1] = 0  # due, whatever this machine's date
        own_redis.admin.execute_command(command, *words)
    with closing(Link(own_redis.url, "sample")) as link, closing(RqView(link)) as view:
        for _ in range(2):
            migrate_webhooks(view, link)
        stored = map(json.loads, link.call("HVALS", link.keys["webhooks:records"]))
        failures = {webhook["url"]: webhook["failures"] for webhook in stored}
    assert failures == {
        "http://common.test/waiting": 0,
        "http://common.test/retried": 2,
        "http://silent.test/waiting": 0,
        "http://silent.test/started": 0,
        "http://down.test/retried": 2,
    }
    for left in ("rq:job:*", "rq:queue:*", "rq:scheduled:*", "rq:wip:*"):
        assert own_redis.admin.keys(left) == []
    with Services(own_redis.url, "sample") as services:
        services.jobs()
        eventually(lambda: sent.keys() == failures.keys())
    assert sent["http://common.test/retried"] == ("msg_retried", '{"id": "retried", "text": "é"}')


def test_stored_webhook_is_sent(services, link, sent):
    load(link, SAMPLE.with_name("webhooks-1.jsonl").read_text("utf-8"))
    services.jobs()
    eventually(lambda: not webhook_schedule.due_counts(link))
    assert sent == {"https://hooks.test/done": ("msg_1", '{"id":"a","text":"é"}')}


def test_stored_webhook_that_has_no_copy_sends_its_result(
    services, client, echo_pipeline, link, sent
):
    client.generate("é", id="a")
    load(link, SAMPLE.with_name("webhooks-2.jsonl").read_text("utf-8"))
    services.jobs()
    eventually(lambda: not webhook_schedule.stored_bytes(link, "ann"))
    assert json.loads(sent["https://hooks.test/done"][1])["text"] == "é"


def test_stored_batch_goes_on_with_its_lease_and_its_charges(api, services, echo_pipeline, link):
    load(link, SAMPLE.with_name("batch-4.jsonl").read_text("utf-8"))
    services.jobs()
    done = await_batch(api, *api.batches.list())
    assert answers(api, done) == [("0", "first é"), ("1", "second hold"), ("2", "third")]
    for file in api.files.list():
        api.files.delete(file.id)
    assert 0 < charged(link) < 4096  # for the batch's record
