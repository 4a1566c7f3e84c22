"""A model's weights on a GPU, in 16, 8 or 4 bits, and the matrix products with them.

Quantized weights stay so as they move there, and each kind proves its kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from blockq.worker.kernels.grouped import GroupedWeight
from blockq.worker.kernels.matrix import piece_rows
from blockq.worker.kernels.reference import FP8_LARGEST
from blockq.worker.model.describe.read_decoder import describe_experts
from blockq.worker.model.fallback import attempt, compare
from blockq.worker.model.source.quantized.fp8 import Fp8Weight
from blockq.worker.model.stock.separate_experts import SeparateExperts
from blockq.worker.model.stock.stand_in import StandIn, stored_weight

Product = Callable[[Tensor], Tensor]

FP8 = torch.float8_e4m3fn

_FP8_MULTIPLE = 16  # of both sides of a matrix, for torch's FP8 product
_LEAST_ROUNDED = 1 / 4  # outputs for each input; narrower layers are routers and gates
_ROW_COUNTS = (1, 20, 70)  # each takes another kernel
_FP8_TOLERANCE, _TRITON_TOLERANCE = 0.1, 0.02


@dataclass(eq=False, slots=True)
class QuantizedMatrix:
    """A weight is `code * scale + offset`. It multiplies in plain torch until it is given a way."""

    inputs: int
    group_size: int
    codes: Tensor  # uint8, [outputs, inputs]; or half as wide, with the even input in the low bits
    scales: Tensor  # [outputs, groups]
    offsets: Tensor | None = None  # without these, the codes are the bits of FP8
    order: Tensor | None = None  # column i of the codes belongs to input `order[i]`
    way: Callable[[Tensor, "QuantizedMatrix"], Tensor] | None = None

    @classmethod
    def of_groups(cls, weight: GroupedWeight, device: torch.device) -> Self:
        (outputs, inputs), layout, pieces = weight.shape, weight.layout, []
        for start in range(0, outputs, step := piece_rows(inputs)):
            groups = weight.read(start, min(start + step, outputs))
            codes, scales, offsets = groups.codes.to(device), groups.scales.float(), groups.offsets
            if layout.bits <= 4 and inputs % 2 == 0:
                codes = codes[:, ::2] | codes[:, 1::2] << 4
            offsets = scales * -(2 ** (layout.bits - 1)) if offsets is None else offsets.float()
            pieces.append((codes, scales.to(device), offsets.to(device)))
        codes, scales, offsets = (
            torch.cat(part).contiguous() for part in zip(*pieces, strict=True)
        )
        order = None if weight.order is None else weight.order.to(device)
        return cls(inputs, layout.group_size, codes, scales, offsets, order)

    @classmethod
    def rounded_to_fp8(cls, weight: Tensor) -> Self:
        wide = weight.to(torch.float32, copy=True)
        scales = wide.abs().amax(1, keepdim=True).clamp_(min=1e-12) / FP8_LARGEST
        codes = wide.div_(scales).clamp_(-FP8_LARGEST, FP8_LARGEST).to(FP8).view(torch.uint8)
        return cls(weight.shape[1], weight.shape[1], codes, scales)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Matrices of one kind take the same kernel."""
        return self.inputs, self.group_size, self.codes.shape[1], self.offsets is None

    def multiply(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1, self.inputs)
        flat = flat.contiguous() if self.order is None else flat.index_select(1, self.order)
        product = (self.way or in_torch)(flat, self) if len(flat) else flat
        return product.view(*rows.shape[:-1], len(self.codes))


def in_torch(rows: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """The definition, which widens the whole matrix each time."""
    codes = matrix.codes if matrix.offsets is not None else matrix.codes.view(FP8)
    if codes.shape[1] < matrix.inputs:
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
    group = torch.arange(matrix.inputs, device=rows.device) // matrix.group_size
    weights = codes.float().mul_(matrix.scales[:, group])
    if matrix.offsets is not None:
        weights += matrix.offsets[:, group]
    return linear(rows, weights.to(rows.dtype))


def in_triton(rows: Tensor, matrix: QuantizedMatrix) -> Tensor:
    from blockq.worker.kernels.cuda import quantized  # late, as Triton may be missing

    codes = quantized.Codes(matrix.codes, matrix.scales, matrix.offsets)
    return quantized.multiply(rows, codes, matrix.group_size)


def in_fp8(rows: Tensor, matrix: QuantizedMatrix) -> Tensor:
    """Rounds the rows too, for twice the arithmetic. The matrix has one scale for each output."""
    from blockq.worker.kernels.cuda import quantized

    codes, scales = quantized.round_rows(rows)
    weights = matrix.codes.view(FP8).T
    return torch._scaled_mm(codes, weights, scales, matrix.scales.view(1, -1), out_dtype=rows.dtype)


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
    alike = all(matrices) and all(_same(matrices[0].order, own.order) for own in matrices)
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


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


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
    def checked(way: Any, tolerance: float) -> Any:
        for count in _ROW_COUNTS:
            rows = torch.randn(count, matrix.inputs, generator=torch.Generator().manual_seed(0))
            rows = rows.to(matrix.codes.device, dtype)
            compare("its product", way(rows, matrix), in_torch(rows, matrix), tolerance)
        return way

    fp8 = None
    if _fits_fp8(matrix) and has_fp8(matrix.codes.device):
        fp8 = attempt("FP8 arithmetic", partial(checked, in_fp8, _FP8_TOLERANCE))
    return fp8 or attempt(
        "the kernel for quantized weights", partial(checked, in_triton, _TRITON_TOLERANCE)
    )
