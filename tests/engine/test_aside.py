"""Beside an engine on a GPU, child processes tokenize and publish."""

import dataclasses
import os

import pytest
from transformers import AutoTokenizer

from blockq.protocol.errors import InvalidRequest
from blockq.settings.engine import ECHO_MODEL, EngineSettings
from blockq.store.queue import claims
from blockq.worker.engine.factory import build_engine
from blockq.worker.engine.text.encoder import PromptEncoder
from blockq.worker.engine.text.encoder_aside import EncoderAside
from tests.engine.driving import task
from tests.support.servers import eventually

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "prefix_text": "Be brief."}


def test_child_tokenizes_as_the_worker_does_until_it_is_killed(llama, monkeypatch, caplog):
    given = AutoTokenizer.from_pretrained(llama), 259, 60, "the context"
    expected, aside = PromptEncoder(*given).encode(task(**CHAT)), EncoderAside(*given)
    with monkeypatch.context() as patch:
        patch.setattr(PromptEncoder, "encode", None)  # which the child does not see
        assert aside.encode(task(**CHAT)) == expected
        with pytest.raises(InvalidRequest, match="only 60 fit") as refusal:
            aside.encode(task(prompt="a" * 70))
        assert (refusal.value.field, refusal.value.error_code) == (
            "prompt",
            "context_length_exceeded",
        )
    os.kill(aside._aside._child.pid, 9)
    assert aside.encode(task(**CHAT)) == expected
    assert "falling back to tokenizing in the engine's process" in caplog.text


def test_child_publishes_pieces_and_results_and_ends_claims(roles, client, link, monkeypatch):
    monkeypatch.setattr(claims, "commit", None)  # which the child does not see
    engine = build_engine(EngineSettings(model=ECHO_MODEL))
    engine.info = dataclasses.replace(engine.info, device="cuda:0")
    roles.aggregator()
    roles.worker(engine)
    prompts = [f"prompt number {at}" for at in range(100)]
    assert [result.text for result in client.map(prompts)] == prompts
    assert "".join(client.submit("one two three", stream=True).stream()) == "one two three"
    assert client.generate("a", metadata={"kept": 1}).metadata == {"kept": 1}
    assert client.generate("a").identity == ECHO_MODEL
    eventually(lambda: not link.call("HLEN", link.keys["holders"]))
