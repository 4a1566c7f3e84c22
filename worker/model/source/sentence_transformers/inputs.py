"""What the config of sentence-transformers' first module says: how texts reach the transformer."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from blockq.worker.model.source.hub import ModelFiles

Json = dict[str, Any]

_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# For each task, the transformer's output that is used, and its name among the modules.
_TASKS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
_KEYS = {"max_seq_length", "do_lower_case", "query_length", "document_length", "transformer_task"}
_KEYS |= {"modality_config", "module_output_name", "processing_kwargs", "unpad_inputs", "backend"}
_KEYS |= {"model_args", "model_kwargs", "config_args", "config_kwargs"}
_KEYS |= {"tokenizer_args", "processor_kwargs"}
_OF_LOADING = {"trust_remote_code", "use_fast", "use_cache", "add_pooling_layer", "padding_side"}
_OF_LOADING |= {"dtype", "torch_dtype", "attn_implementation"}
_OF_TOKENIZER = ("model_max_length", "truncation_side", "add_eos_token")
_OF_BATCHES = ("padding_side", "return_tensors", "logits_to_keep", "pad_to_multiple_of")


@dataclass(frozen=True, slots=True)
class Inputs:
    task: str | None = None  # None for a model that has no such config
    output: str = "token_embeddings"
    max_length: int | None = None
    lengths: dict[str, int] = field(default_factory=dict)  # of a `query` and of a `document`
    lower_case: bool = False
    tokenizer: Json = field(default_factory=dict)  # in place of those in its own config
    message_format: str | None = None  # `flat`, `structured` or `auto`, if texts become messages
    template_options: Json = field(default_factory=dict)
    keeps_ending: bool = True  # of the chat template, when a text is cut


def check_keys(place: str, config: Json, known: Collection[str]) -> None:
    if unknown := [key for key, value in config.items() if key not in known and value is not None]:
        raise ValueError(f"{unknown[0]!r} in {place} is not supported")


def read_inputs(files: ModelFiles, folder: str) -> Inputs:
    """Raises ValueError."""
    for place in (f"sentence_{family}_config.json" for family in _FAMILIES):
        if own := files.read(folder, place):
            break
    check_keys(place, own, _KEYS)
    if (task := own.get("transformer_task", "feature-extraction")) not in _TASKS:
        raise ValueError(f"the transformer_task {task!r} in {place} is not supported")
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        check_keys(f"the {key} of {place}", own.get(key) or {}, _OF_LOADING)
    tokenizer = own.get("tokenizer_args") or own.get("processor_kwargs") or {}
    check_keys(f"the tokenizer's options of {place}", tokenizer, (*_OF_LOADING, *_OF_TOKENIZER))
    modalities = own.get("modality_config") or {"text": {}}
    _check_modalities(place, modalities, _TASKS[task][0])
    text, template = _processing(place, own.get("processing_kwargs") or {})
    limits = text.get("max_length"), tokenizer.get("model_max_length"), own.get("max_seq_length")
    lengths = {name: own.get(f"{name}_length") for name in ("query", "document")}
    message = modalities.get("message")
    return Inputs(
        task=task,
        output=own.get("module_output_name") or _TASKS[task][1],
        max_length=next(filter(None, limits), None),
        lengths={} if text.get("max_length") else {name: n for name, n in lengths.items() if n},
        lower_case=bool(own.get("do_lower_case")),
        tokenizer={key: tokenizer[key] for key in _OF_TOKENIZER if key in tokenizer},
        message_format=None if message is None else message.get("format", "auto"),
        keeps_ending=template.pop("restore_suffix", True),
        template_options=template,
    )


def _check_modalities(place: str, modalities: Json, output: str) -> None:
    """Texts take the way of messages where there is one."""
    if (way := modalities.get("message", modalities.get("text"))) is None:
        raise ValueError(f"the modality_config of {place} has no text")
    for key, expected in [("method", "forward"), ("method_output_name", output)]:
        if way.get(key, expected) not in (expected, [expected]):
            raise ValueError(f"the {key} {way[key]!r} in {place} is not supported")


def _processing(place: str, stated: Json) -> tuple[Json, Json]:
    """The options of the call to the tokenizer, and those of the chat template."""
    template = dict(stated.get("chat_template") or {})
    text = (stated.get("text") or {}) | (stated.get("common") or {})
    sizes = [key for key in ("max_length", "padding", "truncation") if key in template]
    text |= {key: template.pop(key) for key in sizes}
    for key, usual in [("padding", "longest"), ("truncation", "longest_first")]:
        if text.get(key) in (True, False, usual):
            del text[key]
    check_keys(f"the processing_kwargs of {place}", text, ("max_length", *_OF_BATCHES))
    return text, template
