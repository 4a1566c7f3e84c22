"""Sizing the KV cache, on a made-up GPU whose steps take a fixed amount for each token."""

import gc
from types import SimpleNamespace

import pytest
import torch

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.model.cuda.memory import fit_steps
from blockq.worker.model.memory import MIB, divide_memory

TOTAL = 80_000 * MIB
PAGE = 2 * MIB


@pytest.fixture
def fit(monkeypatch):
    def fit(free_mb, token_mb, weights_mb=16_000, total=TOTAL, page=PAGE, words=1024, **settings):
        steps = []

        def build(settings, pages):
            def forward(chunks):
                assert all(len(chunk.tokens) <= 4096 for chunk in chunks)
                steps.append(sum(len(chunk.tokens) for chunk in chunks))
                if steps[-1] * token_mb > free_mb:
                    raise torch.OutOfMemoryError
                return torch.empty(len(chunks), words, device="meta")

            return SimpleNamespace(**vars(settings), pages=pages, context=4096, forward=forward)

        answers = {
            "mem_get_info": lambda _: (free_mb * MIB, total),
            "memory_allocated": lambda _: 0,
            "memory_reserved": lambda _: weights_mb * MIB,
            "max_memory_allocated": lambda _: int(steps[-1] * token_mb * MIB),
            "reset_peak_memory_stats": lambda _: None,
            "synchronize": lambda _: None,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(gc, "collect", lambda: 0)  # which is slow, and frees nothing here
        device = torch.device("cuda", 0)
        fitted = fit_steps(build, page, device, EngineSettings(**settings))
        runner = build(fitted, divide_memory(page, 0, 4096, fitted, device)[0])
        assert steps[-1] == runner.step_tokens
        return runner

    return fit


def test_kv_takes_what_the_largest_step_leaves(fit):
    light, heavy = (
        fit(60_000, token_mb=0.1),
        fit(60_000, token_mb=1, step_tokens=16384, max_sequences=1024),
    )
    assert (light.step_tokens, light.max_sequences) == (16384, 1024)
    assert 50_000 * MIB < light.pages * PAGE < (60_000 - 16384 * 0.1) * MIB
    assert 15_000 * MIB < heavy.pages * PAGE < (60_000 - 16384 * 2) * MIB


def test_worker_keeps_to_its_share_though_more_is_free(fit):
    runner = fit(60_000, token_mb=0.1, gpu_share=0.5)
    assert (runner.step_tokens, runner.max_sequences) == (8192, 512)
    assert 18_000 * MIB < runner.pages * PAGE < (40_000 - 16_000 - 8192 * 0.1) * MIB


def test_step_that_does_not_fit_shrinks(fit):
    runner = fit(6000, token_mb=2, step_tokens=16384)
    assert runner.step_tokens == 512 and runner.pages * 16 >= 512


def test_32b_on_an_h100_gives_its_kv_most_of_what_is_left(fit):
    """Qwen3-32B. A token's widest activations are gate, up and their product, beside four rows."""
    token_mb = 2 * (3 * 25_600 + 4 * 5120) / MIB
    sizes = {"weights_mb": 62_500, "total": 81_000 * MIB, "page": 4 * MIB, "words": 151_936}
    runner = fit(81_000 - 62_500 - 600, token_mb, **sizes)
    assert runner.pages * 16 > 55_000
    assert (runner.step_tokens, runner.max_sequences) == (4096, 256)


def test_8b_beside_an_embedder_on_24_gb_has_kv_for_long_requests(fit):
    """Qwen3-8B, with the share that it gets beside Qwen3-Embedding-0.6B."""
    token_mb = 2 * (3 * 12_288 + 4 * 4096) / MIB
    sizes = {"weights_mb": 15_650, "total": 22_500 * MIB, "page": 2304 << 10, "words": 151_936}
    runner = fit(22_500 - 15_650 - 600, token_mb, gpu_share=0.87, **sizes)
    assert runner.pages * 16 > 15_000
    assert (runner.step_tokens, runner.max_sequences) == (1024, 64)


def test_kv_limit_is_taken_or_refused(fit):
    assert fit(60_000, 0.1, kv_memory_mb=100).pages == 50
    with pytest.raises(SetupError, match="--kv-memory-mb 70000 is more than"):
        fit(60_000, 0.1, kv_memory_mb=70_000)
    with pytest.raises(SetupError, match="no memory for KV"):
        fit(100, 0.1)
