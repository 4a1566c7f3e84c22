import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from blockq.worker.model.runner import Paused
from blockq.worker.scheduling.chunk import Chunk
from tests.kernels.test_forward import TOKENS, make_runner, run_whole
from tests.support.families import family_model


@pytest.mark.parametrize(("name", "quantize"), [("llama", "int8"), ("qwen3_moe", "none")])
def test_a_step_that_pauses_after_every_task_gives_the_same_bits(
    name, quantize, models, kernels, set_threads
):
    model = AutoModelForCausalLM.from_pretrained(family_model(name, models)).requires_grad_(False)
    set_threads(2)
    runner, other = make_runner(model, kernels, quantize), [Chunk(TOKENS[:5], 0, [1], 1)]
    expected, expected_other = run_whole(runner), runner.forward(other).clone()
    runner.forward([Chunk(TOKENS[::-1], 0, [9, 3, 4, 0, 15, 7], 90)])  # leaves nothing of use
    runner.interrupt.value = True
    with pytest.raises(Paused) as first:
        run_whole(runner)
    with pytest.raises(Paused):
        first.value.resume(math.inf)
    runner.interrupt.value = False
    set_threads(1)  # the step keeps the threads that it began with
    resume, logits, pauses = first.value.resume, None, 0
    while logits is None:
        if pauses % 20 == 0:
            assert torch.equal(runner.forward(other), expected_other)
        try:
            logits = resume(0)
        except Paused as pause:
            resume, pauses = pause.resume, pauses + 1
    assert pauses > 50
    assert torch.equal(logits, expected)
