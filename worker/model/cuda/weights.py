"""A model's weights on a GPU, in 16, 8 or 4 bits, and the matrix products with them.

Quantized weights stay so as they move there, and each kind proves its kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from blockq.worker.kernels.cuda.matrix import QuantizedMatrix, in_torch
from blockq.worker.kernels.grouped import GroupedWeight, same_order
from blockq.worker.model.describe.read_decoder import describe_experts
from blockq.worker.model.fallback import attempt, compare
from blockq.worker.model.source.checkpoint import release
from blockq.worker.model.source.quantized.fp8 import Fp8Weight
from blockq.worker.model.stock.separate_experts import SeparateExperts
from blockq.worker.model.stock.stand_in import StandIn, stored_weight

Product = Callable[[Tensor], Tensor]

_FP8_MULTIPLE = 16  # of both sides of a matrix, for torch's FP8 product
_LEAST_ROUNDED = 1 / 4  # outputs for each input; narrower layers are routers and gates
_ROW_COUNTS = (1, 20, 70)  # each takes another kernel
_FP8_TOLERANCE, _TRITON_TOLERANCE = 0.1, 0.02


def merged(*linears: Any) -> Product:
    """One product that gives the outputs of all. The modules still work, as views of it."""
    biases = [own.bias for own in linears if getattr(own, "bias", None) is not None]
    weights = [own.weight for own in linears]
    if len(biases) in (0, len(linears)):
        if not any(isinstance(weight, StandIn) for weight in weights):
            return partial(linear, weight=join(weights), bias=join(biases) if biases else None)
        if matrix := _join_matrices([getattr(weight, "matrix", None) for weight in weights]):
            if not biases:
                return matrix.multiply
            bias = join(biases)
            return lambda rows: matrix.multiply(rows).add_(bias)
    products = [merged(own) for own in linears]
    return lambda rows: torch.cat([product(rows) for product in products], -1)


def _join_matrices(matrices: Sequence[Any]) -> QuantizedMatrix | None:
    alike = all(matrices) and all(same_order(matrices[0].order, own.order) for own in matrices)
    return join_codes(matrices) if alike else None


def join_codes(matrices: Sequence[Any]) -> QuantizedMatrix | None:
    """None if they differ in kind. It has the first one's `order`."""
    first = matrices[0]
    if not all(matrices) or any(own.kind != first.kind for own in matrices):
        return None
    names = ["codes", "scales"] + ["offsets"] * (first.offsets is not None)
    joined: QuantizedMatrix = replace(
        first, **{name: join([getattr(own, name) for own in matrices]) for name in names}
    )
    return joined


def join(tensors: Sequence[Tensor]) -> Tensor:
    """They become views of the result."""
    if len(tensors) == 1:
        return tensors[0].data
    joined = torch.cat([tensor.data for tensor in tensors])
    for tensor, part in zip(tensors, joined.split([len(own) for own in tensors]), strict=True):
        tensor.data = part
    return joined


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
        if isinstance(stored, Tensor):
            release(stored)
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
    def checked(in_fp8: bool) -> Any:
        from blockq.worker.kernels.cuda import quantized  # late, as Triton may be missing

        way = quantized.in_fp8 if in_fp8 else quantized.in_triton
        tolerance = _FP8_TOLERANCE if in_fp8 else _TRITON_TOLERANCE
        for count in _ROW_COUNTS:
            rows = torch.randn(count, matrix.inputs, generator=torch.Generator().manual_seed(0))
            rows = rows.to(matrix.codes.device, dtype)
            compare("its product", way(rows, matrix), in_torch(rows, matrix), tolerance)
        return way

    fp8 = None
    if _fits_fp8(matrix) and has_fp8(matrix.codes.device):
        fp8 = attempt("FP8 arithmetic", partial(checked, in_fp8=True))
    return fp8 or attempt("the kernel for quantized weights", partial(checked, in_fp8=False))
