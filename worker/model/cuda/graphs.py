"""A step is padded to the next of some token counts, and replayed as the graph for that count."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from blockq.worker.model.cuda.kv import Plan, TritonKV, send
from blockq.worker.model.cuda.layout import StepColumns, StepSize, lay_out, spans
from blockq.worker.model.cuda.models import CudaModel

Work = Callable[[], object]
Recorder = Callable[[Work], Work]  # gives what repeats the work on the same addresses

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
        self.sizes, self._kv = bucket_sizes(largest.tokens), kv
        self.rooms = [StepSize(size, min(size, largest.sequences)) for size in self.sizes]
        length = spans(self.rooms[-1], kv.tiling).table.start + _TABLE_ENTRIES
        self._numbers = torch.zeros(length, dtype=torch.int32, device=kv.device)
        sample = model.body(kv, self._send(StepColumns([]), self.rooms[0]))
        output = self.output = sample.new_empty(largest.sequences, sample.shape[1])

        def work(plan: Plan) -> None:
            output[: len(plan.rows)].copy_(model.body(kv, plan))

        self._graphs: dict[StepSize, tuple[Plan, Work]] = {}
        for room in reversed(self.rooms):  # the smaller ones then fit in the largest one's memory
            plan = self._send(StepColumns([]), room)
            self._graphs[room] = plan, record(partial(work, plan))

    def load(self, step: StepColumns) -> tuple[Plan, Work] | None:
        """The graph that computes the step into `output`, with its input. None if none fits."""
        at = bisect_left(self.sizes, step.room.tokens)
        if at == len(self.rooms) or len(step.table) >= _TABLE_ENTRIES:
            return None
        room = self.rooms[at]
        if step.room.sequences > room.sequences:
            return None
        send(lay_out(step, room, self._kv.tiling), self._numbers)
        return self._graphs[room]

    def _send(self, step: StepColumns, room: StepSize) -> Plan:
        send(lay_out(step, room, self._kv.tiling), self._numbers)
        return self._kv.plan_in(self._numbers, room)
