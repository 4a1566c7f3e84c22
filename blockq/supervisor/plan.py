"""What a pipeline on this machine consists of."""

import difflib
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import metadata
from typing import Any, Self

from blockq.protocol.catalog import DEFAULT_PARTITION
from blockq.protocol.errors import SetupError
from blockq.settings.commands import LogSettings, PipelineSettings
from blockq.settings.declare import Settings
from blockq.settings.engine import EngineSettings, is_echo
from blockq.settings.http import GatewaySettings
from blockq.settings.queue import AggregatorSettings, QueueSettings, SharingSettings, WorkerSettings
from blockq.settings.runner import JobsSettings
from blockq.settings.variables import as_variables, from_text
from blockq.store.keys import extra_partition

# The settings that `run`, `up` and `blockq.local` take alike, by their names in a Plan.
GROUPS: dict[str, type[Settings]] = {
    "engine": EngineSettings,
    "worker": WorkerSettings,
    "aggregator": AggregatorSettings,
    "pipeline": PipelineSettings,
}
_WITH_QUEUE = GROUPS | {"queue": QueueSettings}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Redis is started unless `queue.redis` is set; a gateway and a job runner only if given."""

    queue: QueueSettings = field(default_factory=QueueSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    worker: WorkerSettings = field(default_factory=WorkerSettings)
    aggregator: AggregatorSettings = field(default_factory=AggregatorSettings)
    pipeline: PipelineSettings = field(default_factory=PipelineSettings)
    log: LogSettings = field(default_factory=LogSettings)
    gateway: GatewaySettings | None = None
    jobs: JobsSettings | None = None
    data_dir: str | None = None
    open_redis: tuple[str, int] | None = None  # the address and port for other machines
    extra_models: tuple[str, ...] = ()  # served beside `engine.model`

    @classmethod
    def read(cls, read: Callable[[type[Settings]], Any]) -> Self:
        return cls(**{name: read(group) for name, group in _WITH_QUEUE.items()})

    @classmethod
    def of(cls, data_dir: str | os.PathLike[str] | None = None, **settings: Any) -> Self:
        """From settings by name, whichever group each is in."""
        known = [declared.name for group in _WITH_QUEUE.values() for declared in fields(group)]
        for name in settings.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise SetupError(f"unknown setting {name!r}{hint}")

        if isinstance(places := settings.get("lora"), Mapping):
            settings["lora"] = json.dumps([f"{name}={place}" for name, place in places.items()])
        if isinstance(names := settings.get("alias"), list | tuple):
            settings["alias"] = json.dumps(names)

        def read(group: type[Settings]) -> Settings:
            # By way of text, since that is how the roles will get them.
            given = [each for each in fields(group) if settings.get(each.name) is not None]
            return group(**{d.name: from_text(d, str(settings[d.name]), d.name) for d in given})

        return replace(cls.read(read), data_dir=None if data_dir is None else os.fspath(data_dir))

    @property
    def engines(self) -> dict[str, EngineSettings]:
        """By partition. They differ in their model, and only the default one has adapters."""
        return {DEFAULT_PARTITION: self.engine} | {
            extra_partition(model): replace(self.engine, model=model, lora=None)
            for model in self.extra_models
        }

    def serving(self, models: Sequence[str]) -> Self:
        """The first is the default model."""
        first, *others = dict.fromkeys(models)
        return replace(self, engine=replace(self.engine, model=first), extra_models=tuple(others))

    def worker_environments(self, cores_file: str | None = None) -> list[dict[str, str]]:
        """Each model has the same number of workers."""
        engines = self.engines
        gpus = _visible_gpus() if any(map(_may_use_gpu, engines.values())) else []
        count = self.pipeline.workers
        count = len(gpus) or 1 if count is None else count
        partitions = [partition for partition in engines for _ in range(count)]
        chosen = [gpus[at % len(gpus)] if gpus else "" for at in range(len(partitions))]
        environments = []
        for partition, gpu in zip(partitions, chosen, strict=True):
            engine = engines[partition]
            if count > 1 and engine.threads is None:
                engine = replace(engine, threads=max(1, _cores() // count))
            if gpu:
                engine = replace(engine, gpu_share=engine.gpu_share / chosen.count(gpu))
            extra = partition != DEFAULT_PARTITION
            sharing = SharingSettings(extra_model=extra, cores_file=cores_file)
            variables = as_variables(engine, self.worker, sharing)
            environments.append(variables | {"CUDA_VISIBLE_DEVICES": gpu} if gpu else variables)
        return environments


def _may_use_gpu(engine: EngineSettings) -> bool:
    return engine.device in ("auto", "cuda") and not (engine.upstream or is_echo(engine.model))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _visible_gpus() -> list[str]:
    """Asks the driver, since importing torch here would cost seconds."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return []
    try:
        if metadata.version("torch").endswith("+cpu"):
            return []
        query = [program, "--query-gpu=index", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
    except (metadata.PackageNotFoundError, OSError, subprocess.SubprocessError):
        return []
    gpus = found.stdout.split()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    named = (name.strip() for name in visible.split(","))
    return [name for name in named if name in gpus or name.startswith(("GPU-", "MIG-"))]
