"""Settles a worker's device. A GPU that torch cannot use stops it, where one is meant."""

import logging
import os

import torch

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.gpus import visible_gpus

logger = logging.getLogger(__name__)

OUTSIDE_TORCH = 600 << 20  # about the bytes that CUDA itself takes for a process


def choose_device(settings: EngineSettings) -> torch.device:
    """A GPU becomes torch's current one, and torch then keeps to the worker's share of it."""
    name = settings.device
    if name == "cpu" or (name == "auto" and not _gpu_is_meant()):
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if name != "auto" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise SetupError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    device = _start_gpu(name, int(index or 0))
    if settings.gpu_share < 1:  # else what torch keeps of freed memory would be another's part
        outside = OUTSIDE_TORCH / torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(max(settings.gpu_share - outside, 0.0), device)
    return device


def _gpu_is_meant() -> bool:
    if torch.cuda.is_available():
        return True
    if not visible_gpus():
        return False
    if torch.version.cuda or os.environ.get("CUDA_VISIBLE_DEVICES"):
        return True
    logger.warning("this machine has a GPU, but %s, so the model runs on the CPU", _build())
    return False


def _start_gpu(name: str, index: int) -> torch.device:
    def refusal(cause: str, cure: str) -> SetupError:
        return SetupError(f"--device {name} cannot use a GPU: {cause}; {cure}give --device cpu")

    if not torch.version.cuda and not torch.cuda.is_available():
        raise refusal(_build(), "install a CUDA build of torch, or ")
    try:
        torch.cuda.init()  # it says why it fails, which `is_available` does not
        if index >= (count := torch.cuda.device_count()):
            raise refusal(f"torch sees {count} CUDA devices", "name one of them, or ")
        torch.cuda.set_device(device := torch.device("cuda", index))
        torch.ones(1, device=device).item()  # this build may have no code for so old a GPU
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        cure = "update the driver, install a build of torch that suits it and the GPU, or "
        raise refusal(f"{cause}, and {_build()}", cure) from error
    return device


def _build() -> str:
    cuda = torch.version.cuda
    return f"torch {torch.__version__} is built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
