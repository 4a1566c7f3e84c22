"""Divides memory between pages of KV and recurrent states, of sequences and of snapshots."""

import torch

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.model import machine
from blockq.worker.model.kv import PAGE_SIZE
from blockq.worker.model.runner import MAX_SEQUENCES
from blockq.worker.scheduling.memory.snapshots import states_wanted

MIB = 1 << 20
# A CPU is saturated by far fewer sequences than these tokens hold: more would only keep prefixes.
_DEFAULT_TOKENS = 32768
_DEFAULT_SHARE = 0.5  # of the free memory
_TYPICAL_TOKENS = 1024  # of a sequence; scarce memory is divided as that one needs it
_MOST_STATE_SHARE = 0.75
_LEAST_STATES = 2  # one for a sequence, and the one that is never handed out


def divide_memory(
    page_bytes: int, state_floats: int, context: int, settings: EngineSettings, device: torch.device
) -> tuple[int, int]:
    """How many pages and how many states the limit allows."""
    limit, states, state_bytes = settings.kv_memory_mb, 0, 4 * state_floats
    memory = int(_free_memory(device, settings) * _DEFAULT_SHARE if limit is None else limit * MIB)
    least = _LEAST_STATES * state_bytes + 2 * page_bytes if state_bytes else page_bytes
    if least > memory:
        cause = "the free memory" if limit is None else f"--kv-memory-mb {limit:g}"
        need = "the model's recurrent states need" if state_bytes else "one page of KV takes"
        raise SetupError(f"{cause} is too little: {need} {least / MIB:.3g} MiB")
    if state_bytes:
        share = state_bytes / (state_bytes + page_bytes * _TYPICAL_TOKENS / PAGE_SIZE)
        fitting = int(memory * min(share, _MOST_STATE_SHARE)) // state_bytes
        wanted = states_wanted(settings.max_sequences or MAX_SEQUENCES)
        states = max(min(wanted, fitting), _LEAST_STATES)
    pages = (memory - states * state_bytes) // page_bytes
    if limit is None:
        pages = min(pages, max(_DEFAULT_TOKENS, context) // PAGE_SIZE + 1)
    return pages, states


def _free_memory(device: torch.device, settings: EngineSettings) -> float:
    if device.type == "cpu":
        return machine.available_memory()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total * settings.gpu_share - torch.cuda.memory_reserved(device))
