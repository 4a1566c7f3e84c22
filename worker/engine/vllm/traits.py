"""What a model's small files say about how vLLM must be started for it."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError

from blockq.protocol.fields import Kind
from blockq.worker.model.source.hub import ModelFiles

# vLLM reads tool calls and thoughts only if it is told their format. The first sign that a chat
# template has decides. With no parser, blockq describes the tools and reads the text itself.
_PARSERS: tuple[tuple[str, str, str | None], ...] = (  # the sign, for calls, for thoughts
    ("<|channel|>", "openai", "openai_gptoss"),
    ("<|tool_call>", "gemma4", "gemma4"),
    ("[TOOL_CALLS]", "mistral", None),
    ("<seed:tool_call>", "seed_oss", "seed_oss"),
    ("<minimax:tool_call>", "minimax_m2", "minimax_m2"),
    ("<|tool_calls_section_begin|>", "kimi_k2", None),
    ("<arg_key>", "glm47", "glm47"),
    ("<parameter=", "qwen3_coder", None),
    ("<tool_call>", "hermes", None),
    ("<|tool_call_start|>", "lfm2", None),
    ("<|tool_call|>", "granite", None),
    ("<|python_start|>", "llama4_pythonic", None),
    ("ipython", "llama3_json", None),
)
_ANY_KIND: tuple[Kind, ...] = ("generate", "embed", "rerank")
_NO_THOUGHTS = re.compile(r"<think>(\s|\\n)*</think>")


@dataclass(frozen=True, slots=True)
class ModelTraits:
    kinds: tuple[Kind, ...] = _ANY_KIND  # that it may serve
    only_text: bool = False  # whether it is known to write text, and to read nothing else
    context: int = 0
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    pooling_heads: int = 0  # of attention, if it embeds or reranks
    obstacle: str = ""  # why vLLM cannot give its answers
    drawback: str = ""  # what only our own engine can do with it


def read_traits(model: str) -> ModelTraits:
    """Of a model that cannot be read, vLLM is left to say what is wrong."""
    if _is_gguf(model):
        return ModelTraits(obstacle="vLLM reads no GGUF files")
    with suppress(Exception):  # the hub's client and the files' parsers share no base class
        files = ModelFiles(model)
        if not (files.folder or files.is_missing_folder or files.at_hand("config.json")):
            # One try first: with no network, a download would go on for half a minute.
            with suppress(HfHubHTTPError):
                get_hf_file_metadata(hf_hub_url(model, "config.json"), timeout=10)
        return _from_files(files)
    return ModelTraits()


def adapter_rank(place: str) -> int:
    """0 if it cannot be read."""
    with suppress(Exception):
        config = ModelFiles(place).read("adapter_config.json")
        return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))
    return 0


def parsers_for(template: str) -> tuple[str | None, str | None]:
    """Of calls, and of thoughts."""
    calls, thoughts = next((each[1:] for each in _PARSERS if each[0] in template), (None, None))
    if thoughts:
        return calls, thoughts
    # Both of these take an answer with no closing mark for thoughts, so the model must think.
    opening = template.rpartition("add_generation_prompt")[2]
    if "enable_thinking" in template and _NO_THOUGHTS.search(opening):
        return calls, "qwen3"
    return calls, "deepseek_r1" if "<think>" in opening and "</think>" not in opening else None


def _is_gguf(model: str) -> bool:
    if folder := ModelFiles(model).folder:
        return not (folder / "config.json").exists() and any(folder.rglob("*.gguf"))
    is_file = os.path.isfile(os.path.expanduser(model))
    return is_file or bool(re.search(r"\.gguf$|/.*:[\w.-]+$", model, re.IGNORECASE))


def _from_files(files: ModelFiles) -> ModelTraits:
    config = files.read("config.json")
    if not config and files.read("adapter_config.json"):
        cure = "give its model with --model, and the adapter with --lora"
        return ModelTraits(obstacle=f"vLLM takes no adapter as its model; {cure}")
    if not config:
        return ModelTraits()
    names = config.get("architectures") or ()
    classifies = any(name.endswith("ForSequenceClassification") for name in names)
    if classifies or _optional(files, "modules.json"):
        labels = len(config["id2label"]) if "id2label" in config else 2  # transformers' default
        traits = _of_pooling(files, has_classes=classifies and labels > 1)
        return replace(traits, pooling_heads=int(config.get("num_attention_heads", 0)))
    context = config.get("text_config", config).get("max_position_embeddings") or 0
    only_text = any(name.endswith("ForCausalLM") for name in names)
    return ModelTraits(
        ("generate",) if only_text else _ANY_KIND,
        only_text,
        int(context),
        *parsers_for(_template(files)),
    )


def _of_pooling(files: ModelFiles, has_classes: bool) -> ModelTraits:
    config = _optional(files, "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    obstacle = drawback = ""
    if prompts.get(config.get("default_prompt_name")):
        obstacle = "vLLM would leave out the prompt that this model puts before each text"
    elif any(prompts.values()):
        drawback = "vLLM does not know this model's prompts for queries and documents"
    elif has_classes:
        drawback = "`classify` does not work through vLLM"
    return ModelTraits(("embed", "rerank"), obstacle=obstacle, drawback=drawback)


def _template(files: ModelFiles) -> str:
    with suppress(ConnectionError):
        if path := files.find("chat_template.jinja"):
            return path.read_text()
    for name in ("tokenizer_config.json", "chat_template.json"):
        if found := _optional(files, name).get("chat_template"):
            return found if isinstance(found, str) else "".join(x["template"] for x in found)
    return ""


def _optional(files: ModelFiles, name: str) -> Any:
    """With no network, the cache may be unable to tell that a file does not exist."""
    try:
        return files.read(name)
    except ConnectionError:
        return {}
