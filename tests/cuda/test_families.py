"""The described families on the CUDA path: experts, recurrent layers and adapters included."""

import json

import pytest
import torch

from blockq.settings.engine import EngineSettings
from blockq.worker.engine.local.startup import continuous_engine
from blockq.worker.kernels.cuda import experts
from blockq.worker.kernels.cuda.matrix import QuantizedMatrix, in_torch
from blockq.worker.model import probe
from blockq.worker.model.cuda import checks, weights
from blockq.worker.model.cuda.experts import GroupedExperts, group_experts
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_cuda_runner
from tests.engine import driving
from tests.model.test_quantized_experts import quantized
from tests.support.families import CHANGES
from tests.support.tiny_models import tiny_model

# The interpreter runs one program at a time, so these have few heads, layers and experts.
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
TWO = {"num_hidden_layers": 2}
MIXED = TWO | {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = TWO | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 20}
FEW = {"num_experts": 3, "num_experts_per_tok": 2}
OWN = {
    "smollm3": TWO,
    "granite": {},
    "phi": {"qk_layernorm": False},
    "phi3": {},
    "gemma2": TWO,
    "gemma3_text": TWO,
    "gemma4_text": {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "gemma4_text experts": MIXED | {"num_experts": 3},
    "mixtral": {},
    "gpt_oss": {"intermediate_size": 136},
    "qwen3_moe": FEW | {"mlp_only_layers": []},
    "qwen3_5_moe_text": HYBRID | FEW | {"layer_types": ["linear_attention", "full_attention"]},
    "qwen3_5_text": HYBRID,
    "olmoe": FEW,
}


@pytest.fixture
def small(models, monkeypatch):
    monkeypatch.setattr(checks, "check_attention", lambda *_: None)  # test_kernels.py has its cases
    monkeypatch.setattr(probe, "_LENGTH", 14)

    def small(name):
        kind, _, variant = name.partition(" ")
        changes = CHANGES.get(name, {}) | SMALL | OWN[name]
        return tiny_model(kind, models / f"small{variant}", **changes)

    return small


def build(model, device, **given):
    given = {"dtype": "float32", "kv_memory_mb": 1, "cuda_path": "kernels", "threads": 1} | given
    settings = EngineSettings(model=model, device=str(device), **given)
    loaded = load_model(settings)
    return loaded, build_cuda_runner(loaded, settings), settings


@pytest.mark.parametrize("name", [name for name in OWN if name not in ("olmoe", "qwen3_5_text")])
def test_family_passes_the_check_of_the_fused_path(name, small, device, caplog):
    runner = build(small(name), device)[1]
    assert runner and runner.path == "fused, Triton attention", caplog.text


def test_the_general_path_groups_its_experts_too(small, device):
    loaded, runner, _ = build(small("olmoe"), device)
    assert runner.path == "general, Triton attention"
    assert isinstance(loaded.module.model.layers[0].mlp.experts, GroupedExperts)


def test_a_hybrid_with_adapters_writes_in_graphs_what_it_writes_on_the_cpu(small, device, tmp_path):
    adapters = pytest.importorskip("tests.support.adapters", reason="it needs peft")
    model = small("qwen3_5_text")
    lora = json.dumps([f"{name}={adapters.adapter(model, tmp_path / name)}" for name in "ab"])
    limits = {"max_sequences": 4, "step_tokens": 4, "cuda_path": "graphs"}
    loaded, runner, settings = build(model, device, lora=lora, **limits)
    assert runner.path == "fused, Triton attention, CUDA graphs"
    asked = {"max_tokens": 3, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    rows = [
        asked | {"prompt": prompt, "model": name}
        for prompt, name in [("abcde", None), ("abc", "b"), ("z", "a")]
    ]
    actual = driving.run(continuous_engine(loaded, runner, settings), *rows)
    expected = driving.run(driving.build(model, "cpu", lora=lora), *rows)
    assert [each.tokens for each in actual] == [each.tokens for each in expected]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "fp8"])
def test_quantized_experts_stay_so(kind, small, device, tmp_path):
    model = small("mixtral") if kind == "fp8" else str(quantized(kind, tmp_path)[0])
    module = load_model(EngineSettings(model=model, device="cpu", dtype="float32")).module
    weights.move_weights(module, device, to_fp8=kind == "fp8", kernels=False)
    block = module.model.layers[0].mlp
    plain, rows = block.experts, torch.randn(3, 64, device=device)
    assert isinstance(plain.down[0].weight.matrix, QuantizedMatrix)
    group_experts(module)
    chosen = torch.tensor([[0, 2], [2, 1], [2, 0]], device=device), torch.rand(3, 2, device=device)
    assert isinstance(block.experts, GroupedExperts)
    torch.testing.assert_close(block.experts(rows, *chosen), plain(rows, *chosen))


def test_experts_with_many_rows_none_and_an_order_of_their_own(device):
    torch.manual_seed(0)
    matrix = QuantizedMatrix.rounded_to_fp8(torch.randn(3 * 70, 80, device=device))
    order = torch.rand(3, 80, device=device).argsort().int()
    chosen = torch.tensor([2, 2, 0, 3] * 40, device=device)  # 3 is none of them
    rows, product = torch.randn(160, 80, device=device), torch.zeros(160, 70, device=device)
    by_expert = experts.sort_choices(chosen, 3)
    experts.multiply(rows, experts.Matrices(matrix, None, order), by_expert, product)
    for expert in (0, 2):
        own = in_torch(rows[chosen == expert][:, order[expert]], matrix).chunk(3, 1)[expert]
        torch.testing.assert_close(product[chosen == expert], own, atol=1e-4, rtol=1e-4)
    assert not product[chosen == 3].any()
