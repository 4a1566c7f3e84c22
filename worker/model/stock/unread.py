"""Refuses a config that asks for arithmetic which transformers' class would not do.

transformers keeps any key that it does not know, and runs the model as if it were not there.
"""

import dataclasses
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from blockq.worker.model.stock import private
from blockq.worker.model.stock.packing import rope_settings

# The families that others build on and change, by `model_type`. Their makers ship no code, and
# the keys of their published configs are known, so anything beyond those is somebody's change.
_COMMON = re.compile(
    r"(llama|mi[sx]tral3?|ministral3?|qwen[23]\w*|gemma\w*|granite(moe)?|smollm3|gpt2|gpt_oss"
    r"|gpt_neox|opt|bloom|m?t5|bert|distilbert|modernbert|mpnet|(xlm-)?roberta)"
)
_MODEL_CLASSES = ("", "ForCausalLM", "ForImageTextToText", "ForSeq2SeqLM")  # after `AutoModel`

# Words in a key that tell of arithmetic. Most other keys are notes of a trainer or a converter.
_IN_ANY_FAMILY = (
    r"soft_?cap(ping)?|multipliers?|mup|alibi|clip_qkv|dual_chunk|logn|bidirectional"
    r"|scale_(emb|depth)|(logits?|residual|embed(ding)?s?)_scal(e|ing)"
)
_IN_COMMON_FAMILIES = (
    r"rope|rotary|yarn|ntk|nope|scal(e|es|ed|ing|ar)|clip|clamp|window|sinks?|sparse|temperature"
    r"|qk_(layer)?norm|norm_type|(pre|post|sandwich)_?(layer)?norm|parallel_(attn|residual|block)"
    r"|gate|gated|gating|loops?|layer_types|quant|quantization"
    r"|attention_chunk|dim_model_base"
)
# These have such a word, and change nothing.
_HARMLESS = re.compile(
    # Only training reads them, or they give a size that the weights show too.
    r".*(loss|lr|grad|init|dropout|pdrop|noise|jitter|warmup|distill).*|ffn_dim_multiplier"
    # They repeat a key that is read, or go with one that is judged by itself.
    r"|max_window_layers|sliding_window_(size|pattern)|rotary_emb_base|rope_local_base_freq"
    r"|use_scaled_rope|scale_attn_weights|scale_attention_softmax_in_fp32"
    r"|ignore_keys_at_rope_validation|quantization_config"
    # They are about images or sound.
    r"|.*(vision|visual|image|video|audio|mm_).*"
)
_NEUTRAL: tuple[Any, ...] = (None, False, "", [], {}, "none", "default")
# What a family's class does, whatever the key says.
_BUILT_IN: dict[str, dict[str, tuple[Any, ...]]] = {
    r"qwen3\w*": {
        "use_qk_norm": (True,),
        "attn_output_gate": (True,),
        "output_gate_type": ("swish", "silu"),
    },
    r"deepseek_v2": {"scoring_func": ("softmax",), "moe_layer_freq": (1,)},
    r"deepseek_v32?|glm_moe_dsa": {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    r"llama|mi[sx]tral|qwen2": {"position_embedding_type": ("rope", "rotary")},
    r"bert|(xlm-)?roberta": {"position_embedding_type": ("absolute",)},
}
_HARMLESS_IN_ROPE = ("type", "finetuned", "mrope_section", "mrope_interleaved", "interleaved")


def foreign_class(config: Any) -> str | None:
    """The class in its `auto_map` that is not transformers' own, if there is one.

    A maker whose code transformers has since taken in, as with Phi-3 and DeepSeek-V3, leaves the
    `auto_map` in place. It then names the classes that transformers has for that family.
    """
    architectures = config.architectures or ()
    for auto, path in (getattr(config, "auto_map", None) or {}).items():
        name = str(path).rpartition(".")[2]
        runs = auto.removeprefix("AutoModel") in _MODEL_CLASSES or name in architectures
        if runs and (_is_common(config) or _plain(name) not in _classes(type(config))):
            return str(path)
    return None


def unread_key(config: Any) -> str | None:
    """A key that changes the arithmetic and that nothing reads, with its value."""
    for own in (config, config.get_text_config()):
        if isinstance(own, PreTrainedConfig):
            for key, value in (*_unread_keys(own), *_unread_rope_keys(own)):
                return f"{key}={json.dumps(value, default=str)[:60]}"
    return None


def _unread_keys(config: Any) -> Iterator[tuple[str, Any]]:
    words = _IN_ANY_FAMILY + f"|{_IN_COMMON_FAMILIES}" * _is_common(config)
    built_in = next(
        (keys for kinds, keys in _BUILT_IN.items() if re.fullmatch(kinds, config.model_type)), {}
    )
    # A multimodal config often repeats the keys of its text model.
    text = config.get_text_config()
    for key, value in vars(config).items():
        if key.startswith("_") or _reads(config, key) or _reads(text, key):
            continue
        if key in built_in:
            if value not in built_in[key]:
                yield key, value
        elif re.search(rf"(^|_)({words})(_|$)", key) and not _is_harmless(config, key, value):
            yield key, value


def _is_harmless(config: Any, key: str, value: Any) -> bool:
    if _HARMLESS.fullmatch(key) or value in _NEUTRAL or (value == 1 and value is not True):
        return True
    if key == "sliding_window" and isinstance(value, int):
        longest = getattr(config, "max_position_embeddings", value + 1)
        return value >= longest or not getattr(config, "use_sliding_window", True)
    return key == "layer_types" and set(value) == {"full_attention"}


def _unread_rope_keys(config: Any) -> Iterator[tuple[str, Any]]:
    if not (_is_common(config) and _reads(config, "rope_parameters")):
        return
    shared = _read_in(private.ROPE_SOURCE)
    for key, value in (item for rope in rope_settings(config) for item in rope.items()):
        # The shared code knows of it, but only some families turn a part of each head.
        read = _reads(config, key) or (key in shared and key != "partial_rotary_factor")
        neutral = isinstance(value, dict) or value in (None, 1) or key in _HARMLESS_IN_ROPE
        if not (read or neutral):
            yield key, value


def _is_common(config: Any) -> bool:
    return bool(_COMMON.fullmatch(config.model_type))


def _reads(config: Any, key: str) -> bool:
    kind: Any = type(config)
    return issubclass(kind, PreTrainedConfig) and key in _keys(kind)


@cache
def _keys(kind: Any) -> frozenset[str]:
    """Those that a config class declares, and those that its family's code asks for by name."""
    files = Path(inspect.getfile(kind)).parent.glob("*.py")
    asked = (_read_in(own) for own in files if own.name.startswith(("modeling", "configuration")))
    declared = (field.name for field in dataclasses.fields(kind))
    return frozenset([*declared, *kind.attribute_map]).union(*asked)


@cache
def _read_in(source: Path) -> frozenset[str]:
    pattern = r'config\.(\w+)|"(\w+)"'
    return frozenset(map("".join, re.findall(pattern, source.read_text(encoding="utf-8"))))


def _classes(kind: Any) -> set[str]:
    family = importlib.import_module(kind.__module__.rpartition(".")[0])
    stem = kind.__name__.removesuffix("Config")  # EXAONE, for one, runs on Llama's classes
    return set(map(_plain, [*dir(family), f"{stem}Model", f"{stem}ForCausalLM"]))


def _plain(name: str) -> str:
    return name.replace("_", "").lower()
