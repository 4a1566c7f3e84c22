"""The families of models that take a fast path, or that see images. A new one is a line here.

A family is listed once it has been compared with transformers over long sequences, since the check
at start-up is too short to see a window. One that is not listed takes the general path.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

EncoderLayout = Literal["bert", "distilbert", "mpnet", "modernbert", "llama"]


@dataclass(frozen=True, slots=True)
class DecoderFamily:
    """What the modules do not show."""

    norm_offset: float = 0.0  # is added to the weights of norms
    parallel: bool = False
    multipliers: bool = False  # the config scales the embedding, the branches and the logits


@dataclass(frozen=True, slots=True)
class VisionFamily:
    processor: str  # a class of transformers
    low: Mapping[str, Any] = field(default_factory=dict)  # its options for `detail: low`
    tiles: bool = False  # an image is cut into tiles that the tower sees one by one
    grid: bool = False  # RoPE turns an image's tokens by their row and column
    padded: bool = False  # the layers look up the padding token where an image is


# Models that write text, by the `model_type` of the text model.
DECODERS = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "smollm3", "phi3", "gpt_oss"), DecoderFamily()),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), DecoderFamily()),
    **dict.fromkeys(("qwen2_5_vl_text", "qwen3_vl_text"), DecoderFamily()),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), DecoderFamily(norm_offset=1)),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), DecoderFamily(norm_offset=1)),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), DecoderFamily()),
    **dict.fromkeys(("granite", "granitemoe"), DecoderFamily(multipliers=True)),
    "phi": DecoderFamily(parallel=True),
}

# Embedders, rerankers and classifiers, by `model_type`, with the one whose modules they have.
ENCODERS: dict[str, EncoderLayout] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), "bert"),
    "distilbert": "distilbert",
    "mpnet": "mpnet",
    "modernbert": "modernbert",
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), "llama"),
}

_SMOL = VisionFamily("Idefics3Processor", {"do_image_splitting": False}, tiles=True)
_QWEN_LOW = {"size": {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}}

# Models that see, by `model_type`. Their text models read an image's embeddings as they read
# tokens. One that needs more, such as a mask of its own, would give wrong text without a sign, so
# a family must be listed to get images.
VISION = {
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOL),
    "llava": VisionFamily("LlavaProcessor"),
    "gemma4": VisionFamily("Gemma4Processor", {"max_soft_tokens": 70}, padded=True),
    "qwen2_vl": VisionFamily("Qwen2VLProcessor", _QWEN_LOW, grid=True),
    "qwen2_5_vl": VisionFamily("Qwen2_5_VLProcessor", _QWEN_LOW, grid=True),
    "qwen3_5": VisionFamily("Qwen3VLProcessor", _QWEN_LOW, grid=True),
}
