"""The GPUs of this machine, as the driver lists them. Asking torch would cost seconds."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

DEVICE_FILES = Path("/dev")


def visible_gpus() -> list[str]:
    """By their names in CUDA_VISIBLE_DEVICES. Whether torch can use them is another matter."""
    gpus, named = _listed(), _named()
    if not gpus or named is None:
        return gpus
    return [name for name in named if name in gpus or not name.isdecimal()]


def gpus_for_vllm() -> list[str]:
    """With no driver to ask, as with AMD's GPUs, CUDA_VISIBLE_DEVICES is believed."""
    named = _named()
    return named if named and not shutil.which("nvidia-smi") else visible_gpus()


def has_gpu_torch() -> bool:
    """False if it is absent, or if its version says that it is built for CPUs."""
    try:
        return not metadata.version("torch").endswith("+cpu")
    except metadata.PackageNotFoundError:
        return False


def gpu_memory() -> int:
    """The bytes of the smallest GPU, or 0 if the driver does not tell."""
    return min((int(mib) << 20 for mib in _ask("memory.total")), default=0)


def _listed() -> list[str]:
    # A driver that is half upgraded answers nothing, but its device files are there.
    return _ask("index") or [str(at) for at, _ in enumerate(DEVICE_FILES.glob("nvidia[0-9]*"))]


def _named() -> list[str] | None:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    names = (name.strip() for name in visible.split(","))
    return [name for name in names if name.isdecimal() or name.startswith(("GPU-", "MIG-"))]


def _ask(field: str) -> list[str]:
    """A number for each GPU. Warnings may stand between them."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        found = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return re.findall(r"^(?:GPU)? *(\d+)\b", found.stdout, re.MULTILINE)
