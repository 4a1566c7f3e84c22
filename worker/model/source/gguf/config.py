"""The transformers config that a GGUF file's metadata describe.

transformers' own mapping passes over keys that change the arithmetic, such as RoPE's scaling, and
for these architectures it reads the file with the slow reader of the `gguf` package.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AutoConfig

from blockq.worker.model.source.gguf.file import GgufFile
from blockq.worker.model.source.gguf.tokenizer import end_tokens

Fields = dict[str, Any]

# They repeat what the tensors or another key say, or count only beside a key that is read.
_HARMLESS = (
    *("vocab_size", "attention.value_length", "attention.layer_norm_epsilon", "tensor_data_layout"),
    *("rope.freq_base_swa", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
)


class _ArchitectureKeys:
    """A file's metadata about its own architecture."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.metadata["general.architecture"]
        self._read = set(_HARMLESS)

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self.file.metadata[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self.file.metadata.get(f"{self.architecture}.{key}", default)

    def unread(self) -> list[str]:
        """The keys that are set, and that nothing has asked for."""
        prefix = f"{self.architecture}."
        return [
            f"{name}={value}"
            for name, value in self.file.metadata.items()
            if name.startswith(prefix) and name.removeprefix(prefix) not in self._read and value
        ]

    def has(self, tensor: str) -> bool:
        return tensor in self.file.tensors

    def numbers(self, tensor: str) -> list[float]:
        values = self.file.tensors[tensor].weight()
        assert isinstance(values, Tensor)
        return values.tolist()


def build_config(file: GgufFile) -> Any:
    keys = _ArchitectureKeys(file)
    if keys.architecture not in _ARCHITECTURES:
        raise ValueError(
            f"GGUF files of the architecture {keys.architecture!r} are not supported; "
            f"these are: {', '.join(_ARCHITECTURES)}"
        )
    if keys.get("expert_count"):
        raise ValueError("GGUF files of models with experts are not supported")
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"the file holds no model, but something of the type {kind!r}")
    if not keys.get("attention.causal", True) or keys.get("pooling_type"):
        raise ValueError("GGUF files of embedders and rerankers are not supported")
    heads, hidden = keys["attention.head_count"], keys["embedding_length"]
    head_size = keys.get("attention.key_length", hidden // heads)
    embedding = file.tensors.get("token_embd.weight")
    common = {
        "vocab_size": embedding.shape[0] if embedding else keys["vocab_size"],
        "max_position_embeddings": keys["context_length"],
        "hidden_size": hidden,
        "intermediate_size": keys["feed_forward_length"],
        "num_hidden_layers": keys["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(keys, head_size),
        "tie_word_embeddings": not keys.has("output.weight"),
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": end_tokens(file.metadata) or None,
        "pad_token_id": None,
    }
    fields = common | _ARCHITECTURES[keys.architecture](keys, common)
    if unread := keys.unread():
        raise ValueError(f"its metadata have {unread[0][:100]}, which is not supported")
    return AutoConfig.for_model(**fields)


def _rope(keys: _ArchitectureKeys, head_size: int) -> Fields:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    if (turned := keys.get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = turned / head_size
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear"))  # its earlier name
    if kind == "none" or factor in (None, 0, 1):
        return rope
    if kind not in ("linear", "yarn") or keys.get("rope.scaling.yarn_ext_factor", 1) != 1:
        raise ValueError(f"its kind of {kind} RoPE scaling is not supported")
    if kind == "yarn":
        rope["original_max_position_embeddings"] = keys["rope.scaling.original_context_length"]
        for key, usual in (("beta_fast", 32.0), ("beta_slow", 1.0), ("truncate", True)):
            rope[key] = keys.get(f"rope.scaling.yarn_{key}", usual)
    return rope | {"rope_type": kind, "factor": factor}


def _llama(keys: _ArchitectureKeys, common: Fields) -> Fields:
    return {
        "model_type": "llama",
        "attention_bias": keys.has("blk.0.attn_q.bias"),
        "mlp_bias": keys.has("blk.0.ffn_up.bias"),
    }


def _phi3(keys: _ArchitectureKeys, common: Fields) -> Fields:
    rope = common["rope_parameters"]
    trained = keys.get("rope.scaling.original_context_length", keys["context_length"])
    if keys.has("rope_factors_long.weight"):
        rope = rope | {
            "rope_type": "longrope",
            "long_factor": keys.numbers("rope_factors_long.weight"),
            "short_factor": keys.numbers("rope_factors_short.weight"),
            "original_max_position_embeddings": trained,
            "attention_factor": keys.get("rope.scaling.attn_factor"),
        }
    return {
        "model_type": "phi3",
        "rope_parameters": rope,
        "original_max_position_embeddings": trained,
        "sliding_window": keys.get("attention.sliding_window") or None,
    }


def _gemma(keys: _ArchitectureKeys, common: Fields, layers_of_27b: int) -> Fields:
    # No key gives the scale of attention. Only the 27B models depart from the head's size.
    by_width = common["hidden_size"] // common["num_attention_heads"]
    is_27b = common["num_hidden_layers"] == layers_of_27b
    return {
        "query_pre_attn_scalar": by_width if is_27b else common["head_dim"],
        "sliding_window": keys["attention.sliding_window"],
        "attn_logit_softcapping": keys.get("attn_logit_softcapping"),
        "final_logit_softcapping": keys.get("final_logit_softcapping"),
    }


def _gemma3(keys: _ArchitectureKeys, common: Fields) -> Fields:
    local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
    ropes = {"full_attention": common["rope_parameters"], "sliding_attention": local}
    return _gemma(keys, common, 62) | {"model_type": "gemma3_text", "rope_parameters": ropes}


# What each changes in the common fields. Mistral's and SmolLM2's files say `llama`.
_ARCHITECTURES: dict[str, Callable[[_ArchitectureKeys, Fields], Fields]] = {
    "llama": _llama,
    "qwen2": lambda keys, common: {"model_type": "qwen2"},
    "qwen3": lambda keys, common: {"model_type": "qwen3"},
    "gemma2": lambda keys, common: _gemma(keys, common, 46) | {"model_type": "gemma2"},
    "gemma3": _gemma3,
    "phi3": _phi3,
}
