"""Every use of what transformers does not publish: underscore names, and its inner modules.

A new release may change any of these, so check this file and quick_import.py after an upgrade.
tests/model/test_private.py runs each of them, and finds such a name in any other file.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import cache_utils, modeling_rope_utils
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.auto import modeling_auto
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, get_hf_quantizer

# Each is keyed by `model_type`. The public mappings would import a family to answer for it.
CAUSAL_LMS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT_LMS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
SEQ2SEQ_LMS = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
MASKED_LMS = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES

QUANTIZATION_METHODS = AUTO_QUANTIZATION_CONFIG_MAPPING.keys()
ROPE_SOURCE = Path(inspect.getfile(modeling_rope_utils))  # the code that all families share
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}  # byte-level BPE


def class_of(auto: Any, config: Any) -> Any:
    """The one that an auto class would pick."""
    return auto._model_mapping[type(config)]


def without_weights(kind: Any, config: Any) -> Any:
    """A model of that class on the meta device, whose experts run one by one."""
    with torch.device("meta"):
        return kind._from_config(config, dtype=torch.float32, experts_implementation="eager")


def keeps_float32(kind: Any, dtype: torch.dtype) -> bool:
    """Whether some of the class's weights stay in float32 when it is loaded in `dtype`."""
    in_half = kind._keep_in_fp32_modules and dtype == torch.float16
    return bool(kind._keep_in_fp32_modules_strict or in_half)


def kept_quantization(config: Any) -> Any:
    """How transformers keeps the layers quantized, if it does. Raises if it lacks a package."""
    quantizer, _, _ = get_hf_quantizer(config, None, None, True, {})
    options = quantizer and quantizer.quantization_config
    return None if getattr(options, "dequantize", False) else options


def using_attention(module: Any, name: str) -> AbstractContextManager[None]:
    """Meanwhile the text model calls the attention function that is registered by this name."""
    return _setting(module, "_attn_implementation_internal", name)


def using_experts(module: Any, name: str) -> AbstractContextManager[None]:
    return _setting(module, "_experts_implementation_internal", name)


@contextmanager
def _setting(module: Any, attribute: str, value: str) -> Iterator[None]:
    """The public setters walk and check the whole model, which is too slow for each step."""
    config = module.config.get_text_config()
    before = getattr(config, attribute)
    setattr(config, attribute, value)
    try:
        yield
    finally:
        setattr(config, attribute, before)


def has_usual_gate(experts: Any) -> bool:
    """Whether these experts multiply the activated gate by its partner, and do no more."""
    return bool(experts._apply_gate.__name__ == "_default_apply_gate")


def recurrent_layers(cache: Any) -> Iterator[tuple[int, Any]]:
    """The layers of a cache that hold a recurrent state, each with its index."""
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin):
            yield index, layer


def encoder_outputs(states: Tensor) -> Any:
    """In the form that an encoder-decoder takes."""
    return BaseModelOutput(states)


def has_processor(model_type: str) -> bool:
    from transformers.models.auto import processing_auto  # late, as few models need it

    return model_type in processing_auto.PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]


def read_image_processor(place: str) -> Any:
    # Late, as few models need it. The public name asks for torchvision, which Pillow's does not.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(place, backend="pil", trust_remote_code=False)


def with_optional_parts(processor: type) -> type:
    """A processor's class that takes None for a part."""
    check = "check_argument_for_proper_class"
    assert hasattr(processor, check)
    return type(processor.__name__, (processor,), {check: lambda *_: None})


def gguf_word_pattern(name: str) -> str:
    """The regex by which the pre-tokenizer of this name in a GGUF file cuts text into words."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    return str(GGUF_PRE_TOKENIZER_SPLITS[name])


def image_tokens(processor: Any, size: tuple[int, int], options: dict[str, Any]) -> int:
    """The placeholders for an image of that width and height."""
    return int(processor._get_num_multimodal_tokens([size[::-1]], **options).num_image_tokens[0])


def first_size(
    images: Any, size: tuple[int, int], options: dict[str, Any]
) -> tuple[int, int] | None:
    """The width and height to which an image processor scales an image before all else."""
    from transformers.image_transforms import get_resize_output_image_size

    code: Any = inspect.getmodule(type(images))
    given = images._merge_and_standardize_kwargs(**options)
    (width, height), edges = size, given.get("size")
    blank = np.broadcast_to(np.uint8(0), (3, height, width))
    if not given["do_resize"]:
        return None
    if hasattr(code, "smart_resize"):  # Qwen
        factor = given["patch_size"] * given["merge_size"]
        found = code.smart_resize(height, width, factor, edges.shortest_edge, edges.longest_edge)
    elif hasattr(code, "get_aspect_ratio_preserving_size"):  # Gemma 4
        kernel = given["pooling_kernel_size"]
        patches = given["patch_size"], given["max_soft_tokens"] * kernel**2
        found = code.get_aspect_ratio_preserving_size(height, width, *patches, kernel)
    elif "max_image_size" in given and edges.longest_edge:  # SmolVLM
        found = code.get_resize_output_image_size(blank, edges.longest_edge)
    elif edges.shortest_edge and not (edges.longest_edge or given.get("do_pad")):  # LLaVA
        found = get_resize_output_image_size(blank, edges.shortest_edge, default_to_square=False)
    else:
        return None
    return found[1], found[0]
