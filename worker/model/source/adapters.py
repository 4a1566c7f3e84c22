"""Reads a LoRA adapter as PEFT saves it."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from blockq.protocol.errors import SetupError
from blockq.worker.model.source.checkpoint import read_tensors
from blockq.worker.model.source.hub import ModelFiles, loading

MERGE = "merge it into its model with PEFT's merge_and_unload, and serve the result"

_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)")
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
# A key that is not listed, and is set, refuses the adapter: PEFT keeps adding methods to LoRA.
_KNOWN = {
    # They are read here.
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("lora_alpha", "alpha_pattern", "use_rslora"),
    # The tensors show what they did, and are judged themselves.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform"),
    *("layers_pattern", "fan_in_fan_out", "bias", "modules_to_save", "ensure_weight_tying"),
    # They count only together with a start or a method that is judged by itself.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    "qalora_group_size",
    # They are notes, or only training reads them. The last four are ms-swift's and early PEFT's.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout"),
    *("runtime_config", "megatron_config", "megatron_core", "velora_config", "monteclora_config"),
    *("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "merge_weights"),
}
# Other starts, such as PiSSA, change the model's own weights, and the adapter lacks that change.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_LATEST = (None, "main", "unsloth")  # Unsloth wrote its own name as the revision


class Factors(NamedTuple):
    """They add `x @ down.T @ up.T * scale` to a linear layer's result."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    place: str  # as the user gave it
    digest: str  # of all that decides its effect
    factors: dict[str, Factors]  # by the name of a layer
    whole: dict[str, Tensor]  # weights of the model that were saved along, by name


def base_of(name: str) -> str | None:
    """The model that an adapter was trained on. None if `name` is no adapter."""
    files, config = ModelFiles(name), dict[str, Any]()
    if files.folder:
        with loading(f"the adapter {name!r}"):
            config = {} if files.has_weights() else files.read(_CONFIG)
    elif not Path(name).expanduser().exists():
        with suppress(Exception):  # a name that the hub does not have is left to the loader
            config = {} if files.has_weights() else files.read(_CONFIG)
    if not config:
        return None
    cure = "give that with --model, and the adapter with --lora"
    if not (base := config.get("base_model_name_or_path")):
        raise SetupError(f"the adapter {name!r} does not name its model; {cure}")
    if (revision := config.get("revision")) not in _LATEST and not ModelFiles(base).folder:
        raise SetupError(f"the adapter {name!r} is for the revision {revision} of {base}; {cure}")
    return str(base)


def read_adapter(place: str) -> Adapter:
    files = ModelFiles(place)
    with loading(f"the adapter {place!r}"):
        if files.is_missing_folder:
            raise ValueError("there is no such folder")
        if not (config := files.read(_CONFIG)):
            raise ValueError(f"it has no {_CONFIG}, so it is not a folder that PEFT saved")
        _check_kind(config)
        path = files.find("adapter_model.safetensors") or files.find("adapter_model.bin")
        if not path:
            raise ValueError("it has no adapter_model.safetensors")
        factors, whole = _split(read_tensors(path), config)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps([own.scale for own in factors.values()]).encode())
        return Adapter(place, digest.hexdigest()[:32], factors, whole)


def _check_kind(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise ValueError(f"it is of type {kind}, and only LORA is supported; {MERGE}")
    if used := [name for name, value in config.items() if value and name not in _KNOWN]:
        raise ValueError(f"its {used[0]} is not supported; {MERGE}")
    if str(start := config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise ValueError(f"it was started with {start}, which changes the model too; {MERGE}")


def _split(
    tensors: dict[str, Tensor], config: dict[str, Any]
) -> tuple[dict[str, Factors], dict[str, Tensor]]:
    pairs: dict[str, dict[str, Tensor]] = {}
    whole = {}
    for key, tensor in sorted(tensors.items()):
        name = key.removeprefix(_PREFIX)
        if found := _FACTOR.fullmatch(name):
            if not tensor.isfinite().all():
                raise ValueError(f"its {name} holds NaN or infinity")
            pairs.setdefault(found[1], {})[found[2]] = tensor
        elif _FOR_TRAINING.search(name):
            continue
        elif ".lora_" in name:
            raise ValueError(f"its {name} is not of a linear layer; {MERGE}")
        else:
            whole[name.replace(".base_layer", "")] = tensor
    if not pairs:
        raise ValueError("it holds no LoRA weights")
    factors = {}
    for layer, pair in pairs.items():
        if len(pair) < 2:
            raise ValueError(f"it has only one of lora_A and lora_B for {layer}")
        factors[layer] = Factors(pair["A"], pair["B"], _scale(config, layer, len(pair["A"])))
    return factors, whole


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    """The first pattern that matches the end of a layer's name gives it an alpha of its own."""
    patterns = (config.get("alpha_pattern") or {}).items()
    matching = (own for pattern, own in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    alpha = next(matching, config["lora_alpha"])
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
