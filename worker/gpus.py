"""The GPUs of this machine, as the driver lists them. Asking torch would cost seconds."""

import os
import shutil
import subprocess
from pathlib import Path

DEVICE_FILES = Path("/dev")


def visible_gpus() -> list[str]:
    """By their names in CUDA_VISIBLE_DEVICES. Whether torch can use them is another matter."""
    # A driver that is half upgraded answers nothing, but its device files are there.
    gpus = _ask("index") or [str(at) for at, _ in enumerate(DEVICE_FILES.glob("nvidia[0-9]*"))]
    if not gpus or (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    named = (name.strip() for name in visible.split(","))
    return [name for name in named if name in gpus or name.startswith(("GPU-", "MIG-"))]


def gpu_memory() -> int:
    """The bytes of the smallest GPU, or 0 if the driver does not tell."""
    return min((int(mib) << 20 for mib in _ask("memory.total") if mib.isdecimal()), default=0)


def _ask(field: str) -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        found = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return found.stdout.split()
