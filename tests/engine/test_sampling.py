import itertools

import pytest
import torch
from transformers import GenerationConfig, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from blockq.protocol.request import Request
from blockq.worker.engine.sampling.cutoffs import Cutoff, cut_batch, cut_row
from blockq.worker.engine.sampling.draw import Penalties, Sampler, Sampling, draws_of, penalize
from tests.engine.driving import build_tight, one, run

SEEDED = {
    "prompt": "Once upon a time",
    "max_tokens": 40,
    "ignore_eos": True,
    "temperature": 1.2,
    "top_p": 0.95,
    "seed": -7,
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.5,
}


def sampling(config=None, **fields):
    return Sampling.of(Request(**fields), config or GenerationConfig())


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_k": 10**6}, []),
        ({"top_p": 0}, [TopKLogitsWarper(1)]),
        ({"top_p": 0.5}, [TopPLogitsWarper(0.5)]),
        ({"top_p": 0.95}, [TopPLogitsWarper(0.95)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 20, "top_p": 0.7}, [TopKLogitsWarper(20), TopPLogitsWarper(0.7)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(fields, warpers):
    logits = torch.randn(1, 700, generator=torch.Generator().manual_seed(0)) * 2.4
    scores, count = logits / 1.3, 4000
    for warper in warpers:
        scores = warper(None, scores)
    chances = scores.softmax(dim=1)[0]
    settings = sampling(temperature=1.3, seed=3, **fields)
    draws = draws_of([settings.row(0)] * count, list(range(count)))
    tokens = Sampler().sample(logits.repeat(count, 1), draws)
    counts = tokens.bincount(minlength=700)
    assert counts[chances == 0].sum() == 0
    assert ((counts - count * chances).abs() <= 4.5 * (count * chances).sqrt() + 2).all()
    rare = (chances > 0) & (chances <= chances[chances > 0].median())
    assert counts[rare].sum() == pytest.approx(count * chances[rare].sum().item(), rel=0.25)


@pytest.mark.parametrize("top_ks", [(0, 1, 30, 10**6), (1, 30)])
def test_cutoffs_of_a_gpu_batch_equal_those_of_single_rows(top_ks):
    cutoffs = [Cutoff(*each) for each in itertools.product(top_ks, (0, 0.6, 0.99, 1), (0, 0.1, 1))]
    logits = torch.randn(len(cutoffs), 500, generator=torch.Generator().manual_seed(0)) * 2
    batch, rows = logits.softmax(dim=1), logits.softmax(dim=1)
    cut_batch(batch, cutoffs, torch.tensor(cutoffs, dtype=torch.float64))
    for row, cutoff in zip(rows.numpy(), cutoffs, strict=True):
        cut_row(row, cutoff)
    assert torch.equal(batch, rows)
    assert rows.count_nonzero(dim=1).min() == 1


def test_fields_left_out_come_from_the_generation_config():
    config = GenerationConfig(do_sample=True, temperature=0.7, top_k=20, repetition_penalty=1.1)
    own, given = sampling(config), sampling(config, temperature=0, top_k=-1)
    assert (own.temperature, own.cutoff, own.repetition_penalty) == (0.7, (20, 1, 0), 1.1)
    assert (given.temperature, given.cutoff.top_k, given.repetition_penalty) == (0, 0, 1.1)
    assert sampling().temperature == sampling(temperature=1e-30).temperature == 0


def test_presence_and_frequency_count_the_output_and_repetition_the_prompt_too():
    settings = sampling(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    penalties = Penalties(settings, [0, 1, 1])
    for token in (2, 2, 0):
        penalties.count(token)
    logits = torch.tensor([[4.0, -4, 4, 4]] * 2)
    penalize(logits, {1: penalties})
    assert logits.tolist() == [[4, -4, 4, 4], [1.25, -8, 1, 4]]


def test_neighbours_padding_and_preemption_leave_a_seeded_output_alone(engine, llama):
    alone = one(engine, **SEEDED).text
    neighbours = [
        {**SEEDED, "prompt": "x" * 60, "top_k": 200, "seed": None, "presence_penalty": 2},
        {"prompt": "a", "max_tokens": 50, "ignore_eos": True},
        {**SEEDED, "seed": 8, "min_p": 0.1},
    ]
    *others, among = run(engine, *neighbours, SEEDED)
    assert others[2].text != among.text == alone
    tight = build_tight(llama, 10, step_tokens=7)
    assert run(tight, *neighbours, SEEDED)[-1].text == alone
    assert tight.load().preemptions > 0


def test_each_variant_has_a_random_stream_of_its_own(engine):
    before = engine.load().computed_tokens
    four = one(engine, **SEEDED, n=4)
    assert engine.load().computed_tokens - before <= four.end.prompt_tokens + 4 * 39
    assert len(set(four.texts)) == 4
    assert one(engine, **SEEDED, n=2).texts == four.texts[:2]
    assert (
        one(engine, **{**SEEDED, "seed": None}).text != one(engine, **{**SEEDED, "seed": None}).text
    )
