"""From a worker's settings to the command line and the environment of `vllm serve`."""

import json
import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.upstream.flow.slots import ONE_FREE_IN
from blockq.worker.engine.vllm.arguments import EngineArguments
from blockq.worker.engine.vllm.choice import cpu_build
from blockq.worker.engine.vllm.traits import ModelTraits, adapter_rank
from blockq.worker.gpus import DEVICE_FILES, gpu_memory, gpus_for_vllm
from blockq.worker.model.machine import allowed_threads, available_memory

_GPU_SHARE = 0.92  # the most that vLLM can be given: CUDA needs the rest
# vLLM's own sizes of a batch. It does not tell which it took, so it is always given one.
_CPU_BATCH, _GPU_BATCH, _LARGE_GPU_BATCH = 128, 256, 1024
_LARGE_GPU = 70 << 30
_CPU_KV_BYTES = 4 << 30  # it would ask for nearly all of the machine's memory
_CPU_STEP_TOKENS = 512  # a chat waits for two steps, and larger ones are no faster
_LONG_CONTEXT = 8192  # beyond this, one sequence may not fit the KV memory
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_BATCHED_ADAPTERS = 8

Flags = dict[str, object]  # True is a switch, a list has several values, and None is left out


@dataclass(frozen=True, slots=True)
class Launch:
    words: list[str]  # all but the socket
    environment: dict[str, str] = field(repr=False)
    slots: int
    device: str
    dtype: str
    shared_gpu: str  # its name, if other workers are meant to use it too


def plan_launch(program: Path, settings: EngineSettings, traits: ModelTraits) -> Launch:
    """What the user's own arguments set is left to them. Raises SetupError."""
    given, gpus = EngineArguments(settings), _own_gpus(settings)
    on_cpu = settings.device == "cpu" or not (gpus or _has_other_device())
    on_cpu = on_cpu or cpu_build(program) is not None
    gpus = [] if on_cpu else gpus[: given.gpus_among(gpus)]
    batch = given.count("--max-num-seqs") or settings.max_sequences
    batch = batch or _batch(settings, given, on_cpu)
    flags = _cpu_flags(settings, traits, given, batch) if on_cpu else {}
    flags |= _mapped(settings) | _adapter_flags(settings) | _model_flags(traits)
    flags |= {
        "--served-model-name": settings.model,
        "--max-num-seqs": batch,
        "--scheduling-policy": "priority",
        "--enable-prompt-tokens-details": True,
        "--disable-uvicorn-access-log": True,
    }
    ours = _words({name: value for name, value in flags.items() if name not in given})
    words = [str(program), "serve", os.path.expanduser(settings.model), *ours, *given.words]
    environment = _environment(program, settings, on_cpu)
    if settings.device == "cpu" or ":" in settings.device:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    device, dtype = "cpu" if on_cpu else "cuda", str(flags.get("--dtype", "auto"))
    shared = gpus[0] if gpus and settings.gpu_share < 1 else ""
    return Launch(words, environment, batch * given.replicas, device, dtype, shared)


def _own_gpus(settings: EngineSettings) -> list[str]:
    if settings.device == "cpu":
        return []
    if not (named := re.fullmatch(r"auto|cuda(?::(\d+))?", settings.device)):
        raise SetupError(f"--device must be cpu, cuda or cuda:N, not {settings.device[:60]!r}")
    gpus = gpus_for_vllm()[int(named[1] or 0) :]
    if not gpus and settings.device != "auto" and (named[1] or not _has_other_device()):
        raise SetupError(f"--device {settings.device}: there is no such GPU")
    return gpus


def _has_other_device() -> bool:
    """One of AMD's GPUs, or another accelerator, for which vLLM has builds too."""
    return any((DEVICE_FILES / name).exists() for name in ("kfd", "accel0"))


