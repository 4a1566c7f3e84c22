"""Tiny random-weight embedders and classifiers, saved as sentence-transformers saves them."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

# No size is a multiple of 64, to which the kernels pad.
_SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 160,
}
_CONFIGS = {
    "distilbert": {"dim": 96, "hidden_dim": 104, "n_layers": 2, "n_heads": 6},
    "electra": _SHAPE | {"embedding_size": 96},
    "modernbert": _SHAPE | {"local_attention": 20, "cls_token_id": 0, "sep_token_id": 2},
    "qwen3": _SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 80},
    "qwen2": _SHAPE | {"num_key_value_heads": 1},
    "mistral": _SHAPE | {"num_key_value_heads": 1, "sliding_window": 24},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2},
}
_SPECIAL = ["<s>", "<pad>", "</s>"]


def _tokenizer(typed):
    """One token for each byte."""
    names = _SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 2)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * typed]
    special = dict(zip(("bos_token", "pad_token", "eos_token"), _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=inputs, **special)


def tiny_encoder(name, parent, *, labels=0, dtype=torch.float32, **overrides):
    """Saves a model under `parent`, unless it is there. With `labels`, it is a classifier."""
    folder = Path(parent) / f"{name}-{labels}-{dtype}"
    if not folder.exists():
        tokenizer = _tokenizer(typed=name in ("bert", "electra"))
        ids = {
            "vocab_size": len(tokenizer),
            "bos_token_id": 0,
            "pad_token_id": 1,
            "eos_token_id": 2,
        }
        config = AutoConfig.for_model(name, **(_CONFIGS.get(name, _SHAPE) | ids | overrides))
        config.num_labels = labels or 2
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(
                config
            )
            for parameter in model.parameters():  # as initialised, it would hide most mistakes
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        model.to(dtype).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if name in ("qwen3", "mistral", "t5") and not labels:
            write_modules(folder, {"pooling_mode": "mean" if name == "t5" else "lasttoken"})
    return str(folder)


def write_modules(folder, pooling, *stages, **files):
    """`stages` are the names of classes. `files` are further JSON files, less their ending."""
    kinds = ["Transformer", "Pooling", *stages]
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    for name, content in {"modules": modules, "1_Pooling/config": pooling, **files}.items():
        (path := Path(folder) / f"{name}.json").parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
