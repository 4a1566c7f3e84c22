"""Encodes images, each once, in the threads that prepare requests."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor

from blockq.protocol.errors import Unavailable, bad_field
from blockq.protocol.images import Image
from blockq.protocol.request import Request
from blockq.worker.engine.images.pixels import decode, open_picture
from blockq.worker.engine.turns import Turns
from blockq.worker.engine.work import checkpoint, current, turn
from blockq.worker.kernels.heap import trim_heap
from blockq.worker.model.families import VisionFamily
from blockq.worker.model.images.sizes import least_tokens, shrinking
from blockq.worker.model.images.tower import Tower
from blockq.worker.model.load import LoadedModel

_KEPT_BYTES = 128 << 20  # of embeddings: 50 of SmolVLM's largest images
_LARGE_PIXELS = 4_000_000


class Encoded(NamedTuple):
    digest: str
    tokens: list[int]  # that take the place of the chat template's mark
    values: Tensor  # an embedding for each of those tokens that is a placeholder
    grid: tuple[int, int] | None  # their rows and columns, for a model that goes by them


class ImageEncoder:
    """The tower and the engine's steps each use all the cores, so they take turns with them."""

    def __init__(
        self, loaded: LoadedModel, family: VisionFamily, processor: Any, placeholder: int
    ) -> None:
        self.encoded = 0  # images, since the start
        self._family, self._processor = family, processor
        self._placeholder = placeholder
        self._open = partial(Tower, loaded.folder, family, loaded.device, loaded.dtype)
        self._lock = threading.Lock()
        self._under_way = WeakValueDictionary[tuple[str | None, str], Turns]()
        self._kept: OrderedDict[tuple[str | None, str], Encoded] = OrderedDict()
        self._kept_bytes = 0
        self._closed = False

    @cached_property
    def tower(self) -> Tower:
        """A worker that gets no image never reads its weights."""
        return self._open(self._checkpoint)

    def least_tokens(self, image: Image) -> int:
        """From its header. Raises InvalidRequest."""
        size, options = open_picture(image).size, self._options(image)
        # Its orientation may be stored after its pixels.
        return min(least_tokens(self._processor, each, options) for each in (size, size[::-1]))

    def encode(self, image: Image, request: Request, fits: Callable[[int], None]) -> Encoded:
        """`fits` is told the number of tokens before the tower runs, and may raise."""
        key = request.cache_salt, image.digest()
        if not (found := self._recall(key)):
            with self._lock:
                same_image = self._under_way.setdefault(key, Turns())
            with turn(same_image):
                if not (found := self._recall(key)):
                    self._keep(key, found := self._encode(image, key[1], fits))
                    return found
        fits(len(found.tokens))
        return found

    def close(self) -> None:
        self._closed = True

    def _encode(self, image: Image, digest: str, fits: Callable[[int], None]) -> Encoded:
        self._checkpoint()
        width, height = open_picture(image).size
        large = width * height > _LARGE_PIXELS
        with turn(current().memory) if large else nullcontext():
            inputs = self._processed(image, large)
            if large:
                trim_heap()
        tokens = inputs["input_ids"][0].tolist()
        fits(len(tokens))
        tower = self.tower
        with turn(current().cores):
            values = tower.embed(inputs)
        if len(values) != (count := tokens.count(self._placeholder)):
            raise ValueError(f"the model gives {len(values)} embeddings for {count} image tokens")
        grid = None
        if self._family.grid:
            sides = inputs["image_grid_thw"][0] // self._processor.image_processor.merge_size
            grid = int(sides[1]), int(sides[2])
        with self._lock:
            self.encoded += 1
        return Encoded(digest, tokens, values, grid)

    def _processed(self, image: Image, large: bool) -> Any:
        processor, options = self._processor, self._options(image)
        picture = decode(image, partial(shrinking, processor, options=options) if large else None)
        try:
            return processor(
                images=[picture],
                text=[processor.image_token],
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        except ValueError as error:
            problem = f"is refused by the model's processor: {str(error)[:200]}"
            raise bad_field(image.field, problem) from None

    def _options(self, image: Image) -> dict[str, Any]:
        return dict(self._family.low) if image.detail == "low" else {}

    def _checkpoint(self) -> None:
        if self._closed:  # not the request's fault, so it must get no result from this worker
            raise Unavailable("the engine has closed")
        checkpoint()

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
