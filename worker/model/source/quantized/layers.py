"""Reads safetensors checkpoints whose linear layers are quantized: AWQ, GPTQ, FP8 and others.

A reader takes one layer's tensors, by the last part of their names, and removes those that it uses.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from blockq.worker.kernels.grouped import GroupedWeight, GroupFormat, Groups, Weight
from blockq.worker.model.source import checkpoint
from blockq.worker.model.source.quantized.config import Options
from blockq.worker.model.source.quantized.experts import assemble_with_experts
from blockq.worker.model.source.quantized.fp8 import read_fp8
from blockq.worker.model.stock.pretrained import model_class
from blockq.worker.model.stock.unused import is_harmless, is_of_other_senses

Layer = dict[str, Tensor]
Reader = Callable[[Options, Layer], Weight | None]

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight neighbouring outputs


def is_quantized(config: Any) -> bool:
    """Whether in a way that is read here. Any other is left to transformers.

    Raises ValueError for a layout that its reader does not know, before any weight is fetched.
    """
    options = getattr(config, "quantization_config", None) or {}
    method = options.get("quant_method")
    if method == "fp8" and (has_experts(config) or config.get_text_config() is not config):
        return False
    if method in _READERS:
        _READERS[method](options, {})
    return method in _READERS


def has_experts(config: Any) -> bool:
    return any("experts" in name and value for name, value in vars(config).items())


def without_quantization(config: Any) -> Any:
    """A copy, with which transformers builds plain layers."""
    config = copy.deepcopy(config)
    for own in (config, config.get_text_config()):
        vars(own).pop("quantization_config", None)
    return config


def read_quantized(folder: Path, config: Any, dtype: torch.dtype | None, auto: Any = None) -> Any:
    """See `assemble` for `dtype`, and `model_class` for `auto`.

    The tensors show which layers are quantized, so a config's lists of exceptions are not needed.
    """
    options = config.quantization_config
    return read_layers(
        folder, config, dtype, auto, partial(_READERS[options["quant_method"]], options)
    )


def read_layers(
    folder: Path,
    config: Any,
    dtype: torch.dtype | None,
    auto: Any = None,
    read: Callable[[Layer], Weight | None] = lambda _: None,
    *,
    converts: bool = True,
) -> Any:
    """As `read_quantized`. With no `read`, it is for a checkpoint of floats."""
    kind, config = model_class(without_quantization(config), auto)
    has_senses = config.get_text_config() is not config
    layers: dict[str, Layer] = defaultdict(dict)
    for name, tensor in checkpoint.mapped(folder).items():
        if not is_harmless(name, config) or (has_senses and is_of_other_senses(name)):
            owner, _, part = name.rpartition(".")
            layers[owner][part] = tensor
    if not layers:
        raise ValueError("it has no weights in safetensors files")
    weights: dict[str, Weight] = {}
    for owner, layer in layers.items():
        try:
            weight = read(layer)
        except KeyError as error:
            raise ValueError(f"its layer {owner} lacks {error}") from None
        parts = layer if weight is None else {**layer, "weight": weight}
        weights |= {f"{owner}.{part}".lstrip("."): own for part, own in parts.items()}
    _settle_head(config, weights)
    module = assemble_with_experts(kind, config, weights, dtype, converts=converts)
    if (folder / "generation_config.json").is_file():
        module.generation_config = GenerationConfig.from_pretrained(folder)
    return module


def _settle_head(config: Any, weights: dict[str, Weight]) -> None:
    """Some tools store a tied embedding twice. A head that differs from it counts, tied or not."""
    head, embedding = (
        next((name for name in weights if name.endswith(f"{own}.weight")), "")
        for own in ("lm_head", "embed_tokens")
    )
    first, second = weights.get(head), weights.get(embedding)
    if first is None or not getattr(config, "tie_word_embeddings", False):
        return
    if isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second):
        checkpoint.release(second)
        del weights[head]
    else:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Each row of int32 as codes, from the lowest bits up."""
    data = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if 8 % bits == 0:
        parts = [data >> shift for shift in range(0, 8, bits)]
        return torch.stack(parts, 2).flatten(1).bitwise_and_(2**bits - 1)
    single = torch.unflatten(_unpack(words, 1), 1, (-1, bits))
    return (single << torch.arange(bits, dtype=torch.uint8)).sum(2, dtype=torch.uint8)


def _grouped(
    inputs: int,
    bits: int,
    size: int,
    codes: Callable[[int, int], Tensor],
    stored: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_of: Tensor | None = None,
) -> GroupedWeight:
    """`codes` reads rows from `stored`. `scales` and `zeros` are [outputs, groups]."""
    size, order = size if 0 < size < inputs else inputs, None
    plain = torch.arange(inputs) // size
    if scales.shape[1] != plain[-1] + 1:
        raise ValueError(f"a layer has {scales.shape[1]} scales for {inputs} inputs, by {size}")
    if group_of is not None and not torch.equal(group_of.long(), plain):
        groups, order = group_of.long().sort(stable=True)
        if not torch.equal(groups, plain):
            raise ValueError("groups of unequal sizes are not supported")
    if zeros is not None and (zeros == 2 ** (bits - 1)).all():
        zeros = None

    def read(start: int, end: int) -> Groups:
        rows, own = codes(start, end)[:, :inputs], scales[start:end].float()
        if end >= len(scales):
            checkpoint.release(stored)
        offsets = None if zeros is None else -own * zeros[start:end]
        return Groups(rows if order is None else rows[:, order], own, offsets)

    return GroupedWeight((len(scales), inputs), GroupFormat(bits, size, zeros is None), read, order)


