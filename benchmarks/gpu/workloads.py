"""Shapes of models, and backlogs of requests for them."""

from pathlib import Path

from transformers import AutoConfig, GenerationConfig

from benchmarks.common.driving import prepare
from benchmarks.common.random_models import made_up_tokenizer
from blockq.bench.workloads import FREE_TEXT_SHAPES, Seeded, load_rows
from blockq.protocol.request import Request
from blockq.worker.model.load import LoadedModel

CONTEXT = 8192
FIXED = {"210+32": (210, 32), "1000+256": (1000, 256)}
BACKLOGS = (*FREE_TEXT_SHAPES, *FIXED)
# A list too long to end, so that each request makes all its tokens, under a mask that changes.
# It leaves a choice from its second token on, since forced tokens take no step.
SCHEMA = {"type": "array", "items": {"type": ["string", "null"], "maxLength": 24}, "minItems": 300}
WAYS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.95},
    "schema": {"temperature": 0.8, "json_schema": SCHEMA},
}


def _config(family, layers, hidden, inner, heads, kv_heads, head_size, vocabulary, *, tied):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
    }


SHAPES = {
    "0.6b": _config("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tied=True),
    "1b": _config("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "8b": _config("llama", 32, 4096, 14336, 32, 8, 128, 128256, tied=False),
    # For a trial with no GPU, under TRITON_INTERPRET=1. Its times mean nothing.
    "tiny": _config("llama", 1, 32, 64, 2, 1, 16, 300, tied=False),
}


def config_of(shape, **changes):
    common = {"max_position_embeddings": CONTEXT, "bos_token_id": 0, "eos_token_id": 0}
    return AutoConfig.for_model(**SHAPES[shape] | common | changes)


def as_loaded(module, config, device, dtype):
    tokenizer, generation = made_up_tokenizer(config.vocab_size), GenerationConfig()
    return LoadedModel(module, tokenizer, config, generation, device, dtype, CONTEXT, "", Path())


def backlog(name, tokenizer, count, seed=0):
    if name in FIXED:
        return Seeded(tokenizer, seed).fixed(count, *FIXED[name])
    return load_rows(name, tokenizer, count, seed)


def prepared(engine, rows, **fields):
    requests = (
        Request(prompt_token_ids=row.tokens, max_tokens=row.max_tokens, ignore_eos=True, **fields)
        for row in rows
    )
    return prepare(engine, requests)
