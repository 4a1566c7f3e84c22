"""Loads a model and its tokenizer, and settles the device, the dtype and the threads.

pooling.py loads embedders, rerankers and classifiers by the same means.
"""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig

from blockq.protocol.errors import SetupError
from blockq.settings.engine import EngineSettings
from blockq.worker.kernels.cpu import BF16_LEVEL, allowed_levels, wants_onednn
from blockq.worker.kernels.grouped import GroupedWeight
from blockq.worker.kernels.levels import supported_levels
from blockq.worker.model import machine
from blockq.worker.model.cuda.device import choose_device
from blockq.worker.model.cuda.weights import move_weights
from blockq.worker.model.source import checkpoint
from blockq.worker.model.source.adapters import Adapter, base_of, read_adapter
from blockq.worker.model.source.gguf.find import find_gguf
from blockq.worker.model.source.hub import ModelFiles, loading, local_folder, open_model
from blockq.worker.model.source.mapped import (
    fetch_safetensors,
    read_mapped,
    read_mixture,
    stacked_fingerprint,
)
from blockq.worker.model.source.quantized.layers import is_quantized, read_quantized
from blockq.worker.model.stock import private
from blockq.worker.model.stock.adapters import attach_adapters
from blockq.worker.model.stock.assemble import assembled_fingerprint
from blockq.worker.model.stock.packing import rope_settings
from blockq.worker.model.stock.pretrained import (
    auto_class,
    load_stored,
    load_whole,
    model_class,
    read_chat_tokenizer,
    read_config,
)
from blockq.worker.model.stock.stand_in import StandIn, stored_weight

logger = logging.getLogger(__name__)

_CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048


class _Opened(NamedTuple):
    stored: Any
    tokenizer: Any
    folder: Path
    reader: Callable[[torch.dtype], Any] | None = None


@dataclass
class LoadedModel:
    stored: Any  # the transformers model as its files have it: mapped, so not yet in memory
    tokenizer: Any
    config: Any
    generation_config: Any
    device: torch.device
    dtype: torch.dtype
    context: int
    identity: str  # the same for the same weights, wherever they lie and however they run
    folder: Path  # or a GGUF file
    quantized: bool = False  # in its files
    reader: Callable[[torch.dtype], Any] | None = None  # unless transformers reads the files
    to_fp8: bool = False  # as it moves to a GPU
    triton: bool = True  # may multiply its quantized weights there
    # By the `model` of a request, and counted from 1. None is there if the model is an adapter.
    adapters: dict[str | None, Adapter] = field(default_factory=dict)

    @property
    def module(self) -> Any:
        """The transformers model in `dtype` on `device`. The fused path never needs this copy."""
        if self.stored is None or self.stored.config.dtype != self.dtype:
            self.stored = None
            gc.collect()
            if self.reader:
                self.stored = self.reader(self.dtype)
            elif self.device.type != "cpu" and (mapped := read_mapped(self.folder, self.dtype)):
                self.stored = mapped
            else:
                self.stored = _read_module(self.folder, self.dtype, self.generation_config)
            self.attach_adapters()
        if self.stored.device != self.device:
            with must_fit(self.device):
                if self.to_fp8 or any(isinstance(own, StandIn) for own in self.stored.parameters()):
                    move_weights(self.stored, self.device, to_fp8=self.to_fp8, kernels=self.triton)
                else:
                    self.stored.to(self.device)
        return self.stored

    @property
    def packed_context(self) -> int:
        """Past its threshold, LongRoPE depends on the longest sequence of a step."""
        ropes = (own for own in rope_settings(self.config) if own.get("rope_type") == "longrope")
        return min([self.context, *(int(own["original_max_position_embeddings"]) for own in ropes)])

    def attach_adapters(self) -> None:
        dtype = torch.float32 if self.device.type == "cpu" else self.dtype
        attach_adapters(self.stored, list(self.adapters.values()), dtype)

    def weights_digest(self) -> str:
        return checkpoint.full_digest(self.folder)


def load_model(settings: EngineSettings) -> LoadedModel:
    device, dtype = set_up_torch(settings)
    _check_formats(settings, device)
    transformers.logging.disable_progress_bar()
    base = base_of(settings.model)
    places: dict[str | None, str] = {None: settings.model} if base else {}
    places.update(settings.adapters.items())
    adapters = {name: read_adapter(place) for name, place in places.items()}
    stored, tokenizer, folder, reader = _find_base(base, settings.model, device)
    weights = map(stored_weight, stored.parameters())
    quantized = any(isinstance(weight, GroupedWeight) for weight in weights)
    if quantized and settings.quantize != "none":
        raise SetupError(f"{settings.model} is quantized already; leave out --quantize")
    sample = assembled_fingerprint(stored) if reader else stacked_fingerprint(stored)
    if base:
        sample += f"+{adapters[None].digest[:16]}"
    loaded = LoadedModel(
        stored=stored,
        tokenizer=tokenizer,
        config=stored.config,
        generation_config=stored.generation_config,
        device=device,
        dtype=dtype,
        context=context_length(stored.config),
        identity=f"{stored.config.model_type}-{sample}",
        folder=folder,
        quantized=quantized,
        reader=reader,
        to_fp8=settings.quantize == "fp8",
        triton=settings.cuda_path != "torch",
        adapters=adapters,
    )
    loaded.attach_adapters()
    return loaded


