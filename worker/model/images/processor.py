"""A model's processor from transformers, which says how an image becomes pixels and tokens."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from blockq.worker.model.families import VisionFamily
from blockq.worker.model.stock import private


def load_processor(name: str, folder: Path, family: VisionFamily, tokenizer: Any) -> Any:
    """Tries the cache before the hub. It may change `tokenizer`."""
    # It goes without its parts for video and sound, which would need torchvision.
    kind = private.with_optional_parts(getattr(transformers, family.processor))
    if Path(name).expanduser().is_dir():
        return _load(kind, str(folder), tokenizer)
    with suppress(OSError):
        return _load(kind, str(folder), tokenizer)
    return _load(kind, name, tokenizer)


def _load(kind: Any, place: str, tokenizer: Any) -> Any:
    images = private.read_image_processor(place)
    saved, _ = kind.get_processor_dict(place)
    known = inspect.signature(kind.__init__).parameters
    options = {key: value for key, value in saved.items() if key in known}
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": images}
    return kind(**options | parts | {"tokenizer": tokenizer})
