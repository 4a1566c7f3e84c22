import pytest
import torch

from blockq.worker.model.cuda.encoder import PackedEncoder
from tests.kernels.test_encoder import case, describe, error


@pytest.mark.parametrize("name", ["mpnet", "modernbert", "qwen3", "mistral"])
def test_packed_attention_gives_the_outputs_of_transformers(models, name, device):
    pytest.importorskip("triton")
    from blockq.worker.kernels.cuda.encoder import attend_packed

    model, texts, expected = case(name, 0, models, lengths=(3, 70))
    runner = PackedEncoder(describe(model), device, torch.float32, attend_packed, "")
    assert error(runner.run(texts).cpu(), expected) < 1e-4
