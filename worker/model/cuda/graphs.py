"""A step is padded to the next of some token counts, and replayed as the graph for that count.

A graph is captured when a step first needs it, so the first answer does not wait for them all.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from blockq.worker.model.cuda.kv import Plan, TritonKV, send
from blockq.worker.model.cuda.layout import StepColumns, StepSize, lay_out, spans
from blockq.worker.model.cuda.models import CudaModel
from blockq.worker.model.fallback import attempt

Work = Callable[[], object]
Recorder = Callable[[Work], Work]  # gives what repeats the work on the same addresses
Graph = tuple[Plan, Work]  # its input, and its replay

_TABLE_ENTRIES = 1 << 22  # pages of all the sequences of a step; past this it runs with no graph


def bucket_sizes(most: int) -> list[int]:
    """Padding adds at most an eighth past 64 tokens, and a sixteenth past 1,024."""
    sizes = [1, 2, 4, 8]
    while sizes[-1] < most:
        power = 1 << sizes[-1].bit_length() - 1
        sizes.append(sizes[-1] + max(8, power // (8 if power < 1024 else 16)))
    return [size for size in sizes if size < most] + [most]


class GraphRecorder:
    """Its graphs share their memory, so only one may run at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # This also restores the stream after a failed capture, which `torch.cuda.graph` does not.
        with torch.cuda.stream(self._stream):
            # A model that waits for the device can't be captured. Here it fails cleanly.
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()  # also compiles kernels, and gives cuBLAS its workspace for this stream
            finally:
                torch.cuda.set_sync_debug_mode(before)
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                work()
        torch.cuda.synchronize()
        return graph.replay


def recorder_for(device: torch.device) -> Recorder:
    """Under Triton's interpreter, a replay does the work again."""
    return GraphRecorder() if device.type == "cuda" else lambda work: work


class Graphs:
    """A graph reads and writes fixed addresses: all share one buffer of input and one of output."""

    def __init__(self, model: CudaModel, kv: TritonKV, largest: StepSize, record: Recorder) -> None:
        self.sizes = bucket_sizes(largest.tokens)
        self._model, self._kv, self._record = model, kv, record
        self.rooms = [StepSize(size, min(size, largest.sequences)) for size in self.sizes]
        length = spans(self.rooms[-1], kv.tiling).table.start + _TABLE_ENTRIES
        self._numbers = torch.zeros(length, dtype=torch.int32, device=kv.device)
        sample = model.body(kv, self._send(StepColumns([]), self.rooms[0]))
        self.output = sample.new_empty(largest.sequences, sample.shape[1])
        # The others then fit in the memory of this one. None stands for one that has failed.
        self._graphs: dict[StepSize, Graph | None] = {self.rooms[-1]: self._capture(self.rooms[-1])}

    def load(self, step: StepColumns) -> Graph | None:
        """The graph that computes the step into `output`, with its input. None if none fits."""
        at = bisect_left(self.sizes, step.room.tokens)
        if at == len(self.rooms) or len(step.table) >= _TABLE_ENTRIES:
            return None
        room = self.rooms[at]
        if step.room.sequences > room.sequences:
            return None
        if room not in self._graphs:
            what = f"the CUDA graph for {room.tokens} tokens"
            self._graphs[room] = attempt(what, partial(self._capture, room))
        send(lay_out(step, room, self._kv.tiling), self._numbers)
        return self._graphs[room]

    def _capture(self, room: StepSize) -> Graph:
        """On a step of padding alone, which changes no page and no state of a running sequence."""
        plan, body = self._send(StepColumns([]), room), self._model.body
        kv, output = self._kv, self.output[: room.sequences]
        return plan, self._record(lambda: output.copy_(body(kv, plan)))

    def _send(self, step: StepColumns, room: StepSize) -> Plan:
        send(lay_out(step, room, self._kv.tiling), self._numbers)
        return self._kv.plan_in(self._numbers, room)