def set_up_torch(settings: EngineSettings) -> tuple[torch.device, torch.dtype]:
    """Sets the threads, and gives the device and the dtype in which any model runs."""
    device = choose_device(settings)
    torch.set_num_threads(settings.threads or default_threads())
    return device, choose_dtype(settings.dtype, device)


@contextmanager
def must_fit(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SetupError(
            f"the model does not fit in the memory of {device}; "
            "choose a smaller one, raise --gpu-share, or split it with --tensor-parallel"
        ) from None


def _check_formats(settings: EngineSettings, device: torch.device) -> None:
    if device.type != "cpu" and settings.quantize not in ("none", "fp8"):
        raise SetupError(
            f"--quantize {settings.quantize} runs on CPU only; add --device cpu, or use fp8"
        )
    for flag, value in (("--quantize", settings.quantize), ("--kv-dtype", settings.kv_dtype)):
        if device.type == "cpu" and value == "fp8":
            raise SetupError(f"{flag} fp8 needs a GPU, and this worker runs on the CPU")


def load_tokenizer(name: str) -> tuple[Any, Any]:
    """A model's tokenizer and its config. Of a model that is no GGUF file, only these are read."""
    if base := base_of(name):
        tokenizer, config = load_tokenizer(base)
        return _adapters_tokenizer(name) or tokenizer, config
    if parts := find_gguf(name):
        from blockq.worker.model.source.gguf.model import GgufModel  # late, as it is slow

        model = GgufModel(parts)
        return model.tokenizer(), model.config

    def read(place: str, _: str) -> tuple[Any, Any]:
        config = AutoConfig.from_pretrained(place, trust_remote_code=False)
        return read_chat_tokenizer(place), config

    return open_model(name, read)


def _find_base(base: str | None, name: str, device: torch.device) -> _Opened:
    if not base:
        return _find(name, device)
    try:
        opened = _find(base, device)
    except SetupError as error:
        cure = "you can give its model with --model, and the adapter with --lora"
        raise SetupError(f"{name!r} is an adapter, and needs its model: {error}; {cure}") from error
    return opened._replace(tokenizer=_adapters_tokenizer(name) or opened.tokenizer)


def _adapters_tokenizer(name: str) -> Any:
    """Training often saves one, with the chat template that it used."""
    if ModelFiles(name).find("tokenizer_config.json") and ModelFiles(name).find("tokenizer.json"):
        return read_chat_tokenizer(str(Path(name).expanduser()))
    return None


def _find(name: str, device: torch.device) -> _Opened:
    hint = ""
    if name.lower().endswith("-gguf") and not Path(name).expanduser().exists():
        hint = f"name one of its GGUF files too, as in {name}:Q4_K_M"
    with loading(f"the model {name!r}", hint):
        parts = find_gguf(name)
        return _open_gguf(parts) if parts else open_model(name, partial(_open, device))


def _open_gguf(parts: list[Path]) -> _Opened:
    from blockq.worker.model.source.gguf.model import GgufModel  # late, as its imports are slow

    model = GgufModel(parts)
    return _Opened(model.read(None), model.tokenizer(), parts[0], model.read)


def _open(device: torch.device, name: str, _: str) -> _Opened:
    config = read_config(name)
    kind = auto_class(config)
    folder = local_folder(name)
    tokenizer = read_chat_tokenizer(name)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError("it has no tokenizer files")
    if is_quantized(config):
        reader = partial(read_quantized, folder := fetch_safetensors(name), config)
        return _Opened(reader(None), tokenizer, folder, reader)
    mixture = device.type != "cpu" and read_mixture(name, config)
    return _Opened(mixture or load_stored(kind, name, config), tokenizer, folder)


def _read_module(folder: Path, dtype: torch.dtype, generation_config: Any) -> Any:
    """Loads again instead of casting, since models derive some constants in their dtype."""
    config = read_config(str(folder))
    kind, own = model_class(config)
    # Given a folder, transformers keeps the whole file resident while it converts.
    plain = own is config and not hasattr(config, "quantization_config")
    converts = plain and not private.keeps_float32(kind, dtype)
    if converts and (tensors := checkpoint.read_converted(folder, dtype)):
        module = load_whole(kind, None, config=config, state_dict=tensors, dtype=dtype)
        module.generation_config = generation_config
    else:
        module = load_whole(auto_class(config), str(folder), config=config, dtype=dtype)
    return module


def default_threads() -> int:
    wish = os.environ.get("OMP_NUM_THREADS", "")
    return int(wish) if wish.isdigit() and int(wish) else machine.allowed_threads()


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        chosen: torch.dtype = getattr(torch, name)
        return chosen
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    levels = supported_levels() if wants_onednn() else allowed_levels() or supported_levels()
    return torch.bfloat16 if BF16_LEVEL in levels else torch.float32


def context_length(config: Any) -> int:
    text = config.get_text_config()
    stated = (getattr(text, name, None) for name in _CONTEXT_FIELDS)
    context = next((n for n in stated if isinstance(n, int) and n > 0), _UNSTATED_CONTEXT)
    # Model cards say to add YaRN to the config, and leave the stated length as it was.
    stretched = (
        int(rope["factor"] * rope.get("original_max_position_embeddings", context))
        for rope in rope_settings(config)
        if rope.get("rope_type") == "yarn" and rope.get("factor")
    )
    return max([context, *stretched])
