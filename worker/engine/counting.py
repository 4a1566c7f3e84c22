"""Checks requests and turns them into tokens as a worker would, without a model's weights."""

from collections.abc import Callable
from pathlib import Path

import torch
from msgspec.structs import replace
from transformers import GenerationConfig

from blockq.protocol.images import has_images, outline_of
from blockq.protocol.kinds import wrong_model
from blockq.protocol.request import Request
from blockq.worker.engine.contract import Task
from blockq.worker.engine.local.preparer import Preparer
from blockq.worker.engine.pooling.counting import PooledTokens
from blockq.worker.model.load import LoadedModel, context_length, load_tokenizer
from blockq.worker.model.pooling.files import pools


def token_counter(
    model: str, prefix_of: Callable[[Request], str | None]
) -> "ModelTokens | PooledTokens":
    """`prefix_of` gives the text of a request's named prompt."""
    return PooledTokens(model) if pools(model) else ModelTokens(model, prefix_of)


class ModelTokens:
    exact = True

    def __init__(self, model: str, prefix_of: Callable[[Request], str | None]) -> None:
        self._tokenizer, config = load_tokenizer(model)
        without_weights = LoadedModel(
            stored=None,
            tokenizer=self._tokenizer,
            config=config,
            generation_config=GenerationConfig.from_model_config(config),
            device=torch.device("cpu"),
            dtype=torch.float32,
            context=context_length(config),
            identity=model,
            folder=Path(model),
        )
        self._preparer = Preparer(without_weights, without_weights.context)
        self._model, self._prefix_of = model, prefix_of

    def tokens(self, request: Request) -> list[int]:
        if request.kind != "generate":
            raise wrong_model(self._model, ["generate"], request.kind, min(request.inputs))
        if has_images(request.messages):  # their tokens are known only once they are decoded
            turns = [turn | {"content": outline_of(turn)} for turn in request.messages or ()]
            request = replace(request, messages=turns)
        task = Task(0, request, self._prefix_of(request))
        return self._preparer.prepare(task).prompt.tokens

    def close(self) -> None:
        self._preparer.close()

    def text(self, request: Request) -> str:
        return str(self._tokenizer.decode(self.tokens(request)))
