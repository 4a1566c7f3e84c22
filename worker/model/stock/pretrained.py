"""Opens a model's parts with transformers, or says in one line why it cannot run."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor
from torch.overrides import TorchFunctionMode

from blockq.worker.model.source import checkpoint
from blockq.worker.model.source.hub import ModelFiles, local_folder
from blockq.worker.model.source.quantized.config import find_quantization
from blockq.worker.model.stock import private
from blockq.worker.model.stock.unread import foreign_class, unread_key
from blockq.worker.model.stock.unused import is_harmless, is_of_other_senses

_ELSEWHERE = "serve it with another engine and use --upstream"
_OWN_CODE = "it needs the code that ships with it, which is never run"
_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}
_SHORTENED = {*_FILLS, "empty_like", "div", "__rdiv__", "__rpow__"}  # rotary embeddings use these


def read_config(place: str, subfolder: str = "") -> Any:
    """The config to load a model with. Raises ValueError unless transformers' class is its own."""
    with no_reports():
        config = _known_config(place, subfolder)
    if name := foreign_class(config):
        raise ValueError(f"{_OWN_CODE} (its auto_map names {name}); {_ELSEWHERE}")
    if options := find_quantization(config, ModelFiles(place), subfolder):
        config.quantization_config = options
    _rename_attn_factor(getattr(config.get_text_config(), "rope_parameters", None) or {})
    if key := unread_key(config):
        raise ValueError(
            f"its config has {key}, which a {config.model_type} model would ignore; {_ELSEWHERE}"
        )
    return config


def _rename_attn_factor(rope: dict[str, Any]) -> None:
    """YaRN's authors and vLLM multiply by it. transformers knows only the whole product."""
    if rope.get("rope_type") == "yarn" and rope.get("attn_factor", 1) != 1 and "mscale" not in rope:
        usual = 1 + 0.1 * math.log(max(rope["factor"], 1))
        rope.setdefault("attention_factor", usual * rope.pop("attn_factor"))


def _known_config(place: str, subfolder: str) -> Any:
    stated, _ = transformers.PreTrainedConfig.get_config_dict(place, subfolder=subfolder)
    if (kind := stated.get("model_type")) in transformers.CONFIG_MAPPING:
        return transformers.AutoConfig.from_pretrained(
            place, subfolder=subfolder, trust_remote_code=False
        )
    if "auto_map" in stated:
        raise ValueError(f"{_OWN_CODE} (its config has an auto_map); {_ELSEWHERE}")
    if not kind:
        raise ValueError("its config.json names no model_type; use a model in transformers' format")
    raise ValueError(
        f"it is a {kind} model, which transformers {transformers.__version__} does not know; "
        f"upgrade transformers along with blockq, or {_ELSEWHERE}"
    )


def read_tokenizer(place: str, subfolder: str = "") -> Any:
    auto = transformers.AutoTokenizer
    return auto.from_pretrained(place, subfolder=subfolder, trust_remote_code=False)


def read_chat_tokenizer(place: str) -> Any:
    tokenizer = read_tokenizer(place)
    if not tokenizer.chat_template:  # a multimodal model may have only its processor's
        tokenizer.chat_template = ModelFiles(place).read("chat_template.json").get("chat_template")
    if type(tokenizer).__name__ == "GPT2Tokenizer":
        _keep_word_splitting(tokenizer.backend_tokenizer, ModelFiles(place))
    return tokenizer


class _TokenizerFile(msgspec.Struct):  # it is decoded without building the vocabulary
    pre_tokenizer: dict[str, Any] | None = None


def _keep_word_splitting(backend: Tokenizer, files: ModelFiles) -> None:
    """GPT-2's class splits as GPT-2 did. Models that borrow it, as SmolLM2 does, may do more."""
    if not (path := files.at_hand("tokenizer.json")):
        return
    stated = msgspec.json.decode(path.read_bytes(), type=_TokenizerFile).pre_tokenizer
    if stated and stated["type"] == "Sequence":
        bare = {"pre_tokenizer": stated, "model": {"type": "BPE", "vocab": {}, "merges": []}}
        backend.pre_tokenizer = Tokenizer.from_str(json.dumps(bare)).pre_tokenizer


def auto_class(config: Any) -> Any:
    """The one that gives a model which writes text. Raises ValueError if none does."""
    kind = config.model_type
    decodes = kind in private.CAUSAL_LMS or kind in private.IMAGE_TEXT_LMS
    if not (kind in private.SEQ2SEQ_LMS if config.is_encoder_decoder else decodes):
        what = f"{kind} model" + "".join(f" ({name})" for name in (config.architectures or ())[:1])
        raise ValueError(
            f"it is a {what}, which does not answer text with text; "
            "choose a language model, an embedder or a reranker"
        )
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if kind in private.CAUSAL_LMS:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText  # text alone never touches its vision weights


