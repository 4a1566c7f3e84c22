"""The fused runner: a step of a described decoder is one call into C."""

from collections.abc import Sequence
from ctypes import pointer

import torch
from torch import Tensor

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import StepArrays
from blockq.worker.kernels.matrix import address
from blockq.worker.kernels.memory import allocate
from blockq.worker.model.cpu.kv import CpuKV
from blockq.worker.model.cpu.weights import FusedWeights
from blockq.worker.model.images.inputs import Embeddings, Grid, step_embeddings, step_grid
from blockq.worker.model.runner import Runner
from blockq.worker.scheduling.chunk import Chunk


class FusedRunner(Runner):
    takes_embeddings = True

    def __init__(
        self,
        weights: FusedWeights,
        page_count: int,
        context: int,
        settings: EngineSettings,
        state_count: int = 0,
        kv_type: type[CpuKV] = CpuKV,
    ) -> None:
        kernels = weights.kernels
        kv = kv_type(kernels, weights.shapes, page_count)
        super().__init__(kv, context, settings, f"fused, {kernels.level} kernels")
        self._weights, self.adapted = weights, bool(weights.model.adapter_count)
        layers = (abi.LayerStruct * len(weights.layers))(*weights.layers)
        for index, (cache, options) in weights.attentions.items():
            layers[index].attention = kv.describe(cache, options)
        self._model = model = abi.ModelStruct.from_buffer_copy(weights.model)
        model.layers, model.page_count = layers, kv.page_count
        model.interrupt = pointer(self.interrupt)
        self._logits = torch.empty(0, model.head.outputs, dtype=torch.float32)
        # A row holds all recurrent layers of one sequence, in an order that depends on the level.
        if model.state_floats and state_count:
            states = self.allocate_states(state_count, model.state_floats, f"{kernels.level}1")
            model.states, model.state_count = states.data_ptr(), state_count

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        step = StepArrays(chunks)
        if step.logits > len(self._logits):
            self._logits = allocate(2 * step.logits, self._logits.shape[1], dtype=torch.float32)
        rows = self._weights.table_rows(token for chunk in chunks for token in chunk.tokens)
        embedded = places = None
        if any(chunk.image_inputs for chunk in chunks):
            if embeddings := step_embeddings(chunks):
                embedded = self._addresses(embeddings, sum(len(chunk.tokens) for chunk in chunks))
            if grid := step_grid(chunks):
                places = self._places(grid)
        arrays = map(address, (rows, embedded, places, self._logits))
        self._weights.kernels.run("forward", self._model, step.struct, step.tokens, *arrays)
        return self._logits[: step.logits]

    def _addresses(self, embeddings: Embeddings, rows: int) -> Tensor:
        at, values = embeddings
        if values.shape[1] != self._model.hidden or values.dtype != torch.float32:
            raise ValueError("an image's embeddings do not fit the text model")
        addresses = torch.zeros(rows, dtype=torch.long)
        addresses[at] = values.data_ptr() + torch.arange(len(at)) * values[0].nbytes
        return addresses

    def _places(self, grid: Grid) -> Tensor:
        if len(grid.axes) != self._model.frequency_count:
            raise ValueError("an image's grid does not fit the text model")
        return grid.places[grid.axes].T.int().contiguous()
