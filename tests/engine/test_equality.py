"""In float32, greedy output is that of `transformers.generate`, one request at a time."""

from functools import cache, lru_cache
from itertools import product

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tests.engine.driving import MODES, SMOL, add, build, finish, run, step
from tests.support.tiny_models import tiny_model

STORY = "The old lighthouse stood on a rock far out at sea, and each night its keeper climbed up. "
PROMPTS = [
    STORY + "One night",
    "Hello",
    STORY + "Why did he",
    "你好世界",
    "Translate to German: I run.",
]
ROWS = [
    {"prompt": prompt, "max_tokens": count, "temperature": 0, "logprobs": 0}
    for prompt, count in zip(PROMPTS, (8, 3, 6, 5, 8), strict=True)
]
REAL = [SMOL, "distilbert/distilgpt2", "google/flan-t5-small"]
TINY = ["qwen2", "qwen3", "gemma2", "gemma3_text", "mistral", "phi", "phi3", "stablelm"]


@lru_cache(maxsize=3)
def load(model):
    seq2seq = AutoConfig.from_pretrained(model).is_encoder_decoder
    loader = AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM
    module = loader.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    return module, AutoTokenizer.from_pretrained(model)


@cache
def expected(model):
    module, tokenizer = load(model)
    answers = []
    for row in ROWS:
        ids = tokenizer(row["prompt"], return_tensors="pt").input_ids
        count = row["max_tokens"]
        output = module.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
        )
        tokens = output[0, 1 if module.config.is_encoder_decoder else ids.shape[1] :].tolist()
        answers.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))
    return answers


def answers(outcomes):
    return [(outcome.tokens, outcome.text) for outcome in outcomes]


@pytest.fixture
def model(request, models):
    return request.param if "/" in request.param else tiny_model(request.param, models)


# `static` is the same engine as `dynamic`, so it need not load the real models again.
@pytest.mark.parametrize(
    ("model", "batching"),
    [*product(REAL, ("continuous", "dynamic")), *product(TINY, MODES)],
    indirect=["model"],
)
def test_greedy_output_equals_transformers(model, batching):
    engine = build(model, batching=batching, prefix_reuse=False)
    outcomes = run(engine, *ROWS)
    assert answers(outcomes) == expected(model)
    assert not any(outcome.end.cached_tokens for outcome in outcomes)
    assert engine.load().preemptions == 0


@pytest.mark.parametrize("model", [SMOL, "distilbert/distilgpt2", *TINY], indirect=True)
def test_chunking_prefix_hits_and_preemption_change_nothing(model):
    engine = build(model, step_tokens=13)
    assert engine.info.batching == "continuous"
    cold, warm = run(engine, *ROWS), run(engine, *ROWS)
    assert answers(cold) == answers(warm) == expected(model)
    assert cold[0].end.cached_tokens == 0 < cold[2].end.cached_tokens
    assert [each.end.prompt_tokens - each.end.cached_tokens for each in warm] == [1] * len(ROWS)

    # With all other pages taken, one long interactive prompt evicts whatever is running.
    pool, size = engine._scheduler.pool, max(each.end.prompt_tokens for each in cold) + 8
    while pool.available > pool.pages_for(size) + 1:
        pool.allocate()
    outcomes, before = add(engine, *ROWS), engine.load().generated_tokens
    while engine.load().generated_tokens < before + 2:
        step(engine, outcomes)
    outcomes |= add(
        engine, {"prompt_token_ids": [9] * size, "max_tokens": 1, "priority": "interactive"}
    )
    assert answers(finish(engine, outcomes)[:-1]) == expected(model)
    assert engine.load().preemptions > 0


@pytest.mark.parametrize("model", ["mamba"], indirect=True)
def test_recurrent_models_run_padded_when_asked(model):
    assert answers(run(build(model, batching="dynamic"), *ROWS)) == expected(model)


@pytest.mark.parametrize("model", ["bloom", "rwkv"], indirect=True)
def test_models_that_cannot_run_packed_run_padded(model, caplog):
    engine = build(model)
    assert engine.info.batching == "dynamic"
    assert answers(run(engine, *ROWS)) == expected(model)
    assert ("one at a time" in caplog.text) == model.endswith("rwkv")  # which ignores its mask


def test_rounding_in_bfloat16_is_not_taken_for_a_fault_of_padding():
    engine = build(SMOL, batching="dynamic", dtype="bfloat16")
    step(engine, add(engine, ROWS[1], ROWS[3]))
    assert engine.load().running == 2


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (SMOL, {}),
        ("qwen2", {"step_tokens": 3, "max_sequences": 2}),
        ("qwen2", {"batching": "dynamic"}),
        ("qwen2", {"batching": "dynamic", "max_sequences": 2}),
        ("google/flan-t5-small", {}),
    ],
    indirect=["model"],
)
def test_label_scores_equal_a_plain_forward_pass(model, settings):
    labels = [" a storm came over the water", "!", " he slept", " he sat badly", " no"]
    rows = [{"prompt": prompt, "labels": labels} for prompt in PROMPTS[:2]]
    module, tokenizer = load(model)
    for row, outcome in zip(rows, run(build(model, **settings), *rows), strict=True):
        prompt, scores = tokenizer.encode(row["prompt"]), {}
        for label in labels:
            ids = tokenizer.encode(label, add_special_tokens=False)
            with torch.no_grad():
                if module.config.is_encoder_decoder:
                    logits = module(torch.tensor([prompt]), labels=torch.tensor([ids])).logits[0]
                else:
                    logits = module(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            scores[label] = logits.log_softmax(-1)[range(len(ids)), ids].sum().item()
        assert outcome.end.scores == pytest.approx(scores, abs=2e-3)
        assert outcome.text == max(scores, key=scores.get)


def test_logprobs_equal_a_plain_forward_pass_whatever_the_sampling(engine, llama):
    row = {"prompt": "Hi", "max_tokens": 5, "temperature": 2, "seed": 1, "repetition_penalty": 3}
    outcome, bare, _ = run(engine, {**row, "logprobs": 3}, {**row, "logprobs": 0}, row)
    module, tokenizer = load(llama)
    with torch.no_grad():
        logits = module(torch.tensor([tokenizer.encode("Hi") + outcome.tokens])).logits[0, 1:-1]
    entries = outcome.end.choices[0]["logprobs"]
    for entry, logprobs in zip(entries, logits.log_softmax(-1), strict=True):
        assert [each["token_id"] for each in entry["top"]] == logprobs.topk(3).indices.tolist()
        for each in [entry, *entry["top"]]:
            assert each["logprob"] == pytest.approx(logprobs[each["token_id"]].item(), abs=1e-3)
    assert [entry["top"] for entry in bare.end.choices[0]["logprobs"]] == [[]] * 5


def test_repetition_penalty_equals_transformers(engine, llama):
    module, tokenizer = load(llama)
    ids = tokenizer(STORY, return_tensors="pt").input_ids
    output = module.generate(ids, max_new_tokens=30, do_sample=False, repetition_penalty=1.7)
    row = {"prompt": STORY, "max_tokens": 30, "logprobs": 0}
    plain, penalized = run(engine, row, {**row, "repetition_penalty": 1.7})
    assert plain.tokens != penalized.tokens == output[0, ids.shape[1] :].tolist()
