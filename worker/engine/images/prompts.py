"""Turns a chat with images into tokens, and into the embeddings that some of them stand for."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blockq.protocol.errors import bad_field
from blockq.protocol.images import images_of
from blockq.worker.engine.contract import Task, refuse
from blockq.worker.engine.images.encoder import Encoded, ImageEncoder
from blockq.worker.engine.text.chat import ChatTemplate
from blockq.worker.engine.text.encoder import Prompt, PromptEncoder
from blockq.worker.model.families import VisionFamily
from blockq.worker.model.images.inputs import Embeddings, Grid, ImageInputs
from blockq.worker.model.load import LoadedModel


class ImagePrompts:
    def __init__(
        self, loaded: LoadedModel, config: Any, family: VisionFamily, processor: Any
    ) -> None:
        self.images = ImageEncoder(loaded, family, processor, config.image_token_id)
        tokenizer = processor.tokenizer
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
        self._mark_text = str(processor.image_token)
        self._chat = ChatTemplate(tokenizer, self._mark_text)
        (self._mark,) = loaded.tokenizer.encode(self._mark_text, add_special_tokens=False)
        self._placeholder = self._stand_in = config.image_token_id
        if family.padded:
            self._stand_in = config.get_text_config().pad_token_id

    def encode(self, task: Task, text: PromptEncoder) -> Prompt:
        request = task.request
        refuse(request, ["prompt_logprobs"], "cannot be combined with images")
        images = list(images_of(request.messages))
        prompt = text.encode_chat(task, self._chat)
        marks = [at for at, token in enumerate(prompt.tokens) if token == self._mark]
        if len(marks) > len(images):
            problem = f"holds {self._mark_text!r} in its text, which this model takes for an image"
            raise bad_field("messages", problem)
        if len(marks) < len(images):
            raise bad_field("messages", "has images that the model's chat template leaves out")
        length = len(prompt.tokens)
        least = sum(self.images.least_tokens(image) - 1 for image in images)
        text.check_length("messages", length + least)  # before any of them is decoded

        def fits(count: int) -> None:
            nonlocal length
            length += count - 1
            text.check_length("messages", length)

        encoded = [self.images.encode(image, request, fits) for image in images]
        return self._expanded(prompt, marks, encoded)

    def _expanded(self, prompt: Prompt, marks: list[int], encoded: list[Encoded]) -> Prompt:
        tokens: list[int] = []
        embeddings, digests, after = [], [], 0
        for mark, image in zip(marks, encoded, strict=True):
            tokens += prompt.tokens[after:mark]
            start, after = len(tokens), mark + 1
            at = [n for n, token in enumerate(image.tokens, start) if token == self._placeholder]
            tokens += (self._stand_in if own == self._placeholder else own for own in image.tokens)
            embeddings.append(Embeddings(at, image.values))
            digests.append((at[0], image.digest))
        tokens += prompt.tokens[after:]
        grid = None
        if (axes := self.images.tower.axes) is not None:
            shapes = [image.grid for image in encoded if image.grid]
            grid = Grid(_places(len(tokens), [at for at, _ in digests], shapes), axes)
        image_inputs = ImageInputs(embeddings, grid)
        return dataclasses.replace(
            prompt, tokens=tokens, images=tuple(digests), image_inputs=image_inputs
        )


def _places(length: int, starts: Sequence[int], shapes: Sequence[tuple[int, int]]) -> Tensor:
    places = torch.arange(length).repeat(3, 1)
    for start, (rows, columns) in zip(starts, shapes, strict=True):
        cells = torch.arange(count := rows * columns)
        within = torch.stack([0 * cells, cells // columns, cells % columns])
        places[:, start : start + count] = places[0, start] + within
        places[:, start + count :] -= count - max(rows, columns)
    return places
