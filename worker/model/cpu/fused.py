"""The fused runner: a step of a described decoder is one call into C."""

from collections.abc import Sequence
from ctypes import pointer
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels import abi
from blockq.worker.kernels.cpu import Arena, StepArrays
from blockq.worker.kernels.matrix import address
from blockq.worker.kernels.memory import allocate
from blockq.worker.kernels.screen import Screen
from blockq.worker.model import machine
from blockq.worker.model.cpu.kv import CpuKV
from blockq.worker.model.cpu.weights import FusedWeights
from blockq.worker.model.images.inputs import Embeddings, Grid, step_embeddings, step_grid
from blockq.worker.model.runner import Paused, Runner
from blockq.worker.scheduling.chunk import Chunk


@dataclass(slots=True)
class _StepMemory:
    """All that C reads and writes for one step, beside the model. A paused step keeps its own."""

    logits: Tensor
    arena: Arena = field(default_factory=Arena)
    inputs: tuple[object, ...] = ()


class FusedRunner(Runner):
    takes_embeddings = pauses = True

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
        self.narrowed_width = model.head.outputs
        self._free: list[_StepMemory] = []
        # Pages and states take memory only once they are used.
        promised = page_count * CpuKV.page_bytes(kernels, weights.shapes)
        promised += state_count * model.state_floats * torch.float32.itemsize
        suits = Screen.suits(kernels, model, machine.available_memory() - promised)
        self._screen = Screen(kernels, model.head) if suits else None
        # A row holds all recurrent layers of one sequence, in an order that depends on the level.
        if model.state_floats and state_count:
            states = self.allocate_states(state_count, model.state_floats, f"{kernels.level}1")
            model.states, model.state_count = states.data_ptr(), state_count

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        step = StepArrays(chunks)
        memory = self._memory_for(step.logits)
        rows = self._weights.table_rows(token for chunk in chunks for token in chunk.tokens)
        embeddings = embedded = places = None
        if any(chunk.image_inputs for chunk in chunks):
            if embeddings := step_embeddings(chunks):
                embedded = self._addresses(embeddings, sum(len(chunk.tokens) for chunk in chunks))
            if grid := step_grid(chunks):
                places = self._places(grid)
        if self._screen and not self._screen.pays:
            self._screen = None
        if self._screen and (screen := self._screen.for_rows(sum(c.greedy for c in chunks))):
            step.struct.screen = pointer(screen)
        memory.inputs = step, rows, embeddings, embedded, places, self._screen
        arrays = step.tokens, *map(address, (rows, embedded, places, memory.logits))
        kernels = self._weights.kernels
        try:
            kernels.run("forward", self._model, step.struct, *arrays, arena=memory.arena)
        except InterruptedError:
            raise Paused(partial(self._resume, memory, step.logits)) from None
        return self._end(memory, step.logits)

    def _memory_for(self, rows: int) -> _StepMemory:
        width = self._model.head.outputs
        memory = self._free.pop() if self._free else _StepMemory(torch.empty(0, width).float())
        if rows > len(memory.logits):
            memory.logits = allocate(2 * rows, width, dtype=torch.float32)
        return memory

    def _resume(self, memory: _StepMemory, rows: int, seconds: float) -> Tensor:
        status = self._weights.kernels.library.resume_forward(memory.arena.struct, seconds)
        if status == abi.KernelStatus.PAUSED:
            raise Paused(partial(self._resume, memory, rows))
        return self._end(memory, rows)

    def _end(self, memory: _StepMemory, rows: int) -> Tensor:
        memory.inputs = ()
        self._free.append(memory)
        return memory.logits[:rows]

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
