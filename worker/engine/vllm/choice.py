"""Whether a worker runs vLLM. It goes by the settings and the machine, and loads nothing."""

import os
import shutil
import sys
from dataclasses import fields
from pathlib import Path

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings, is_echo
from blockq.settings.extras import missing_extra
from blockq.settings.variables import flag
from blockq.worker.engine.vllm.arguments import EngineArguments
from blockq.worker.gpus import gpus_for_vllm

# Settings of our own engine that vLLM has no match for, with the values that need none.
_UNMATCHED: dict[str, tuple[object, ...]] = {
    "batching": (),
    "cuda_path": (),
    "quantize": ("fp8",),
    "prompt_cache_dir": (),
    "prompt_cache_ro": (),
    "prompt_cache_all": (),
    "prompt_cache_mb": (),
}


def obstacle(settings: EngineSettings) -> str:
    """Why vLLM is not taken; empty if it is. Raises SetupError if it is needed all the same."""
    if settings.engine == "native":
        return "--engine native is given"
    if settings.upstream:
        return "the model runs behind --upstream"
    reason = _against_auto(settings) if settings.engine == "auto" else ""
    if settings.engine == "vllm" and not find_program(settings):
        advice = missing_extra("vllm", "--engine vllm", "the program `vllm`")
        raise SetupError(f"{advice}, or give its place with --engine-path")
    return unless_needed(settings, reason or _unmatched(settings))


def unless_needed(settings: EngineSettings, reason: str) -> str:
    """Returns the reason against vLLM, or raises it if our own engine cannot stand in."""
    if reason and settings.engine == "vllm":
        raise SetupError(f"--engine vllm: {reason}")
    if reason and settings.tensor_parallel > 1:
        raise SetupError(f"--tensor-parallel needs vLLM, but {reason}")
    return reason


def find_program(settings: EngineSettings) -> Path | None:
    if given := settings.engine_path:
        if not (found := shutil.which(os.path.expanduser(given))):
            found = shutil.which(os.path.abspath(given))  # a bare name, in the current folder
        if not found:
            raise SetupError(f"--engine-path {given[:200]!r} is no program that can be run")
    else:
        found = shutil.which("vllm", path=os.path.dirname(sys.executable)) or shutil.which("vllm")
    return Path(found).absolute() if found else None


def cpu_build(program: Path) -> Path | None:
    """Its package's metadata, if it is a build for CPUs. Asking it would take many seconds."""
    environment = program.resolve().parent.parent
    return next(environment.glob("lib/python*/site-packages/vllm*[_+]cpu*.dist-info"), None)


def _against_auto(settings: EngineSettings) -> str:
    if is_echo(settings.model):
        return f"{settings.model} is built in"
    program = find_program(settings)
    if settings.device == "cpu":
        return "--device cpu is given"
    if not gpus_for_vllm():
        return "there is no GPU"
    if not program:
        return "vLLM is not installed"
    return "the installed vLLM is built for CPUs" if cpu_build(program) else ""


def _unmatched(settings: EngineSettings) -> str:
    EngineArguments(settings)  # which checks them
    for declared in fields(settings):
        name, value = declared.name, getattr(settings, declared.name)
        if name in _UNMATCHED and value not in (declared.default, *_UNMATCHED[name]):
            shown = f" {value}" if name in ("batching", "cuda_path", "quantize") else ""
            return f"vLLM has no match for {flag(name)}{shown}"
    return ""
