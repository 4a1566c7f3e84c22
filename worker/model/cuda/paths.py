"""Chooses the fastest CUDA path that proves itself on this GPU, and says why it passes one over."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.reference import AttentionOptions
from blockq.worker.model import probe
from blockq.worker.model.cuda.memory import Build, fitted_runner
from blockq.worker.model.describe.read_decoder import describe
from blockq.worker.model.fallback import attempt
from blockq.worker.model.kv import MIB, LayerShape, TorchKV, count_pages
from blockq.worker.model.load import LoadedModel
from blockq.worker.model.runner import Runner
from blockq.worker.model.states import divide_memory
from blockq.worker.model.stock.general import GeneralRunner
from blockq.worker.model.stock.packing import packed_context, run_packed, trace_layers
from blockq.worker.model.stock.recurrent import is_recurrent

if TYPE_CHECKING:  # what needs Triton is imported late, since the last path does without
    from blockq.worker.model.cuda.kv import AttentionExtras
    from blockq.worker.model.cuda.models import CudaModel
    from blockq.worker.model.cuda.runner import CudaRunner

logger = logging.getLogger(__name__)

# Decodes that are cut, that are not and that share a prefix, and prefills of several tiles.
_SPANS = ((0, 1), (37, 1), (300, 1), (170, 1, 10), (0, 70), (45, 40))
_LONGEST_CHECKED_WINDOW = 8192


def build_cuda_runner(loaded: LoadedModel, settings: EngineSettings) -> Runner | None:
    """None for a model with recurrent layers that cannot run fused. Raises CannotPack.

    On a CPU it runs too, under TRITON_INTERPRET=1, for tests.
    """
    paths = _Paths(loaded, settings)
    tuned = attempt("Triton kernels", paths.tuned) if settings.cuda_path != "torch" else None
    if settings.kv_dtype == "fp8" and not tuned:
        logger.warning("--kv-dtype fp8 is not used, since it needs the Triton kernels")
    if paths.recurrent and not tuned:
        return None
    build = tuned or paths.checked(paths.plain)
    page_bytes = sum(store[0].nbytes for store in build(1, settings).kv.stores)
    final = partial(paths.with_states, build, page_bytes) if paths.recurrent else build
    runner: Any
    if loaded.device.type == "cuda":
        runner = fitted_runner(build, page_bytes, loaded.device, settings, final)
    else:
        runner = final(count_pages(page_bytes, paths.context, settings), settings)
    if tuned and settings.cuda_path == "graphs":
        attempt("CUDA graphs", lambda: _add_graphs(runner, paths.vocabulary))
    logger.info("the KV cache holds %d tokens", runner.page_count * runner.page_size)
    ready: Runner = runner
    return ready


class _Paths:
    """The ways to run one model."""

    def __init__(self, loaded: LoadedModel, settings: EngineSettings) -> None:
        self._loaded, self._settings, self._module = loaded, settings, loaded.module
        self.recurrent = is_recurrent(loaded.config)
        self._shapes: list[LayerShape] = trace_layers(self._module, recurrent=self.recurrent)
        self._options = _trace_options(self._module)
        self._state_floats = 0
        self.context = packed_context(loaded.config, loaded.context)
        self._expected = probe.plain_logits(self._module)
        self.vocabulary = self._expected.shape[-1]

    def with_states(
        self, build: Build, page_bytes: int, pages: int, settings: EngineSettings
    ) -> Runner:
        """Divides the memory of that many pages."""
        limited = replace(settings, kv_memory_mb=pages * page_bytes / MIB)
        sizes = page_bytes, self._state_floats, self.context
        pages, states = divide_memory(*sizes, limited, self._loaded.device)
        runner: Any = build(pages, settings)
        runner.keep_states(states)
        ready: Runner = runner
        return ready

    def checked(self, build: Build, fp8_pages: bool = False) -> Build:
        """A path that rounds to 8 bits is judged on real text."""
        runner, loaded = build(probe.PAGES, self._settings), self._loaded
        if fp8_pages or loaded.quantized or self._settings.quantize != "none":
            text = probe.text_tokens(loaded.tokenizer)
            expected = probe.plain_logits(self._module, text)
            probe.check_rounding(probe.packed_logits(runner, text), expected, "none")
        else:
            probe.check(runner, loaded.config, self._expected, loaded.dtype)
        return build

    def plain(self, pages: int, settings: EngineSettings) -> Runner:
        kv = TorchKV(self._shapes, pages, self._loaded.dtype, self._loaded.device)
        return GeneralRunner(self._module, kv, self.context, settings, "general, torch attention")

    def tuned(self) -> Build | None:
        from blockq.worker.model.cuda.experts import group_experts
        from blockq.worker.model.cuda.kv import PLAIN, AttentionExtras, FlashPrefill, has_flash
        from blockq.worker.model.cuda.models import CudaModel, FusedModel, StockModel

        def proven(model: CudaModel, extras: AttentionExtras) -> CudaModel:
            self.checked(partial(self._runner, model, extras), extras.fp8)
            return model

        def improved(extras: AttentionExtras) -> Build:
            self._check_attention(extras)
            return partial(self._runner, proven(model, extras), extras)

        def fused() -> CudaModel | None:
            decoder = describe(self._module)
            return proven(FusedModel(decoder), PLAIN) if decoder else None

        self._check_attention(PLAIN)
        if not (found := attempt("fused layers", fused)):
            attempt("the kernel for experts", partial(group_experts, self._module))
            if self.recurrent:
                return None
        model = found or proven(StockModel(self._module, self._shapes), PLAIN)
        self._state_floats = model.state_floats
        better = None
        if self._settings.kv_dtype == "fp8":
            better = attempt("FP8 for the KV cache", lambda: improved(AttentionExtras(fp8=True)))
        # FlashAttention takes no sinks, and no FP8 pages beside wider queries.
        if not better and has_flash() and all(o.sinks is None for o in self._options):
            better = attempt(
                "FlashAttention",
                lambda: improved(AttentionExtras(flash=FlashPrefill(self.context))),
            )
        return better or partial(self._runner, model, PLAIN)

    def _runner(
        self, model: "CudaModel", extras: "AttentionExtras", pages: int, settings: EngineSettings
    ) -> Runner:
        from blockq.worker.model.cuda.kv import TritonKV
        from blockq.worker.model.cuda.models import FusedModel
        from blockq.worker.model.cuda.runner import CudaRunner

        kv = TritonKV(model.shapes, pages, self._loaded.dtype, self._loaded.device, extras)
        words = ["fused" if isinstance(model, FusedModel) else "general", "Triton attention"]
        words += ["FlashAttention"] * bool(extras.flash) + ["FP8 KV"] * extras.fp8
        runner = CudaRunner(model, kv, self.context, settings, ", ".join(words))
        runner.adapted = bool(self._loaded.adapters)
        if model.state_floats:
            runner.keep_states(probe.STATES)
        return runner

    def _check_attention(self, extras: "AttentionExtras") -> None:
        from blockq.worker.model.cuda.checks import check_attention

        dtype, device = self._loaded.dtype, self._loaded.device
        layers = zip(self._shapes, self._options, strict=True)
        kinds = {(own, o.window, o.softcap, o.sinks is None): o for own, o in layers}
        for (shape, *_), kind in kinds.items():
            past = min(kind.window or 0, _LONGEST_CHECKED_WINDOW, self.context - 21)
            spans = [*_SPANS, (past + 20, 1), (past, 9)]
            check_attention(shape, kind, dtype, device, spans, extras)


def _trace_options(module: Any) -> list[AttentionOptions]:
    found = []

    def record(_: int, query: Tensor, __: Tensor, value: Tensor, own: AttentionOptions) -> Tensor:
        found.append(own)
        return query.new_zeros(*query.shape[:2], value.shape[2])

    index = torch.arange(2, device=module.device)
    run_packed(module, index, index, index, record)
    return found


def _add_graphs(runner: "CudaRunner", vocabulary: int) -> None:
    from blockq.worker.model.cuda import graphs
    from blockq.worker.model.cuda.checks import check_graphs
    from blockq.worker.model.cuda.layout import StepSize

    tokens = min(runner.step_tokens, runner.page_count * runner.page_size)
    largest, kv = StepSize(tokens, min(runner.max_sequences, tokens)), runner.kv
    made = graphs.Graphs(runner.model, kv, largest, graphs.recorder_for(kv.device))
    check_graphs(runner, made, vocabulary)
    runner.graphs = made
    runner.path += ", CUDA graphs"
