"""What the engines need of a model: a `Runner` to write text, and a `PoolingRunner` to read it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import c_int
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.memory import allocate
from blockq.worker.model.kv import PAGE_SIZE, PagedKV
from blockq.worker.scheduling.chunk import Chunk

# On a CPU, larger steps gain no throughput and make streams wait longer.
STEP_TOKENS = 512
MAX_SEQUENCES = 128


class Paused(InterruptedError):
    """A step has stopped part of the way. Others may run meanwhile, if they share no work with it.

    `resume` goes on for at most so many seconds. It returns the logits, or raises this again.
    """

    def __init__(self, resume: Callable[[float], Tensor]) -> None:
        super().__init__()
        self.resume = resume


class Runner(ABC):
    """Owns the weights and the pages of KV memory. The scheduler says who uses which page."""

    page_size = PAGE_SIZE
    rewinds = True  # a chunk may start before the end of the last one, and replace those tokens
    takes_embeddings = False  # it heeds a chunk's `image_inputs`
    pauses = False  # its InterruptedError is a `Paused`
    narrowed_width = 0  # of its logits, if it heeds a chunk's `mask` and `greedy`
    adapted = False  # its model has adapters

    def __init__(self, kv: PagedKV, context: int, settings: EngineSettings, path: str) -> None:
        self.kv = kv
        self.page_count = kv.page_count
        # Pages move only between equal formats.
        self.kv_format = f"{kv.format}-{settings.quantize}"
        self.step_tokens = settings.step_tokens or STEP_TOKENS  # the most tokens in a step,
        self.max_sequences = settings.max_sequences or MAX_SEQUENCES  # and the most chunks
        self.states: Tensor | None = None
        self.context = context  # the longest sequence that it computes correctly
        self.path = path  # in words, for the log
        self.interrupt = c_int()  # while it is set, `forward` may end early with InterruptedError

    def allocate_states(self, count: int, floats: int, layout: str) -> Tensor:
        """For a model with recurrent layers. Each chunk of a step names a row of its own."""
        if self.kv.device.type == "cpu":
            self.states = allocate(count, floats, dtype=torch.float32)
        else:
            self.states = torch.zeros(count, floats, dtype=torch.float32, device=self.kv.device)
        self.rewinds = False
        self.kv_format += f"-{layout}x{floats}"
        return self.states

    def copy_state(self, source: int, target: int) -> None:
        assert self.states is not None
        self.states[target] = self.states[source]

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Float32 logits, one row for each that the chunks ask for, valid until the next call.

        In each layer all chunks write their KV before any reads, so a chunk may rely on pages
        that another fills in the same step. After MemoryError or torch.OutOfMemoryError, the same
        work may be tried again in smaller steps.
        """


class TokenizedText(NamedTuple):
    ids: list[int]
    types: list[int]  # which text of a pair each token belongs to, as the model counts
    skip: int = 0  # tokens of a prompt that the pooling leaves out


class PoolingRunner(Protocol):
    path: str  # in words
    step_tokens: int  # a good number for one call
    lanes: int  # calls that should run at the same time, each on its share of the threads

    def run(self, texts: Sequence[TokenizedText]) -> Tensor:
        """For each text, its pooled state or its logits, in float32."""
