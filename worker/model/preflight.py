"""Says from a config alone which path would run a model on a CPU, or why none would.

It asks the loader's own functions, about a model of the real size whose weights take no memory.
What only real weights show is left to a worker's start: a stray tensor, or logits that differ.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from blockq.worker.model.describe.read_decoder import describe
from blockq.worker.model.fallback import CannotPack
from blockq.worker.model.paths import trace_general
from blockq.worker.model.source.hub import one_line
from blockq.worker.model.source.quantized.config import MODELOPT_FILE
from blockq.worker.model.source.quantized.experts import check_experts
from blockq.worker.model.source.quantized.layers import is_quantized, without_quantization
from blockq.worker.model.source.sentence_transformers.modules import pools
from blockq.worker.model.stock import private
from blockq.worker.model.stock.pretrained import model_class, no_reports, read_config


@dataclass(frozen=True, slots=True)
class Verdict:
    path: Literal["fused", "general", "padded", "pooling"] | None  # None if it is refused
    reason: str = ""  # why it takes no faster path, or none


def is_model_config(file: Path) -> bool:
    try:
        stated = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(stated, dict) and bool(stated.keys() & {"model_type", "architectures"})


def preflight(file: Path) -> Verdict:
    """Beside NAMEconfig.json, ModelOpt's NAMEhf_quant_config.json is read too."""
    with TemporaryDirectory() as folder, no_reports():
        try:
            shutil.copyfile(file, Path(folder, "config.json"))
            apart = file.with_name(file.name.removesuffix("config.json") + MODELOPT_FILE)
            if apart.is_file():
                shutil.copyfile(apart, Path(folder, MODELOPT_FILE))
            return _judge(folder)
        except Exception as error:  # transformers and its file readers share no base class
            return Verdict(None, one_line(error))


def _judge(folder: str) -> Verdict:
    config = read_config(folder)
    if pools(folder):
        return Verdict("pooling")
    quantized = is_quantized(config)
    module = _hollow(*model_class(without_quantization(config)))
    reason = f"{module.config.get_text_config().model_type} is not a family of the fused path"
    if quantized:
        check_experts(module)
    elif options := private.kept_quantization(config):
        module.config.quantization_config, reason = options, "transformers runs its quantization"
    try:
        if describe(module):
            return Verdict("fused")
    except CannotPack as unusual:
        reason = str(unusual)
    try:
        with _NoProducts():
            trace_general(module)
    except CannotPack as unusual:
        return Verdict("padded", str(unusual))
    return Verdict("general", reason)


def _hollow(kind: Any, config: Any) -> Any:
    """Each of its weights is a single zero, seen in the real shape."""
    if hasattr(config, "chunk_size"):
        config.chunk_size = 4  # Mamba-2 pads to it, which takes gigabytes at the real width
    module = private.without_weights(kind, config)
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            zeros = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
            setattr(owner, name, nn.Parameter(zeros, requires_grad=False))
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, torch.zeros_like(buffer, device="cpu"))
    return module.eval()


class _NoProducts(TorchFunctionMode):
    """A linear layer gives zeros without its weight, which torch would first write out."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:  # a NaN goes through, since a state is traced with one
            return args[0].sum(-1, keepdim=True) * args[0].new_zeros(len(args[1]))
        return func(*args, **(kwargs or {}))
