"""The counter of tokens for a model that embeds, reranks or classifies. It needs torch."""

import torch

from blockq.protocol.kinds import wrong_model
from blockq.protocol.request import Request
from blockq.worker.engine.pooling.reader import Reader
from blockq.worker.model.pooling.load import load_pooling_model


class PooledTokens:
    exact = True

    def __init__(self, model: str) -> None:
        loaded = load_pooling_model(model, torch.device("cpu"))  # its weights are only mapped
        self._model, self._kinds, self._tokenizer = model, loaded.kinds, loaded.tokenizer
        self._reader = Reader(loaded.tokenizer, loaded.setup, loaded.longest, loaded.vocabulary)

    def tokens(self, request: Request) -> list[int]:
        if request.kind not in self._kinds:
            raise wrong_model(self._model, self._kinds, request.kind, min(request.inputs))
        return self._reader.read(request)[0].ids

    def text(self, request: Request) -> str:
        return str(self._tokenizer.decode(self.tokens(request)))

    def close(self) -> None:
        """It holds nothing."""
