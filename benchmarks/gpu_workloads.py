"""What gpu.py and gpu_host.py share: shapes of models, backlogs, and a way to drive an engine."""

import itertools
import string
import sys
from dataclasses import dataclass
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from blockq.bench.workloads import DEFAULT_SHAPES, Seeded, load_rows, unshared
from blockq.protocol.request import Request
from blockq.worker.model.load import LoadedModel

try:
    from blockq.worker.engine.contract import Failed, Finished, Task
except ImportError:  # gpu_host.py also runs on the first release
    from blockq.worker.engine.protocol import Failed, Finished, Task

CONTEXT = 8192
FIXED = {"210+32": (210, 32), "1000+256": (1000, 256)}
BACKLOGS = (*DEFAULT_SHAPES, *FIXED)
# A list too long to end, so that each request makes all its tokens, under a mask that changes.
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 24}, "minItems": 300}
WAYS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.8, "top_p": 0.95},
    "schema": {"temperature": 0.8, "json_schema": SCHEMA},
}
_KEYS = itertools.count()


@dataclass(frozen=True)
class Shape:
    family: str
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool

    def config(self):
        return transformers.AutoConfig.for_model(
            self.family,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.inner,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_size,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
            max_position_embeddings=CONTEXT,
            bos_token_id=0,
            eos_token_id=0,
        )

    @property
    def layer_weights(self):
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.hidden * (attention + 3 * self.inner)

    @property
    def head_weights(self):
        return self.vocabulary * self.hidden

    @property
    def token_kv(self):
        return 2 * self.layers * self.kv_heads * self.head_size

    def least_work(self, rows):
        """The FLOP of a backlog, and the values of KV that its decodes read.

        A shared prefix is computed once. It is also read once for all who share it, at each of
        the steps of the first of them.
        """
        tokens = pairs = read = 0
        for row, own in zip(rows, unshared(rows), strict=True):
            decodes = row.max_tokens - 1
            computed = range(own.start, own.stop + decodes)
            tokens += len(computed)
            pairs += sum(computed) + len(computed)
            read += decodes * len(own) + decodes * (decodes + 1) // 2
        attention = 4 * self.layers * self.heads * self.head_size * pairs
        head = 2 * self.head_weights * sum(row.max_tokens for row in rows)
        return 2 * self.layer_weights * tokens + attention + head, read * self.token_kv


SHAPES = {
    "0.6b": Shape("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, tied=True),
    "1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, tied=False),
    # For a trial with no GPU, under TRITON_INTERPRET=1. Its times mean nothing.
    "tiny": Shape("llama", 1, 32, 64, 2, 1, 16, 300, tied=False),
}


def made_up_tokenizer(size):
    """An end token, all bytes, and then short words. Schemas can be compiled for it."""
    words = (itertools.product(string.ascii_lowercase, repeat=count) for count in (2, 3, 4))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = itertools.chain(["<end>"], alphabet, map("".join, itertools.chain(*words)))
    tokenizer = Tokenizer(models.BPE(dict(zip(names, range(size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def as_loaded(module, config, device, dtype):
    tokenizer, generation = made_up_tokenizer(config.vocab_size), transformers.GenerationConfig()
    return LoadedModel(module, tokenizer, config, generation, device, dtype, CONTEXT, "", Path())


def backlog(name, tokenizer, count, seed=0):
    if name in FIXED:
        return Seeded(tokenizer, seed).fixed(count, *FIXED[name])
    return load_rows(name, tokenizer, count, seed)


def prepared(engine, rows, **fields):
    """A worker does this on other threads, while the engine runs."""
    requests = (
        Request(prompt_token_ids=row.tokens, max_tokens=row.max_tokens, ignore_eos=True, **fields)
        for row in rows
    )
    return [engine.prepare(Task(next(_KEYS), request)) for request in requests]


def step(engine):
    """Returns the requests that have finished."""
    events = engine.step()
    for event in events:
        if isinstance(event, Failed):
            sys.exit(f"a request failed: {event.error}")
    return [event for event in events if isinstance(event, Finished)]


def drain(engine, tasks):
    engine.add(tasks)
    finished = []
    while engine.busy():
        finished += step(engine)
    return sorted(finished, key=lambda event: event.key)
