"""Sliding-window layers free their KV behind the window."""

import pytest
import torch

from blockq.worker.model import paths
from tests.engine.driving import build, run
from tests.engine.test_equality import STORY, load
from tests.support.families import CHANGES
from tests.support.tiny_models import tiny_model

ASK = {"max_tokens": 30, "ignore_eos": True, "temperature": 0, "logprobs": 0}
# Its full layers are twice as wide as the others, and the last two read earlier layers' KV.
GEMMA4 = CHANGES["gemma4_text"] | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
}


@pytest.mark.parametrize(
    ("name", "path"),
    [("gemma3_text", "general"), ("gemma4_text", "fused"), ("mistral", "fused")],
)
def test_sequence_longer_than_whole_pages_allow_equals_transformers(
    name, path, models, tmp_path, monkeypatch
):
    model = tiny_model(name, models / "windows", **(GEMMA4 if name == "gemma4_text" else {}))
    if path == "general":
        monkeypatch.setattr(paths, "describe", lambda _: None)
    settings = {"device": "cpu", "kv_memory_mb": 0.3, "step_tokens": 40}
    whole = build(model, prompt_cache_dir=str(tmp_path), **settings)._cache.pool.longest
    engine = build(model, **settings)
    assert engine.info.path.startswith(path)
    module, tokenizer = load(model)
    story = tokenizer.encode(STORY * 20)
    prompts = [story[: whole + 10], [*story[:100], 7, 8, 9], story[5:150]]
    outcomes = run(engine, *({"prompt_token_ids": tokens} | ASK for tokens in prompts))
    for tokens, outcome in zip(prompts, outcomes, strict=True):
        with torch.no_grad():
            logits = module(torch.tensor([tokens + outcome.tokens[:-1]])).logits
        assert outcome.tokens == logits[0, -30:].argmax(-1).tolist()
