"""Chooses the fastest path on which a model gives the outputs of plain transformers."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.cpu import LEVEL_VARIABLE, ONEDNN, Kernels, best_kernels, wants_onednn
from blockq.worker.kernels.levels import cpu_flags
from blockq.worker.kernels.packer import Quantize
from blockq.worker.model import probe
from blockq.worker.model.cpu.encoder import FusedEncoder
from blockq.worker.model.cpu.experts import discard_experts, pack_experts
from blockq.worker.model.cpu.fused import FusedRunner
from blockq.worker.model.cpu.kv import CpuKV
from blockq.worker.model.cpu.linear import pack_linears
from blockq.worker.model.cpu.tiled_kv import TiledKV, tiles_pay
from blockq.worker.model.cpu.weights import FusedWeights
from blockq.worker.model.cuda.encoder import PackedEncoder, attend_each
from blockq.worker.model.cuda.paths import build_cuda_runner
from blockq.worker.model.describe.decoder import ExpertMlps
from blockq.worker.model.describe.encoder import Encoder
from blockq.worker.model.describe.read_decoder import describe
from blockq.worker.model.describe.read_encoder import describe_encoder
from blockq.worker.model.fallback import CannotPack, attempt, no_fallback
from blockq.worker.model.kv import LayerShape, PagedKV, TorchKV
from blockq.worker.model.load import LoadedModel, must_fit
from blockq.worker.model.pooling import PoolingModel
from blockq.worker.model.runner import PoolingRunner, Runner, TokenizedText
from blockq.worker.model.states import divide_memory
from blockq.worker.model.stock.adapters import adapted_layers
from blockq.worker.model.stock.general import GeneralEncoder, GeneralRunner
from blockq.worker.model.stock.packing import packed_context, trace_layers
from blockq.worker.model.stock.recurrent import RecurrentLayers, RecurrentRunner, is_recurrent
from blockq.worker.model.stock.widened import in_float32

logger = logging.getLogger(__name__)

# Prefixes are known by their pages, so a model without attention has the smallest possible.
_NO_ATTENTION = LayerShape(1, 1, 1, 1)


def build_runner(loaded: LoadedModel, settings: EngineSettings) -> Runner | None:
    """None if the model cannot run packed. Otherwise the runner owns the weights from now on."""
    try:
        if loaded.device.type == "cuda":
            return build_cuda_runner(loaded, settings) or _general_runner(loaded, settings)
        return _cpu_runner(loaded, settings)
    except CannotPack as reason:
        logger.warning("%s runs in padded batches: %s", settings.model, reason)
        return None


def prepare_padded(loaded: LoadedModel, settings: EngineSettings) -> None:
    """Makes `loaded.module` faster in place, for padded batches."""
    if loaded.device.type != "cpu":
        return
    module, kernels = loaded.module, _kernels(loaded, settings)
    if not _rounds(loaded, settings):
        _pack(module, None if wants_onednn() else kernels, "none")
        return
    tokens = probe.text_tokens(loaded.tokenizer)
    expected = probe.plain_logits(module, tokens)
    _pack(module, kernels, settings.cpu_quantize)
    cure = "use its 16-bit checkpoint" if loaded.quantized else "leave out --quantize"
    with no_fallback(f"{settings.model} cannot run quantized", cure):
        probe.check_rounding(probe.plain_logits(module, tokens), expected, settings.quantize)


def _pack(module: Any, kernels: Kernels | None, quantize: Quantize) -> None:
    if kernels:  # first, since quantized experts consist of linear layers
        pack_experts(module, kernels, quantize)
    pack_linears(module, kernels, quantize)


def _rounds(loaded: LoadedModel, settings: EngineSettings) -> bool:
    return loaded.quantized or settings.quantize != "none"


def _kernels(loaded: LoadedModel, settings: EngineSettings) -> Kernels | None:
    kernels = best_kernels(loaded.dtype)
    if kernels is None:
        cause = "the C kernels are not built or are turned off"
        cure = "install a C compiler with OpenMP, then install blockq again"
        if settings.quantize != "none":
            raise SetupError(f"--quantize {settings.quantize} cannot run: {cause}; {cure}")
        logger.warning("on the slower path: %s; %s", cause, cure)
    return kernels


def _kv_type(shapes: Sequence[LayerShape], context: int, settings: EngineSettings) -> type[CpuKV]:
    """A file of the prompt cache needs whole pages."""
    return TiledKV if tiles_pay(shapes, context) and not settings.prompt_cache_dir else CpuKV


def _cpu_runner(loaded: LoadedModel, settings: EngineSettings) -> Runner:
    kernels = best_kernels(loaded.dtype)
    if not _rounds(loaded, settings):
        if wants_onednn():
            return _general_runner(loaded, settings, kernels)
        if "amx_bf16" in cpu_flags():
            logger.info("this CPU has AMX, which %s=%s would use", LEVEL_VARIABLE, ONEDNN)
    fused = kernels and attempt("fused layers", partial(_fused_runner, loaded, settings, kernels))
    return fused or _general_runner(loaded, settings, kernels)


def _fused_runner(loaded: LoadedModel, settings: EngineSettings, kernels: Kernels) -> Runner | None:
    if loaded.stored is None or not (decoder := describe(loaded.stored)):
        return None
    context = packed_context(loaded.config, loaded.context)
    text = probe.text_tokens(loaded.tokenizer) if _rounds(loaded, settings) else None
    with in_float32(loaded.stored):
        expected = probe.plain_logits(loaded.stored, text)

    def free(mlps: ExpertMlps) -> None:
        loaded.stored = None  # any other path must read it again
        discard_experts(mlps)

    adapters = adapted_layers(loaded.stored), len(loaded.adapters)
    weights = FusedWeights(decoder, kernels, loaded.dtype, settings.cpu_quantize, free, *adapters)
    trial = FusedRunner(weights, probe.PAGES, context, settings, probe.STATES)
    if text is None:
        probe.check(trial, loaded.config, expected, loaded.dtype)
    else:
        probe.check_rounding(probe.packed_logits(trial, text), expected, settings.quantize)
    loaded.stored = None
    size, floats = CpuKV.page_bytes(kernels, weights.shapes), weights.model.state_floats
    pages, states = divide_memory(size, floats, context, settings, loaded.device)
    kv_type = CpuKV if states else _kv_type(weights.shapes, context, settings)
    return FusedRunner(weights, pages, context, settings, states, kv_type)


def trace_general(module: Any) -> tuple[RecurrentLayers | None, list[LayerShape]]:
    """What the general path keeps for a sequence. Raises CannotPack."""
    recurrent = RecurrentLayers(module) if is_recurrent(module.config) else None
    return recurrent, trace_layers(module, recurrent=bool(recurrent)) or [_NO_ATTENTION]


def _general_runner(
    loaded: LoadedModel, settings: EngineSettings, kernels: Kernels | None = None
) -> Runner:
    module = loaded.module
    recurrent, shapes = trace_general(module)
    context = packed_context(loaded.config, loaded.context)

    def runner(page_count: int, state_count: int) -> Runner:
        if kernels:
            kv_type = CpuKV if state_count else _kv_type(shapes, context, settings)
            kv: PagedKV = kv_type(kernels, shapes, page_count)
        else:
            kv = TorchKV(shapes, page_count, loaded.dtype, loaded.device)
        path = f"general, {kernels.level} kernels" if kernels else "general, torch attention"
        if wants_onednn() and not _rounds(loaded, settings):
            path += ", oneDNN products"
        if recurrent:
            return RecurrentRunner(module, recurrent, kv, state_count, context, settings, path)
        return GeneralRunner(module, kv, context, settings, path)

    expected = probe.plain_logits(module)
    probe.check(runner(probe.PAGES, probe.STATES), loaded.config, expected, loaded.dtype)
    prepare_padded(loaded, settings)
    size = (
        CpuKV.page_bytes(kernels, shapes) if kernels else TorchKV.page_bytes(shapes, loaded.dtype)
    )
    floats = recurrent.floats if recurrent else 0
    return runner(*divide_memory(size, floats, context, settings, loaded.device))


def build_pooling_runner(
    model: PoolingModel,
    samples: list[TokenizedText],
    device: torch.device,
    dtype: torch.dtype,
    settings: EngineSettings,
) -> PoolingRunner:
    """`samples` are the texts on which a path proves itself. The runner then owns the weights."""
    module, setup, quantize = model.module, model.setup, settings.cpu_quantize
    kernels = best_kernels(dtype) if device.type == "cpu" else None
    if quantize != "none" and not kernels:
        raise SetupError(f"--quantize {quantize} needs --device cpu and the C kernels")
    expected = probe.plain_outputs(module, setup, samples)

    def proven(make: Callable[..., PoolingRunner], *arguments: Any) -> PoolingRunner:
        with must_fit(device):
            runner = make(*arguments)
            probe.check_outputs(runner.run(samples), expected, setup, dtype, quantize)
        model.module = None
        return runner

    def packed() -> PoolingRunner:
        encoder, tuned = describe_encoder(module, setup, model.longest), None
        if kernels:
            return proven(FusedEncoder, encoder, kernels, dtype, quantize)
        if device.type == "cuda" and settings.cuda_path != "torch":
            tuned = attempt("Triton kernels", partial(proven, _with_triton, encoder, device, dtype))
        return tuned or proven(PackedEncoder, encoder, device, dtype, attend_each, "packed, torch")

    if runner := attempt("packed layers", packed):
        return runner
    with must_fit(device):
        module.to(device)
        for parameter in module.parameters():  # not the buffers: those of RoPE need their precision
            parameter.data = parameter.data.to(dtype)
    if kernels:
        pack_linears(module, kernels, quantize)
    general = partial(GeneralEncoder, module, setup)
    padded = attempt("padded batches", partial(proven, partial(general, pads=True)))
    cure = "leave out --quantize" if quantize != "none" else "try --dtype float32"
    with no_fallback(f"{settings.model} cannot run", cure):
        return padded or proven(partial(general, pads=False))


def _with_triton(encoder: Encoder, device: torch.device, dtype: torch.dtype) -> PoolingRunner:
    from blockq.worker.kernels.cuda.encoder import attend_packed  # late, as Triton may be missing

    return PackedEncoder(encoder, device, dtype, attend_packed, "packed, triton")
