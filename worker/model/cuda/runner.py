"""The runner on CUDA. It never waits for the device, so the host can prepare the next step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blockq.settings.engine import EngineSettings
from blockq.worker.model.cuda.graphs import Graphs
from blockq.worker.model.cuda.kv import TritonKV
from blockq.worker.model.cuda.layout import StepColumns
from blockq.worker.model.cuda.models import CudaModel
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.chunk import Chunk


class CudaRunner(Runner):
    kv: TritonKV

    def __init__(
        self,
        model: CudaModel,
        kv: TritonKV,
        context: int,
        settings: EngineSettings,
        path: str,
        state_count: int = 0,
    ) -> None:
        super().__init__(kv, context, settings, path)
        self.model = model
        self.graphs: Graphs | None = None
        self._sampled: Tensor | None = None
        self.steps = self.overlapped_replays = 0  # for the benchmark
        if state_count and model.state_floats:
            kv.states = self.allocate_states(state_count, model.state_floats, "triton1")

    def feed(self, sampled: Tensor) -> None:
        """In the next `forward`, a negative token `~i` stands for `sampled[i]`."""
        self._sampled = sampled

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        sampled, self._sampled = self._sampled, None
        self.steps += 1
        self.kv.settle()
        step = StepColumns(chunks)
        graph = self.graphs and self.graphs.load(step)
        plan = graph[0] if graph else self.kv.plan(chunks)
        if sampled is not None and len(sampled):
            tokens = plan.tokens
            tokens.copy_(torch.where(tokens < 0, sampled[(~tokens).clamp_(min=0)], tokens))
        if self.graphs and graph:
            self.overlapped_replays += sampled is not None
            graph[1]()
            output = self.graphs.output
        else:
            output = self.model.body(self.kv, plan)
        return self.model.head(output[: step.rows]).float()
