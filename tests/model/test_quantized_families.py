"""Quantized checkpoints with the names and the exceptions that published ones have."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from blockq.protocol.errors import SetupError
from blockq.worker.model import probe
from blockq.worker.model.load import load_model
from tests.engine.driving import build, run
from tests.images.test_engine import WIDE, expected, rows, written
from tests.model.test_load import configure
from tests.model.test_quantized_checkpoints import AWQ, GPTQ, awq, compressed, gptq, packed
from tests.model.test_runners import TOKENS, error, runner_for, settings_for
from tests.support.seeing_models import KINDS, seeing_model
from tests.support.tiny_models import _SHAPE, _tokenizer, tiny_model

ROWS = torch.tensor([TOKENS[:24], TOKENS[24:48]])
# Every matrix has a multiple of 32 inputs. With every expert chosen, rounding keeps the choice.
WIDTHS = {"intermediate_size": 96, "linear_value_head_dim": 32, "linear_key_head_dim": 16}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_5, QWEN_EYES = KINDS["qwen3_5"][0], KINDS["qwen3_5"][1]["vision_config"]
QWEN3_VL = {"head_dim": 16, "rope_parameters": {"rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
PIXTRAL = {"model_type": "pixtral", "num_hidden_layers": 1, "hidden_size": 32, "head_dim": 16}
PIXTRAL |= {"num_attention_heads": 2, "intermediate_size": 32}
COMPOSITES = {  # the text model's config, and the tower's
    "qwen3_5": (QWEN3_5, QWEN_EYES),
    "qwen3_5_moe": (QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 32}, QWEN_EYES),
    "qwen2_5_vl": (KINDS["qwen2_5_vl"][0], KINDS["qwen2_5_vl"][1]["vision_config"]),
    "qwen3_vl": (QWEN3_VL, QWEN_EYES),
    "qwen3_vl_moe": (QWEN3_VL | EXPERTS, QWEN_EYES),
    "mistral3": ({"model_type": "mistral", "head_dim": 16}, PIXTRAL),
}


def plain_model(kind, parent):
    if kind == "mixtral":
        return Path(tiny_model(kind, parent, num_local_experts=8, num_experts_per_tok=8, **WIDTHS))
    if kind == "llama":
        return Path(tiny_model(kind, parent, intermediate_size=144))
    text, eyes = json.loads(json.dumps(COMPOSITES[kind]))
    text = _SHAPE | text | WIDTHS | {"vocab_size": 259, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, text_config=text, vision_config=eyes)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(parent / kind)
    _tokenizer().save_pretrained(parent / kind)
    return parent / kind


def in_groups(pack):
    def convert(weight):
        """The weight as 4 bits give it back, and the tensors that hold it."""
        groups = weight.unflatten(1, (-1, 32))
        scales = (groups.abs().amax(2) / 7).half()
        codes = (groups / scales[..., None]).round().long().clamp(-8, 7)
        zeros, group_of = torch.full(scales.shape, 8), torch.arange(weight.shape[1]) // 32
        if pack is packed and len(weight) % 8:
            zeros = torch.full((8, scales.shape[1]), 8)
        floats = (codes * scales[..., None].float()).flatten(1)
        return floats, pack(codes.flatten(1) + 8, scales, zeros, group_of, 4)

    return convert


def in_fp8(block, shaped):
    def convert(weight):
        rows, columns = (torch.arange(n) // own for n, own in zip(weight.shape, block, strict=True))
        scales = 0.004 / (1 + rows.unique()[:, None] % 2 + 2 * columns.unique())
        codes = (weight / scales[rows][:, columns]).clamp(-448, 448).to(torch.float8_e4m3fn)
        parts = {"weight": codes, "weight_scale": shaped(scales), "input_scale": torch.ones(())}
        return codes.float() * scales[rows][:, columns], parts

    return convert


def numbered(name, tensor):
    """Quantizers take stacked experts apart."""
    if tensor.dim() < 3 or ".experts." not in name:
        return {name: tensor}
    owner, part = name.rsplit(".", 1)
    parts = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
    return {
        f"{owner}.{index}.{own}.weight": piece
        for index, expert in enumerate(tensor)
        for own, piece in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def quantized(plain, folder, convert, chosen):
    """Copies a model with the `chosen` matrices quantized, and rounds the plain one to match."""
    shutil.copytree(plain, folder)
    floats = {name: own.clone() for name, own in load_file(plain / "model.safetensors").items()}
    whole = {part: own for pair in floats.items() for part, own in numbered(*pair).items()}
    stored = {}
    for name, tensor in whole.items():
        owner = name.removesuffix(".weight")
        if tensor.dim() == 2 and not tensor.shape[1] % 16 and re.search(chosen, owner):
            rounded, parts = convert(tensor)
            tensor.copy_(rounded)
            stored |= {f"{owner}.{part}": own for part, own in parts.items()}
    replaced = {name.rpartition(".")[0] + ".weight" for name in stored}
    stored |= {name: own for name, own in whole.items() if name not in replaced}
    # A draft head, as Qwen3.5 has it.
    stored |= {
        f"mtp.{name[name.index('layers.0') :]}": stored[name]
        for name in stored
        if "layers.0" in name
    }
    for place, tensors in ((plain, floats), (folder, stored)):
        copies = {name: own.contiguous().clone() for name, own in tensors.items()}
        save_file(copies, place / "model.safetensors", {"format": "pt"})
    return folder


def round_input(_, inputs):
    """To 8 bits in groups of 16, as the kernels do."""
    groups = inputs[0].unflatten(-1, (-1, 16))
    step = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / step).round() * step).nan_to_num().flatten(-2)


def assert_agrees(folder, plain, path="fused", has_outliers=False):
    """Exactly without the kernels, and with them about as well as rounded activations allow."""
    composite = "text_config" in (plain / "config.json").read_text()
    auto = AutoModelForImageTextToText if composite else AutoModelForCausalLM
    reference = auto.from_pretrained(plain).requires_grad_(False)
    logits = reference(ROWS).logits
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOCKQ_CPU_LEVEL", "none")
        assert error(probe.packed_logits(runner_for(str(folder)), ROWS), logits) < 1e-5

    def usual_error(found):  # in a random model, rounding can throw a few tokens far off
        return (found - logits).norm(dim=-1).median()

    for layer in reference.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(round_input)
    runner = runner_for(str(folder))
    assert runner.path.startswith(path)
    ours, rounded = probe.packed_logits(runner, ROWS), reference(ROWS).logits
    assert usual_error(ours) < 2 * usual_error(rounded)
    assert has_outliers or error(ours, logits) < 0.04


W4A16 = compressed("pack-quantized", 4, group_size=32) | {"ignore": ["lm_head", "re:.*visual.*"]}
ONLY_EXPERTS = {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}}
FORMATS = {
    "gptq": (GPTQ | {"dynamic": ONLY_EXPERTS}, gptq),
    "compressed-tensors": (W4A16, packed),
    "awq": (AWQ | {"modules_to_not_convert": ["visual"]}, awq),
}
TEXT = r"^(?!.*(visual|vision)).*layers.*"
PROJECTIONS = TEXT + r"(_proj|_qkv|_z|\.w\d)$"


@pytest.mark.parametrize(
    ("kind", "method", "chosen"),
    [
        ("qwen3_5", "compressed-tensors", TEXT),
        ("qwen3_5_moe", "gptq", r"\.experts\."),
        ("qwen3_5_moe", "compressed-tensors", TEXT),
        ("qwen2_5_vl", "gptq", PROJECTIONS),
        ("qwen3_vl", "awq", PROJECTIONS),
        ("qwen3_vl_moe", "compressed-tensors", PROJECTIONS),
        ("mistral3", "compressed-tensors", "_proj$"),  # with its tower
        ("mixtral", "gptq", TEXT),  # with its routers, and a bias of zeros for each layer
    ],
)
def test_a_checkpoint_agrees_with_its_dequantized_model(kind, method, chosen, tmp_path):
    plain, (options, pack) = plain_model(kind, tmp_path), FORMATS[method]
    folder = quantized(plain, tmp_path / "q", in_groups(pack), chosen)
    configure(folder, quantization_config=options)
    path = "general" if kind == "qwen3_vl_moe" else "fused"
    # Rounding puts a few of this model's tokens 15% off, which can take the whole to 0.05.
    assert_agrees(folder, plain, path, has_outliers=kind == "qwen3_5")


def test_a_quantized_checkpoint_sees_images(tmp_path, monkeypatch):
    plain = Path(seeing_model("qwen3_5", tmp_path, **WIDTHS))
    folder = quantized(plain, tmp_path / "q", in_groups(packed), rf"{PROJECTIONS}|attn\.qkv")
    configure(folder, quantization_config=W4A16)
    monkeypatch.setenv("BLOCKQ_CPU_LEVEL", "none")  # so that activations are not rounded
    chats = [[WIDE, "What is it?"]]
    assert written(run(build(str(folder), "cpu"), *rows(chats))) == expected(str(plain), chats)


MODELOPT = {
    "FP8": in_fp8((999, 999), torch.squeeze),
    "FP8_PER_CHANNEL_PER_TOKEN": in_fp8((1, 999), torch.squeeze),
    "fp8_pb_wo": in_fp8((128, 128), lambda scales: scales[:, None, :, None]),
}


def state_apart(folder, algorithm):
    stated = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    stated = {"producer": {"name": "modelopt"}, "quantization": stated}
    (folder / "hf_quant_config.json").write_text(json.dumps(stated))


@pytest.mark.parametrize(
    ("algorithm", "in_config"),
    [("FP8", None), ("FP8_PER_CHANNEL_PER_TOKEN", {}), ("fp8_pb_wo", {"quant_method": "modelopt"})],
)
def test_modelopt_fp8_runs_with_its_scales(algorithm, in_config, tmp_path):
    plain = plain_model("llama", tmp_path)
    folder = quantized(plain, tmp_path / "q", MODELOPT[algorithm], PROJECTIONS)
    with pytest.raises(SetupError, match="weight_scale has no place"):
        load_model(settings_for(str(folder)))  # nothing says yet that it is quantized
    if in_config is None:
        state_apart(folder, algorithm)
    else:
        configure(folder, quantization_config=in_config | {"quant_algo": algorithm})
    runner = runner_for(str(folder))
    logits = AutoModelForCausalLM.from_pretrained(plain)(ROWS).logits
    assert runner.path.startswith("fused")
    # A CPU rounds these weights again, and the activations.
    assert error(probe.packed_logits(runner, ROWS), logits.detach()) < 0.04


def test_other_modelopt_algorithms_are_refused_by_name(tmp_path):
    state_apart(folder := Path(tiny_model("llama", tmp_path)), "W4A16_AWQ")
    with pytest.raises(SetupError, match="ModelOpt's W4A16_AWQ"):
        load_model(settings_for(str(folder)))


def test_a_head_that_differs_from_its_tied_embedding_is_used(tmp_path):
    plain = Path(tiny_model("llama", tmp_path, intermediate_size=96))
    folder = quantized(plain, tmp_path / "q", in_groups(gptq), PROJECTIONS)
    configure(folder, quantization_config=GPTQ, tie_word_embeddings=True)
    assert_agrees(folder, plain)
