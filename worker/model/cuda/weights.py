"""Moves a model's weights to a GPU. Quantized ones stay so, and each kind proves its kernel."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blockq.worker.kernels.grouped import GroupedWeight
from blockq.worker.model.cuda.fallback import attempt, compare
from blockq.worker.model.cuda.linear import QuantizedMatrix, in_fp8, in_torch, in_triton
from blockq.worker.model.describe.families import describe_experts
from blockq.worker.model.source.quantized.fp8 import Fp8Weight
from blockq.worker.model.stock.separate_experts import SeparateExperts
from blockq.worker.model.stock.stand_in import StandIn, stored_weight

_FP8_MULTIPLE = 16  # of both sides of a matrix, for torch's FP8 product
_LEAST_ROUNDED = 1 / 4  # outputs for each input; narrower layers are routers and gates
_ROW_COUNTS = (1, 20, 70)  # each takes another kernel
_TOLERANCE = {in_triton: 0.02, in_fp8: 0.1}


def move_weights(module: Any, device: torch.device, *, to_fp8: bool, kernels: bool) -> None:
    """A matrix at a time, so that the GPU never holds the whole model in 16 bits."""
    if to_fp8:
        _separate_experts(module)
    head, moved = module.get_output_embeddings(), dict[int, tuple[Tensor, Tensor]]()
    looked_up = {id(own.weight) for own in module.modules() if isinstance(own, nn.Embedding)}
    for owner in module.modules():
        for name, weight in owner._parameters.items():
            if weight is not None and id(weight) not in moved:
                product = (
                    type(owner) is nn.Linear and name == "weight" and id(weight) not in looked_up
                )
                rounded = to_fp8 and product and owner is not head and _worth_rounding(weight)
                moved[id(weight)] = weight, _moved(weight, device, product, rounded)
            if weight is not None:
                owner._parameters[name] = moved[id(weight)][1]
        for name, buffer in owner._buffers.items():
            owner._buffers[name] = None if buffer is None else buffer.to(device)
    ways: dict[Any, Any] = {}
    for _, weight in moved.values() if kernels else ():
        if isinstance(weight, StandIn) and isinstance(matrix := weight.matrix, QuantizedMatrix):
            if (kind := (matrix.kind, _fits_fp8(matrix))) not in ways:
                ways[kind] = _fastest_way(matrix, weight.dtype)
            matrix.way = ways[kind]


def _separate_experts(module: Any) -> None:
    """As linear layers, they are rounded like the others."""
    for parent in list(module.modules()):
        if mlps := describe_experts(getattr(parent, "experts", None)):
            parent.experts = SeparateExperts(mlps, module.dtype)


def _worth_rounding(weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    return outputs >= min(inputs * _LEAST_ROUNDED, 512)


def _moved(weight: Tensor, device: torch.device, product: bool, rounded: bool) -> Tensor:
    stored = stored_weight(weight)
    if isinstance(stored, Fp8Weight) and product:
        codes, scales = stored.codes.to(device).view(torch.uint8), stored.scales.to(device)
        matrix = QuantizedMatrix(stored.shape[1], stored.run, codes, scales)
    elif isinstance(stored, GroupedWeight) and product:
        matrix = QuantizedMatrix.of_groups(stored, device)
    else:
        floats = stored.floats() if isinstance(stored, GroupedWeight) else stored
        floats = floats.to(device, weight.dtype).contiguous()
        if not rounded:
            return nn.Parameter(floats, requires_grad=False)
        matrix = QuantizedMatrix.rounded_to_fp8(floats)
    return StandIn(matrix, torch.empty((), dtype=weight.dtype, device=device).expand(weight.shape))


def _fits_fp8(matrix: QuantizedMatrix) -> bool:
    aligned = not (matrix.inputs % _FP8_MULTIPLE or len(matrix.codes) % _FP8_MULTIPLE)
    return aligned and matrix.offsets is None and matrix.scales.shape[1] == 1


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _fastest_way(matrix: QuantizedMatrix, dtype: torch.dtype) -> Any:
    def checked(way: Any) -> Any:
        for count in _ROW_COUNTS:
            rows = torch.randn(count, matrix.inputs, generator=torch.Generator().manual_seed(0))
            rows = rows.to(matrix.codes.device, dtype)
            compare("its product", way(rows, matrix), in_torch(rows, matrix), _TOLERANCE[way])
        return way

    fp8 = None
    if _fits_fp8(matrix) and has_fp8(matrix.codes.device):
        fp8 = attempt("FP8 arithmetic", partial(checked, in_fp8))
    return fp8 or attempt("the kernel for quantized weights", partial(checked, in_triton))
