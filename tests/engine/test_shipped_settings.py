"""What a model's own files say about generation."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from blockq.protocol.errors import InvalidRequest, SetupError
from tests.engine.driving import build, one, run
from tests.support.tiny_models import tiny_model

PROMPTS = ["abcabcabcab", "x"]
GREEDY = {"max_tokens": 40, "temperature": 0, "logprobs": 0}


def shipping(folder, **settings):
    path = Path(tiny_model("llama", folder), "generation_config.json")
    path.write_text(json.dumps({"eos_token_id": 2, "pad_token_id": 0} | settings))
    return str(path.parent)


def generate(model, prompts, count=40):
    module, tokenizer = (
        kind.from_pretrained(model) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    heads = [torch.tensor([tokenizer.encode(prompt)]) for prompt in prompts]
    return [module.generate(h, max_new_tokens=count)[0, h.shape[1] :].tolist() for h in heads]


@pytest.fixture(scope="module")
def unruled(llama):
    """The answers to PROMPTS of the model that ships no settings."""
    return generate(llama, PROMPTS)


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
@pytest.mark.parametrize("setting", ["suppress", "begin_suppress", 1, 2])
def test_banned_tokens_give_the_text_of_transformers(setting, batching, unruled, tmp_path):
    settings = {"no_repeat_ngram_size": setting}
    if isinstance(setting, str):
        settings = {f"{setting}_tokens": [*(t for tokens in unruled for t in tokens[:3]), 10**6]}
    model = shipping(tmp_path, **settings)
    outcomes = run(build(model, batching=batching), *({"prompt": p} | GREEDY for p in PROMPTS))
    assert [outcome.tokens for outcome in outcomes] == generate(model, PROMPTS) != unruled


@pytest.mark.parametrize("name", ["bad_words_ids", "min_length", "min_new_tokens", "ngrams"])
def test_rules_for_the_text_give_that_of_transformers(name, unruled, tmp_path):
    free, _ = unruled
    settings = {
        "bad_words_ids": {"bad_words_ids": [free[1:4], [free[9]], [2]]},
        "min_length": {"min_length": len(PROMPTS[0]) + 4, "eos_token_id": free[3]},
        "min_new_tokens": {"min_new_tokens": 3, "min_length": 99, "eos_token_id": free[3]},
        "ngrams": {"encoder_no_repeat_ngram_size": 1, "suppress_tokens": list(range(73, 259))},
    }[name]
    model = shipping(tmp_path, **settings)
    outcomes = run(build(model), *({"prompt": p} | GREEDY for p in PROMPTS))
    assert [outcome.tokens for outcome in outcomes] == generate(model, PROMPTS)
    assert outcomes[0].tokens != free


def test_shipped_stop_strings_end_the_text(tmp_path):
    engine = build(shipping(tmp_path, stop_strings=["ddd"]))
    choice = one(engine, prompt="a", logit_bias={70: 100}, stop="x").end.choices[0]
    assert (choice["finish_reason"], choice["completion_tokens"]) == ("stop", 3)


def test_setting_without_which_the_text_is_wrong_refuses_the_model(tmp_path):
    with pytest.raises(SetupError, match="sets sequence_bias"):
        build(shipping(tmp_path, sequence_bias=[[[70], -5.0]]))


@pytest.mark.parametrize(
    "shipped", [{}, {"top_k": 1}, {"temperature": 0.01}, {"top_p": 0.001}], ids=str
)
def test_variants_differ_unless_the_user_gave_a_temperature(shipped, tmp_path):
    engine = build(shipping(tmp_path, do_sample=bool(shipped), **shipped))
    row = {"prompt": "Hi", "n": 3, "max_tokens": 12, "seed": 1}
    varied, warm, cold = run(engine, row, row | {"temperature": 1}, row | {"temperature": 0})
    assert len(set(varied.texts)) == 3
    assert varied.texts == warm.texts
    assert len(set(cold.texts)) == 1


def test_variants_are_sampled_as_the_model_says(engine, tmp_path):
    shipped, row = {"temperature": 0.6, "top_k": 5}, {"prompt": "Hi", "n": 2, "max_tokens": 9}
    own = one(build(shipping(tmp_path, do_sample=True, **shipped)), **row, seed=1)
    assert own.texts == one(engine, **row, **shipped, seed=1).texts


def test_a_schema_may_repeat_itself(tmp_path):
    engine = build(shipping(tmp_path, no_repeat_ngram_size=1))
    schema = {"enum": [["aa", "aa"], ["bb", "bb"]]}
    assert json.loads(one(engine, prompt="a", json_schema=schema, **GREEDY).text) in schema["enum"]


def test_settings_that_are_not_honoured_are_named(tmp_path, caplog):
    build(shipping(tmp_path, num_beams=4, min_length=0, do_sample=True, typical_p=0.9, top_k=5))
    assert caplog.text.rstrip().endswith("not honoured: num_beams, typical_p")


def test_yarn_extends_the_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    model = tiny_model("qwen3", tmp_path, max_position_embeddings=40, rope_parameters=rope)
    engine, prompt = build(model), "0123456789" * 12
    assert [one(engine, prompt=prompt, **GREEDY).tokens] == generate(model, [prompt], 8)
    with pytest.raises(InvalidRequest, match="context of 128"):
        one(engine, prompt="x" * 128)
