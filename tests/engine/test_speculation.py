"""Drafts change how many steps an answer takes, and nothing else."""

import random

import pytest

from blockq.worker.scheduling.drafts import DraftCost
from tests.engine.driving import add, build, build_tight, finish, one, run, step
from tests.support.tiny_models import tiny_model

# With so few likely tokens, a random model repeats itself often, and not always.
FEW = {"logit_bias": dict.fromkeys(range(70, 73), 20), "ignore_eos": True}
LOOP = {"prompt": "a", "logit_bias": {70: 100}, "max_tokens": 100}
KINDS = [
    {"logprobs": 2},
    {"temperature": 1, "n": 2, "logprobs": 0, "stream": True},
    {"temperature": 1, "stop": ["ddef", "fffe"], "min_tokens": 12, "stream": True},
    {"temperature": 0.7, "top_k": 2, "frequency_penalty": 0.1, "priority": "bulk"},
    {"temperature": 1, "json_schema": {"type": "string", "maxLength": 30}},
    {"prompt_logprobs": 1, "priority": "interactive"},
]


@pytest.fixture(autouse=True)
def free_drafts(monkeypatch):
    """So that no test depends on the time that a step takes."""
    monkeypatch.setattr(DraftCost, "of_token", lambda *_: 0.001)


def widths(engine, monkeypatch, fail_above=None):
    """The rows of logits that each step's widest chunk asks for."""
    forward, seen = engine._runner.forward, []

    def watched(chunks):
        seen.append(max(chunk.logits for chunk in chunks))
        if fail_above and seen[-1] > fail_above:
            raise RuntimeError
        return forward(chunks)

    monkeypatch.setattr(engine._runner, "forward", watched)
    return seen


@pytest.mark.parametrize(
    ("kind", "dtype", "pages"),
    [("llama", "float32", 14), ("llama", "auto", None), ("gemma2", "float32", None)],
)
def test_results_are_the_same_to_the_bit(models, monkeypatch, kind, dtype, pages):
    model, draw = tiny_model(kind, models), random.Random(0)
    rows = [
        {"prompt": "shared start " * draw.randrange(3) + str(seed), "seed": seed}
        | {"max_tokens": draw.randrange(20, 90), **FEW, **KINDS[seed % len(KINDS)]}
        for seed in range(12)
    ]
    settings = {"device": "cpu", "dtype": dtype, "speculate": "auto"}
    engine = build_tight(model, pages, **settings) if pages else build(model, **settings)
    seen, outcomes = widths(engine, monkeypatch), {}
    for row in rows:
        outcomes |= add(engine, row)
        for _ in range(draw.randrange(20)):
            step(engine, outcomes)
    expected = run(build(model, **settings | {"speculate": "off"}), *rows)
    for actual, plain in zip(finish(engine, outcomes), expected, strict=True):
        assert actual.end.choices == plain.end.choices
        assert actual.streamed() == plain.streamed()
    assert sum(width > 1 for width in seen) > 30 and engine.load().kv_used == 0


@pytest.fixture
def drafting(llama):
    return build(llama, device="cpu", speculate="auto")


def test_repeating_answer_takes_few_steps_and_leaves_kv_that_the_next_turn_can_use(
    llama, drafting, monkeypatch
):
    seen = widths(drafting, monkeypatch)
    text = one(drafting, **LOOP).text
    assert len(text) == 100 and len(seen) < 20
    assert drafting.load().computed_tokens == drafting.load().generated_tokens == 100
    turn = {"prompt": f"a{text}?", "max_tokens": 3, "logprobs": 1}
    reused, fresh = (one(each, **turn).end for each in (drafting, build(llama, device="cpu")))
    assert reused.cached_tokens == 100 and reused.choices == fresh.choices


@pytest.mark.parametrize("why", ["off", "no rewind", "large batch"])
def test_no_drafts(llama, monkeypatch, why):
    monkeypatch.setattr("blockq.worker.model.runner.Runner.rewinds", why != "no rewind")
    engine = build(llama, device="cpu", speculate="off" if why == "off" else "auto")
    seen = widths(engine, monkeypatch)
    one(engine, **LOOP | {"max_tokens": 20, "n": 9 if why == "large batch" else 1})
    assert set(seen) == {1}


def test_step_that_fails_with_drafts_is_done_again_without(drafting, monkeypatch):
    seen = widths(drafting, monkeypatch, fail_above=1)
    assert len(one(drafting, **LOOP).text) == 100
    assert sum(width > 1 for width in seen) == 1


def test_failure_while_a_draft_is_checked_keeps_the_tokens_before_it(drafting, monkeypatch):
    take = drafting._take

    def failing(logits, takers, *rest):
        if takers.rows == [2]:
            raise MemoryError
        return take(logits, takers, *rest)

    monkeypatch.setattr(drafting, "_take", failing)
    assert len(one(drafting, **LOOP).text) == 100
    assert drafting.load().computed_tokens == 100
