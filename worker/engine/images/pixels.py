"""Decodes an image, once its header has shown that it is within the limits."""

import io
import warnings

from PIL import Image as Pillow
from PIL import ImageOps

from blockq.protocol import limits
from blockq.protocol.errors import Code, InvalidRequest, bad_field
from blockq.protocol.images import Image, format_of

# Pillow warns only of sizes that are over the limit here as well.
warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)


def open_picture(image: Image) -> Pillow.Image:
    """Reads only the header. Raises InvalidRequest."""
    content = image.content()
    try:
        picture = Pillow.open(io.BytesIO(content), formats=[format_of(image.field, content)])
    except (Pillow.DecompressionBombError, Pillow.DecompressionBombWarning):
        raise _too_large(image, "is too large") from None
    except Exception:  # each format's reader has errors of its own
        raise bad_field(image.field, "has a damaged header", Code.MALFORMED) from None
    width, height = picture.size
    if width * height > limits.IMAGE_PIXELS:
        raise _too_large(image, f"has {width} x {height} pixels")
    if max(width, height) > limits.IMAGE_ASPECT * min(width, height):
        problem = f"has {width} x {height} pixels; one side may be at most "
        raise bad_field(image.field, f"{problem}{limits.IMAGE_ASPECT} times the other")
    return picture


def decode(image: Image) -> Pillow.Image:
    """As a viewer shows it: upright, in RGB, on white. Raises InvalidRequest."""
    picture = open_picture(image)
    try:
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
            picture = picture.point(lambda value: value / 257).convert("L")
        if picture.has_transparency_data:
            white = Pillow.new("RGBA", picture.size, "white")
            picture = Pillow.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")
    except Exception as error:
        problem = f"cannot be decoded: {str(error)[:200]}"
        raise bad_field(image.field, problem, Code.MALFORMED) from None


def _too_large(image: Image, problem: str) -> InvalidRequest:
    limit = f"the limit is {limits.IMAGE_PIXELS} pixels"
    return bad_field(image.field, f"{problem}; {limit}", Code.TOO_LARGE)
