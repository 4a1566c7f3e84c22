"""Reads the FP8 layers of a checkpoint, with one scale for a tensor, for a row or for a block."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from blockq.worker.kernels import rounding
from blockq.worker.kernels.grouped import GroupedWeight, GroupFormat, Groups, Weight


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Fp8Weight(GroupedWeight):
    """A GPU takes its codes as they are. Read in groups, it is rounded to 8-bit integers."""

    codes: Tensor
    scales: Tensor  # float32, [outputs, runs]
    run: int  # inputs that share a scale


def read_fp8(layer: dict[str, Tensor], block: Sequence[int] | None) -> Weight | None:
    """Removes the tensors that it uses from `layer`. `block` is outputs, then inputs."""
    if "weight" not in layer or layer["weight"].dtype.itemsize > 1:
        return None
    codes = layer.pop("weight")
    if codes.dtype != torch.float8_e4m3fn or codes.dim() != 2:
        raise ValueError(
            f"FP8 weights of {codes.dim()} dimensions in {codes.dtype} are not supported"
        )
    # Despite its name, `weight_scale_inv` is a factor too.
    given = layer.pop("weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale")
    if not given.is_floating_point():
        raise ValueError(f"FP8 weights with scales in {given.dtype} are not supported")
    outputs, inputs = codes.shape
    rows, run = block or (outputs if given.numel() == 1 else 1, inputs)
    if given.numel() != -(-outputs // rows) * -(-inputs // run):
        raise ValueError(f"a layer of {outputs} by {inputs} has {given.numel()} scales")
    scales = given.float().reshape(-1, -(-inputs // run))[torch.arange(outputs) // rows]

    def floats(start: int, end: int) -> Tensor:
        return codes[start:end].float() * scales[start:end, torch.arange(inputs) // run]

    def read(start: int, end: int) -> Groups:
        padded = torch.nn.functional.pad(floats(start, end), (0, -inputs % rounding.GROUP_SIZE))
        groups = rounding.round_groups(padded, 8)
        return Groups(groups.codes[:, :inputs], groups.scales)

    layout = GroupFormat(8, rounding.GROUP_SIZE, symmetric=True)
    return Fp8Weight((outputs, inputs), layout, read, codes=codes, scales=scales, run=run)