def _awq(options: Options, layer: Layer) -> Weight | None:
    version, bits = str(options.get("version", "gemm")).lower(), options.get("bits", 4)
    if version != "gemm" or bits != 4:
        raise ValueError(
            f"AWQ of version {version} with {bits} bits is not supported; 4-bit gemm is"
        )
    if "qweight" not in layer:
        return None
    words, scales = layer.pop("qweight"), layer.pop("scales").T

    def outputs_first(part: Tensor) -> Tensor:
        return torch.unflatten(_unpack(part, 4).T, 0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1)

    def codes(start: int, end: int) -> Tensor:
        return outputs_first(words[:, start // 8 : -(-end // 8)])[start % 8 :][: end - start]

    zeros, size = outputs_first(layer.pop("qzeros")), options.get("group_size", 128)
    return _grouped(len(words), 4, size, codes, words, scales, zeros)


def _gptq(options: Options, layer: Layer) -> Weight | None:
    kind = options.get("checkpoint_format") or options.get("format") or "gptq"
    kind = "marlin" if options.get("is_marlin_format") else kind
    if kind not in ("gptq", "gptq_v2"):
        raise ValueError(f"GPTQ in the {kind} format is not supported")
    if "qweight" not in layer:
        return None
    words, scales, group_of = layer.pop("qweight"), layer.pop("scales").T, layer.pop("g_idx", None)
    stored_zeros = layer.pop("qzeros")
    bits = 32 * stored_zeros.shape[1] // len(scales)  # layers may differ from the config's
    if words.dtype != torch.int32 or bits not in (2, 3, 4, 8):
        raise ValueError(f"GPTQ with {options.get('bits')} bits in {words.dtype} is not supported")
    if kind == "gptq" and bits != 3:  # 1 was taken from each code of a word, with borrowing
        stored_zeros = stored_zeros + (2**32 - 1) // (2**bits - 1)
    zeros = _unpack(stored_zeros, bits).T
    if kind == "gptq" and bits == 3:
        zeros = zeros + 1 & 7
    size = options.get("group_size", -1) if group_of is None else int((group_of == 0).sum())

    def codes(start: int, end: int) -> Tensor:
        return _unpack(words[:, start:end].T, bits)

    return _grouped(32 * len(words) // bits, bits, size, codes, words, scales, zeros, group_of)


def _compressed_tensors(options: Options, layer: Layer) -> Weight | None:
    schemes = [own.get("weights") or {} for own in (options.get("config_groups") or {}).values()]
    sparsity = (options.get("sparsity_config") or {}).get("format", "dense")
    fp8 = {(own.get("type"), own.get("num_bits")) for own in schemes} == {("float", 8)}
    for unsupported, name in (
        (options.get("transform_config"), "transforms"),
        (sparsity != "dense", sparsity),
        (
            not fp8 and any(own.get("type", "int") != "int" for own in schemes),
            options.get("format"),
        ),
        (not fp8 and any(own.get("strategy") == "block" for own in schemes), "scales for blocks"),
        (options.get("format") in ("marlin-24", "dense") and schemes, options.get("format")),
    ):
        if unsupported:
            raise ValueError(f"compressed-tensors with {name} is not supported")
    if "weight_scale" not in layer:
        return None
    if fp8:
        return read_fp8(layer, schemes[0].get("block_structure"))
    packed, zeros = "weight_packed" in layer, layer.pop("weight_zero_point", None)
    stored, bits = layer.pop("weight_packed" if packed else "weight"), 8
    outputs, inputs = layer.pop("weight_shape").tolist() if packed else stored.shape
    if packed:
        widths = {own.get("num_bits") for own in schemes}
        fitting = [n for n in (2, 4, 8) if n in widths and -(-inputs * n // 32) == stored.shape[1]]
        if not fitting:
            raise ValueError(f"compressed-tensors with {widths} bits is not supported")
        bits = fitting[0]
    scales = torch.atleast_2d(layer.pop("weight_scale")).expand(outputs, -1)
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack(zeros.T, bits).T[:outputs]
    elif zeros is not None:
        zeros = torch.atleast_2d(zeros.short() + 2 ** (bits - 1)).expand(outputs, -1)

    def codes(start: int, end: int) -> Tensor:
        rows = stored[start:end]
        return _unpack(rows, bits) if packed else rows.view(torch.uint8) ^ 128

    size, group_of = inputs // scales.shape[1], layer.pop("weight_g_idx", None)
    return _grouped(inputs, bits, size, codes, stored, scales, zeros, group_of)


def _fp8(options: Options, layer: Layer) -> Weight | None:
    return read_fp8(layer, options.get("weight_block_size"))


_READERS: dict[str, Reader] = {
    "mxfp4": lambda *_: None,  # only its experts are quantized
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _fp8,
}
