"""Logits that are not finite fail their request, and no other."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from blockq.worker.engine.local.padded_model import PaddedModel
from blockq.worker.kernels.cpu import LEVEL_VARIABLE, NO_KERNELS
from blockq.worker.kernels.levels import supported_levels
from blockq.worker.scheduling.chunk import Chunk
from tests.engine.driving import DEVICE, add, build, finish, one, run, step
from tests.support.families import recurrent_model
from tests.support.tiny_models import tiny_model

POISON = 258  # a byte that no text has
START = list(range(10, 47))  # ends within a page, at an odd place
GOOD = [
    {"prompt_token_ids": START + rest, "max_tokens": 5, "ignore_eos": True, "logprobs": 0}
    for rest in ([], [50], [60, 61, 62])
]
KINDS = [
    {},
    {"stream": True, "logprobs": 2},
    {"temperature": 1, "top_k": 3, "top_p": 0.9, "n": 2},
    {"labels": ["ab", "c"]},
    {"prompt_logprobs": 1, "max_tokens": 0},
    {"prompt_logprobs": 0, "n": 2},
    {"json_schema": {"type": "boolean"}},
]
BAD = [{"prompt_token_ids": [*START, POISON, 5, 6, 7], "max_tokens": 4} | kind for kind in KINDS]


def poisoned(model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    (table,) = (tensor for name, tensor in tensors.items() if "embed_tokens" in name)
    table[POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def assert_failed(outcomes):
    for outcome in outcomes:
        assert outcome.end.error_code == "engine_error"
        assert "not finite" in outcome.end.error
        assert not outcome.pieces


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("llama", {"dtype": "bfloat16", "speculate": "auto"}),
        ("llama", {"dtype": "bfloat16", "quantize": "int8"}),
        ("llama", {"dtype": "bfloat16", "quantize": "int4"}),
        ("llama", {"device": "like-cuda"}),
        ("llama", {"batching": "dynamic"}),
        ("mistral", {}),
        ("phi", {}),
        ("qwen3_5_moe_text", {}),
    ],
    ids=str,
)
def test_only_the_requests_that_read_nan_fail(name, settings, models, tmp_path):
    model = recurrent_model(name, models) if "qwen" in name else tiny_model(name, models)
    engine = build(poisoned(model, tmp_path), **settings)
    good = [row | {"logit_bias": {POISON: -100}} for row in GOOD]
    expected = [each.tokens for each in run(engine, *(row | {"cache_salt": "a"} for row in good))]
    for _ in range(2):  # the second time, on the pages and states that they have left
        outcomes = run(engine, *BAD, *good)
        assert_failed(outcomes[: len(BAD)])
        assert [each.tokens for each in outcomes[len(BAD) :]] == expected
    assert engine.load().kv_used == 0


@pytest.mark.parametrize("level", [NO_KERNELS, *supported_levels()])
def test_nan_reaches_later_tokens_and_no_earlier_ones(llama, level, tmp_path, monkeypatch):
    monkeypatch.setenv(LEVEL_VARIABLE, level)
    runner = build(poisoned(llama, tmp_path), "cpu", dtype="bfloat16")._runner
    with torch.inference_mode():
        logits = runner.forward([Chunk([*START, POISON, 5, 6], 0, [0, 1, 2], 6)])
    assert logits.isfinite().all(dim=1).tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_bad_logit_fails_a_request_even_under_a_mask(engine, value, monkeypatch):
    def spoiled(original):
        def forward(*arguments):
            logits = original(*arguments)
            logits[:, 100] = value
            return logits

        return forward

    padded = engine.info.batching != "continuous"
    owner, name = (PaddedModel, "_forward") if padded else (engine._runner, "forward")
    monkeypatch.setattr(owner, name, spoiled(getattr(owner, name)))
    for kind in KINDS:
        if "prompt_logprobs" not in kind:
            assert_failed([one(engine, prompt="Hi", **kind)])


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_kv_that_gave_nan_is_not_served_again(name, models, tmp_path):
    model = recurrent_model(name, models) if name == "lfm2" else tiny_model(name, models)
    engine = build(model, "cpu" if DEVICE == "cuda" else DEVICE)
    row = {"prompt": "?", "prefix_text": "A named prompt. " * 4, "max_tokens": 9, "logprobs": 0}
    expected = one(engine, **row).tokens
    outcomes = add(engine, row)
    step(engine, outcomes)
    for store in engine._runner.kv.stores:
        store[:8] = torch.nan  # as a fault of the device would
    assert_failed(finish(engine, outcomes))
    again = one(engine, **row)
    assert (again.tokens, again.end.cached_tokens) == (expected, 0)
    assert one(engine, **row).end.cached_tokens >= 48
