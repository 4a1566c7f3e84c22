"""The structures of c/abi.h and the functions of c/kernels.c, as ctypes sees them."""

from ctypes import POINTER, Structure, c_float, c_int, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

VERSION = 11
PAGE = 16
ALIGN = 64
HEAD_ALIGN = 16
ZERO_QUANTUM = 128
TAPS = 4
RANK_ALIGN = 4
ACTIVATIONS = ("silu", "gelu_tanh", "clamped")


class Format(IntEnum):
    F32 = 0
    BF16 = 1
    F16 = 2
    INT8 = 3
    GROUPED = 4


class Status(IntEnum):
    OK = 0
    ARENA_TOO_SMALL = 1
    BAD_CHUNK = 2
    BAD_TOKEN = 3
    INTERRUPTED = 4
    BAD_EXPERT = 5
    BAD_ADAPTER = 6


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class LowRank(Structure):
    _fields_ = _fields(c_void_p, "down up firsts") + _fields(c_int, "rank span")


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "data scale offset bias balance order factors low_ranks"),
        *_fields(c_int, "outputs inputs format bits group symmetric"),
    )


class Step(Structure):
    _fields_ = _fields(c_void_p, "chunks tables") + _fields(c_int, "chunk_count")


class Attention(Structure):
    _fields_ = (
        _fields(c_void_p, "kv sinks places")
        + _fields(c_size_t, "page_bytes")
        + _fields(c_int, "page_count heads kv_heads key_size value_size window")
        + _fields(c_float, "scale softcap")
    )


class Norm(Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("epsilon", c_float), ("centered", c_int))


class Heads(Structure):
    _fields_ = (
        *_fields(Norm, "query_norm key_norm value_norm"),
        *_fields(c_int, "first_frequency pairs writes values_are_keys gated"),
    )


class Delta(Structure):
    _fields_ = (
        *_fields(c_void_p, "taps rates time_bias"),
        ("norm", Norm),
        ("offset", c_size_t),
        *_fields(c_int, "key_heads value_heads key_size value_size"),
    )


class Activation(Structure):
    _fields_ = (("kind", c_int), *_fields(c_float, "slope limit"))


class Mlp(Structure):
    _fields_ = (*_fields(Matrix, "up down"), ("activation", Activation), ("gated", c_int))


class Experts(Structure):
    _fields_ = (
        ("router", Matrix),
        ("each", POINTER(Mlp)),
        ("scales", c_void_p),
        *_fields(c_int, "count chosen normalized"),
    )


class Layer(Structure):
    _fields_ = (
        ("projections", Matrix * 4),
        ("output", Matrix),
        ("attention", Attention),
        ("heads", Heads),
        ("delta", Delta),
        *_fields(Mlp, "mlp token_mlp"),
        ("experts", Experts),
        *_fields(Norm, "before_mixer after_mixer before_mlp after_mlp after_token_mlp"),
        *_fields(Norm, "before_router before_experts after_experts after_sum"),
        ("weigher", c_void_p),
        *_fields(c_int, "projection_count parallel"),
        ("scale", c_float),
    )


class Model(Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        *_fields(Matrix, "embedding head token_projection"),
        *_fields(Norm, "final_norm token_norm"),
        *_fields(c_void_p, "frequencies turn_scales states"),
        ("interrupt", POINTER(c_int)),
        ("state_floats", c_size_t),
        *_fields(c_int, "layer_count last_remembering hidden frequency_count"),
        *_fields(c_int, "page_count state_count adapter_count largest_rank"),
        *_fields(c_float, "embedding_scale branch_scale logit_scale logit_cap"),
    )


class Arena(Structure):
    _fields_ = _fields(c_void_p, "memory") + _fields(c_size_t, "size needed")


_TEAM = [POINTER(Arena), c_int]
SIGNATURES: dict[str, list[Any]] = {
    "linear": [*_TEAM, POINTER(Matrix), c_void_p, c_int, c_int, c_void_p],
    "look_up": [POINTER(Matrix), c_void_p, c_int, c_void_p],
    "paged_attention": [*_TEAM, POINTER(Attention), POINTER(Step), *[c_void_p] * 4],
    "forward": [*_TEAM, POINTER(Model), POINTER(Step), *[c_void_p] * 5],
    "mix_experts": [*_TEAM, POINTER(Experts), c_int, *[c_void_p] * 4],
    "delta_floats": [POINTER(Delta)],
}
