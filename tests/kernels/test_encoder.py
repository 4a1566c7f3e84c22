"""Each packed path for models that pool, against plain transformers."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from blockq.worker.model.cpu.encoder import FusedEncoder
from blockq.worker.model.cuda.encoder import PackedEncoder, attend_each
from blockq.worker.model.describe.read_encoder import describe_encoder
from blockq.worker.model.families import ENCODERS
from blockq.worker.model.pooling import load_pooling_model
from blockq.worker.model.runner import TokenizedText
from blockq.worker.model.source.sentence_transformers.modules import MODES
from blockq.worker.model.stock.general import GeneralEncoder
from tests.support.tiny_encoders import tiny_encoder

CPU = torch.device("cpu")
FAMILIES = [
    *[(name, 0) for name in ("bert", "xlm-roberta", "mpnet", "modernbert", "qwen3", "mistral")],
    *[(name, 3) for name in ENCODERS],
]


@cache
def case(name, labels, models, modes=None, lengths=(1, 7, 16, 83, 33)):
    """A model, some texts, and what transformers makes of each alone."""
    model = load_pooling_model(tiny_encoder(name, models, labels=labels), CPU)
    if modes:
        model.setup = replace(model.setup, modes=modes)
    generator, texts = torch.Generator().manual_seed(0), []
    for length in lengths:
        ids = torch.randint(3, 259, (length,), generator=generator).tolist()
        ids[1:2] = [1] * (length > 2)  # the padding's token, which RoBERTa gives no position
        types = [int(name == "bert" and at > 4) for at in range(length)]
        texts.append(TokenizedText(ids, types, length // 3 if modes else 0))
    return model, texts, GeneralEncoder(model.module, model.setup, pads=False).run(texts)


def error(actual, expected):
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).mean()).max())


def describe(model):
    return describe_encoder(model.module, model.setup, model.longest)


def fused(model, kernels, quantize="none"):
    return FusedEncoder(describe(model), kernels, kernels.operand, quantize)


@pytest.mark.parametrize(("name", "labels"), FAMILIES)
def test_fused_path_gives_the_outputs_of_transformers(kernels, models, set_threads, name, labels):
    model, texts, expected = case(name, labels, models)
    runner = fused(model, kernels)
    together = runner.run(texts)
    assert error(together, expected) < (0.05 if kernels.pair == 2 else 2e-5)
    set_threads(3)
    if not labels:  # to the last bit, whatever shares the step and however many threads there are
        assert torch.equal(torch.cat([runner.run([text]) for text in texts]), together)


@pytest.mark.parametrize("modes", [tuple(MODES), ("cls",)])
def test_every_pooling_leaves_out_the_prompt(kernels, models, modes):
    model, texts, expected = case("bert", 0, models, modes)
    assert error(fused(model, kernels).run(texts), expected) < (0.02 if kernels.pair == 2 else 2e-5)


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.08), ("int4", 0.6)])
@pytest.mark.parametrize("name", ["mpnet", "qwen3"])
def test_rounded_weights_stay_close(kernels, models, name, quantize, most):
    model, texts, expected = case(name, 0, models)
    assert 1e-3 < error(fused(model, kernels, quantize).run(texts), expected) < most


def test_what_lies_outside_the_model_is_refused(kernels, models):
    model, *_ = case("bert", 0, models)
    runner = fused(model, kernels)
    for text in (TokenizedText([259], [0]), TokenizedText([-1], [0]), TokenizedText([5], [2])):
        with pytest.raises(IndexError):
            runner.run([text])
    for text in (
        TokenizedText([], []),
        TokenizedText([5], [0], 1),
        TokenizedText([5] * 161, [0] * 161),
        TokenizedText([5], []),
    ):
        with pytest.raises(ValueError):
            runner.run([text])


@pytest.mark.parametrize(("name", "labels"), FAMILIES)
def test_packed_torch_path_gives_the_same(models, name, labels):
    model, texts, expected = case(name, labels, models)
    runner = PackedEncoder(describe(model), CPU, torch.float32, attend_each, "")
    assert error(runner.run(texts), expected) < 2e-5
