"""What a pipeline on this machine consists of."""

import difflib
import json
import logging
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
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
from blockq.supervisor.shares import memory_shares
from blockq.worker.engine.vllm.arguments import EngineArguments
from blockq.worker.engine.vllm.choice import cpu_build, find_program, obstacle
from blockq.worker.gpus import gpus_for_vllm, has_gpu_torch, visible_gpus

log = logging.getLogger(__name__)

# The settings that `run`, `up` and `blockq.local` take alike, by their names in a Plan.
GROUPS: dict[str, type[Settings]] = {
    "engine": EngineSettings,
    "worker": WorkerSettings,
    "aggregator": AggregatorSettings,
    "pipeline": PipelineSettings,
}
_WITH_QUEUE = GROUPS | {"queue": QueueSettings}
_SHARED_BY_VLLM = 0.88  # of a GPU, for several servers together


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
        if isinstance(words := settings.get("engine_args"), list | tuple):
            settings["engine_args"] = shlex.join(map(str, words))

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
        """Each model has the same number of workers. Raises SetupError."""
        engines, places = self.engines, self._gpu_groups()
        count = self.pipeline.workers
        count = len(places) or 1 if count is None else count
        partitions = [partition for partition in engines for _ in range(count)]
        chosen = [places[at % len(places)] if places else "" for at in range(len(partitions))]
        workers = list(zip(map(engines.__getitem__, partitions), chosen, strict=True))
        shares = {
            gpus: iter(self._shares([engine for engine, on in workers if on == gpus]))
            for gpus in set(chosen) - {""}
        }
        environments = []
        for partition, (engine, gpus) in zip(partitions, workers, strict=True):
            if count > 1 and engine.threads is None:
                engine = replace(engine, threads=max(1, _cores() // count))
            if gpus:
                engine = replace(engine, gpu_share=next(shares[gpus]))
            extra = partition != DEFAULT_PARTITION
            sharing = SharingSettings(extra_model=extra, cores_file=cores_file)
            variables = as_variables(engine, self.worker, sharing)
            environments.append(variables | {"CUDA_VISIBLE_DEVICES": gpus} if gpus else variables)
        return environments

    @cached_property
    def runs_vllm(self) -> bool:
        """As far as the settings tell. Raises SetupError if they cannot be met."""
        engines = self.engines.values() if self.pipeline.workers != 0 else ()
        return "" in [obstacle(engine) for engine in engines]

    def _gpu_groups(self) -> list[str]:
        """The GPUs of one worker each, as CUDA_VISIBLE_DEVICES names them."""
        program = find_program(self.engine) if self.runs_vllm else None
        if not any(map(_may_use_gpu, self.engines.values())):
            return []
        if not program:
            return _visible_gpus()
        gpus = [] if cpu_build(program) else gpus_for_vllm()
        size = EngineArguments(self.engine).gpus_among(gpus)
        if unused := gpus[len(gpus) - len(gpus) % size :]:
            log.info("each worker takes %d GPUs, which leaves GPU %s idle", size, ",".join(unused))
        return [",".join(gpus[at : at + size]) for at in range(0, len(gpus) - len(unused), size)]

    def _shares(self, engines: Sequence[EngineSettings]) -> list[float]:
        """Of the workers on one GPU."""
        whole = self.engine.gpu_share
        if self.runs_vllm and engines[1:]:  # each CUDA context lies outside what vLLM counts
            whole = min(whole, _SHARED_BY_VLLM)
        return [whole * share for share in memory_shares(engines)]


def _may_use_gpu(engine: EngineSettings) -> bool:
    built_in = is_echo(engine.model) and engine.engine != "vllm"
    return engine.device in ("auto", "cuda") and not (engine.upstream or built_in)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _visible_gpus() -> list[str]:
    """Those that our own engine can use. Importing torch here would cost seconds."""
    return visible_gpus() if has_gpu_torch() else []
