"""Chooses the fastest path on which a model gives the outputs of plain transformers."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.cpu import LEVEL_VARIABLE, ONEDNN, Kernels, best_kernels, wants_onednn
from blockq.worker.kernels.levels import cpu_flags
from blockq.worker.model import probe
from blockq.worker.model.cpu.encoder import FusedEncoder
from blockq.worker.model.cpu.experts import discard_experts, pack_experts
from blockq.worker.model.cpu.fused import FusedRunner
from blockq.worker.model.cpu.kv import CpuKV
from blockq.worker.model.cpu.linear import pack_linears
from blockq.worker.model.cpu.parts import packing_threads
from blockq.worker.model.cpu.tiled_kv import TiledKV, tiles_pay
from blockq.worker.model.cpu.weights import FusedWeights
from blockq.worker.model.cuda.encoder import PackedEncoder, attend_each
from blockq.worker.model.cuda.memory import fit_steps
from blockq.worker.model.describe.decoder import ExpertMlps
from blockq.worker.model.describe.encoder import Encoder
from blockq.worker.model.describe.read_decoder import describe
from blockq.worker.model.describe.read_encoder import describe_encoder
from blockq.worker.model.fallback import CannotPack, attempt, no_fallback
from blockq.worker.model.kv import LayerShape, PagedKV, TorchKV
from blockq.worker.model.load import LoadedModel, must_fit
from blockq.worker.model.memory import divide_memory
from blockq.worker.model.pooling import PoolingModel
from blockq.worker.model.proof import Proof
from blockq.worker.model.runner import PoolingRunner, Runner, TokenizedText
from blockq.worker.model.stock.adapters import adapted_layers
from blockq.worker.model.stock.general import GeneralEncoder, GeneralRunner
from blockq.worker.model.stock.packing import trace_layers
from blockq.worker.model.stock.recurrent import RecurrentLayers, is_recurrent
from blockq.worker.model.stock.widened import in_float32

if TYPE_CHECKING:
    from blockq.worker.model.cuda.paths import TritonPath

logger = logging.getLogger(__name__)

# Prefixes are known by their pages, so a model without attention has the smallest possible.
_NO_ATTENTION = LayerShape(1, 1, 1, 1)


def build_runner(loaded: LoadedModel, settings: EngineSettings) -> Runner | None:
    """None if the model cannot run packed. Otherwise the runner owns the weights from now on."""
    try:
        if loaded.device.type == "cuda":
            return build_cuda_runner(loaded, settings)
        return _cpu_runner(loaded, settings)
    except CannotPack as reason:
        logger.warning("%s runs in padded batches: %s", settings.model, reason)
        return None


def prepare_padded(loaded: LoadedModel, settings: EngineSettings) -> None:
    """Makes `loaded.module` faster in place, for padded batches."""
    if loaded.device.type != "cpu":
        return
    module, kernels, rounds = loaded.module, best_kernels(loaded.dtype), _rounds(loaded, settings)
    if kernels is None:
        cause = "the C kernels are not built or are turned off"
        cure = "install a C compiler with OpenMP, then install blockq again"
        if settings.quantize != "none":
            raise SetupError(f"--quantize {settings.quantize} cannot run: {cause}; {cure}")
        logger.warning("on the slower path: %s; %s", cause, cure)
    if wants_onednn() and not rounds:
        kernels = None
    reference = probe.Reference(loaded, module, settings.quantize) if rounds else None
    if kernels:  # first, since quantized experts consist of linear layers
        pack_experts(module, kernels, settings.cpu_quantize)
    pack_linears(module, kernels, settings.cpu_quantize)
    if reference:
        cure = "use its 16-bit checkpoint" if loaded.quantized else "leave out --quantize"
        with no_fallback(f"{settings.model} cannot run quantized", cure):
            reference.check_logits(probe.plain_logits(module, reference.tokens))


def _rounds(loaded: LoadedModel, settings: EngineSettings) -> bool:
    return loaded.quantized or settings.quantize != "none"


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
    context = loaded.packed_context
    rounding = settings.quantize if _rounds(loaded, settings) else None
    proof, reference = Proof(loaded.stored, loaded.identity, settings, kernels, loaded.dtype), None
    if not proof.exists:
        with in_float32(loaded.stored):
            reference = probe.Reference(loaded, loaded.stored, rounding)

    def free(mlps: ExpertMlps) -> None:
        loaded.stored = None  # any other path must read it again
        discard_experts(mlps)

    adapters = adapted_layers(loaded.stored), len(loaded.adapters)
    quantize = settings.cpu_quantize
    with packing_threads(loaded.stored.num_parameters(), rounds=bool(rounding)):
        weights = FusedWeights(decoder, kernels, loaded.dtype, quantize, free, *adapters)
    if reference:
        reference.check(FusedRunner(weights, probe.PAGES, context, settings, probe.STATES))
        proof.keep()
    loaded.stored = None
    size, floats = CpuKV.page_bytes(kernels, weights.shapes), weights.model.state_floats
    pages, states = divide_memory(size, floats, context, settings, loaded.device)
    kv_type = CpuKV if states else _kv_type(weights.shapes, context, settings)
    return FusedRunner(weights, pages, context, settings, states, kv_type)


def trace_general(module: Any) -> tuple[RecurrentLayers | None, list[LayerShape]]:
    """What the general path keeps for a sequence. Raises CannotPack."""
    recurrent = RecurrentLayers(module) if is_recurrent(module.config) else None
    shapes, _ = trace_layers(module, recurrent=bool(recurrent))
    return recurrent, shapes or [_NO_ATTENTION]


def _general_runner(
    loaded: LoadedModel, settings: EngineSettings, kernels: Kernels | None = None
) -> Runner:
    module, context = loaded.module, loaded.packed_context
    recurrent, shapes = trace_general(module)

    def runner(page_count: int, state_count: int) -> Runner:
        if kernels:
            kv_type = CpuKV if state_count else _kv_type(shapes, context, settings)
            kv: PagedKV = kv_type(kernels, shapes, page_count)
        else:
            kv = TorchKV(shapes, page_count, loaded.dtype, loaded.device)
        path = f"general, {kernels.level} kernels" if kernels else "general, torch attention"
        if wants_onednn() and not _rounds(loaded, settings):
            path += ", oneDNN products"
        return GeneralRunner(module, kv, context, settings, path, recurrent, state_count)

    probe.Reference(loaded, module, None).check(runner(probe.PAGES, probe.STATES))
    prepare_padded(loaded, settings)
    size = (
        CpuKV.page_bytes(kernels, shapes) if kernels else TorchKV.page_bytes(shapes, loaded.dtype)
    )
    floats = recurrent.floats if recurrent else 0
    return runner(*divide_memory(size, floats, context, settings, loaded.device))


def build_cuda_runner(loaded: LoadedModel, settings: EngineSettings) -> Runner:
    """Raises CannotPack. On a CPU it runs too, under TRITON_INTERPRET=1, for tests."""
    module, device, context = loaded.module, loaded.device, loaded.packed_context
    recurrent = is_recurrent(loaded.config)
    shapes, options = trace_layers(module, recurrent=recurrent)
    exact = probe.Reference(loaded, module, None)

    def check(runner: Runner, fp8_pages: bool) -> None:
        rounds = fp8_pages or _rounds(loaded, settings)
        (probe.Reference(loaded, module, "none") if rounds else exact).check(runner)

    def with_triton() -> "TritonPath | None":
        from blockq.worker.model.cuda.paths import choose_triton_path  # late, as it may be missing

        return choose_triton_path(loaded, settings, shapes, options, check)

    def with_torch(settings: EngineSettings, pages: int, _states: int = 0) -> Runner:
        kv = TorchKV(shapes, pages, loaded.dtype, device)
        return GeneralRunner(module, kv, context, settings, "general, torch attention")

    triton = attempt("Triton kernels", with_triton) if settings.cuda_path != "torch" else None
    if not triton:
        if settings.kv_dtype == "fp8":
            logger.warning("--kv-dtype fp8 is not used, since it needs the Triton kernels")
        if recurrent:
            return _general_runner(loaded, settings)
        check(with_torch(settings, probe.PAGES), fp8_pages=False)
    build: Callable[..., Any] = triton.runner if triton else with_torch
    page_bytes = sum(store[0].nbytes for store in build(settings, 1).kv.stores)
    if device.type == "cuda":
        settings = fit_steps(build, page_bytes, device, settings)
    floats = triton.model.state_floats if triton else 0
    runner = build(settings, *divide_memory(page_bytes, floats, context, settings, device))
    if triton and settings.cuda_path == "graphs":
        triton.add_graphs(runner, exact.logits.shape[-1])
    logger.info("the KV cache holds %d tokens", runner.page_count * runner.page_size)
    return cast(Runner, runner)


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
    proof = kernels and Proof(module, model.identity, settings, kernels, dtype)
    if kernels and proof and proof.exists:
        encoder, model.module = describe_encoder(module, setup, model.longest), None
        return FusedEncoder(encoder, kernels, dtype, quantize)
    expected = probe.plain_outputs(module, setup, samples)

    def proven(make: Callable[..., PoolingRunner], *given: Any, **named: Any) -> PoolingRunner:
        with must_fit(device):
            runner = make(*given, **named)
            probe.check_outputs(runner.run(samples), expected, setup, dtype, quantize)
        model.module = None
        return runner

    def with_triton(encoder: Encoder) -> PoolingRunner:
        from blockq.worker.kernels.cuda.encoder import attend_packed  # late, as it may be missing

        return proven(PackedEncoder, encoder, device, dtype, attend_packed, "packed, triton")

    def packed() -> PoolingRunner:
        encoder, tuned = describe_encoder(module, setup, model.longest), None
        if kernels:
            return proven(FusedEncoder, encoder, kernels, dtype, quantize)
        if device.type == "cuda" and settings.cuda_path != "torch":
            tuned = attempt("Triton kernels", partial(with_triton, encoder))
        return tuned or proven(PackedEncoder, encoder, device, dtype, attend_each, "packed, torch")

    if runner := attempt("packed layers", packed):
        if proof:
            proof.keep()
        return runner
    with must_fit(device):
        module.to(device)
        for parameter in module.parameters():  # not the buffers: those of RoPE need their precision
            parameter.data = parameter.data.to(dtype)
    if kernels:
        pack_linears(module, kernels, quantize)
    general = partial(proven, GeneralEncoder, module, setup)
    padded = attempt("padded batches", partial(general, pads=True))
    cure = "leave out --quantize" if quantize != "none" else "try --dtype float32"
    with no_fallback(f"{settings.model} cannot run", cure):
        return padded or general(pads=False)
