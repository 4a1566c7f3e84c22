"""Chooses the fastest path on which a model gives the outputs of plain transformers."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.cpu import best_kernels
from blockq.worker.model.cpu.linear import pack_linears
from blockq.worker.model.pooling.cpu import FusedEncoder
from blockq.worker.model.pooling.describe import describe
from blockq.worker.model.pooling.load import PoolingModel
from blockq.worker.model.pooling.packed import PackedEncoder, attend_each
from blockq.worker.model.pooling.runner import GeneralRunner, PoolingRunner, Text
from blockq.worker.model.stock.packing import CannotPack
from blockq.worker.model.stock.widened import in_float32

logger = logging.getLogger(__name__)

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
_ROUNDED_TOLERANCE = {"int8": 0.25, "int4": 0.7}


def build_pooling_runner(
    model: PoolingModel,
    samples: list[Text],
    device: torch.device,
    dtype: torch.dtype,
    settings: EngineSettings,
) -> PoolingRunner:
    """`samples` are the texts on which a path proves itself. The runner then owns the weights."""
    try:
        with in_float32(model.module):
            expected = GeneralRunner(model, model.module, pads=False).run(samples)
    except RuntimeError:  # it uses its weights in some other way
        expected = GeneralRunner(model, model.module.float(), pads=False).run(samples)
    tolerance = _ROUNDED_TOLERANCE.get(settings.quantize) or _TOLERANCE[dtype]
    reason = ""
    for make in _paths(model, device, dtype, settings):
        try:
            runner = make()
            _check(model, runner.run(samples).cpu(), expected, tolerance)
        except (SetupError, MemoryError):
            raise
        except torch.OutOfMemoryError:
            raise SetupError(f"the model does not fit in the memory of {device}") from None
        except Exception as error:  # a compiler and a driver raise many kinds
            if str(error) != reason:
                logger.warning("%s takes a slower path: %s", settings.model, error)
            reason = str(error)
        else:
            model.module = None
            return runner
    cure = "leave out --quantize" if settings.quantize != "none" else "try --dtype float32"
    raise SetupError(f"{settings.model} cannot run: {reason}; {cure}")


def _paths(
    model: PoolingModel, device: torch.device, dtype: torch.dtype, settings: EngineSettings
) -> Iterator[Callable[[], PoolingRunner]]:
    """From the fastest to the most general."""
    kernels = best_kernels(dtype) if device.type == "cpu" else None
    if settings.quantize != "none" and not kernels:
        raise SetupError(f"--quantize {settings.cpu_quantize} needs --device cpu and the C kernels")

    def packed(triton: bool) -> PoolingRunner:
        if not triton:
            return PackedEncoder(describe(model), device, dtype, attend_each, "packed, torch")
        from blockq.worker.kernels.cuda.encoder import attend_packed

        return PackedEncoder(describe(model), device, dtype, attend_packed, "packed, triton")

    if kernels:
        yield lambda: FusedEncoder(
            describe(model), model.longest, kernels, dtype, settings.cpu_quantize
        )
    else:
        if device.type == "cuda" and settings.cuda_path != "torch":
            yield partial(packed, True)
        yield partial(packed, False)
    module = model.module.to(device)
    for parameter in module.parameters():  # not the buffers: those of RoPE need their precision
        parameter.data = parameter.data.to(dtype)
    if kernels:
        pack_linears(module, kernels, settings.cpu_quantize)
    yield partial(GeneralRunner, model, module, pads=True)
    yield partial(GeneralRunner, model, module, pads=False)


def _check(model: PoolingModel, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    # A logit may happen to be near zero, and its error is then no larger for that.
    size = max(float(expected.norm()), expected.numel() ** 0.5 if model.has_head else 0.0)
    difference = float((actual - expected).norm()) / size
    if not difference <= tolerance:
        raise CannotPack(f"its outputs differ from those of plain transformers by {difference:.1%}")
