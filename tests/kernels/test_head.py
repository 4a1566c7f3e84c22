"""The output layer leaves out what cannot be picked, and changes no bit of the rest."""

import copy

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from blockq.worker.kernels import rounding, screen
from blockq.worker.model import machine
from blockq.worker.scheduling.chunk import Chunk
from tests.kernels.test_forward import make_runner, no_trimming  # noqa: F401

WORDS, ROWS = 5003, 12
EVERY = np.ones(WORDS, bool)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes)
    return LlamaForCausalLM(config).requires_grad_(False)


def screened(model, kernels):
    runner = make_runner(model, kernels)
    runner._screen = screen.Screen(kernels, runner._model.head)  # the portable level has none
    runner._screen.for_rows(1000)
    return runner


def logits_of(runner, needs):
    """Each need is the tokens that a row allows, and whether it is greedy."""
    chunks = [Chunk([7 * row], 0, [row], 1) for row in range(len(needs))]
    for chunk, (allowed, greedy) in zip(chunks, needs, strict=True):
        chunk.greedy = greedy
        if allowed is not EVERY:
            chunk.mask = np.packbits(allowed, bitorder="little").tobytes()
    return runner.forward(chunks).numpy().copy()


def computed_shares(runner, needs):
    """Of each row's logits, after checking them against the whole product."""
    wholes = logits_of(runner, [(EVERY, False)] * len(needs))
    narrowed = logits_of(runner, needs)
    for whole, row, (allowed, greedy) in zip(wholes, narrowed, needs, strict=True):
        needed = allowed & (whole == whole[allowed].max()) if greedy else allowed
        kept = needed | (row != -np.inf)
        assert row[kept].tobytes() == whole[kept].tobytes()
    return (narrowed != -np.inf).mean(axis=1)


def only(*tokens):
    return np.isin(np.arange(WORDS), tokens)


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_narrow_mask_takes_only_its_panels(model, kernels, quantize):
    runner = make_runner(model, kernels, quantize)
    runner._model.logit_scale, runner._model.logit_cap = 0.5, 3.0
    masks = only(3), EVERY, only(0, 700, WORDS - 1), only(64), ~only(5), EVERY
    shares = computed_shares(runner, [(mask, False) for mask in masks])
    assert (shares[[0, 2, 3]] < 0.03).all()
    assert (shares[[1, 4, 5]] == 1).all()


def test_greedy_rows_take_few_panels_unless_a_row_beside_them_needs_all(model, kernels):
    runner, half = screened(model, kernels), np.random.default_rng(0).random(WORDS) < 0.5
    needs = [(only(9, 4000), False), (EVERY, True), (half, True), (only(77), True)] * 3
    assert computed_shares(runner, needs).mean() < 0.1
    assert computed_shares(runner, [*needs, (EVERY, False)])[1] == 1


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-3, 2e-2])
def test_the_screen_keeps_ties_and_near_ties(model, kernels, gap):
    model = copy.deepcopy(model)
    weight = model.lm_head.weight
    weight[:] = weight[:50].repeat(101, 1)[:WORDS] * (1 + gap * torch.randn_like(weight))
    model.model.norm.weight[5] = 30  # as in real models, one activation is far above the others
    computed_shares(screened(model, kernels), [(EVERY, True)] * ROWS)


def test_the_screen_errs_within_its_bound(model, kernels):
    made = screened(model, kernels)._screen
    weight, rows = model.lm_head.weight.to(kernels.operand).double(), torch.randn(64, 64)
    rounded = made._matrix.multiply(torch.eye(64)).T.double()
    rows[:32] = (weight - rounded)[:32] * 1e4  # for those outputs, the worst that a row can be
    rows = rows.to(kernels.operand).float()
    quanta = (rounding.spread(rows, torch.ones(64)) * 64).abs().amax(1) / 127
    bounds = torch.stack([rows.norm(dim=1), quanta], 1) @ made._margins[:, :WORDS]
    used = (made._matrix.multiply(rows) - rows.double() @ weight.T).abs() / bounds
    assert 0.3 < used.max() < 1


def test_the_screen_hides_no_damage(model, kernels):
    model = copy.deepcopy(model)
    model.model.embed_tokens.weight[0] = torch.nan
    assert np.isnan(logits_of(screened(model, kernels), [(EVERY, True)])).all()
    model.lm_head.weight[4321, 1] = torch.nan
    assert np.isnan(logits_of(screened(model, kernels), [(EVERY, True)] * 2)[1, 4321])


def test_a_screen_that_rules_out_little_is_given_up(model, kernels, monkeypatch):
    monkeypatch.setattr(screen, "_TRIAL_ROWS", ROWS)
    model = copy.deepcopy(model)
    model.lm_head.weight[:] = model.lm_head.weight[0].clone()
    runner = screened(model, kernels)
    for _ in range(2):
        assert runner._screen
        logits_of(runner, [(EVERY, True)] * ROWS)
    assert runner._screen is None


def test_no_screen_is_made_in_memory_that_the_pages_may_need(model, kernels, monkeypatch):
    kv = make_runner(model, kernels).kv
    pages, size = kv.page_count * kv._page_bytes, model.lm_head.weight.numel()
    monkeypatch.setattr(machine, "available_memory", lambda: pages + 4 * size)
    assert bool(make_runner(model, kernels)._screen) == (kernels.level != "portable")
    monkeypatch.setattr(machine, "available_memory", lambda: pages + 2 * size - 1)
    assert make_runner(model, kernels)._screen is None


def test_a_mask_that_is_too_short_is_refused(model, kernels):
    with pytest.raises(ValueError, match="outside"):
        make_runner(model, kernels).forward([Chunk([1], 0, [0], 1, mask=b"\x01")])
