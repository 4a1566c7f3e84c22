"""Checks requests and turns them into tokens as a worker would, without a model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from transformers import GenerationConfig

from blockq.protocol.fields import Kind, wrong_model
from blockq.protocol.images import has_images, outline_of
from blockq.protocol.request import Request
from blockq.worker.engine.contract import Task
from blockq.worker.engine.local.preparer import Preparer
from blockq.worker.engine.pooling.tokenizer import InputTokenizer
from blockq.worker.model.load import LoadedModel, context_length, load_tokenizer
from blockq.worker.model.pooling import load_pooling_model
from blockq.worker.model.source.sentence_transformers.modules import pools

PrefixOf = Callable[[Request], str | None]  # gives the text of a request's named prompt


@dataclass
class ModelTokens:
    model: str
    kinds: tuple[Kind, ...]
    tokenizer: Any
    encode: Callable[[Request], list[int]]
    close: Callable[[], None] = lambda: None
    exact: bool = True

    def tokens(self, request: Request) -> list[int]:
        if request.kind not in self.kinds:
            raise wrong_model(self.model, self.kinds, request.kind, min(request.inputs))
        return self.encode(request)

    def text(self, request: Request) -> str:
        return str(self.tokenizer.decode(self.tokens(request)))


def token_counter(model: str, prefix_of: PrefixOf) -> ModelTokens:
    return _of_pooling_model(model) if pools(model) else _of_writer(model, prefix_of)


def _of_pooling_model(model: str) -> ModelTokens:
    loaded = load_pooling_model(model, torch.device("cpu"))  # its weights are only mapped
    inputs = InputTokenizer(loaded.tokenizer, loaded.setup, loaded.longest, loaded.vocabulary)
    return ModelTokens(
        model, loaded.kinds, loaded.tokenizer, lambda each: inputs.read(each).text.ids
    )


def _of_writer(model: str, prefix_of: PrefixOf) -> ModelTokens:
    tokenizer, config = load_tokenizer(model)
    without_weights = LoadedModel(
        stored=None,
        tokenizer=tokenizer,
        config=config,
        generation_config=GenerationConfig.from_model_config(config),
        device=torch.device("cpu"),
        dtype=torch.float32,
        context=context_length(config),
        identity=model,
        folder=Path(model),
    )
    preparer = Preparer(without_weights, without_weights.context)

    def encode(request: Request) -> list[int]:
        if has_images(request.messages):  # their tokens are known only once they are decoded
            turns = [turn | {"content": outline_of(turn)} for turn in request.messages or ()]
            request = replace(request, messages=turns)
        return preparer.prepare(Task(0, request, prefix_of(request))).prompt.tokens

    return ModelTokens(model, ("generate",), tokenizer, encode, preparer.close)
