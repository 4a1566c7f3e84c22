"""Each described family takes the fused path, and writes what transformers writes."""

import json
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from blockq.settings.engine import EngineSettings
from blockq.worker.engine.local.startup import continuous_engine, padded_engine
from blockq.worker.model.cpu.experts import PackedExperts
from blockq.worker.model.describe import read_decoder
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_runner
from tests.engine.driving import build, run
from tests.support.families import CHANGES, family_model
from tests.support.tiny_models import tiny_model

# Longer than the windows, and with a shared start.
TOKENS = torch.randint(3, 259, (50,), generator=torch.Generator().manual_seed(2)).tolist()
PROMPTS = [TOKENS, [*TOKENS[:35], 7, 8], [9]]


def generated(engine):
    rows = [{"prompt_token_ids": ids, "max_tokens": 5, "temperature": 0} for ids in PROMPTS]
    return [outcome.tokens for outcome in run(engine, *(row | {"logprobs": 0} for row in rows))]


def expected(model, loader=AutoModelForCausalLM):
    module = loader.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    options = {"max_new_tokens": 5, "do_sample": False}
    return [
        module.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in PROMPTS
    ]


@pytest.mark.parametrize("name", CHANGES)
def test_greedy_output_equals_transformers(name, models):
    model = family_model(name, models)
    engine = build(model, step_tokens=29)
    assert engine.info.path.startswith("fused")
    assert generated(engine) == expected(model)


def test_an_unknown_variant_of_a_family_takes_the_general_path(tmp_path, caplog):
    model = tiny_model("llama", tmp_path, hidden_act="relu")
    assert build(model).info.path.startswith("general")
    assert "without fused layers: its activation is ReLU" in caplog.text


def test_a_mixture_that_fails_the_check_has_its_experts_read_again(models, monkeypatch):
    monkeypatch.setattr(read_decoder, "configured_window", lambda *_: 3)
    model = family_model("qwen3_moe", models)
    engine = build(model)
    assert engine.info.path.startswith("general")
    assert generated(engine) == expected(model)


@pytest.mark.parametrize("batching", ["continuous", "dynamic"])
def test_other_paths_pack_their_experts_too(batching, models):
    changes = {"num_experts": 6, "num_experts_per_tok": 2}
    model = tiny_model("olmoe", models, **changes)
    settings = EngineSettings(model=model, dtype="float32", device="cpu", batching=batching)
    loaded = load_model(settings)
    if batching == "continuous":
        engine = continuous_engine(loaded, build_runner(loaded, settings), settings)
    else:
        engine = padded_engine(loaded, settings)
    experts = loaded.module.model.layers[0].mlp.experts
    assert isinstance(experts, PackedExperts)
    assert generated(engine) == expected(model)
    with pytest.raises(IndexError, match="expert"):
        experts(torch.ones(1, 64), torch.tensor([[0, 6]]), torch.ones(1, 2))


_EYES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_EYES = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
WITH_IMAGES = {  # the text model, and the vision model's config
    "gemma3": ("gemma3_text", _EYES | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4_text", _EYES | {"num_key_value_heads": 2, "position_embedding_size": 8}),
    "mistral3": ("mistral", _EYES),
    "qwen3_vl": (
        "qwen3_vl_text",
        _QWEN_EYES | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
    ),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_EYES | {"out_hidden_size": 64}),
}


@pytest.mark.parametrize("kind", WITH_IMAGES)
def test_a_multimodal_checkpoint_runs_as_its_text_model(kind, models, tmp_path):
    name, vision = WITH_IMAGES[kind]
    plain = family_model(name if name in CHANGES else "qwen3", models)
    text = json.loads(Path(plain, "config.json").read_text()) | {"model_type": name}
    if name not in CHANGES:
        text["rope_parameters"] |= {"mrope_section": [4, 6, 6]}
        text |= {"hidden_size": 128}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    module = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in module.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    module.save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(plain).save_pretrained(tmp_path)
    engine = build(str(tmp_path))
    assert engine.info.path.startswith("fused")
    assert generated(engine) == expected(tmp_path, AutoModelForImageTextToText)
