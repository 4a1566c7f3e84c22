"""Chooses the fastest way on the Triton kernels that proves itself. Importing it needs Triton."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model import probe
from blockq.worker.model.cuda import checks, graphs
from blockq.worker.model.cuda.experts import group_experts
from blockq.worker.model.cuda.kv import PLAIN, AttentionExtras, FlashPrefill, TritonKV, has_flash
from blockq.worker.model.cuda.layout import StepSize
from blockq.worker.model.cuda.models import CudaModel, FusedModel, StockModel
from blockq.worker.model.cuda.runner import CudaRunner
from blockq.worker.model.describe.read_decoder import describe
from blockq.worker.model.fallback import attempt
from blockq.worker.model.kv import LayerShape
from blockq.worker.model.load import LoadedModel
from blockq.worker.model.stock.recurrent import is_recurrent

# Decodes that are cut, that are not and that share a prefix, and prefills of several tiles.
_SPANS = ((0, 1), (37, 1), (300, 1), (170, 1, 10), (0, 70), (45, 40))
_LONGEST_CHECKED_WINDOW = 8192


@dataclass(frozen=True, slots=True)
class TritonPath:
    loaded: LoadedModel
    model: CudaModel
    extras: AttentionExtras

    def runner(
        self, settings: EngineSettings, pages: int, states: int = probe.STATES
    ) -> CudaRunner:
        loaded, model, extras = self.loaded, self.model, self.extras
        kv = TritonKV(model.shapes, pages, loaded.dtype, loaded.device, extras)
        words = ["fused" if isinstance(model, FusedModel) else "general", "Triton attention"]
        words += ["FlashAttention"] * bool(extras.flash) + ["FP8 KV"] * extras.fp8
        runner = CudaRunner(model, kv, loaded.packed_context, settings, ", ".join(words), states)
        runner.adapted = bool(loaded.adapters)
        return runner

    def add_graphs(self, runner: CudaRunner, vocabulary: int) -> None:
        tokens = min(runner.step_tokens, runner.page_count * runner.page_size)
        largest, kv = StepSize(tokens, min(runner.max_sequences, tokens)), runner.kv
        made = graphs.Graphs(self.model, kv, largest, graphs.recorder_for(kv.device))
        checks.check_graphs(runner, made, vocabulary)
        runner.graphs = made
        runner.path += ", CUDA graphs"


def choose_triton_path(
    loaded: LoadedModel,
    settings: EngineSettings,
    shapes: Sequence[LayerShape],
    options: Sequence[AttentionOptions],
    check: Callable[[CudaRunner, bool], None],
) -> TritonPath | None:
    """None for a model with recurrent layers that cannot run fused. Raises CannotPack.

    `check` holds a runner to the plain model, and is told whether its pages are in FP8.
    """
    module, context = loaded.module, loaded.packed_context

    def check_attention(extras: AttentionExtras) -> None:
        layers = zip(shapes, options, strict=True)
        kinds = {(own, o.window, o.softcap, o.sinks is None): o for own, o in layers}
        for (shape, *_), kind in kinds.items():
            past = min(kind.window or 0, _LONGEST_CHECKED_WINDOW, context - 21)
            spans = [*_SPANS, (past + 20, 1), (past, 9)]
            checks.check_attention(shape, kind, loaded.dtype, loaded.device, spans, extras)

    def proven(model: CudaModel, extras: AttentionExtras = PLAIN) -> TritonPath:
        path = TritonPath(loaded, model, extras)
        check(path.runner(settings, probe.PAGES), extras.fp8)
        return path

    def fused() -> TritonPath | None:
        decoder = describe(module)
        return proven(FusedModel(decoder)) if decoder else None

    def improved(extras: AttentionExtras) -> TritonPath:
        check_attention(extras)
        return proven(plain.model, extras)

    check_attention(PLAIN)
    if not (found := attempt("fused layers", fused)):
        attempt("the kernel for experts", partial(group_experts, module))
        if is_recurrent(loaded.config):
            return None
    plain, better = found or proven(StockModel(module, shapes)), None
    if settings.kv_dtype == "fp8":
        better = attempt("FP8 for the KV cache", lambda: improved(AttentionExtras(fp8=True)))
    # FlashAttention takes no sinks, and no FP8 pages beside wider queries.
    if not better and has_flash() and all(own.sinks is None for own in options):
        better = attempt(
            "FlashAttention", lambda: improved(AttentionExtras(flash=FlashPrefill(context)))
        )
    return better or plain
