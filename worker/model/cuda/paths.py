"""Chooses the fastest way on the Triton kernels that proves itself. Importing it needs Triton."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model import probe
from blockq.worker.model.cuda import checks, graphs
from blockq.worker.model.cuda.experts import group_experts
from blockq.worker.model.cuda.faults import blame
from blockq.worker.model.cuda.kv import TritonKV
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
_CHECKED_GRAPHS = (1, 64)  # tokens, and the largest: together they launch every kernel


@dataclass(frozen=True, slots=True)
class TritonPath:
    loaded: LoadedModel
    model: CudaModel
    fp8: bool  # its pages

    def runner(
        self, settings: EngineSettings, pages: int, states: int = probe.STATES
    ) -> CudaRunner:
        loaded, model = self.loaded, self.model
        kv = TritonKV(model.shapes, pages, loaded.dtype, loaded.device, self.fp8)
        words = ["fused" if isinstance(model, FusedModel) else "general", "Triton attention"]
        words += ["FP8 KV"] * self.fp8
        runner = CudaRunner(model, kv, loaded.packed_context, settings, ", ".join(words), states)
        runner.adapted = bool(loaded.adapters)
        return runner

    def add_graphs(self, runner: CudaRunner, vocabulary: int) -> None:
        """If they prove themselves."""
        tokens = min(runner.step_tokens, runner.page_count * runner.page_size)
        largest, kv = StepSize(tokens, min(runner.max_sequences, tokens)), runner.kv

        def proven() -> graphs.Graphs:
            made = graphs.Graphs(self.model, kv, largest, graphs.recorder_for(kv.device))
            checks.check_graphs(runner, made, vocabulary, (*_CHECKED_GRAPHS, tokens))
            return made

        blame("graphs")
        runner.graphs = attempt("CUDA graphs", proven)
        if runner.graphs:
            runner.path += ", CUDA graphs"
        else:
            blame("kernels")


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

    def check_attention(fp8: bool) -> None:
        layers = zip(shapes, options, strict=True)
        kinds = {(own, o.window, o.softcap, o.sinks is None): o for own, o in layers}
        for (shape, *_), kind in kinds.items():
            past = min(kind.window or 0, _LONGEST_CHECKED_WINDOW, context - 21)
            spans = [*_SPANS, (past + 20, 1), (past, 9)]
            checks.check_attention(shape, kind, loaded.dtype, loaded.device, spans, fp8)

    def proven(model: CudaModel, fp8: bool = False) -> TritonPath:
        path = TritonPath(loaded, model, fp8)
        check(path.runner(settings, probe.PAGES), fp8)
        return path

    def fused() -> TritonPath | None:
        decoder = describe(module)
        return proven(FusedModel(decoder)) if decoder else None

    def with_fp8() -> TritonPath:
        check_attention(fp8=True)
        return proven(plain.model, fp8=True)

    check_attention(fp8=False)
    if not (found := attempt("fused layers", fused)):
        attempt("the kernel for experts", partial(group_experts, module))
        if is_recurrent(loaded.config):
            return None
    plain = found or proven(StockModel(module, shapes))
    if settings.kv_dtype == "fp8":
        return attempt("FP8 for the KV cache", with_fp8) or plain
    return plain
