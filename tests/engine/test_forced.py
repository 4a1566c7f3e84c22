"""Text that a schema forces takes no step of its own, and changes no answer."""

import itertools
import json

import pytest

from blockq.worker.engine.local import variant
from blockq.worker.scheduling.drafts import DraftCost
from tests.engine.driving import build, build_tight, one, run, task
from tests.support.families import recurrent_model

PROPERTIES = {
    "is_it": {"type": "boolean"},
    "which_one": {"enum": ["the first", "second"]},
    "word": {"type": "string", "maxLength": 3},
    "last": {"const": "end"},
}
SCHEMA = {"properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
ASK = {"prompt": "Say:", "json_schema": SCHEMA | {"type": "object"}, "temperature": 1, "seed": 1}
KINDS = [
    {},
    {"temperature": 0, "stream": True},
    {"n": 3, "stream": True},
    {"max_tokens": 4},
    {"max_tokens": 25, "stream": True},
    {"stop": "ch_o", "stream": True},
    {"stop": "is_", "stream": True},
    {"frequency_penalty": 1, "repetition_penalty": 1.5},
    {"prompt_logprobs": 0},
]


@pytest.fixture(autouse=True)
def no_times(monkeypatch):
    monkeypatch.setattr(variant, "_SLOW_SECONDS", 60)
    monkeypatch.setattr(DraftCost, "of_token", lambda *_: 0.001)


def told(outcome):
    return [(each["text"], each["finish_reason"], each["completion_tokens"]) for each in outcome]


@pytest.mark.parametrize("kind", ["drafts", "ahead", "recurrent"])
def test_answer_equals_that_of_one_token_a_step(kind, llama, models):
    engine = {
        "drafts": lambda: build_tight(llama, 14, speculate="auto", step_tokens=24),
        "ahead": lambda: build(llama, "like-cuda"),
        "recurrent": lambda: build(recurrent_model("qwen3_5_moe_text", models)),
    }[kind]()
    rows = [ASK | each for each in KINDS]
    # With `logprobs`, each token needs its row of logits.
    stepwise = run(engine, *(row | {"logprobs": 0} for row in rows))
    before = engine.load().generated_tokens
    outcomes = run(engine, *rows)
    for row, outcome, expected in zip(rows, outcomes, stepwise, strict=True):
        assert told(outcome.end.choices) == told(expected.end.choices)
        assert len(expected.tokens) == expected.end.choices[0]["completion_tokens"]
        if row.get("stream"):
            assert [outcome.streamed(at) for at in range(row.get("n", 1))] == outcome.texts
    made = sum(choice["completion_tokens"] for each in outcomes for choice in each.end.choices)
    assert engine.load().generated_tokens - before == made


def test_only_choices_take_a_row_of_logits(llama, monkeypatch):
    engine, rows = build(llama, "cpu"), []  # a GPU launches a step ahead
    forward = engine._runner.forward

    def watched(chunks):
        rows.extend(chunk.logits for chunk in chunks)
        return forward(chunks)

    monkeypatch.setattr(engine._runner, "forward", watched)
    either = {"enum": ["one and the same start: yes, it is", "one and the same start: no, not"]}
    assert json.loads(one(engine, prompt="Say:", json_schema=either).text) in either["enum"]
    assert rows == [1]
    assert one(engine, prompt="Say:", json_schema={"const": "so"}).text == '"so"'
    assert rows == [1]


def test_forced_text_holds_up_a_step_no_longer_than_one_slow_token(llama, monkeypatch):
    clock, text = itertools.count(), "long and forced " * 3
    monkeypatch.setattr(variant, "perf_counter", lambda: next(clock))
    engine = build(llama, "cpu")
    asked = {"prompt": "Say:", "json_schema": {"const": text}}
    opening = engine.prepare(task(**asked)).variants[0].opening
    assert 0 < opening < len(text) / 2
    assert json.loads(one(engine, **asked).text) == text