def model_class(config: Any, auto: Any = None) -> tuple[Any, Any]:
    """The class that an auto class picks, and its config, which may be only the text model's."""
    kind = private.class_of(auto or auto_class(config), config)
    is_part = kind.config_class is config.sub_configs.get("text_config")
    return kind, config.get_text_config() if is_part else config


@contextmanager
def no_reports() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def load_stored(kind: Any, place: str, config: Any, subfolder: str = "", **rules: str) -> Any:
    """In the dtype of its files, so that they are only mapped. `rules` are for `load_whole`."""
    folder = local_folder(place) / subfolder
    dtype = checkpoint.stored_dtype(folder)
    options = {"config": config, "dtype": dtype or "auto", "trust_remote_code": False}
    module = load_whole(kind, place, subfolder=subfolder, **rules, **options)
    if checkpoint.stored_dtype(folder) != dtype:
        # The weights have only now arrived. Open them as every later start will, or the config's
        # dtype would round them, and give this start other answers and another identity.
        del module
        return load_stored(kind, str(folder), read_config(str(folder)), **rules)
    return module


def load_whole(
    kind: Any, place: str | None, *, spare: str = "", optional: str = "", **options: Any
) -> Any:
    """A model that has all its weights, and that leaves out none which would change its answers.

    The files may hold tensors whose names `spare` finds, and lack those that `optional` finds.
    """
    stored = dict(options.get("state_dict") or {})
    with no_reports(), _EmptyStaysEmpty():
        module, report = kind.from_pretrained(
            place, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    if missing := _apart_from(report["missing_keys"], optional):
        raise ValueError(f"it lacks {len(missing)} weights that it needs, as {missing[0]}")
    if mismatched := sorted(name for name, *_ in report["mismatched_keys"]):
        raise ValueError(f"its weight {mismatched[0]} has another shape than its config says")
    unexpected = _apart_from(report["unexpected_keys"], spare)
    if unused := [name for name in unexpected if not is_harmless(name, module.config)]:
        if place:
            stored = checkpoint.mapped(local_folder(place) / options.get("subfolder", ""))
        zeros = _zero_offsets(stored)
        if needed := [name for name in unused if _place(name) not in zeros]:
            more = f", nor have {len(needed) - 1} others" * (len(needed) > 1)
            raise ValueError(
                f"its tensor {needed[0]} has no place in a {module.config.model_type} model{more}, "
                f"so its answers would be wrong; {_ELSEWHERE}"
            )
    return module.eval().requires_grad_(False)


class _EmptyStaysEmpty(TorchFunctionMode):
    """A model is first built of tensors with no values. To work on those, torch imports sympy.

    This gives the same results for the few operations that most families need there.
    """

    def __torch_function__(
        self, function: Any, _: Any, given: Any = (), named: dict[str, Any] | None = None
    ) -> Any:
        name, named = getattr(function, "__name__", ""), named or {}
        if name == "arange" and str(named.get("device")) == "meta":
            return _empty(function(*given, **named | {"device": "cpu"}), "meta")
        tensor, *others = given or [named.get("tensor")]
        if name in _SHORTENED and isinstance(tensor, Tensor) and tensor.is_meta:
            if name in _FILLS:
                return tensor
            if name == "empty_like" and named.keys() == {"device"} and tensor.is_contiguous():
                return _empty(tensor, "meta" if named["device"] is None else named["device"])
            by_number = not named and [type(each) for each in others] in ([int], [float])
            if by_number and tensor.is_floating_point() and tensor.is_contiguous():
                return _empty(tensor, "meta")
        return function(*given, **named)


def _empty(like: Tensor, device: Any) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=device)


def _apart_from(names: Iterable[str], pattern: str) -> list[str]:
    return sorted(name for name in names if not (pattern and re.search(pattern, name)))


def _zero_offsets(tensors: Mapping[str, Tensor]) -> set[tuple[Any, ...]]:
    """GPTQ gives every layer a bias, of zeros if it had none."""
    offsets = [name for name in tensors if name.endswith((".bias", "_zero_point"))]
    in_use = {_place(name) for name in offsets if tensors[name].float().any()}
    return set(map(_place, offsets)) - in_use


def _place(name: str) -> tuple[Any, ...]:
    """What stays of a tensor's name when transformers renames it."""
    return is_of_other_senses(name), *re.findall(r"\.(\d+)(?=\.)", name), *name.split(".")[-2:]
