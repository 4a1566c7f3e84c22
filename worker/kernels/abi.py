"""The structures of c/abi.h and c/encoder_abi.h, and the C functions, as ctypes sees them."""

from ctypes import POINTER, Structure, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

VERSION = 13
PAGE = 16
ALIGN = 64
HEAD_ALIGN = 16
ZERO_QUANTUM = 128
TAPS = 4
RANK_ALIGN = 4
ACTIVATIONS = ("silu", "gelu_tanh", "clamped")
ENCODER_MLP_KINDS = (("gelu", False), ("gelu", True), ("silu", True))  # with whether it is gated


class MatrixFormat(IntEnum):
    F32 = 0
    BF16 = 1
    F16 = 2
    INT8 = 3
    GROUPED = 4


class KernelStatus(IntEnum):
    OK = 0
    ARENA_TOO_SMALL = 1
    BAD_CHUNK = 2
    BAD_TOKEN = 3
    PAUSED = 4
    BAD_EXPERT = 5
    BAD_ADAPTER = 6


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class LowRankStruct(Structure):
    _fields_ = _fields(c_void_p, "down up firsts") + _fields(c_int, "rank span")


class MatrixStruct(Structure):
    _fields_ = (
        *_fields(c_void_p, "data scale offset bias balance order factors low_ranks"),
        *_fields(c_int, "outputs inputs format bits group symmetric"),
    )


class ScreenStruct(Structure):
    _fields_ = (
        ("matrix", MatrixStruct),
        *_fields(c_void_p, "by_length by_quantum"),
        *_fields(c_int64, "rows exact_panels"),
    )


class StepStruct(Structure):
    _fields_ = (
        *_fields(c_void_p, "chunks tables"),
        *_fields(c_int, "chunk_count mask_bytes"),
        ("masks", c_void_p),
        ("screen", POINTER(ScreenStruct)),
    )


class AttentionStruct(Structure):
    _fields_ = (
        _fields(c_void_p, "kv sinks places")
        + _fields(c_size_t, "page_bytes")
        + _fields(c_int, "page_count heads kv_heads key_size value_size window")
        + _fields(c_float, "scale softcap")
    )


class NormStruct(Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("epsilon", c_float), ("centered", c_int))


class HeadsStruct(Structure):
    _fields_ = (
        *_fields(NormStruct, "query_norm key_norm value_norm"),
        *_fields(c_int, "first_frequency pairs writes values_are_keys gated"),
    )


class DeltaStruct(Structure):
    _fields_ = (
        *_fields(c_void_p, "taps rates time_bias"),
        ("norm", NormStruct),
        ("offset", c_size_t),
        *_fields(c_int, "key_heads value_heads key_size value_size"),
    )


class ActivationStruct(Structure):
    _fields_ = (("kind", c_int), *_fields(c_float, "slope limit"))


class MlpStruct(Structure):
    _fields_ = (
        *_fields(MatrixStruct, "up down"),
        ("activation", ActivationStruct),
        ("gated", c_int),
    )


class ExpertsStruct(Structure):
    _fields_ = (
        ("router", MatrixStruct),
        ("each", POINTER(MlpStruct)),
        ("scales", c_void_p),
        *_fields(c_int, "count chosen normalized"),
    )


class LayerStruct(Structure):
    _fields_ = (
        ("projections", MatrixStruct * 4),
        ("output", MatrixStruct),
        ("attention", AttentionStruct),
        ("heads", HeadsStruct),
        ("delta", DeltaStruct),
        *_fields(MlpStruct, "mlp token_mlp"),
        ("experts", ExpertsStruct),
        *_fields(NormStruct, "before_mixer after_mixer before_mlp after_mlp after_token_mlp"),
        *_fields(NormStruct, "before_router before_experts after_experts after_sum"),
        ("weigher", c_void_p),
        *_fields(c_int, "projection_count parallel"),
        ("scale", c_float),
    )


class ModelStruct(Structure):
    _fields_ = (
        ("layers", POINTER(LayerStruct)),
        *_fields(MatrixStruct, "embedding head token_projection"),
        *_fields(NormStruct, "final_norm token_norm"),
        *_fields(c_void_p, "frequencies turn_scales states"),
        ("interrupt", POINTER(c_int)),
        ("state_floats", c_size_t),
        *_fields(c_int, "layer_count last_remembering hidden frequency_count"),
        *_fields(c_int, "page_count state_count adapter_count largest_rank"),
        *_fields(c_float, "embedding_scale branch_scale logit_scale logit_cap"),
    )


class EncoderNormStruct(Structure):
    _fields_ = _fields(c_void_p, "weight bias")


class EncoderLayerStruct(Structure):
    _fields_ = (
        _fields(MatrixStruct, "qkv output up down")
        + _fields(EncoderNormStruct, "attention_norm mlp_norm")
        + _fields(c_void_p, "query_norm key_norm turns")
        + _fields(c_int, "reach")
    )


class EncoderStruct(Structure):
    _fields_ = (
        _fields(POINTER(EncoderLayerStruct), "layers")
        + _fields(c_void_p, "words positions types relative modes")
        + _fields(EncoderNormStruct, "first_norm last_norm")
        + _fields(c_int, "layer_count mode_count vocabulary type_count longest padding")
        + _fields(c_int, "word_format hidden heads kv_heads head_size")
        + _fields(c_int, "norm_after rms causal mlp_kind")
        + _fields(c_float, "epsilon scale")
    )


class ArenaStruct(Structure):
    _fields_ = _fields(c_void_p, "memory") + _fields(c_size_t, "size needed")


_TEAM = [POINTER(ArenaStruct), c_int]
SIGNATURES: dict[str, list[Any]] = {
    "linear": [*_TEAM, POINTER(MatrixStruct), c_void_p, c_int, c_int, c_void_p],
    "look_up": [POINTER(MatrixStruct), c_void_p, c_int, c_void_p],
    "make_screen": [c_int, POINTER(MatrixStruct), POINTER(ScreenStruct)],
    "paged_attention": [*_TEAM, POINTER(AttentionStruct), POINTER(StepStruct), *[c_void_p] * 4],
    "forward": [*_TEAM, POINTER(ModelStruct), POINTER(StepStruct), *[c_void_p] * 5],
    "resume_forward": [POINTER(ArenaStruct), c_double],
    "mix_experts": [*_TEAM, POINTER(ExpertsStruct), c_int, *[c_void_p] * 4],
    "encode": [*_TEAM, POINTER(EncoderStruct), c_int, *[c_void_p] * 4],
    "delta_floats": [POINTER(DeltaStruct)],
}
