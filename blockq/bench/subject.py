"""The model and the machine that a benchmark runs on."""

import logging
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from blockq.bench.peers import Driver, Peer, started
from blockq.bench.timing import time_queue
from blockq.bench.workloads import BenchRequest, Seeded
from blockq.producer.sdk.client import Client
from blockq.protocol.errors import SetupError
from blockq.settings.engine import ECHO_MODEL, EngineSettings, is_echo
from blockq.store.queue.roster import live_workers
from blockq.supervisor.local import PipelineClient
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan
from blockq.worker.model.load import load_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject:
    folder: Path
    tokenizer: Any
    config: Any
    end_tokens: list[int]
    context: int
    device: str
    dtype: str
    threads: int
    quantized: bool

    @classmethod
    def load(cls, settings: EngineSettings) -> "Subject":
        """Settles the dtype and the threads as a worker would, and keeps no weights."""
        if is_echo(settings.model):
            raise SetupError(f"the benchmark needs a model with a tokenizer, not {ECHO_MODEL}")
        loaded = load_model(settings)
        end = loaded.generation_config.eos_token_id
        return cls(
            folder=loaded.folder,
            tokenizer=loaded.tokenizer,
            config=loaded.config,
            end_tokens=[end] if isinstance(end, int) else list(end or ()),
            context=loaded.context,
            device=loaded.device.type,
            dtype=str(loaded.dtype).removeprefix("torch."),
            threads=torch.get_num_threads(),
            quantized=loaded.quantized or settings.quantize != "none",
        )

    def check(self, name: str, rows: Sequence[BenchRequest]) -> None:
        for number, row in enumerate(rows, 1):
            if row.length > self.context:
                raise SetupError(
                    f"request {number} of {name} has {row.length} tokens with its output, but the "
                    f"model's context is {self.context}; give another file, or --prompt-tokens"
                )

    def warm_up_rows(self) -> list[BenchRequest]:
        """Of several sizes, and with no prefix in common with any workload."""
        seeded, longest = Seeded(self.tokenizer, "warm-up"), min(self.context // 2, 256)
        return [
            BenchRequest(seeded.tokens(max(longest // size, 1)), 2 * size) for size in range(1, 9)
        ]

    def warm_up_like(self, row: BenchRequest) -> BenchRequest:
        """With other tokens, so that only its schema is ready afterwards, as it is for a peer."""
        tokens = Seeded(self.tokenizer, "like").tokens(min(len(row.tokens), 32))
        return replace(row, tokens=tokens, max_tokens=min(row.max_tokens, 2), at=0.0)

    @contextmanager
    def pipeline(self, plan: Plan) -> Iterator[tuple[Pipeline, Client]]:
        """A new pipeline: its code is warm, and its prefix cache has nothing of use."""
        with Pipeline(plan) as pipeline, PipelineClient(pipeline) as client:
            if plan.pipeline.workers != 0:
                time_queue(client, self.warm_up_rows())
            yield pipeline, client

    @contextmanager
    def peer(self, driver: Driver, longest: int) -> Iterator[Peer]:
        """Another engine on this model, warm, with room for sequences of `longest` tokens."""
        log.info("starting %s", driver.name)
        warm_up = self.warm_up_rows()
        common = {
            "model": str(self.folder),
            "dtype": self.dtype,
            "threads": self.threads,
            "end_tokens": self.end_tokens,
            "longest": max(longest, *(row.length for row in warm_up)),
        }
        with started(driver, common) as peer:
            peer.run(warm_up)
            yield peer


def describe_machine() -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    versions = {name: version(name) for name in ("blockq", "torch", "transformers", "redis")}
    return {
        "cpu": cpu,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), **versions},
    }


def describe_pipeline(pipeline: Pipeline) -> dict[str, Any]:
    worker, plan = live_workers(pipeline.link)[0], pipeline.plan
    engine = replace(plan.engine, upstream=None, upstream_api_key=None)  # these may be secrets
    ran = {name: getattr(worker, name) for name in ("device", "dtype", "batching", "path")}
    return {
        "versions": {"blockq": version("blockq")},
        "settings": vars(engine) | vars(plan.aggregator) | vars(plan.pipeline) | ran,
    }
