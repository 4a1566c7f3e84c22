"""The memory for recurrent states: one row for each sequence, and one for each snapshot."""

import torch
from torch import Tensor

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.memory import allocate
from blockq.worker.model import machine
from blockq.worker.model.kv import DEFAULT_TOKENS, MIB, PAGE_SIZE, count_pages
from blockq.worker.model.runner import MAX_SEQUENCES
from blockq.worker.scheduling.memory.snapshots import states_wanted

_DEFAULT_SHARE = 0.5  # of the free memory
_TYPICAL_TOKENS = 1024  # of a sequence; scarce memory is divided as that one needs it
_MOST_STATE_SHARE = 0.75
_LEAST_STATES = 2  # one for a sequence, and the one that is never handed out


def divide_memory(
    page_bytes: int, state_floats: int, context: int, settings: EngineSettings, device: torch.device
) -> tuple[int, int]:
    """How many pages and how many states the limit allows."""
    if not state_floats:
        return count_pages(page_bytes, context, settings), 0
    state_bytes, limit = 4 * state_floats, settings.kv_memory_mb
    memory = int(_free_memory(device, settings) * _DEFAULT_SHARE if limit is None else limit * MIB)
    if (least := _LEAST_STATES * state_bytes + 2 * page_bytes) > memory:
        cause = "the free memory" if limit is None else f"--kv-memory-mb {limit:g}"
        raise SetupError(
            f"{cause} is too little: the model's recurrent states need {least / MIB:.3g} MiB"
        )
    share = state_bytes / (state_bytes + page_bytes * _TYPICAL_TOKENS / PAGE_SIZE)
    fitting = int(memory * min(share, _MOST_STATE_SHARE)) // state_bytes
    states = states_wanted(settings.max_sequences or MAX_SEQUENCES)
    states = max(min(states, fitting), _LEAST_STATES)
    pages = (memory - states * state_bytes) // page_bytes
    if limit is None:
        pages = min(pages, max(DEFAULT_TOKENS, context) // PAGE_SIZE + 1)
    return pages, states


def _free_memory(device: torch.device, settings: EngineSettings) -> float:
    if device.type == "cpu":
        return machine.available_memory()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * settings.gpu_share - torch.cuda.memory_reserved(device))


def allocate_states(count: int, floats: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return allocate(count, floats, dtype=torch.float32)
    return torch.zeros(count, floats, dtype=torch.float32, device=device)
