"""A queue that was stored in format 1 opens whole. The sample is never changed."""

import json
from pathlib import Path

import pytest

from blockq.protocol.errors import SetupError
from blockq.store.queue import dead
from blockq.store.queue.models import read_catalog

SAMPLE = Path(__file__).parents[1] / "samples" / "queue-1.jsonl"


@pytest.fixture
def stored(link):
    """Each line is a Redis command, with its bytes as Latin-1."""
    for line in SAMPLE.read_text().splitlines():
        command, key, *args = json.loads(line)
        key = link.keys[key.removeprefix("blockq:{default}:")]
        link.call(command, key, *(arg.encode("latin-1") for arg in args))


def test_stored_requests_finish_from_every_stage(stored, client, echo_pipeline):
    texts = {name: client.handle(name).result().text for name in ("flat", "sent", "sealed")}
    assert texts == {"flat": "flat", "sent": "Hello, sent", "sealed": "Hello, sealed"}
    assert list(client.handle("streaming").stream()) == ["half", " pause", " done"]


def test_stored_results_prompts_and_dead_letters_open(stored, client, link):
    # Accepted as the same job, so the stored fingerprint still matches.
    result = client.generate("finished café", id="finished", n=2, metadata={"row": 1})
    assert [choice["text"] for choice in result.choices] == ["finished café"] * 2
    assert result.metadata == {"row": 1}
    assert client.list_prompts() == {"greeting": "Hi, "}
    assert [letter.request.prompt for letter in dead.dead_letters(link)] == ["a poison"]


def test_model_of_a_stored_queue_is_listed_before_a_worker_comes(stored, roles, link):
    roles.aggregator()
    (model,) = read_catalog(link).models.values()
    assert (model.name, model.kinds) == ("blockq:echo", ("generate",))


def test_migration_leaves_what_workers_have_said(stored, roles, link):
    roles.worker(alias="other")
    roles.aggregator()
    assert read_catalog(link).aliases == ["other"]


def test_queue_of_a_later_format_is_refused(link, roles):
    link.call("HSET", link.keys["meta"], "format", 2)
    with pytest.raises(SetupError, match="upgrade blockq"):
        roles.worker()
