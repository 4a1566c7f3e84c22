"""The packing here is written for clarity, from each format's definition."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from blockq.protocol.errors import SetupError
from blockq.worker.model.load import load_model
from blockq.worker.model.stock.stand_in import stored_weight
from tests.model.test_runners import TOKENS, error, packed_logits, runner_for, settings_for
from tests.support.tiny_models import tiny_model


def words(codes, bits, less=0):
    """Each row as a stream of bits, in int32. `less` is taken from every code, with borrowing."""
    size = codes.shape[1] * bits // 8
    rows = [sum(code << n * bits for n, code in enumerate(row)) for row in codes.tolist()]
    data = bytearray(b"".join(row.to_bytes(size, "little") for row in rows))
    packed = torch.frombuffer(data, dtype=torch.int32).view(len(codes), -1)
    return packed - less * ((2**32 - 1) // (2**bits - 1))


def awq(codes, scales, zeros, group_of, bits):
    def pack(values):
        return words(values.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}


def gptq(codes, scales, zeros, group_of, bits, less=1):
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words((zeros.T - less) % 8, 3) if bits == 3 else words(zeros.T, bits, less),
        "scales": scales.T,
        "g_idx": group_of.int(),
        "bias": torch.zeros(len(codes)),
    }


def packed(codes, scales, zeros, group_of, bits):
    return {
        "weight_packed": words(codes, bits),
        "weight_scale": scales,
        "weight_zero_point": words(zeros.T, bits).T,
        "weight_shape": torch.tensor(codes.shape),
        "weight_g_idx": group_of.int(),
    }


def whole_bytes(codes, scales, zeros, group_of, bits):
    weight = (codes - 128).to(torch.int8)
    return {"weight": weight, "weight_scale": scales, "input_scale": torch.ones(1)}


def compressed(kind, bits, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": bits, "type": "int"} | weights}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"0": group}}


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
FORMATS = {
    "awq": (AWQ, awq, 4, {}),
    "gptq": (GPTQ, gptq, 4, {"symmetric": True}),
    "gptq in order of activations": (GPTQ, gptq, 4, {"shuffled": True}),
    "gptq of 3 bits": (GPTQ, gptq, 3, {}),
    "gptq_v2 by rows": (
        GPTQ | {"checkpoint_format": "gptq_v2"},
        partial(gptq, less=0),
        8,
        {"size": 0},
    ),
    "w4a16": (compressed("pack-quantized", 4), packed, 4, {"shuffled": True}),
    "w8a8": (compressed("int-quantized", 8), whole_bytes, 8, {"symmetric": True, "size": 0}),
}


def quantize(source, folder, options, pack, bits, size=32, symmetric=False, shuffled=False):
    """Writes a checkpoint with random codes, and returns the plain model with the same weights."""
    shutil.copytree(source, folder)
    model = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    tensors, random = model.state_dict(), {"generator": torch.Generator().manual_seed(0)}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors.pop(name)
        outputs, inputs = weight.shape
        group_of = torch.arange(inputs) // (size or inputs)
        if shuffled:
            group_of = group_of[torch.arange(inputs) * 7 % inputs]
        codes = torch.randint(2**bits, weight.shape, **random)
        zeros = torch.randint(2**bits, (outputs, int(group_of.max()) + 1), **random)
        zeros = zeros * 0 + 2 ** (bits - 1) if symmetric else zeros
        scales = ((torch.rand(zeros.shape, **random) + 1) * 0.2 / 2**bits).half()
        weight.copy_((codes - zeros[:, group_of]) * scales[:, group_of].float())
        for part, tensor in pack(codes, scales, zeros, group_of, bits).items():
            tensors.setdefault(name.removesuffix("weight") + part, tensor.contiguous())
    save_file({name: own.clone() for name, own in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": options}))
    return model


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_model("qwen2", tmp_path_factory.mktemp("plain"), intermediate_size=96)


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoint_has_its_exact_weights_and_runs_fused(name, qwen, tmp_path):
    options, pack, bits, kind = FORMATS[name]
    model = quantize(qwen, folder := tmp_path / "q", options, pack, bits, **kind)
    layer = load_model(settings_for(str(folder))).stored.model.layers[1]
    down = stored_weight(layer.mlp.down_proj.weight)
    assert (down.layout.bits, down.layout.symmetric) == (bits, "symmetric" in kind)
    assert error(down.floats(5, 43), model.model.layers[1].mlp.down_proj.weight[5:43]) < 1e-6
    runner = runner_for(str(folder))
    assert runner.path.startswith("fused")
    assert error(packed_logits(runner), model(torch.tensor([TOKENS])).logits[0, 20:]) < 0.05


def test_a_checkpoint_runs_on_the_general_path(tmp_path):
    source = tiny_model("stablelm", tmp_path, intermediate_size=96)
    model = quantize(source, tmp_path / "q", AWQ, awq, 4)
    runner = runner_for(str(tmp_path / "q"))
    assert runner.path.startswith("general")
    assert error(packed_logits(runner), model(torch.tensor([TOKENS])).logits[0, 20:]) < 0.05


UNSUPPORTED = {
    "gemv": AWQ | {"version": "GEMV"},
    "marlin": GPTQ | {"checkpoint_format": "marlin"},
    "nvfp4-pack-quantized": compressed("nvfp4-pack-quantized", 4, type="float"),
    "transforms": compressed("pack-quantized", 4) | {"transform_config": {"config_groups": 1}},
    "scales for 96 inputs, by 64|scales for 64 inputs": AWQ | {"group_size": 64},
}


@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_what_is_not_supported_is_refused_by_name(cause, qwen, tmp_path):
    quantize(qwen, folder := Path(tmp_path, "q"), UNSUPPORTED[cause], awq, 4)
    with pytest.raises(SetupError, match=cause):
        load_model(settings_for(str(folder)))
