"""Drives an engine as the worker's service does."""

import itertools
import os
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from blockq.protocol.request import parse_request
from blockq.protocol.result import Piece
from blockq.settings.engine import EngineSettings
from blockq.worker.engine.contract import Failed, Finished, Streamed, Task
from blockq.worker.engine.local.startup import build_local_engine, continuous_engine, padded_engine
from blockq.worker.engine.sampling.on_device import TorchSampler
from blockq.worker.model.load import load_model
from blockq.worker.model.paths import build_runner

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("continuous", "dynamic", "static")
DEVICE = os.environ.get("TEST_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")

_keys = itertools.count()


@dataclass
class Outcome:
    end: Finished | Failed | None = None
    pieces: list[Piece] = field(default_factory=list)

    @property
    def texts(self):
        return [choice["text"] for choice in self.end.choices]

    @property
    def text(self):
        return self.texts[0]

    @property
    def tokens(self):
        """Of the first variant of a request with `logprobs`."""
        return [entry["token_id"] for entry in self.end.choices[0]["logprobs"]]

    def streamed(self, index=0):
        return "".join(piece.text for piece in self.pieces if piece.index == index)


class RunsAhead:
    """Makes a CPU's runner look like a GPU's, so that the engine overlaps its steps."""

    def __init__(self, runner):
        self._runner, self._sampled, self.calls = runner, None, []

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def feed(self, sampled):
        self._sampled = sampled.tolist()

    def forward(self, chunks):
        sampled, self._sampled = self._sampled, None
        self.calls.append("forward" if sampled is None else "ahead")
        known = [[token if token >= 0 else sampled[~token] for token in c.tokens] for c in chunks]
        return self._runner.forward(
            [replace(c, tokens=own) for c, own in zip(chunks, known, strict=True)]
        )


def build(model, device=DEVICE, **given):
    """The device `like-cuda` is the CPU, with every branch of the engine that a GPU takes."""
    # With speculation, the count of steps would depend on their times.
    given = {"dtype": "float32", "threads": 1, "speculate": "off"} | given
    if device == "cuda":  # many engines live at once
        given = {"kv_memory_mb": 512, "step_tokens": 512, "max_sequences": 128} | given
    if device != "like-cuda":
        return build_local_engine(EngineSettings(model=model, device=device, **given))
    settings = EngineSettings(model=model, device="cpu", cuda_path="torch", **given)
    loaded = load_model(settings)
    if settings.batching == "continuous" and (runner := build_runner(loaded, settings)):
        return continuous_engine(loaded, RunsAhead(runner), settings)
    engine = padded_engine(loaded, settings)
    engine._sampler = TorchSampler()
    return engine


def build_tight(model, pages, **settings):
    """With about that many pages of KV memory."""
    pages_a_mib = build(model, kv_memory_mb=8)._runner.page_count / 8
    return build(model, kv_memory_mb=pages / pages_a_mib, **settings)


def task(prefix_text=None, published=None, **fields):
    if prefix_text is not None:
        fields["prefix"] = "name"
    return Task(next(_keys), parse_request(fields), prefix_text, published=published or {})


def add(engine, *rows):
    tasks = [task(**row) for row in rows]
    engine.add([engine.prepare(each) for each in tasks])
    return {each.key: Outcome() for each in tasks}


def step(engine, outcomes):
    for event in engine.step():
        outcome = outcomes[event.key]
        assert outcome.end is None
        if isinstance(event, Streamed):
            outcome.pieces.append(event.piece)
        else:
            outcome.end = event


def finish(engine, outcomes):
    while engine.busy():
        step(engine, outcomes)
    return list(outcomes.values())


def run(engine, *rows):
    return finish(engine, add(engine, *rows))


def one(engine, **fields):
    return run(engine, fields)[0]
