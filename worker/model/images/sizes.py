"""What a processor will make of an image, from its size alone."""

from typing import Any, NamedTuple

from blockq.worker.model.stock import private

Size = tuple[int, int]  # width and height


class Shrinking(NamedTuple):
    size: Size
    resample: int  # one of Pillow's filters


def least_tokens(processor: Any, size: Size, options: dict[str, Any]) -> int:
    """Without those that frame the image or its tiles. 0 if the processor will refuse it."""
    try:
        return private.image_tokens(processor, size, options)
    except ValueError:
        return 0


def shrinking(processor: Any, size: Size, options: dict[str, Any]) -> Shrinking | None:
    """The processor's first step, if it gives the same for an image that has had it already.

    The processor would first make three copies of the whole image.
    """
    images = processor.image_processor
    try:
        smaller = private.first_size(images, size, options)
        if smaller and smaller < size and private.first_size(images, smaller, options) == smaller:
            return Shrinking(smaller, images.resample)
    except ValueError:
        pass
    return None
