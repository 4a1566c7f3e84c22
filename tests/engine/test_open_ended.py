"""Chats without `max_tokens`, which only the model, its context or a loop ends."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from blockq.protocol.result import Piece
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.echo import EchoEngine
from blockq.worker.engine.local import padded
from blockq.worker.engine.local.base import LocalEngine
from blockq.worker.scheduling.drafts import DraftCost
from tests.engine.driving import add, build, build_tight, one, run, step
from tests.support.tiny_models import tiny_model

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
LOOP = CHAT | {"logit_bias": {70: 100}}
ENDLESS = CHAT | {"logit_bias": {2: -100}, "temperature": 1}


def ends(outcomes):
    choices = [outcome.end.choices[0] for outcome in outcomes]
    return [(choice["finish_reason"], choice["completion_tokens"]) for choice in choices]


@pytest.fixture(scope="module")
def short(models):
    """A context of 480 tokens, of which `CHAT` leaves 460."""
    return tiny_model("llama", models / "short", max_position_embeddings=480)


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
def test_chat_runs_to_the_context_unless_it_loops(short, batching):
    expected = [
        (ENDLESS, "length", 460),
        (LOOP, "repetition", 400),
        (LOOP | {"stream": True}, "repetition", 400),
        (LOOP | {"min_tokens": 420}, "repetition", 420),
        (LOOP | {"max_tokens": 450}, "length", 450),
        (LOOP | {"ignore_eos": True}, "length", 460),
        ({"prompt": "Hi", "logit_bias": {70: 100}}, "length", 256),
    ]
    outcomes = run(build(short, batching=batching), *(row for row, *_ in expected))
    assert ends(outcomes) == [tuple(end) for _, *end in expected]
    assert outcomes[1].text == outcomes[2].streamed() == "d" * 400


@pytest.mark.parametrize("settings", [{"speculate": "auto"}, {"device": "like-cuda"}], ids=str)
def test_loop_ends_at_the_same_token_with_drafts_or_overlapped_steps(short, settings, monkeypatch):
    monkeypatch.setattr(DraftCost, "of_token", lambda *_: 0.001)
    take = LocalEngine._take

    def steered(self, logits, *rest):  # with a `logit_bias`, no token would take the short way
        logits[:, 70] = 100  # the head may have left it at -inf
        return take(self, logits, *rest)

    monkeypatch.setattr(LocalEngine, "_take", steered)
    outcome = one(build(short, **settings), **CHAT)
    assert (ends([outcome]), outcome.text) == ([("repetition", 400)], "d" * 400)


@pytest.mark.parametrize("streamed", [390, 400])
def test_loop_counts_what_an_earlier_worker_streamed(engine, streamed):
    published = {0: Piece("d" * streamed, 0, [70] * streamed)}
    outcome = one(engine, **LOOP, stream=True, published=published)
    assert ends([outcome]) == [("repetition", 400)]
    assert outcome.streamed() == "d" * (400 - streamed)


def test_loop_in_thoughts_ends_the_request_and_scores_no_labels(short, tmp_path):
    shutil.copytree(short, tmp_path, dirs_exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(short)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}"
        "{% if add_generation_prompt %}<think>{% endif %}"
    )
    tokenizer.save_pretrained(tmp_path)
    only_d = {"eos_token_id": 2, "suppress_tokens": [t for t in range(259) if t != 70]}
    (tmp_path / "generation_config.json").write_text(json.dumps(only_d))
    for outcome in run(build(str(tmp_path)), CHAT, CHAT | {"labels": ["a", "b"]}):
        assert ends([outcome]) == [("repetition", 400)]
        assert (outcome.text, outcome.end.choices[0]["reasoning"]) == ("", "d" * 400)
        assert outcome.end.scores is None


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
def test_as_many_start_together_as_with_a_limit_of_256(llama, batching):
    running = []
    for limit in (None, 256):
        engine = build(llama, batching=batching, kv_memory_mb=0.8)  # less than one context
        step(engine, add(engine, *[LOOP | {"max_tokens": limit}] * 12))
        running.append(engine.load().running)
    assert running[0] == running[1] > 4


def test_answers_that_outgrow_a_padded_batch_take_turns_and_stay_the_same(models, monkeypatch):
    monkeypatch.setattr(padded, "_OPEN_ENDED_TOKENS", 8)
    model = tiny_model("llama", models / "shortest", max_position_embeddings=64)
    rows = [ENDLESS | {"seed": seed} for seed in range(4)]
    engine = build(model, batching="dynamic")
    engine._capacity, outcomes, counts = 130, add(engine, *rows), set()
    while engine.busy():
        step(engine, outcomes)
        counts.add(engine.load().running)
        for batch in engine._active["normal"]:
            assert not batch.padded or batch.padded.tokens.numel() <= 130
    assert {4, 3, 2} <= counts
    expected = run(build_tight(model, 6), *rows)
    assert [each.texts for each in outcomes.values()] == [each.texts for each in expected]


def test_echo_follows_the_same_rules():
    def chat(text, **fields):
        return {"messages": [{"role": "user", "content": text}], **fields}

    counted, loop = " ".join(map(str, range(900))), " la" * 900
    rows = chat(counted), chat(loop), chat(loop, max_tokens=800), {"prompt": loop}
    outcomes = run(EchoEngine(EngineSettings(model="blockq:echo")), *rows)
    assert ends(outcomes) == [("stop", 900), ("repetition", 400), ("length", 800), ("length", 256)]
