"""Reads the experts of a checkpoint one by one, where transformers would stack them as floats."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from blockq.worker.kernels.grouped import GroupedWeight, GroupFormat, Groups, Weight
from blockq.worker.model.describe.read_decoder import describe_experts
from blockq.worker.model.source.checkpoint import release
from blockq.worker.model.stock.assemble import assemble
from blockq.worker.model.stock.separate_experts import SeparateExperts

Stacks = tuple[list[Weight], list[Weight], list[Weight]]  # each expert's gate, up and down

_PARTS = {"gate_proj": 0, "up_proj": 1, "down_proj": 2, "w1": 0, "w3": 1, "w2": 2}
_NAME = re.compile(rf"(.+\.experts)\.(\d+)\.({'|'.join(_PARTS)})\.weight")
_UNSUPPORTED = "the quantized experts of {} models are not supported"
_BLOCKS = ".gate_up_proj_blocks"
# Twice an MXFP4 value is a whole number from -12 to 12, so five bits hold it exactly.
_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)
_MXFP4_CODES = [16 + sign * value for sign in (1, -1) for value in _DOUBLED]
_MXFP4_LAYOUT = GroupFormat(5, 32, symmetric=True)


def assemble_with_experts(
    kind: Any, config: Any, weights: dict[str, Weight], dtype: torch.dtype | None, *, converts: bool
) -> Any:
    """As `assemble`. The experts are taken out of `weights`."""
    wanted, by_address = dtype or torch.float32, {}
    if has_numbered_experts(weights):
        with torch.device("meta"):
            check_experts(kind(config))
    for transposed, found in enumerate((_take_numbered(weights), _take_mxfp4(weights))):
        for owner, stacks in found.items():
            count, (inner, hidden) = len(stacks[0]), stacks[0][0].shape
            shapes = {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}
            for name, shape in shapes.items():
                # transformers finds its place. It takes no memory, and is known by its address.
                empty = torch.zeros((), dtype=wanted).expand(count, *shape)
                weights[f"{owner}.{name}"] = empty.mT if transposed else empty
            by_address[empty.data_ptr()] = stacks
    module = assemble(kind, config, weights, dtype, converts=converts)
    for parent in list(module.modules()):
        mlps = describe_experts(getattr(parent, "experts", None))
        if mlps and (own := by_address.pop(parent.experts.down_proj.data_ptr(), None)):
            parent.experts = SeparateExperts(
                replace(mlps, gate=own[0], up=own[1], down=own[2]), wanted
            )
    if by_address:
        raise ValueError(_UNSUPPORTED.format(config.model_type))
    return module


def has_numbered_experts(names: Iterable[str]) -> bool:
    """Each in tensors of its own, which transformers would copy into stacks."""
    return any(map(_NAME.fullmatch, names))


def check_experts(module: Any) -> None:
    """Raises ValueError for stacked experts of a build that `SeparateExperts` lacks."""
    for parent in module.modules():
        experts = getattr(parent, "experts", None)
        if hasattr(experts, "down_proj") and not describe_experts(experts):
            raise ValueError(_UNSUPPORTED.format(module.config.model_type))


def _take_numbered(weights: dict[str, Weight]) -> dict[str, Stacks]:
    found: dict[str, dict[tuple[int, int], Weight]] = defaultdict(dict)
    for match in filter(None, map(_NAME.fullmatch, list(weights))):
        found[match[1]][_PARTS[match[3]], int(match[2])] = weights.pop(match[0])
    stacks = {}
    for owner, parts in found.items():
        count = 1 + max(index for _, index in parts)
        if len(parts) < 3 * count:
            raise ValueError(f"{owner} lacks {3 * count - len(parts)} of its matrices")
        gate, up, down = ([parts[part, index] for index in range(count)] for part in range(3))
        stacks[owner] = _checked(owner, (gate, up, down))
    return stacks


def _take_mxfp4(weights: dict[str, Any]) -> dict[str, Stacks]:
    """As gpt-oss has them: the rows of gate and up take turns."""
    stacks = {}
    for owner in [name.removesuffix(_BLOCKS) for name in weights if name.endswith(_BLOCKS)]:
        try:
            both, down = (
                (weights.pop(f"{owner}.{name}_blocks"), weights.pop(f"{owner}.{name}_scales"))
                for name in ("gate_up_proj", "down_proj")
            )
        except KeyError as error:
            raise ValueError(f"it lacks {error}") from None
        gate, up = (_mxfp4(both[0][:, first::2], both[1][:, first::2]) for first in (0, 1))
        stacks[owner] = _checked(owner, (gate, up, _mxfp4(*down)))
    return stacks


def _mxfp4(blocks: Tensor, exponents: Tensor) -> list[Weight]:
    """`blocks` is [experts, outputs, groups, 16 bytes], with the first of two values low."""
    if blocks.dtype != torch.uint8 or blocks.shape != (*exponents.shape, 16) or blocks.dim() != 4:
        raise ValueError(f"MXFP4 blocks of {tuple(blocks.shape)} do not fit their scales")
    codes = torch.tensor(_MXFP4_CODES, dtype=torch.uint8)
    pairs = torch.cartesian_prod(codes, codes).flip(1).contiguous().view(torch.int16).flatten()

    def weight(own: Tensor, powers: Tensor) -> GroupedWeight:
        def read(start: int, end: int) -> Groups:
            rows = pairs[own[start:end].flatten(1).int()].view(torch.uint8)
            if end >= len(own):  # with the rows between its own
                release(own.as_strided((len(own) - 1, own.stride(0)), (own.stride(0), 1)))
            return Groups(rows, torch.exp2(powers[start:end].float() - 128))

        return GroupedWeight((len(own), 32 * own.shape[1]), _MXFP4_LAYOUT, read)

    return list(map(weight, blocks, exponents))


def _checked(owner: str, stacks: Stacks) -> Stacks:
    gate, up, down = stacks
    shapes = {tuple(own.shape) for own in gate + up} | {tuple(own.shape)[::-1] for own in down}
    if len(shapes) != 1 or not len(gate) == len(up) == len(down):
        raise ValueError(f"the matrices of {owner} differ in shape")
    return stacks
