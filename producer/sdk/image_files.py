"""Turns the paths, bytes and Pillow images in a caller's messages into data URLs.

A text never opens a file, since messages are often other people's and JSON can carry any text.
"""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from blockq.protocol import images, limits
from blockq.protocol.errors import Code, bad_field, shown

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")

ImageReader = Callable[[str, str], bytes]  # takes the field, for errors, and the file's name
_reader = ContextVar[ImageReader]("image_reader")


@contextmanager
def images_from(reader: ImageReader) -> Iterator[None]:
    """Inside, this thread opens no image file: a kept job's are on the machine of its client."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def with_image_data(fields: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Raises InvalidRequest. Whatever has the wrong shape is left for `parse_request`."""
    if not isinstance(messages := fields.get("messages"), list | tuple):
        return fields
    turns, count = list(messages), 0
    for at, turn in enumerate(turns):
        if isinstance(turn, dict) and isinstance(turn.get("content"), list | tuple):
            parts = list(turn["content"])
            for place, part in enumerate(parts):
                if isinstance(part, dict) and part.get("type") == "image_url":
                    if (count := count + 1) > limits.IMAGES:
                        raise images.too_many_images()
                    parts[place] = _part(f"messages[{at}].content[{place}].image_url", part)
            turns[at] = turn | {"content": parts}
    return {**fields, "messages": turns}


def _part(field: str, part: dict[str, Any]) -> dict[str, Any]:
    given = part.get("image_url")
    image = given if isinstance(given, dict) else {"url": given}
    source = image.get("url")
    pillow = sys.modules.get("PIL.Image")  # the plain install lacks it
    if isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
    elif isinstance(source, os.PathLike):
        content = _reader.get(read_image)(field, os.fsdecode(source))
    elif pillow and isinstance(source, pillow.Image):
        content = picture_bytes(field, source)
    else:
        return part
    if len(content) > limits.IMAGE_BYTES:
        raise images.too_many_bytes(field, len(content))
    return part | {"image_url": image | {"url": images.data_url(field, content)}}


def read_image(field: str, name: str) -> bytes:
    try:
        found = os.stat(path := os.path.expanduser(name))
        if stat.S_ISREG(found.st_mode) and found.st_size <= limits.IMAGE_BYTES:
            with open(path, "rb") as file:
                return file.read(limits.IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise bad_field(field, f"names {shown(name)}, which cannot be read: {cause}") from None
    if stat.S_ISREG(found.st_mode):
        raise images.too_many_bytes(field, found.st_size)
    raise bad_field(field, f"names {shown(name)}, which is not a file")


def picture_bytes(field: str, picture: Any) -> bytes:
    """Without loss if that fits, which a camera's photo does not."""
    if picture.width * picture.height > limits.IMAGE_PIXELS:
        problem = f"has {picture.width} x {picture.height} pixels; the limit is "
        raise bad_field(field, f"{problem}{limits.IMAGE_PIXELS} pixels", Code.TOO_LARGE)
    try:
        picture.load()
        exif = picture.getexif()  # by which the worker turns it upright
        if picture.mode.startswith("I") and picture.mode not in _PNG_MODES:
            picture = picture.convert("I").convert("I;16")
        elif picture.mode not in _PNG_MODES:
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
        picture.save(file := io.BytesIO(), "PNG", exif=exif, compress_level=1)
        if file.tell() > limits.IMAGE_BYTES and picture.mode in ("L", "RGB"):
            picture.save(file := io.BytesIO(), "JPEG", exif=exif, quality=95)
    except Exception as error:  # each format's reader has errors of its own
        problem = f"is an image that cannot be read: {str(error)[:200]}"
        raise bad_field(field, problem, Code.MALFORMED) from None
    return file.getvalue()
