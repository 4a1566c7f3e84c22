import pytest
import torch
from transformers import AutoModelForCausalLM

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.packer import Packer
from blockq.worker.model.cpu import weights
from blockq.worker.model.cpu.experts import PackedExperts
from blockq.worker.model.cpu.fused import FusedRunner
from blockq.worker.model.describe.families import describe
from blockq.worker.model.stock.separate_experts import SeparateExperts
from blockq.worker.scheduling.chunk import Chunk
from tests.support.families import CHANGES, family_model

TOLERANCE = {"none": 2e-5, "int8": 0.08, "int4": 0.5}
TOKENS = torch.randint(259, (90,), generator=torch.Generator().manual_seed(0)).tolist()
# Between them, these put every kind of product through rounding.
ROUNDED = {
    "int8": ("llama", "qwen2", "phi", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"),
    "int4": ("llama", "qwen2", "gpt_oss", "qwen3_moe"),
}


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """Gives a family's description, and transformers' logits for TOKENS."""
    folder, known = tmp_path_factory.mktemp("tiny"), {}

    def get(name):
        if name not in known:
            model = AutoModelForCausalLM.from_pretrained(
                family_model(name, folder),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            ).requires_grad_(False)
            known[name] = describe(model), model(torch.tensor([TOKENS])).logits[0]
        return known[name]

    return get


@pytest.fixture(autouse=True)
def no_trimming(monkeypatch):
    monkeypatch.setattr(weights, "trim_heap", lambda: None)  # it takes longer than the test


def make_runner(decoder, kernels, quantize="none"):
    packed = weights.FusedWeights(decoder, kernels, torch.float32, quantize)
    return FusedRunner(packed, 16, 2048, EngineSettings(), 2)


@pytest.mark.parametrize(
    ("name", "quantize"),
    [(name, "none") for name in CHANGES]
    + [(name, quantize) for quantize, names in ROUNDED.items() for name in names],
)
def test_logits_equal_the_plain_model_however_the_work_is_cut(
    name, quantize, described, kernels, set_threads
):
    decoder, expected = described(name)
    runner = make_runner(decoder, kernels, quantize)
    set_threads(1)
    whole = runner.forward([Chunk(TOKENS, 0, [9, 3, 4, 0, 15, 7], 90)]).clone()
    errors = (whole - expected).norm(dim=1) / expected.norm(dim=1)
    rough = 0.03 if kernels.operand == torch.bfloat16 else 0
    tolerance = max(TOLERANCE[quantize], rough)
    if tolerance > TOLERANCE["none"] and decoder.layers[-1].experts:
        # After rounding, a few tokens choose other experts, and later tokens attend to those.
        assert errors.median() < 1.5 * tolerance
    else:
        assert (whole - expected).norm() / expected.norm() < tolerance

    set_threads(2)
    pages, other = [1, 2, 5, 6, 8, 10], Chunk([5, 6, 7], 0, [11], 1, state=1)
    assert len(runner.forward([Chunk(TOKENS[:41], 0, pages, 0)])) == 0
    middle = runner.forward([other, Chunk(TOKENS[41:89], 41, pages, 3)])
    assert torch.equal(middle[1:], whole[86:89])
    assert torch.equal(runner.forward([Chunk(TOKENS[89:], 89, pages, 1)]), whole[89:])


@pytest.mark.parametrize("name", ["llama", "gemma4_text"])
def test_a_token_outside_the_vocabulary_is_refused(name, described, kernels):
    with pytest.raises(IndexError):
        make_runner(described(name)[0], kernels).forward([Chunk([259], 0, [0], 1)])


def test_a_copy_of_a_state_goes_on_as_the_state_does(described, kernels):
    runner = make_runner(described("qwen3_5_text")[0], kernels)
    runner.forward([Chunk(TOKENS[:16], 0, [0], 0)])
    runner.states[1] = runner.states[0]
    twins = runner.forward([Chunk(TOKENS[16:20], 16, [0, 1 + own], 1, own) for own in (0, 1)])
    assert torch.equal(*twins)
    with pytest.raises(ValueError, match="outside"):
        runner.forward([Chunk([5], 0, [0], 1, state=2)])


def test_experts_take_any_choices_even_one_expert_for_all(described, kernels, set_threads):
    set_threads(2)
    mlps = described("qwen3_moe")[0].layers[-1].experts.body.mlps
    packed = PackedExperts(mlps, Packer(kernels, torch.float32), "none")
    rows, shares = torch.randn(150, 64), torch.rand(150, 2)
    for ids in (torch.randint(12, (150, 2)), torch.full((150, 2), 5)):
        actual = packed(rows, ids, shares)
        expected = SeparateExperts(mlps, torch.float32)(rows, ids, shares)
        tolerance = 0.02 if kernels.operand == torch.bfloat16 else 1e-5
        assert (actual - expected).norm() / expected.norm() < tolerance
        assert torch.equal(packed(rows[7:8], ids[7:8], shares[7:8]), actual[7:8])
