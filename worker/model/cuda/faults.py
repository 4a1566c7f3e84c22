"""Remembers which path broke a GPU, so that the next process takes the one after it.

After a fault such as an illegal memory access, every call to the GPU fails until the process ends.
Torch often aborts it then, and so can Triton's compiler. So the file that takes the cause is opened
ahead, and `faulthandler` writes to it if Python gets no chance. A kill leaves no cause there.
"""

import atexit
import faulthandler
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import IO, Literal

import torch

from blockq.protocol.codec import digest
from blockq.settings.engine import EngineSettings
from blockq.settings.folders import state_dir
from blockq.worker.model.cuda.device import choose_device

logger = logging.getLogger(__name__)

CudaPath = Literal["graphs", "kernels", "torch"]

_HEADER = "blockq CUDA fault, version 1\n"
_NEXT: dict[CudaPath, CudaPath] = {"kernels": "torch", "graphs": "kernels"}
_REMEMBERED_SECONDS = 24 * 3600
_DRIVER = Path("/proc/driver/nvidia/version")


class BrokenGpu(Exception):
    """Only a new process can use it again."""


@dataclass
class _Watch:
    device: torch.device
    stem: Path  # of the files of this set-up, which end in the name of a path
    blamed: CudaPath = "torch"
    file: IO[str] | None = None


_watch: _Watch | None = None  # of the whole process, as the fault is


def watch_gpu(settings: EngineSettings) -> EngineSettings:
    """The settings with their device, and with the first path that has not broken it lately."""
    global _watch
    device = choose_device(settings)
    settings = replace(settings, device=str(device))
    if device.type == "cpu":
        return settings
    _watch = _Watch(device, state_dir() / "cuda-faults" / _set_up(settings, device))
    for path, after in _NEXT.items():
        file = _watch.stem.with_suffix(f".{path}")
        if settings.cuda_path in ("graphs", path) and (cause := _recent_cause(file)):
            note = "taking --cuda-path %s, since %s ended a worker within the last day (%s)"
            logger.warning(f"{note}; delete %s to try that again", after, path, cause, file)
            settings = replace(settings, cuda_path=after)
    if settings.cuda_path != "torch":
        blame("kernels")
    atexit.register(_last_look)
    return settings


def blame(path: CudaPath) -> None:
    """A fault from here on counts against that path."""
    if not _watch:
        return
    _watch.blamed, file = path, _watch.stem.with_suffix(f".{path}")
    try:
        state_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        file.parent.mkdir(exist_ok=True)
        if not _recent_cause(file):
            file.write_text(_HEADER)
        earlier, _watch.file = _watch.file, file.open("a")
    except OSError as error:
        logger.warning("a fault of the GPU would not be remembered: %s", error)
        return
    faulthandler.enable(_watch.file, all_threads=False)
    if earlier:
        earlier.close()


def check_gpu() -> None:
    """After any error. Raises BrokenGpu if that was a fault, of which it makes a note."""
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize(_watch.device if _watch else None)
    except RuntimeError as error:
        cause, cure = str(error).strip().partition("\n")[0], ""
        if _watch and _watch.blamed in _NEXT:
            cure = f"; the path after this one is --cuda-path {_NEXT[_watch.blamed]}"
        if _watch and _watch.file:
            with suppress(OSError):
                print(cause, file=_watch.file, flush=True)
        raise BrokenGpu(cause + cure) from error


def _last_look() -> None:
    """For an error that nothing has checked. A crash after this is no fault of a path."""
    with suppress(BrokenGpu):
        check_gpu()
    faulthandler.disable()


def _recent_cause(file: Path) -> str:
    with suppress(OSError):
        text = file.read_text(errors="replace")
        if text.startswith(_HEADER) and time.time() - file.stat().st_mtime < _REMEMBERED_SECONDS:
            return text.removeprefix(_HEADER).strip().partition("\n")[0]
    return ""


def _set_up(settings: EngineSettings, device: torch.device) -> str:
    """A change to any of this may be the cure."""
    parts = [settings.model, settings.dtype, settings.quantize, settings.kv_dtype, settings.lora]
    parts.append(str(torch.cuda.get_device_properties(device).uuid))
    with suppress(OSError):
        parts.append(_DRIVER.read_text())
    for package in ("blockq", "torch", "transformers", "triton"):
        with suppress(metadata.PackageNotFoundError):
            parts.append(metadata.version(package))
    return digest(repr(parts).encode())
