"""Weights go to a GPU straight from their files. Torch's `meta` device stands in for it."""

import pytest
import torch
from safetensors.torch import save_file

from blockq.settings.engine import EngineSettings
from blockq.worker.model import load, probe
from blockq.worker.model.cuda.weights import move_weights
from blockq.worker.model.source import checkpoint
from blockq.worker.model.stock.stand_in import stored_weight
from tests.support.families import family_model
from tests.support.tiny_models import tiny_model

GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def saved(name, models):
    if name != "glm4_moe":
        return family_model(name, models)
    folder = tiny_model(name, models, dtype=torch.bfloat16, **GLM)
    tensors = {name: own.clone() for name, own in checkpoint.mapped(models / name).items()}
    tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = 1 + torch.arange(4) / 1000
    save_file(tensors, models / name / "model.safetensors")  # which bfloat16 would round
    return folder


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mixtral", "float32"),
        ("qwen3_moe", "float16"),
        ("glm4_moe", "bfloat16"),
        ("gemma3_text", "float16"),
    ],
)
def test_no_large_matrix_is_copied_on_the_host_and_the_model_is_the_same(
    name, dtype, models, monkeypatch
):
    settings = EngineSettings(model=saved(name, models), device="cpu", dtype=dtype, threads=1)
    on_cpu, moved = load.load_model(settings), []
    monkeypatch.setattr(load, "choose_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(load, "move_weights", lambda module, *_, **__: moved.append(module))
    loaded = load.load_model(settings)
    assert loaded.identity == on_cpu.identity
    module = loaded.module
    assert moved == [module]
    matrices = [
        stored_weight(own)
        for place, own in module.named_parameters()
        if own.dim() > 1 and not place.endswith("mlp.gate.weight")
    ]
    assert all(checkpoint._is_checkpoint(own.data_ptr(), own.data_ptr() + 1) for own in matrices)

    move_weights(module, torch.device("cpu"), to_fp8=False, kernels=False)
    actual, expected = probe.plain_logits(module), probe.plain_logits(on_cpu.module)
    assert (actual - expected).norm() / expected.norm() < 2 * torch.finfo(loaded.dtype).eps + 1e-5
    buffers = dict(on_cpu.module.named_buffers())
    assert all(torch.equal(own, buffers[place]) for place, own in module.named_buffers())