def _batch(settings: EngineSettings, given: EngineArguments, on_cpu: bool) -> int:
    """The free slots come on top, so that bulk work has the whole of vLLM's usual batch."""
    batch = _CPU_BATCH if on_cpu else _GPU_BATCH
    if not on_cpu and gpu_memory() * settings.gpu_share >= _LARGE_GPU:
        batch = _LARGE_GPU_BATCH
    free = settings.free_slots
    batch += -(-batch // (ONE_FREE_IN - 1)) if free is None else free
    step = settings.step_tokens
    with suppress(SetupError):  # as for "8k", which vLLM can read
        step = given.count("--max-num-batched-tokens") or step
    return min(batch, step or batch)  # vLLM refuses a step that is smaller


def _mapped(settings: EngineSettings) -> Flags:
    kv_mb, share = settings.kv_memory_mb, settings.gpu_share
    flags: Flags = {
        "--dtype": None if settings.dtype == "auto" else settings.dtype,
        "--quantization": None if settings.quantize == "none" else settings.quantize,
        "--kv-cache-dtype": None if settings.kv_dtype == "auto" else settings.kv_dtype,
        "--kv-cache-memory-bytes": None if kv_mb is None else int(kv_mb * 2**20),
        "--gpu-memory-utilization": None if share == 1 else f"{min(share, _GPU_SHARE):.4g}",
        "--tensor-parallel-size": None if (n := settings.tensor_parallel) == 1 else n,
        "--max-num-batched-tokens": settings.step_tokens,
        "--no-enable-prefix-caching": None if settings.prefix_reuse else True,
    }
    return {name: value for name, value in flags.items() if value is not None}


def _cpu_flags(
    settings: EngineSettings, traits: ModelTraits, given: EngineArguments, batch: int
) -> Flags:
    flags: Flags = {} if _has_bfloat16() else {"--dtype": "float32"}
    if settings.gpu_share == 1 and "--gpu-memory-utilization" not in given:
        flags["--kv-cache-memory-bytes"] = min(_CPU_KV_BYTES, available_memory() // 4)
    if traits.only_text and "--no-enable-chunked-prefill" not in given:  # else a step holds a text
        flags["--max-num-batched-tokens"] = max(_CPU_STEP_TOKENS, batch)
    return flags


def _has_bfloat16() -> bool:
    """Without such instructions, vLLM would still choose it, and be many times slower."""
    with suppress(OSError):
        return "bf16" in Path("/proc/cpuinfo").read_text()
    return False


def _adapter_flags(settings: EngineSettings) -> Flags:
    if not (places := settings.adapters):
        return {}
    rank = max(map(adapter_rank, places.values()))
    return {
        "--enable-lora": True,
        "--lora-modules": [_adapter(name, os.path.expanduser(at)) for name, at in places.items()],
        "--max-lora-rank": next((each for each in _LORA_RANKS if 0 < rank <= each), None),
        "--max-loras": min(len(places), _BATCHED_ADAPTERS),
        "--max-cpu-loras": len(places) if len(places) > _BATCHED_ADAPTERS else None,
    }


def _adapter(name: str, place: str) -> str:
    """vLLM reads a word with a comma as JSON, and one that begins with a dash as a flag."""
    plain = f"{name}={place}"
    return json.dumps({"name": name, "path": place}) if re.search("^-|,", plain) else plain


def _model_flags(traits: ModelTraits) -> Flags:
    return {
        "--max-model-len": -1 if traits.context > _LONG_CONTEXT else None,  # as much as fits
        "--enable-auto-tool-choice": traits.tool_parser and True,
        "--tool-call-parser": traits.tool_parser,
        "--reasoning-parser": traits.reasoning_parser,
    }


def _words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, list):
            words += [name, *value]
        elif value is not None:
            words += [name] if value is True else [name, str(value)]
    return words


def _environment(program: Path, settings: EngineSettings, on_cpu: bool) -> dict[str, str]:
    # Its processes would otherwise talk to each other on an address that the network can reach.
    usual = {"VLLM_HOST_IP": "127.0.0.1"}
    if sys.platform == "linux":
        usual["GLOO_SOCKET_IFNAME"] = "lo"
    if on_cpu:  # bound to cores, it leaves one unused, and all workers take the same ones
        usual |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(allowed_threads())}
    environment = usual | dict(os.environ)
    if settings.threads:
        environment["OMP_NUM_THREADS"] = str(settings.threads)
    environment.pop("VLLM_API_KEY", None)  # only this user can reach its socket
    # It builds kernels with programs of its own environment, which may not be activated.
    path = os.pathsep.join([environment.get("PATH", os.defpath), str(program.resolve().parent)])
    return environment | {
        "PATH": path,
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_DO_NOT_TRACK": "1",
        "DO_NOT_TRACK": "1",
        "PYTHONUNBUFFERED": "1",
    }
