"""Weights of 4 and 8 bits on the CUDA path."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.cuda import quantized
from blockq.worker.kernels.cuda.matrix import FP8, QuantizedMatrix, in_torch
from blockq.worker.kernels.cuda.quantized import in_fp8, in_triton
from blockq.worker.kernels.grouped import GroupedWeight, GroupFormat, Groups
from blockq.worker.model import probe
from blockq.worker.model.cuda import checks, weights
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_cuda_runner, build_runner
from tests.model.test_quantized_checkpoints import AWQ, awq, compressed, quantize
from tests.support.tiny_models import tiny_model

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [16, 32]}
FP8_CHECKPOINTS = {
    "blocks": (BLOCKS, "weight_scale_inv", (16, 32)),
    "tensors": ({"quant_method": "fp8"}, "weight_scale", (999, 999)),
    "rows": (compressed("float-quantized", 8, type="float"), "weight_scale", (1, 999)),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return tiny_model("qwen2", tmp_path_factory.mktemp("plain"), **SMALL, **FEW_HEADS)


def error(actual, expected):
    return float((actual.cpu().float() - expected).norm() / expected.norm())


def write_fp8(source, folder, options, scale_name, block):
    """Returns the plain model with the same weights."""
    shutil.copytree(source, folder)
    model = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            rows, columns = (
                torch.arange(n) // size for n, size in zip(weight.shape, block, strict=True)
            )
            scales = 0.004 / (1 + rows.unique()[:, None] % 2 + columns.unique())
            tensors[name] = (weight / scales[rows][:, columns]).clamp(-448, 448).to(FP8)
            tensors[name.replace("weight", scale_name)] = scales.squeeze()
            weight.copy_(tensors[name].float() * scales[rows][:, columns])
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": options}))
    return model


def on_device(folder, device, **given):
    given = {"dtype": "float32", "kv_memory_mb": 1, "cuda_path": "kernels", "threads": 1} | given
    settings = EngineSettings(model=str(folder), device=str(device), **given)
    loaded = load_model(settings)
    if device.type == "cpu":  # where loading moves nothing
        weights.move_weights(loaded.module, device, to_fp8=False, kernels=True)
    return loaded, settings


@pytest.mark.parametrize(
    ("bits", "size", "symmetric"), [(4, 32, False), (3, 16, True), (8, 160, True), (4, 128, False)]
)
def test_grouped_weights_give_the_product_of_their_floats(device, bits, size, symmetric):
    torch.manual_seed(0)
    codes = torch.randint(2**bits, (40, 160), dtype=torch.uint8)
    scales, offsets = torch.randn(2, 40, -(-160 // size))
    groups = Groups(codes, scales, None if symmetric else offsets)

    def read(start, end):
        return Groups(*(part[start:end] for part in groups.tensors()))

    weight = GroupedWeight((40, 160), GroupFormat(bits, size, symmetric), read, torch.randperm(160))
    matrix = QuantizedMatrix.of_groups(weight, device)
    assert matrix.codes.nbytes == 40 * 160 // (2 if bits <= 4 else 1)
    for matrix.way, count in [(None, 3), (in_triton, 3), (in_triton, 70)]:
        rows = torch.randn(count, 160)
        assert error(matrix.multiply(rows.to(device)), rows @ weight.floats().T) < 1e-5


def test_fp8_products_are_near_the_plain_one(device):
    torch.manual_seed(0)
    weight, rows = torch.randn(48, 160) * torch.rand(48, 1), torch.randn(5, 160).bfloat16()
    matrix, expected = QuantizedMatrix.rounded_to_fp8(weight.to(device)), rows.float() @ weight.T
    exact = in_torch(rows.float().to(device), matrix).cpu()
    assert 0.01 < error(exact, expected) < 0.04
    assert error(in_triton(rows.float().to(device), matrix), exact) < 1e-5
    if device.type == "cpu" or weights.has_fp8(device):
        assert error(in_fp8(rows.to(device), matrix), exact) < 0.06


@pytest.mark.parametrize("name", ["awq", "blocks"])
def test_checkpoint_stays_quantized_and_runs_fused(name, plain, device, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "check_attention", lambda *_: None)  # test_kernels.py has its cases
    monkeypatch.setattr(probe, "_TEXT_LENGTH", 14)
    folder = tmp_path / "q"
    if name == "awq":
        model = quantize(plain, folder, AWQ, awq, 4)
    else:
        model = write_fp8(plain, folder, *FP8_CHECKPOINTS[name])
    loaded, settings = on_device(folder, device)
    runner = build_cuda_runner(loaded, settings)
    assert runner.path.startswith("fused")
    assert loaded.module.model.layers[0].mlp.up_proj.weight.matrix.way is in_triton
    tokens = probe.probe_tokens(model.config)[:, :14]
    assert error(probe.packed_logits(runner, tokens), model(tokens).logits) < 1e-3


@pytest.mark.parametrize("name", FP8_CHECKPOINTS)
def test_fp8_checkpoint_runs_on_the_cpu_too(name, plain, tmp_path):
    model = write_fp8(plain, tmp_path / "q", *FP8_CHECKPOINTS[name])
    settings = EngineSettings(model=str(tmp_path / "q"), device="cpu", dtype="float32", threads=1)
    runner, tokens = build_runner(load_model(settings), settings), probe.probe_tokens(model.config)
    assert error(probe.packed_logits(runner, tokens), model(tokens).logits) < 0.05


def test_rounding_to_fp8_spares_the_vocabulary_and_survives_a_wrong_kernel(
    plain, device, monkeypatch, caplog
):
    monkeypatch.setattr(
        quantized, "in_triton", lambda rows, own: rows[:, :1].expand(-1, len(own.codes))
    )
    monkeypatch.setattr(weights, "has_fp8", lambda _: False)
    module = AutoModelForCausalLM.from_pretrained(plain).requires_grad_(False)
    expected = probe.plain_logits(module)
    weights.move_weights(module, device, to_fp8=True, kernels=True)
    assert "without the kernel for quantized weights: its product differs" in caplog.text
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert 0.005 < error(probe.plain_logits(module), expected) < 0.15


@pytest.mark.parametrize("given", [{"quantize": "fp8"}, {"kv_dtype": "fp8"}])
def test_fp8_is_refused_on_the_cpu(plain, given):
    with pytest.raises(SetupError, match="fp8 needs a GPU"):
        load_model(EngineSettings(model=plain, device="cpu", **given))
