"""Decodes an image, once its header has shown that it is within the limits."""

import io
import re
import warnings
from collections.abc import Callable

from PIL import ExifTags
from PIL import Image as Pillow

from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.images import Image, format_of
from blockq.worker.engine.work import checkpoint
from blockq.worker.model.images.sizes import Shrinking, Size

# Pillow warns only of sizes that are over the limit here as well.
warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)

_STRIP_PIXELS = 1 << 20
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")  # its mark, and its header's length
# By a photo's orientation, as Exif numbers them.
_TURNED = {
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}
_SIDEWAYS, _FROM_THE_END = (5, 6, 7, 8), (3, 4, 7, 8)


class _File(io.BytesIO):
    def read(self, size: int | None = -1, /) -> bytes:
        checkpoint()
        return super().read(size)


def open_picture(image: Image) -> Pillow.Image:
    """Reads only the header. Raises InvalidRequest."""
    content = image.content()
    try:
        picture = Pillow.open(_File(content), formats=[format_of(image.field, content)])
    except (Pillow.DecompressionBombError, Pillow.DecompressionBombWarning):
        raise _too_large(image, "is too large") from None
    except Exception:  # each format's reader has errors of its own
        raise bad_field(image.field, "has a damaged header", Code.MALFORMED) from None
    width, height = picture.size
    if width * height > limits.IMAGE_PIXELS:
        raise _too_large(image, f"has {width} x {height} pixels")
    if picture.format == "WEBP" and width * height > limits.WEBP_PIXELS:
        raise _too_large(image, f"is a WebP of {width} x {height} pixels", limits.WEBP_PIXELS)
    scans = len(_JPEG_SCAN.findall(content)) if picture.format in ("JPEG", "MPO") else 0
    if scans > limits.JPEG_SCANS:
        problem = f"is a JPEG of {scans} scans; the limit is {limits.JPEG_SCANS}"
        raise bad_field(image.field, problem, Code.TOO_LARGE)
    if max(width, height) > limits.IMAGE_ASPECT * min(width, height):
        problem = f"has {width} x {height} pixels; one side may be at most "
        raise bad_field(image.field, f"{problem}{limits.IMAGE_ASPECT} times the other")
    return picture


def decode(
    image: Image, shrinking: Callable[[Size], Shrinking | None] | None = None
) -> Pillow.Image:
    """As a viewer shows it: upright, in RGB, on white. Raises InvalidRequest.

    `shrinking` is told its upright size, and says how to scale it.
    """
    picture = open_picture(image)
    try:
        picture.load()
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
        width, height = picture.size[::-1] if orientation in _SIDEWAYS else picture.size
        size, resample = (shrinking and shrinking((width, height))) or ((width, height), None)
        # In strips, so that the whole is in memory only once. Pillow too scales the width first.
        narrow, rows = Pillow.new("RGB", (size[0], height)), max(_STRIP_PIXELS // width, 1)
        for top in range(0, height, rows):
            checkpoint()
            strip = _on_white(_upright(picture, orientation, top, min(top + rows, height)))
            narrow.paste(strip.resize((size[0], strip.height), resample), (0, top))
        picture.close()
        return narrow.resize(size, resample)
    except Exception as error:
        problem = f"cannot be decoded: {str(error)[:200]}"
        raise bad_field(image.field, problem, Code.MALFORMED) from None


def _upright(picture: Pillow.Image, orientation: int, top: int, bottom: int) -> Pillow.Image:
    """These rows of the upright image."""
    width, height = picture.size
    if orientation in _FROM_THE_END:
        end = width if orientation in _SIDEWAYS else height
        top, bottom = end - bottom, end - top
    box = (top, 0, bottom, height) if orientation in _SIDEWAYS else (0, top, width, bottom)
    strip = picture.crop(box)
    return strip.transpose(_TURNED[orientation]) if orientation in _TURNED else strip


def _on_white(picture: Pillow.Image) -> Pillow.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        picture = picture.point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        white = Pillow.new("RGBA", picture.size, "white")
        picture = Pillow.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def _too_large(image: Image, problem: str, most: int = limits.IMAGE_PIXELS) -> InvalidRequest:
    return bad_field(image.field, f"{problem}; the limit is {most} pixels", Code.TOO_LARGE)
