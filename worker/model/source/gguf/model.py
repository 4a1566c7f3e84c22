"""Makes a transformers model of a GGUF file's tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blockq.worker.kernels.grouped import Weight
from blockq.worker.model.source.gguf.config import build_config
from blockq.worker.model.source.gguf.file import GgufFile
from blockq.worker.model.source.gguf.tokenizer import build_tokenizer
from blockq.worker.model.stock.assemble import assemble
from blockq.worker.model.stock.pretrained import model_class

# The `gguf` package maps names only the other way. To turn that round takes a model that is built
# beforehand, and 0.1 s at every start.
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_RENAMED = {"gemma2": _GEMMA_NORMS, "gemma3": _GEMMA_NORMS, "phi3": {"ffn_up": "mlp.gate_up_proj"}}


class GgufModel:
    def __init__(self, parts: Sequence[Path]) -> None:
        self._file = GgufFile(parts)
        self.config = build_config(self._file)

    def tokenizer(self) -> Any:
        return build_tokenizer(self._file.metadata)

    def read(self, dtype: torch.dtype | None) -> Any:
        """See `assemble` for `dtype`."""
        file, config = self._file, self.config
        architecture = file.metadata["general.architecture"]
        in_a_layer = _IN_A_LAYER | _RENAMED.get(architecture, {})
        weights: dict[str, Weight] = {}
        for name, tensor in file.tensors.items():
            match name.split("."):
                case ["rope_freqs", _]:
                    continue
                case ["rope_factors_long" | "rope_factors_short", _] if architecture == "phi3":
                    continue
                case [part, end] if part in _OUTSIDE_LAYERS:
                    key = f"{_OUTSIDE_LAYERS[part]}.{end}"
                case ["blk", layer, part, end] if part in in_a_layer:
                    key = f"model.layers.{layer}.{in_a_layer[part]}.{end}"
                case _:
                    raise ValueError(f"its tensor {name} has no place in a {architecture} model")
            paired = architecture == "llama" and part in ("attn_q", "attn_k")
            weight = tensor.weight(
                _halves_apart(tensor.shape[0], config.head_dim) if paired else None
            )
            if architecture.startswith("gemma") and "norm" in part and isinstance(weight, Tensor):
                weight = (
                    weight - 1
                )  # the file holds the factor, and transformers its distance from 1
            weights[key] = weight
        module = assemble(*model_class(config), weights, dtype)
        if divisors := file.tensors.get("rope_freqs.weight"):  # Llama 3's stretching of RoPE
            rotary = module.model.rotary_emb
            rotary.inv_freq = rotary.original_inv_freq = rotary.inv_freq / divisors.weight()
        return module


def _halves_apart(rows: int, head_size: int) -> Tensor:
    """In `llama` files RoPE turns neighbouring rows together; transformers, a head's two halves."""
    return torch.arange(rows).view(-1, head_size // 2, 2).transpose(1, 2).flatten()
