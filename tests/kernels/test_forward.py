from functools import cache
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.packer import Packer
from blockq.worker.model.cpu import weights
from blockq.worker.model.cpu.experts import PackedExperts
from blockq.worker.model.cpu.fused import FusedRunner
from blockq.worker.model.describe.read_decoder import describe
from blockq.worker.model.stock.separate_experts import SeparateExperts
from blockq.worker.scheduling.chunk import Chunk
from tests.support.families import CHANGES, family_model

TOLERANCE = {"none": 1e-5, "int8": 0.08, "int4": 0.5}
TOKENS = torch.randint(259, (90,), generator=torch.Generator().manual_seed(0)).tolist()
# Between them, these put every kind of product through rounding.
ROUNDED = {
    "int8": ("llama", "qwen2", "phi", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"),
    "int4": ("llama", "qwen2", "gpt_oss", "qwen3_moe"),
}
# The relative error that rounding gives one product. Steps of size s give errors of s / √12.
PRODUCT_ERROR = {
    # In bfloat16, s is at most 2^-7 of a value, for both factors: √2 * 2^-7 / √12.
    "none": 0.0032,
    # The largest of 64 normal values is 2.6, and s is 1/127 of it. That holds for both factors, but
    # without VNNI the sum of two weights must fit, so their s is √2 times as large: √3 * s / √12.
    "int8": 0.01,
    # The largest of a group of 32 weights is 2.35, and s is 1/8 of it.
    "int4": 0.085,
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Gives transformers' model of a family, with changes to its config."""
    folder = tmp_path_factory.mktemp("tiny")

    @cache
    def get(name, **changes):
        return AutoModelForCausalLM.from_pretrained(
            family_model(name, folder),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            **changes,
        ).requires_grad_(False)

    return get


@pytest.fixture(autouse=True)
def no_trimming(monkeypatch):
    monkeypatch.setattr(weights, "trim_heap", lambda: None)  # it takes longer than the test


def make_runner(model, kernels, quantize="none"):
    packed = weights.FusedWeights(describe(model), kernels, torch.float32, quantize)
    return FusedRunner(packed, 16, 2048, EngineSettings(), 2)


def run_whole(runner):
    return runner.forward([Chunk(TOKENS, 0, [9, 3, 4, 0, 15, 7], 90)]).clone()


@cache
def plain_logits(model):
    return model(torch.tensor([TOKENS])).logits[0]


def error_of(logits, model):
    expected = plain_logits(model)
    return float((logits - expected).norm() / expected.norm())


@cache
def error_from_noise(model, product_error):
    """What the plain model's logits lose if each product in its layers has that relative error."""

    def noisy_logits():
        noisy = {
            name: weight + product_error * weight.std() * torch.randn_like(weight)
            for name, weight in model.named_parameters()
            if ".layers." in name and weight.dim() > 1
        }
        return torch.func.functional_call(model, noisy, torch.tensor([TOKENS])).logits[0]

    torch.manual_seed(0)
    return fmean(error_of(noisy_logits(), model) for _ in range(4))


def choosing_all_experts(config):
    """The change to a config. It is empty if that has no experts."""
    count = config.get("num_experts") or config.get("num_local_experts")
    return {key: count for key in ("num_experts_per_tok", "top_k_experts") if key in config}


@pytest.mark.parametrize(
    ("name", "quantize"),
    [(name, "none") for name in CHANGES]
    + [(name, quantize) for quantize, names in ROUNDED.items() for name in names],
)
def test_logits_equal_the_plain_model_however_the_work_is_cut(
    name, quantize, plain, kernels, set_threads
):
    set_threads(1)
    runner = make_runner(plain(name), kernels, quantize)
    whole = run_whole(runner)
    tolerance = max(TOLERANCE[quantize], 0.03 if kernels.operand == torch.bfloat16 else 0)
    if tolerance > TOLERANCE["none"] and (all_experts := choosing_all_experts(CHANGES[name])):
        # Rounding makes a few tokens choose other experts, with any result, so here all are chosen;
        # the float32 levels check the choice. Each family magnifies errors by a factor of its own,
        # so the bound is what noise of rounding's size does to it, and half as much for chance.
        model = plain(name, **all_experts)
        error = error_of(run_whole(make_runner(model, kernels, quantize)), model)
        assert error < 1.5 * error_from_noise(model, PRODUCT_ERROR[quantize])
    else:
        assert error_of(whole, plain(name)) < tolerance

    set_threads(2)
    pages, other = [1, 2, 5, 6, 8, 10], Chunk([5, 6, 7], 0, [11], 1, state=1)
    assert len(runner.forward([Chunk(TOKENS[:41], 0, pages, 0)])) == 0
    middle = runner.forward([other, Chunk(TOKENS[41:89], 41, pages, 3)])
    assert torch.equal(middle[1:], whole[86:89])
    assert torch.equal(runner.forward([Chunk(TOKENS[89:], 89, pages, 1)]), whole[89:])


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_a_token_outside_the_vocabulary_is_refused(name, plain, kernels):
    with pytest.raises(IndexError):
        make_runner(plain(name), kernels).forward([Chunk([259], 0, [0], 1)])


def test_a_copy_of_a_state_goes_on_as_the_state_does(plain, kernels):
    runner = make_runner(plain("qwen3_5_text"), kernels)
    runner.forward([Chunk(TOKENS[:16], 0, [0], 0)])
    runner.states[1] = runner.states[0]
    twins = runner.forward([Chunk(TOKENS[16:20], 16, [0, 1 + own], 1, own) for own in (0, 1)])
    assert torch.equal(*twins)
    with pytest.raises(ValueError, match="outside"):
        runner.forward([Chunk([5], 0, [0], 1, state=2)])


def test_experts_take_any_choices_even_one_expert_for_all(plain, kernels, set_threads):
    set_threads(2)
    mlps = describe(plain("qwen3_moe")).layers[-1].experts.body.mlps
    packed = PackedExperts(mlps, Packer(kernels, torch.float32), "none")
    rows, shares = torch.randn(150, 64), torch.rand(150, 2)
    for ids in (torch.randint(12, (150, 2)), torch.full((150, 2), 5)):
        actual = packed(rows, ids, shares)
        expected = SeparateExperts(mlps, torch.float32)(rows, ids, shares)
        tolerance = 0.02 if kernels.operand == torch.bfloat16 else 1e-5
        assert (actual - expected).norm() / expected.norm() < tolerance
        assert torch.equal(packed(rows[7:8], ids[7:8], shares[7:8]), actual[7:8])
