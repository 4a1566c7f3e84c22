"""The images in a request's messages. Nothing here decodes one, or opens what it names."""

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from blockq.protocol import limits
from blockq.protocol.chat import Json
from blockq.protocol.errors import Code, InvalidRequest, bad_field, shown

_DETAILS = ("auto", "low", "high", "original")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SIGNATURES = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "gif": re.compile(rb"GIF8[79]a"),
}
# Of its digest, that stand for an image where no model counts: a few hundred tokens.
_REPEATS = 12


class Image(NamedTuple):
    field: str  # where it is in the request
    url: str
    detail: str

    def content(self) -> bytes:
        """The bytes of its file. Raises InvalidRequest."""
        if not (start := _DATA_URL.match(self.url)):
            problem = (
                f"must be a data URL, as in 'data:image/png;base64,...', not {shown(self.url)}: "
                "blockq fetches no URL, and opens no file that a text names. For a local image, "
                "give the SDK a pathlib.Path, bytes or a Pillow image, or give `blockq run` --image"
            )
            raise bad_field(self.field, problem, Code.UNSUPPORTED)
        digits = self.url[start.end() :]
        for space in "\n\r":  # many encoders wrap their lines
            digits = digits.replace(space, "")
        if (size := len(digits) * 3 // 4 - digits[-2:].count("=")) > limits.IMAGE_BYTES:
            raise too_many_bytes(self.field, size)
        try:
            return base64.b64decode(digits, validate=True)
        except ValueError:
            raise bad_field(self.field, "is not valid base64", Code.MALFORMED) from None

    def check(self, detail_field: str) -> None:
        if self.detail not in _DETAILS:
            problem = f"must be one of {', '.join(_DETAILS)}, not {shown(self.detail)}"
            raise bad_field(detail_field, problem)
        format_of(self.field, self.content())

    def digest(self) -> str:
        """Equal for images that a model sees alike."""
        return hashlib.sha256(bytes([self.detail == "low"]) + self.content()).hexdigest()


def has_images(messages: Iterable[Json] | None) -> bool:
    """Once a message is checked, only one with images has a list for its content."""
    return any(isinstance(message["content"], list) for message in messages or ())


def images_of(messages: Iterable[Json] | None) -> Iterator[Image]:
    for at, message in enumerate(messages or ()):
        if isinstance(parts := message["content"], list):
            for place, part in enumerate(parts):
                if part["type"] == "image_url":
                    yield _image(f"messages[{at}].content[{place}].image_url", part)


def check_images(messages: Iterable[Json]) -> None:
    images = list(images_of(messages))
    if len(images) > limits.IMAGES:
        raise too_many_images()
    for image in images:
        image.check(f"{image.field}.detail")


def format_of(field: str, content: bytes) -> str:
    """By its first bytes, since names and media types are often wrong. Raises InvalidRequest."""
    for name, signature in _SIGNATURES.items():
        if signature.match(content):
            return name
    raise bad_field(field, "is not a PNG, JPEG, WebP or GIF image", Code.UNSUPPORTED)


def data_url(field: str, content: bytes) -> str:
    return f"data:image/{format_of(field, content)};base64,{base64.b64encode(content).decode()}"


def too_many_bytes(field: str, size: int) -> InvalidRequest:
    problem = f"is an image of {size} bytes; the limit is {limits.IMAGE_BYTES}"
    return bad_field(field, problem, Code.TOO_LARGE)


def too_many_images() -> InvalidRequest:
    return bad_field("messages", f"holds more than {limits.IMAGES} images", Code.TOO_LARGE)


def text_of(message: Json) -> str:
    """For people to read."""
    if isinstance(content := message["content"], str):
        return content
    return "\n".join(part.get("text", "[image]") for part in content)


def outline_of(message: Json) -> str:
    """A text to count and sort by. Messages that start with the same image start alike in it."""
    if isinstance(content := message["content"], str):
        return content
    return "".join(
        part["text"] if "text" in part else _image("messages", part).digest() * _REPEATS
        for part in content
    )


def _image(field: str, part: Json) -> Image:
    return Image(field, part["image_url"]["url"], part["image_url"].get("detail", "auto"))
