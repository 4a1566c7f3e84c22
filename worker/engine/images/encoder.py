"""Encodes images, one at a time and each once, in the threads that prepare requests."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from blockq.protocol.errors import Unavailable, bad_field
from blockq.protocol.fields import PRIORITIES, Priority
from blockq.protocol.images import Image
from blockq.protocol.request import Request
from blockq.worker.engine.images.fair_lock import FairLock
from blockq.worker.engine.images.pixels import decode
from blockq.worker.model.families import VisionFamily
from blockq.worker.model.images.tower import Tower
from blockq.worker.model.load import LoadedModel

_KEPT_BYTES = 128 << 20  # of embeddings: 50 of SmolVLM's largest images
_TURN_SECONDS = 0.1  # after which the tower lets a step in, once its layer is done


class Encoded(NamedTuple):
    digest: str
    tokens: list[int]  # that take the place of the chat template's mark
    values: Tensor  # an embedding for each of those tokens that is a placeholder
    grid: tuple[int, int] | None  # their rows and columns, for a model that goes by them


class ImageEncoder:
    """The tower and the engine's steps each use all the cores, so they take turns with `cores`."""

    def __init__(
        self, loaded: LoadedModel, family: VisionFamily, processor: Any, placeholder: int
    ) -> None:
        self.cores = FairLock()
        self.encoded = 0  # images, since the start
        self._family, self._processor = family, processor
        self._placeholder = placeholder
        self._open = partial(Tower, loaded.folder, family, loaded.device, loaded.dtype)
        self._line = FairLock()
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[str | None, str], Encoded] = OrderedDict()
        self._kept_bytes = 0
        self._turn_ends = 0.0
        self._closed = False

    @cached_property
    def tower(self) -> Tower:
        """A worker that gets no image never reads its weights."""
        return self._open(self._between_layers)

    def encode(self, image: Image, request: Request, fits: Callable[[int], None]) -> Encoded:
        """`fits` is told the number of tokens before the tower runs, and may raise."""
        key = request.cache_salt, image.digest()
        if not (found := self._recall(key)):
            with self._line.turn(PRIORITIES.index(request.priority)):
                if not (found := self._recall(key)):
                    self._keep(key, found := self._encode(image, key[1], fits))
                    return found
        fits(len(found.tokens))
        return found

    def waiting(self, priority: Priority) -> int:
        return self._line.waiting(PRIORITIES.index(priority))

    def close(self) -> None:
        self._closed = True

    def _encode(self, image: Image, digest: str, fits: Callable[[int], None]) -> Encoded:
        self._check_open()
        picture, processor = decode(image), self._processor
        options = self._family.low if image.detail == "low" else {}
        try:
            inputs = processor(
                images=[picture],
                text=[processor.image_token],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        except ValueError as error:
            problem = f"is refused by the model's processor: {str(error)[:200]}"
            raise bad_field(image.field, problem) from None
        tokens = inputs["input_ids"][0].tolist()
        fits(len(tokens))
        with self.cores.turn():
            self._turn_ends = time.monotonic() + _TURN_SECONDS
            values = self.tower.embed(inputs)
        if len(values) != (count := tokens.count(self._placeholder)):
            raise ValueError(f"the model gives {len(values)} embeddings for {count} image tokens")
        grid = None
        if self._family.grid:
            sides = inputs["image_grid_thw"][0] // processor.image_processor.merge_size
            grid = int(sides[1]), int(sides[2])
        self.encoded += 1
        return Encoded(digest, tokens, values, grid)

    def _between_layers(self) -> None:
        self._check_open()
        if time.monotonic() >= self._turn_ends:
            self.cores.pause()
            self._turn_ends = time.monotonic() + _TURN_SECONDS

    def _check_open(self) -> None:
        if self._closed:  # not the request's fault, so it must get no result from this worker
            raise Unavailable("the engine has closed")

    def _recall(self, key: tuple[str | None, str]) -> Encoded | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def _keep(self, key: tuple[str | None, str], encoded: Encoded) -> None:
        with self._lock:
            self._kept[key] = encoded
            self._kept_bytes += encoded.values.nbytes
            while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
                self._kept_bytes -= self._kept.popitem(last=False)[1].values.nbytes
