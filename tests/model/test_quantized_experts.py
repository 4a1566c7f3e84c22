import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from blockq.protocol.errors import SetupError
from tests.model.test_quantized_checkpoints import AWQ, awq
from tests.model.test_runners import TOKENS, error, packed_logits, runner_for
from tests.support.tiny_models import tiny_model

# With every expert chosen, rounding cannot change the choice.
SHAPE = {"num_local_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 96}
MODELS = {
    "mixtral": (SHAPE, "fused"),
    "olmoe": ({"num_experts": 3, "num_experts_per_tok": 3, "intermediate_size": 96}, "general"),
    "gpt_oss": (SHAPE | {"head_dim": 16, "sliding_window": 24, "swiglu_limit": 1.5}, "fused"),
}


def as_awq(name, weight):
    """The weight that random codes stand for, and the tensors that hold them."""
    group_of = torch.arange(weight.shape[1]) // 32
    codes, zeros = (
        torch.randint(16, weight.shape),
        torch.randint(16, (len(weight), len(group_of) // 32)),
    )
    scales = ((torch.rand(zeros.shape) + 1) / 80).half()
    parts = awq(codes, scales, zeros, group_of, 4)
    stored = {name.removesuffix("weight") + part: own for part, own in parts.items()}
    return (codes - zeros[:, group_of]) * scales[:, group_of].float(), stored


def as_mxfp4(name, weight):
    count, inputs, outputs = weight.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
    floats = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return floats, {f"{name}_blocks": blocks, f"{name}_scales": scales}


def quantized(kind, parent):
    """The folder of a checkpoint with quantized experts, and transformers' logits for them."""
    torch.manual_seed(0)
    plain, folder = parent / kind, parent / "quantized"
    shutil.copytree(tiny_model(kind, parent, **MODELS[kind][0]), folder)
    options, convert = ({"quant_method": "mxfp4"}, as_mxfp4) if kind == "gpt_oss" else (AWQ, as_awq)
    floats, stored = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        changes = ".experts." in name and not name.endswith("bias")
        floats[name], parts = convert(name, tensor) if changes else (tensor, {name: tensor})
        stored |= {part: own.contiguous().clone() for part, own in parts.items()}
    save_file(floats, plain / "model.safetensors")
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": options}))
    with torch.no_grad():
        return folder, AutoModelForCausalLM.from_pretrained(plain)(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize("kind", MODELS)
def test_quantized_experts_run_as_their_floats_would(kind, tmp_path, monkeypatch):
    folder, expected = quantized(kind, tmp_path)
    runner = runner_for(str(folder))
    assert runner.path.startswith(MODELS[kind][1])
    assert error(packed_logits(runner), expected[20:]) < 0.03  # the activations are rounded
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", "none")
    assert error(packed_logits(runner_for(str(folder))), expected[20:]) < 2e-5


@pytest.mark.parametrize(
    ("kind", "lost", "cause"),
    [
        ("mixtral", "0.block_sparse_moe.experts.1.w2.", "lacks 1 of its matrices"),
        ("mixtral", "0.block_sparse_moe.experts.2.", "another shape than its config says"),
        ("gpt_oss", "1.mlp.experts.down_proj_scales", "lacks .*down_proj_scales"),
    ],
)
def test_a_missing_expert_is_named(kind, lost, cause, tmp_path):
    path = quantized(kind, tmp_path)[0] / "model.safetensors"
    save_file(
        {name: own.clone() for name, own in load_file(path).items() if lost not in name}, path
    )
    with pytest.raises(SetupError, match=cause):
        runner_for(str(path.parent))
