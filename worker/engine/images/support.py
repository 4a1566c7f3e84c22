"""Decides whether a model gets images, and says why not."""

import copy
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig

from blockq.protocol.errors import Code, bad_field
from blockq.protocol.images import images_of
from blockq.worker.engine.contract import Task
from blockq.worker.engine.text.encoder import Prompt, PromptEncoder
from blockq.worker.model.families import VISION, VisionFamily
from blockq.worker.model.load import LoadedModel
from blockq.worker.model.runner import Runner
from blockq.worker.model.source.hub import one_line

if TYPE_CHECKING:
    from blockq.worker.engine.images.prompts import ImagePrompts

logger = logging.getLogger(__name__)


class CannotSee(Exception):
    """Why a model gets no images. It completes a sentence that begins with the model's name."""


@dataclass(frozen=True, slots=True)
class NoImages:
    reason: str = "this model reads only text"

    def encode(self, task: Task, text: PromptEncoder) -> Prompt:
        field = next(images_of(task.request.messages)).field
        raise bad_field(field, f"is an image, but {self.reason}", Code.UNSUPPORTED)


def image_prompts(
    name: str, loaded: LoadedModel, runner: Runner | None
) -> "ImagePrompts | NoImages":
    """A model that cannot have images still answers text."""
    config = loaded.config
    if config.model_type.endswith("_text") and loaded.folder.is_dir():  # it may be a part of one
        config = AutoConfig.from_pretrained(loaded.folder, trust_remote_code=False)
    try:
        return _open(name, loaded, config, runner)
    except CannotSee as reason:
        if getattr(config, "vision_config", None):
            logger.warning("images are refused: %s %s", name, reason)
        return NoImages(f"the model {name!r} {reason}")


def vision_family(config: Any) -> VisionFamily:
    """Raises CannotSee."""
    kind, vision = config.model_type, getattr(config, "vision_config", None)
    if vision is None:
        raise CannotSee("reads only text")
    if kind == "gemma3" or getattr(config.get_text_config(), "use_bidirectional_attention", None):
        need = "attention in both directions within an image"
    elif getattr(vision, "deepstack_visual_indexes", None):
        need = "an image's features in several layers"
    elif kind in VISION:
        return VISION[kind]
    else:
        need = f"code for the images of {kind} models"
    raise CannotSee(f"needs {need}, which blockq lacks; serve it elsewhere and use --upstream")


def _open(name: str, loaded: LoadedModel, config: Any, runner: Runner | None) -> "ImagePrompts":
    family = vision_family(config)
    if runner is None:
        raise CannotSee("runs in padded batches, and images need --batching continuous")
    if not runner.takes_embeddings:
        raise CannotSee("gets images on a GPU only with --cuda-path torch")
    try:  # only now, since these imports would slow the start of every other model
        from blockq.worker.engine.images.prompts import ImagePrompts
        from blockq.worker.model.images.processor import load_processor

        processor = load_processor(name, loaded.folder, family, copy.deepcopy(loaded.tokenizer))
        return ImagePrompts(loaded, config, family, processor)
    except Exception as error:  # transformers and its file readers share no base class
        raise CannotSee(f"has no image processor that loads ({one_line(error)})") from error
